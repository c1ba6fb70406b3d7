"""The residual capsule blocks of DeepCaps (Rajasegaran et al., 2019), as primary capsules.

Shapes: B images. A capsule map is [B, types * D, rows, columns], with capsules of size D.
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..capsules import Capsules, squash
from .convolution import Conv, store_channels_last
from .routing_3d import Routing3d


class SquashedConv(Conv):
    """A padded 3×3 convolution without a bias, whose output is a map of squashed capsules."""

    def __init__(self, in_channels: int, types: int, dim: int, stride: int = 1) -> None:
        super().__init__(in_channels, types * dim, 3, stride, padding=1, bias=False)
        self.dim = dim
        # Keras's Glorot-uniform for the authors' 6-D kernel, where both fans are √numel. It has 3×
        # the usual variance, without which the repeated squashes reduce the lengths to zero.
        bound = math.sqrt(3 / math.sqrt(self.weight.numel()))
        nn.init.uniform_(self.weight, -bound, bound)
        store_channels_last(self.weight)

    def forward(self, maps: Tensor) -> Tensor:
        vectors = super().forward(maps).permute(0, 2, 3, 1).unflatten(3, (-1, self.dim))
        return squash(vectors).flatten(3).permute(0, 3, 1, 2)


class ResidualBlock(nn.Module):
    """Halves the grid with one layer, and adds the outputs of two further layers and of `skip`."""

    def __init__(self, in_channels: int, types: int, dim: int, skip: nn.Module) -> None:
        super().__init__()
        self.downsample = SquashedConv(in_channels, types, dim, stride=2)
        self.branch = nn.Sequential(*(SquashedConv(types * dim, types, dim) for _ in range(2)))
        self.skip = skip

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.downsample(maps)
        outputs: Tensor = self.branch(maps) + self.skip(maps)
        return outputs


class ResidualPrimary(nn.Module):
    """Maps features [B, `channels`, H, W] to `Capsules` on the last block's grid.

    Args:
        primary_blocks: Each block's type count and capsule size.
        primary_outputs: The number of final blocks whose capsules are returned.
        primary_routing: The variant of `Routing3d` in the last block's skip connection, or "none"
            for a `SquashedConv`, as in the other blocks.
        primary_iterations: Its number of iterations.
    """

    def __init__(
        self,
        channels: int,
        *,
        primary_blocks: tuple[tuple[int, int], ...],
        primary_outputs: int,
        primary_routing: Literal["authors", "per_capsule", "none"],
        primary_iterations: int,
    ) -> None:
        super().__init__()
        self.output_count = primary_outputs
        self.dim = primary_blocks[-1][1]
        self.blocks = nn.ModuleList()
        for number, (types, dim) in enumerate(primary_blocks, 1):
            skip: nn.Module
            if number == len(primary_blocks) and primary_routing != "none":
                skip = Routing3d(types, dim, primary_iterations, primary_routing == "authors")
            else:
                skip = SquashedConv(types * dim, types, dim)
            self.blocks.append(ResidualBlock(channels, types, dim, skip))
            channels = types * dim

    def forward(self, features: Tensor) -> Capsules:
        """Raise ValueError if `features` are so small that the last grid is 1×1."""
        height, width = features.shape[2:]
        total_stride = 2 ** len(self.blocks)
        if max(height, width) <= total_stride:  # the filters would read mostly padding
            raise ValueError(
                f"the {len(self.blocks)} blocks of model.primary_blocks need feature maps larger "
                f"than {total_stride}×{total_stride}, not {height}×{width}. "
                "Enlarge the images, or remove a block"
            )
        block_outputs = []
        for block in self.blocks:
            features = block(features)
            block_outputs.append(features)
        grid = features.shape[2], features.shape[3]
        cells = [
            _fold_to_grid(block_outputs[-1 - level], grid, 2**level)
            for level in range(self.output_count)
        ]
        return Capsules(torch.cat(cells, 3).flatten(1).unflatten(1, (-1, self.dim)), grid=grid)


def _fold_to_grid(maps: Tensor, grid: tuple[int, int], factor: int) -> Tensor:
    """Map [B, C, H, W] to [B, *`grid`, `factor`² * C], padding with zeros to `factor` × `grid`.

    The capsules of a finer grid thus become further capsule types of the coarser one.
    """
    rows, columns = grid
    padding = 0, 0, 0, columns * factor - maps.shape[3], 0, rows * factor - maps.shape[2]
    values = F.pad(maps.permute(0, 2, 3, 1), padding)
    values = values.unflatten(2, (columns, factor)).unflatten(1, (rows, factor))
    return values.transpose(2, 3).flatten(3)
