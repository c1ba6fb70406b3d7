"""Predicted labels from class scores, and reconstructions of the labeled classes.

Shapes: B images in a batch, N in a split, J classes with capsules of size O.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .network import CapsNet

SCORE_THRESHOLD = 0.5  # halfway between the margin loss's two default margins


class Predictions(NamedTuple):
    """The scores, the true labels and the predicted labels (`guess`) of N images, on the CPU."""

    scores: Tensor  # [N, J] in 0..1
    truth: Tensor  # [N, J] booleans
    guess: Tensor  # [N, J] booleans
    several_labels: bool


def predict_labels(scores: Tensor, labels_per_image: int | None = 1) -> Tensor:
    """Return the predicted labels as bool [B, J], for `scores` [B, J].

    These are the `labels_per_image` highest scores or, if that is None because the number of labels
    varies, all scores above SCORE_THRESHOLD.
    """
    if labels_per_image is None:
        return scores > SCORE_THRESHOLD
    top_indices = scores.topk(labels_per_image).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, top_indices, True)


def compute_score_differences(scores: Tensor) -> Tensor:
    """Return each of two `scores` [N, 2] minus the other, mapped from −1..1 to 0..1."""
    return (1 + scores - scores.flip(1)) / 2


def reconstruct_objects(
    net: CapsNet, capsules: Tensor, labels: Tensor, object_count: int
) -> Tensor:
    """Decode `capsules` [B, J, O] to [B, object_count, C, H, W], for multi-hot `labels` [B, J].

    Each labeled class gives one image, in ascending class order. If `object_count` is 1, the image
    is decoded from all labeled capsules together.
    """
    if object_count > 1:
        class_indices = labels.byte().argsort(dim=1, descending=True, stable=True)
        labels = class_indices[:, :object_count].flatten()
        capsules = capsules.repeat_interleave(object_count, 0)
    return net.reconstruct(capsules, labels).unflatten(0, (-1, object_count))
