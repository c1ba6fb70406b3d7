"""The layers of the baselines without capsules: the CNN and the linear head."""

from typing import Any

from torch import Tensor, nn

from ..capsules import Capsules, Task, convert_to_maps, to_probabilities
from .convolution import Conv, init_glorot

POOL_SIZE = 2


class FeaturePrimary(nn.Module):
    """Maps features [B, C, H, W] to poses [B, H * W, C], without parameters."""

    def __init__(self, _: int) -> None:
        super().__init__()

    def forward(self, features: Tensor) -> Capsules:
        return Capsules(features.flatten(2).mT, grid=(features.shape[2], features.shape[3]))


class PlainPrimary(nn.Module):
    """The primary capsules' convolution with a ReLU. All channels of a position form one pose."""

    def __init__(
        self,
        channels: int,
        *,
        primary_types: int,
        primary_dim: int,
        primary_kernel: int,
        primary_stride: int,
    ) -> None:
        super().__init__()
        out_channels = primary_types * primary_dim
        self.conv = init_glorot(Conv(channels, out_channels, primary_kernel, primary_stride))

    def forward(self, features: Tensor) -> Capsules:
        return self.convert_conv_output(self.conv(features))

    def convert_conv_output(self, maps: Tensor) -> Capsules:
        """Map the output of `conv` [B, C, H, W] to poses [B, H * W, C]."""
        return Capsules(maps.relu().flatten(2).mT, grid=(maps.shape[2], maps.shape[3]))


class PooledMlp(nn.Module):
    """Max pooling and two dense layers."""

    def __init__(self, primary: Capsules, task: Task, _: Any, *, cnn_hidden: int) -> None:
        super().__init__()
        self.task = task
        self.pooling = nn.MaxPool2d(POOL_SIZE, ceil_mode=True)
        self.hidden = nn.Linear(self._pool_features(primary).shape[1], cnn_hidden)
        self.last = nn.Linear(cnn_hidden, task.classes)
        init_glorot(self.hidden)
        init_glorot(self.last)

    def _pool_features(self, primary: Capsules) -> Tensor:
        return self.pooling(convert_to_maps(primary)).flatten(1)

    def forward(self, primary: Capsules) -> Capsules:
        logits = self.last(self.hidden(self._pool_features(primary)).relu()).float()
        return convert_logits(logits, self.task)


class LinearHead(nn.Module):
    """Global average pooling and one dense layer."""

    def __init__(self, primary: Capsules, task: Task, _: Any) -> None:
        super().__init__()
        self.task = task
        self.linear = nn.Linear(convert_to_maps(primary).shape[1], task.classes)

    def forward(self, primary: Capsules) -> Capsules:
        logits = self.linear(convert_to_maps(primary).mean((2, 3))).float()
        return convert_logits(logits, self.task)


def convert_logits(logits: Tensor, task: Task) -> Capsules:
    """Return class capsules whose poses are `logits` [B, J] and whose scores are probabilities."""
    return Capsules(logits.unsqueeze(2), to_probabilities(logits, task), logits=logits)
