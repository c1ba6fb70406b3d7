"""The area under the ROC curve: one-vs-rest, macro-averaged over the classes."""

import torch
from torch import Tensor

from ..labels import Predictions, compute_score_differences


def build_rankings(predictions: Predictions) -> list[tuple[Tensor, Tensor]]:
    """Return the scores [N] and the truth [N] of each class with positive and negative images.

    Two mutually exclusive classes give one ranking, by the difference of their scores.
    """
    scores, truth = predictions.scores.double(), predictions.truth
    if scores.shape[1] == 2 and not predictions.several_labels:
        scores, truth = compute_score_differences(scores)[:, 1:], truth[:, 1:]
    return [
        (class_scores, is_positive)
        for class_scores, is_positive in zip(scores.T, truth.T, strict=True)
        if is_positive.any() and not is_positive.all()
    ]


def compute_placement_values(scores: Tensor, reference_scores: Tensor) -> Tensor:
    """Return, for each of `scores`, the fraction of `reference_scores` below it. Ties count 0.5."""
    reference_scores = reference_scores.sort().values
    below_count = torch.searchsorted(reference_scores, scores, side="left")
    below_or_equal_count = torch.searchsorted(reference_scores, scores, side="right")
    return (below_count + below_or_equal_count).double() / (2 * len(reference_scores))


def compute_auc(predictions: Predictions) -> float | None:
    """Return the mean AUC, or None if no class has both positive and negative images."""
    areas = [
        compute_placement_values(scores[is_positive], scores[~is_positive]).mean().item()
        for scores, is_positive in build_rankings(predictions)
    ]
    return sum(areas) / len(areas) if areas else None
