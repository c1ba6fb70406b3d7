"""The stem of Sabour, Frosst and Hinton: one wide convolution."""

from torch import nn

from ..capsules import Task
from ..layers.convolution import ConvReLU, init_glorot


def build_paper_stem(
    task: Task, *, conv_channels: int, conv_kernel: int, conv_stride: int
) -> nn.Module:
    """Return one convolution with a ReLU, for the images of `task`."""
    return init_glorot(ConvReLU(task.image_shape[0], conv_channels, conv_kernel, conv_stride))
