"""The cost model of `convolution.py`: its tile size, and whether PyTorch's convolution is faster.

Legend: C channels between the two convolutions, K channels after them.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch

from .cpu import split_evenly
from .transform import Size2d, estimate_products_per_input

Phase = tuple[slice, slice]  # selects rows and columns, of both the features and the filter


class TuningParameters(NamedTuple):
    max_tile_size: int  # outputs along one side
    slice_channels: int  # few enough that their transformed weights are used while in cache
    weight_reorder_cost: int  # of one weight in PyTorch's convolution, in training


# The unit of cost is the time of one multiplication in PyTorch's convolution. The values are fitted
# to timings on an AMD EPYC; a wrong one affects the speed, never the accuracy.
TUNING = {
    torch.bfloat16: TuningParameters(8, 64, 0),
    torch.float32: TuningParameters(8, 128, 40),
    torch.float64: TuningParameters(6, 64, 0),
}
PRODUCT_COST = 1.5  # one multiplication in the fused path
WEIGHT_COST = 35  # computing one transformed weight
CALL_COST = 30_000_000  # the Python overhead for one phase of one slice
SLICE_POSITIONS = 16_384  # features of one phase in a slice of tiles: 16 MB at 256 channels


class ConvolutionPlan(NamedTuple):
    """The sizes of both convolutions, the precision to compute in, and the tile size."""

    kernel_sizes: tuple[int, int]  # of the first and the second convolution
    strides: tuple[int, int]
    channels: tuple[int, int, int]  # of the images, of the features (C) and of the outputs (K)
    dtype: torch.dtype
    tile_size: Size2d = (1, 1)  # in outputs

    def count_features(self, output_count: int) -> int:
        """The receptive field of `output_count` consecutive outputs, in features."""
        return (output_count - 1) * self.strides[1] + self.kernel_sizes[1]

    def count_pixels(self, output_count: int) -> int:
        """The receptive field of `output_count` consecutive outputs, in pixels."""
        return (self.count_features(output_count) - 1) * self.strides[0] + self.kernel_sizes[0]

    def iter_phases(self) -> Iterator[tuple[Phase, Size2d]]:
        """Yield each phase of the second convolution, with the size of that phase's filter."""
        kernel_size, stride = self.kernel_sizes[1], self.strides[1]
        taps = range(kernel_size)
        for starts in product(range(min(kernel_size, stride)), repeat=2):
            rows, columns = (slice(start, None, stride) for start in starts)
            yield (rows, columns), (len(taps[rows]), len(taps[columns]))

    def split_tiles(self, tile_count: int) -> list[slice]:
        """Split `tile_count` tiles into the slices that are processed together."""
        phase_size = [math.ceil(self.count_features(n) / self.strides[1]) for n in self.tile_size]
        return split_evenly(tile_count, math.ceil(SLICE_POSITIONS / math.prod(phase_size)))


@lru_cache(maxsize=256)
def choose_tile_size(
    plan: ConvolutionPlan, batch_size: int, output_size: Size2d, is_training: bool
) -> Size2d | None:
    """The cheapest tile for maps of `output_size`, or None if PyTorch's convolution is cheaper."""
    tuning = TUNING[plan.dtype]
    image_channels, c, k = plan.channels
    # A convolution's weight count is also its number of multiplications per position.
    first_weight_count = image_channels * plan.kernel_sizes[0] ** 2 * c
    second_weight_count = c * plan.kernel_sizes[1] ** 2 * k

    def estimate_cost(tile_size: Size2d | None) -> float:
        if tile_size is None:
            first_cost = math.prod(map(plan.count_features, output_size)) * first_weight_count
            second_cost = math.prod(output_size) * second_weight_count
            reorder_cost = tuning.weight_reorder_cost * second_weight_count if is_training else 0
            return batch_size * (first_cost + second_cost) + reorder_cost
        tiles_y = math.ceil(output_size[0] / tile_size[0])
        tiles_x = math.ceil(output_size[1] / tile_size[1])
        tile_count = batch_size * tiles_y * tiles_x
        slice_count = len(plan._replace(tile_size=tile_size).split_tiles(tile_count))
        cost = 0.0
        for _, filter_size in plan.iter_phases():
            input_count = (tile_size[0] + filter_size[0] - 1) * (tile_size[1] + filter_size[1] - 1)
            row_count = input_count * estimate_products_per_input(
                tile_size, filter_size, plan.dtype
            )
            products_per_row = input_count * c + c * k + math.prod(tile_size) * k
            products_per_tile = input_count * first_weight_count + row_count * products_per_row
            cost += PRODUCT_COST * tile_count * products_per_tile
            cost += slice_count * (WEIGHT_COST * row_count * c * k + CALL_COST)
        return cost

    heights, widths = (range(1, min(n, tuning.max_tile_size) + 1) for n in output_size)
    return min([None, *product(heights, widths)], key=estimate_cost)
