"""The stem of Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021)."""

from torch import nn

from ..capsules import Task
from ..layers.convolution import Conv, store_channels_last

LAYERS = (32, 5, 1), (64, 3, 1), (64, 3, 1), (128, 3, 2)  # channels, kernel and stride


def build_efficient_stem(task: Task) -> nn.Module:
    """Return four convolutions that map 28×28 images to 9×9 feature maps.

    The depthwise primary convolution turns those into 16 capsules.
    """
    stem = nn.Sequential()
    in_channels = task.image_shape[0]
    for channels, kernel, stride in LAYERS:
        conv = Conv(in_channels, channels, kernel, stride)
        nn.init.kaiming_normal_(conv.weight)
        nn.init.zeros_(conv.get_parameter("bias"))
        store_channels_last(conv.weight)
        stem.extend([conv, nn.ReLU(True), nn.BatchNorm2d(channels)])
        in_channels = channels
    return stem
