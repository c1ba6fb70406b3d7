"""Probability calibration and decision thresholds. Both are fitted on validation images.

A class's logit is an increasing function of its score s. All classes share three positive weights:

    logit = w₀ s + w₁ log s − w₂ log(1 − s) + bias[class]

The first term suits lengths, the second alone is temperature scaling of a softmax, and the last
two together are Platt scaling of a sigmoid. The biases compensate for class weights in the loss.
With one shared bias, the class with the highest score is always the most probable.

Shapes: N images, J classes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .labels import SCORE_THRESHOLD, Predictions, compute_score_differences

BIN_COUNT = 10
# The standard deviations of the Gaussian priors.
LOG_WEIGHT_PRIOR_STD = 3.0
BIAS_PRIOR_STD = 2.0


@dataclass(frozen=True)
class Calibration:
    """The fitted parameters. Checkpoints store these fields by name."""

    weights: list[float]
    biases: list[float]
    several_labels: bool  # if true, each class gets a sigmoid in place of the softmax
    threshold: float | None = None  # on the probability of the positive class
    # Two classes are calibrated on the difference of their scores, by which AUC ranks the images.
    uses_leads: bool = False
    has_class_biases: bool = True

    def apply_threshold(self, scores: Tensor, positive_index: int) -> Tensor:
        """Return the labels as bool [N, 2]. The threshold applies to the class `positive_index`."""
        assert self.threshold is not None
        is_positive = self.compute_probabilities(scores)[:, positive_index] >= self.threshold
        return F.one_hot(torch.where(is_positive, positive_index, 1 - positive_index), 2).bool()

    def compute_probabilities(self, scores: Tensor) -> Tensor:
        """Return the calibrated probabilities [N, J] for `scores` [N, J]."""
        scores = compute_score_differences(scores) if self.uses_leads else scores
        terms = _compute_terms(scores) * scores.new_tensor(self.weights)
        logits = terms.sum(2) + scores.new_tensor(self.biases)
        return logits.sigmoid() if self.several_labels else logits.softmax(1)


def _compute_terms(scores: Tensor) -> Tensor:
    """Return s, log s and −log(1 − s) as [N, J, 3]."""
    # Beyond these bounds, a float32 score is mostly rounding error.
    log_scores = scores.clamp_min(1e-30).log()
    log_complements = (1 - scores).clamp_min(1e-5).log()
    return torch.stack([scores, log_scores, -log_complements], 2)


@torch.inference_mode(False)
@torch.enable_grad()
def fit_calibration(
    predictions: Predictions, class_biases: bool = True, labels_per_image: int | None = 1
) -> Calibration:
    """Return the maximum a posteriori weights and biases for `predictions`.

    Without `class_biases`, all classes share one bias. If `labels_per_image` is None as well, that
    bias maps a score of SCORE_THRESHOLD to a probability of 0.5.

    The targets are smoothed by the rule of succession, as in Platt scaling, so that a few images
    without an error do not give probabilities of 0 and 1.
    """
    scores, truth = predictions.scores.float(), predictions.truth.float()
    several_labels = predictions.several_labels
    image_count, class_count = truth.shape
    uses_leads = class_count == 2 and not several_labels
    terms = _compute_terms(compute_score_differences(scores) if uses_leads else scores)
    has_fixed_bias = not class_biases and labels_per_image is None
    bias_count = class_count if class_biases else 1
    outcome_count = 2 if several_labels else class_count
    targets = (truth * image_count + 2 / outcome_count) / (image_count + 2)

    # The fit uses standardized terms. Its parameters are three log weights, then the biases.
    center_terms = _compute_terms(torch.tensor([[SCORE_THRESHOLD]])) if has_fixed_bias else terms
    center = center_terms.mean((0, 1))
    scale = (terms - center).square().mean((0, 1)).sqrt().clamp_min(1e-6)
    terms = (terms - center) / scale
    parameters = torch.zeros(3 + bias_count, requires_grad=True)
    prior_stds = torch.tensor([LOG_WEIGHT_PRIOR_STD] * 3 + [BIAS_PRIOR_STD] * bias_count)
    cross_entropy = F.binary_cross_entropy_with_logits if several_labels else F.cross_entropy
    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=60, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        logits = terms @ parameters[:3].exp() + (0 if has_fixed_bias else parameters[3:])
        loss = cross_entropy(logits, targets, reduction="sum")
        loss = loss + (parameters / prior_stds).square().sum() / 2
        (parameters.grad,) = torch.autograd.grad(loss, parameters)
        return loss

    optimizer.step(compute_loss)
    weights = parameters.detach()[:3].exp() / scale
    biases = (parameters.detach()[3:] - center @ weights).expand(class_count)
    return Calibration(
        weights.tolist(),
        biases.tolist(),
        several_labels,
        uses_leads=uses_leads,
        has_class_biases=class_biases,
    )


def compute_threshold(sensitivity: float, values: Tensor, truth: Tensor) -> float:
    """Return a threshold on `values` [N] whose expected sensitivity is at least `sensitivity`.

    `truth` [N] marks the positive images. A fraction k / (n + 1) of new positives exceeds the k-th
    highest of n positives. The threshold is lowered from that value to the middle of the gap above
    the next negative, which costs no specificity.
    """
    positives = values[truth].sort(descending=True).values
    negatives = values[~truth]
    rank = math.ceil(round(sensitivity * (len(positives) + 1), 6))
    max_threshold = positives[:rank][-1]
    gap_low = negatives.where(negatives < max_threshold, 0).max()
    gap_high = positives.where(positives > gap_low, max_threshold).min()
    return float(gap_low + gap_high) / 2


def compute_reliability_bins(
    values: Tensor, predictions: Predictions, positive_index: int | None
) -> Tensor:
    """Return [3, bins]: the mean confidence, the accuracy and the count of each non-empty bin.

    The confidences are the `values` [N, J] of the class `positive_index`. If that is None, they are
    those of the predicted class or, for multi-label predictions, of every class.
    """
    selection: Tensor | tuple[slice, int] = predictions.guess
    if positive_index is not None:
        selection = slice(None), positive_index
    elif predictions.several_labels:
        selection = torch.ones_like(predictions.guess)
    confidences = values[selection].double()
    is_true = predictions.truth[selection].double()
    bin_indices = (confidences * BIN_COUNT).long().clamp(0, BIN_COUNT - 1)
    summands = confidences, is_true, torch.ones_like(confidences)
    sums = torch.stack([bin_indices.bincount(summand) for summand in summands])
    sums = sums[:, sums[2] > 0]
    return torch.cat([sums[:2] / sums[2], sums[2:]])


def compute_calibration_error(bins: Tensor) -> float:
    """Return the expected calibration error of the `bins` from `compute_reliability_bins`."""
    confidences, accuracies, counts = bins
    return float(((confidences - accuracies).abs() * counts).sum() / counts.sum())
