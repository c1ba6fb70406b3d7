"""A stem of small convolutions, each followed by BatchNorm and a ReLU."""

import math

from torch import nn

from ..capsules import Task
from ..layers.convolution import Conv, init_glorot


def build_deep_stem(
    task: Task,
    *,
    conv_channels: int,
    conv_kernel: int,
    conv_stride: int,
    deep_strides: tuple[int, ...],
) -> nn.Module:
    """Return a first convolution, followed by a 3×3 convolution for each of `deep_strides`.

    `conv_kernel` and `conv_stride` apply to the first layer, and `conv_channels` to the last.
    """
    widths = [conv_channels]
    for stride in reversed(deep_strides):
        # Each layer multiplies the channels by its stride, which keeps the layers' costs similar.
        widths.insert(0, math.ceil(widths[0] / stride))
    stem = nn.Sequential()
    in_channels = task.image_shape[0]
    kernel = conv_kernel
    for width, stride in zip(widths, (conv_stride, *deep_strides), strict=True):
        conv = init_glorot(Conv(in_channels, width, kernel, stride, kernel // 2, bias=False))
        stem.extend([conv, nn.BatchNorm2d(width), nn.ReLU(True)])
        in_channels = width
        kernel = 3
    return stem
