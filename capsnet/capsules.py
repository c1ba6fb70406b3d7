"""The capsule data types, and the operations on capsules that have no parameters.

Shapes: B images, N capsules of size D, J classes with capsules of size O. A pose is the last axis.
"""

from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-7


class Capsules(NamedTuple):
    """The input and the output of a capsule layer."""

    pose: Tensor  # [B, N, D]
    activation: Tensor | None = None  # [B, N] in 0..1. None means each pose's length.
    grid: tuple[int, int] | None = None  # rows and columns, where N is rows × columns × types
    logits: Tensor | None = None  # [B, N], if the activations are computed from logits

    @property
    def scores(self) -> Tensor:
        """The activations [B, N], or the pose lengths if there are none."""
        return length(self.pose) if self.activation is None else self.activation

    @property
    def log_odds(self) -> Tensor:
        """The logits [B, N], or the log-odds of the scores if there are none."""
        return self.scores.logit(10 * EPSILON) if self.logits is None else self.logits


class Task(NamedTuple):
    """The properties of the dataset that a network's parts depend on."""

    image_shape: tuple[int, int, int]  # channels, height, width
    classes: int
    several_labels: bool = False  # whether an image may have more or fewer than one label
    progress: Tensor | float = 1.0  # for a loss: the completed fraction of training, or 1 in eval


def squash(s: Tensor) -> Tensor:
    """Scale each vector of `s` to a length below 1, in the same direction (paper's equation 1)."""
    squared_norm = s.square().sum(-1, keepdim=True)
    return s * (squared_norm / (1 + squared_norm) * torch.rsqrt(squared_norm + EPSILON))


def exponential_squash(s: Tensor) -> Tensor:
    """Scale each vector of `s` to a length of `1 − exp(−‖s‖)`, as Efficient-CapsNet does.

    Unlike `squash`, it leaves short vectors almost unchanged.
    """
    norm = (s.square().sum(-1, keepdim=True) + 1e-20).sqrt()
    # 1 − exp(−n) = 2h / (1 + h) with h = tanh(n / 2), which stays accurate near zero.
    tanh_half = (norm / 2).tanh()
    return s * (2 * tanh_half / ((1 + tanh_half) * norm))


def layer_norm(s: Tensor) -> Tensor:
    """Normalize each vector to mean 0 and variance 1. Unlike PyTorch's, it keeps the strides."""
    s = s - s.mean(-1, keepdim=True)
    return s * torch.rsqrt(s.square().mean(-1, keepdim=True) + 1e-5)


def length(capsules: Tensor) -> Tensor:
    """Return the norm of `capsules` over the last axis. Its gradient at the zero vector is zero."""
    return torch.linalg.vector_norm(capsules, dim=-1)


def convert_to_maps(capsules: Capsules) -> Tensor:
    """Return the poses of `capsules` as maps [B, types * D, H, W]. Without a grid, H = W = 1."""
    rows, columns = capsules.grid or (1, 1)
    return capsules.pose.unflatten(1, (rows, columns, -1)).flatten(3).permute(0, 3, 1, 2)


def to_probabilities(logits: Tensor, task: Task) -> Tensor:
    """Apply a softmax to `logits` [B, J], or a sigmoid if `task` is multi-label."""
    return logits.sigmoid() if task.several_labels else logits.softmax(1)


def to_multi_hot(labels: Tensor, class_count: int) -> Tensor:
    """Return bool [B, J] for `labels`, which are class indices [B] or multi-hot rows [B, J]."""
    if labels.ndim == 2:
        return labels.bool()
    multi_hot = torch.zeros(len(labels), class_count, dtype=torch.bool, device=labels.device)
    return multi_hot.scatter(1, labels.long().unsqueeze(1), True)


def mask(capsules: Tensor, labels: Tensor | None = None) -> Tensor:
    """Zero all `capsules` [B, J, O] except those of `labels`, and flatten them to [B, J * O].

    `labels` are class indices [B] or multi-hot rows [B, J]. The default is the longest capsule.
    """
    if labels is None:
        labels = length(capsules).argmax(1)
    return (capsules * to_multi_hot(labels, capsules.shape[1]).unsqueeze(2)).flatten(1)
