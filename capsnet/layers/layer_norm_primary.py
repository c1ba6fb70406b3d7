"""The primary capsules of Tsai et al. (2020): a convolution and a learned layer normalization."""

from torch import Tensor, nn

from ..capsules import Capsules
from .convolution import Conv, store_channels_last


class LayerNormPrimary(nn.Module):
    """Maps features [B, C, H, W] to poses [B, I, D], which share the normalization's parameters."""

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
        self.dim = primary_dim
        out_channels = primary_types * primary_dim
        self.conv = Conv(channels, out_channels, primary_kernel, primary_stride, bias=False)
        store_channels_last(self.conv.weight)
        self.norm = nn.LayerNorm(primary_dim)

    def forward(self, features: Tensor) -> Capsules:
        maps = self.conv(features)
        vectors = maps.permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, self.dim))
        return Capsules(self.norm(vectors), grid=(maps.shape[2], maps.shape[3]))
