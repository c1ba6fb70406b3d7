"""The decoder of DeepCaps, whose input is a class capsule's pose without its class index.

Shapes: B images [C, H, W], J classes with capsules of size O.
"""

import math

from torch import Tensor, nn

from ..capsules import Task
from ..layers.batch_norm import BatchNorm
from ..layers.convolution import init_glorot

INITIAL_CHANNELS = 16


class ClassIndependentDecoder(nn.Module):
    """Maps masked capsules [B, J * O] to images [B, C, H, W], with the same weights for each class.

    It decodes the sum of the capsules that the mask keeps. A dense layer gives a feature map, and
    3×3 transposed convolutions to each of `decoder_channels`, and then to C, follow. All but the
    first and the last double the size. The output is clamped to 0..1.
    """

    def __init__(self, in_features: int, task: Task, *, decoder_channels: tuple[int, ...]) -> None:
        super().__init__()
        self.class_count = task.classes
        out_channels, height, width = task.image_shape
        strides = 1, *[2] * (len(decoder_channels) - 1), 1
        convs: list[nn.Module] = []
        # From the image to the initial feature map, since each size follows from the next one.
        for in_channels, stride in zip(
            reversed((INITIAL_CHANNELS, *decoder_channels)), strides, strict=True
        ):
            output_padding = (height - 1) % stride, (width - 1) % stride
            conv = nn.ConvTranspose2d(in_channels, out_channels, 3, stride, 1, output_padding)
            convs.insert(0, init_glorot(conv))
            out_channels = in_channels
            height, width = math.ceil(height / stride), math.ceil(width / stride)
        initial_shape = INITIAL_CHANNELS, height, width
        self.layers = nn.Sequential(
            init_glorot(nn.Linear(in_features // task.classes, math.prod(initial_shape))),
            nn.ReLU(),
            nn.Unflatten(1, initial_shape),
            BatchNorm(INITIAL_CHANNELS, eps=1e-3),
            *convs,
            nn.Hardtanh(0, 1),
        )

    def forward(self, masked_capsules: Tensor) -> Tensor:
        images: Tensor = self.layers(masked_capsules.unflatten(1, (self.class_count, -1)).sum(1))
        return images
