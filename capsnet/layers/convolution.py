"""Plain convolution layers, and the weight initialization that Keras uses."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from ..kernels import winograd

LayerT = TypeVar("LayerT", bound=nn.Conv2d | nn.ConvTranspose2d | nn.Linear)


class Conv(nn.Conv2d):
    """`nn.Conv2d` with zero padding, and a Winograd fast path for small filters on the CPU."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.kernel_size == (1, 1) and self.stride != (1, 1) and self.padding == (0, 0):
            # On the CPU, the backward pass of a strided 1×1 convolution over few channels-last
            # channels can crash PyTorch 2.14. Subsampling first gives the same result.
            maps = maps[:, :, :: self.stride[0], :: self.stride[1]]
            return torch.conv2d(maps, self.weight, self.bias, groups=self.groups)
        outputs = winograd.convolve(maps, self)
        return super().forward(maps) if outputs is None else outputs


class ConvReLU(nn.Conv2d):
    """`nn.Conv2d` followed by a ReLU."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).relu()


def init_glorot(layer: LayerT) -> LayerT:
    """Give `layer` Glorot-uniform weights and zero biases, and return it."""
    nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    if layer.weight.ndim == 4:
        store_channels_last(layer.weight)
    return layer


def store_channels_last(weight: Tensor) -> None:
    """Make axis 1 of `weight` (input channels or capsules) the last in memory, for the fast paths.

    The shape and the values do not change. Any other layout gives the same results more slowly.
    """
    weight.data = weight.data.to(memory_format=torch.channels_last)
