"""The stem of DeepCaps: one padded convolution, a ReLU, and then BatchNorm."""

from torch import nn

from ..capsules import Task
from ..layers.batch_norm import BatchNorm
from ..layers.convolution import Conv, init_glorot


def build_normalized_stem(
    task: Task, *, conv_channels: int, conv_kernel: int, conv_stride: int
) -> nn.Module:
    """Return a stem whose output has mean 0 and variance 1, with Keras's BatchNorm epsilon."""
    conv = Conv(task.image_shape[0], conv_channels, conv_kernel, conv_stride, conv_kernel // 2)
    return nn.Sequential(init_glorot(conv), nn.ReLU(True), BatchNorm(conv_channels, eps=1e-3))
