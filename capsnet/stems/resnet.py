"""A residual network of basic blocks, in the form that He et al. (2016) use for CIFAR-10."""

from torch import Tensor, nn

from ..capsules import Task
from ..layers.batch_norm import BatchNorm
from ..layers.convolution import Conv, store_channels_last


class BasicBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut, which is a 1×1 convolution if the shape changes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_build_conv_and_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(True),
            *_build_conv_and_norm(out_channels, out_channels, 3, 1),
        )
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != out_channels:
            self.shortcut.extend(_build_conv_and_norm(in_channels, out_channels, 1, stride))

    def forward(self, maps: Tensor) -> Tensor:
        total: Tensor = self.residual(maps) + self.shortcut(maps)
        return total.relu_()


def build_resnet_stem(
    task: Task,
    *,
    conv_kernel: int,
    conv_stride: int,
    resnet_widths: tuple[int, ...],
    resnet_blocks: tuple[int, ...],
    resnet_strides: tuple[int, ...],
) -> nn.Module:
    """Return a first convolution with `conv_kernel` and `conv_stride`, and the stages after it.

    Stage n has `resnet_blocks[n]` blocks of `resnet_widths[n]` channels. Its first block has the
    stride `resnet_strides[n]`.
    """
    channels = resnet_widths[0]
    first_layers = _build_conv_and_norm(task.image_shape[0], channels, conv_kernel, conv_stride)
    stem = nn.Sequential(*first_layers, nn.ReLU(True))
    stages = zip(resnet_widths, resnet_blocks, resnet_strides, strict=True)
    for width, block_count, stride in stages:
        for index in range(block_count):
            stem.append(BasicBlock(channels, width, stride if index == 0 else 1))
            channels = width
    return stem


def _build_conv_and_norm(
    in_channels: int, out_channels: int, kernel: int, stride: int
) -> list[nn.Module]:
    conv = Conv(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    store_channels_last(conv.weight)
    return [conv, BatchNorm(out_channels)]
