"""The unpadded convolutions of Byerly, Kalganova and Dear (2021), and a stem made of them."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..capsules import Task
from ..layers.batch_norm import BatchNorm
from ..layers.convolution import Conv, store_channels_last

KERNEL_SIZE = 3
WEIGHT_STD = 0.05
NORM_EPSILON = 1e-3


class UnscaledBatchNorm(nn.Module):
    """Batch normalization of [B, C, ...] with a learned bias and no learned scale."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = BatchNorm(channels, NORM_EPSILON, affine=False)
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, values: Tensor) -> Tensor:
        normalized: Tensor = self.norm(values)
        return normalized.add_(self.bias.view(-1, *[1] * (values.ndim - 2)))


class CenterPixels(nn.Module):
    """Maps pixels from 0..1 to -1..1."""

    def forward(self, images: Tensor) -> Tensor:
        return 2 * images - 1


def build_unpadded_convolutions(in_channels: int, widths: Sequence[int]) -> nn.Sequential:
    """Return a 3×3 convolution, BatchNorm and a ReLU for each output channel count in `widths`."""
    layers = nn.Sequential()
    for channels, width in pairwise([in_channels, *widths]):
        conv = Conv(channels, width, KERNEL_SIZE, bias=False)
        nn.init.normal_(conv.weight, std=WEIGHT_STD)
        store_channels_last(conv.weight)
        layers.extend([conv, UnscaledBatchNorm(width), nn.ReLU(True)])
    return layers


def build_unpadded_stem(task: Task, *, unpadded_channels: tuple[int, ...]) -> nn.Module:
    """Return a stem that centers the pixels, and applies one layer for each channel count."""
    layers = build_unpadded_convolutions(task.image_shape[0], unpadded_channels)
    return nn.Sequential(CenterPixels(), *layers)
