"""A convolutional decoder, whose parameter count is independent of the image size."""

from torch import nn

from ..capsules import Task
from ..layers.convolution import init_glorot

INITIAL_SIDE = 7


def build_conv_decoder(
    in_features: int,
    task: Task,
    *,
    decoder_channels: tuple[int, ...],
) -> nn.Module:
    """Return a decoder that maps its input to a 7×7 feature map with a dense layer.

    It then upsamples by the same factor before each convolution, up to the image size.
    """
    channels, *image_size = task.image_shape
    widths = [*decoder_channels, channels]
    decoder = nn.Sequential(
        init_glorot(nn.Linear(in_features, widths[0] * INITIAL_SIDE**2)),
        nn.Unflatten(1, (widths[0], INITIAL_SIDE, INITIAL_SIDE)),
    )
    for step in range(1, len(widths)):
        fraction = step / len(decoder_channels)
        height, width = (
            round(INITIAL_SIDE * (side / INITIAL_SIDE) ** fraction) for side in image_size
        )
        layer = init_glorot(nn.Conv2d(widths[step - 1], widths[step], 3, padding=1))
        decoder.extend([nn.ReLU(), nn.Upsample((height, width), mode="bilinear"), layer])
    return decoder.append(nn.Sigmoid())
