"""Numba kernels from feature maps to their transformed tiles and back, in one pass through memory.

Legend:
    B, H, W, C    batch size, height, width and channels
    N             tiles in the batch
    P             transform points of a tile (see `transform.py`)

    maps          [B, H, W, C]
    tiles         [P, N, C], the layout that a batched matrix product needs

A SIMD vector holds consecutive channels. All tensors are contiguous and float32.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from .lanes import (
    LANE_COUNT,
    as_vectors,
    broadcast_float,
    load_vector,
    make_zero_vector,
    store_vector,
)
from .loops import get_aligned_address, jit, multiply_matrices, run_tasks
from .transform import Size2d

PITCH = 12  # of a scratch matrix's rows: `MAX_REAL_POINTS`, rounded up to a multiple of 4


class TileGrid(NamedTuple):
    """Where the tiles of a map are, and how each is transformed."""

    axis_matrices: tuple[Tensor, ...]  # for the rows and the columns, each `[points, positions]`
    tile_counts: Size2d
    strides: Size2d
    padding: Size2d  # the first tile starts this far outside the map


def to_tiles(maps: Tensor, grid: TileGrid) -> Tensor:
    """Cut `maps` `[B, H, W, C]` into the tiles of `grid`, and transform them to `[P, N, C]`."""
    row_matrix, column_matrix = grid.axis_matrices
    tile_count = len(maps) * grid.tile_counts[0] * grid.tile_counts[1]
    tiles = maps.new_empty(len(row_matrix) * len(column_matrix), tile_count, maps.shape[3])
    _launch_kernel(maps, tiles, grid, is_transposed=False)
    return tiles


def from_tiles(tiles: Tensor, grid: TileGrid, out: Tensor) -> None:
    """Write the transpose of `to_tiles` to `out` `[B, H, W, C]`. Overlapping `tiles` are summed."""
    _launch_kernel(out, tiles, grid, is_transposed=True)


def _launch_kernel(maps: Tensor, tiles: Tensor, grid: TileGrid, is_transposed: bool) -> None:
    assert all(t.is_contiguous() and t.dtype == torch.float32 for t in (maps, tiles))
    matrices = [(m.T if is_transposed else m).contiguous() for m in grid.axis_matrices]
    sizes = *maps.shape, *matrices[0].shape, *matrices[1].shape
    geometry = *grid.tile_counts, *grid.strides, *grid.padding
    addresses = [tensor.data_ptr() for tensor in (maps, tiles, *matrices)]
    job = np.array([*sizes, *geometry, is_transposed, *addresses], np.intp)
    run_tasks(_transform_images, _transform_in_parallel, job, len(maps), torch.get_num_threads())


@jit(parallel=True)
def _transform_in_parallel(job: Any, batch_size: int, worker_count: int) -> None:
    for worker in numba.prange(worker_count):
        first_image = batch_size * int(worker) // worker_count
        end_image = batch_size * (int(worker) + 1) // worker_count
        _transform_images(job, first_image, end_image)


@jit()
def _transform_images(job: Any, first_image: int, end_image: int) -> None:
    """Compute `left · tile · rightᵀ` for each tile of the images in this range."""
    batch_size, height, width, channels, rows_out, rows_in, columns_out, columns_in = job[:8]
    (
        tiles_y, tiles_x, stride_y, stride_x, padding_y, padding_x,
        is_transposed, maps, tiles, row_matrix, column_matrix,
    ) = job[8:]  # fmt: skip
    buffer = np.zeros((4 * PITCH * PITCH + 1) * LANE_COUNT, np.float32)
    scratch = get_aligned_address(buffer)
    area = PITCH * PITCH
    left, right = as_vectors(scratch, 0), as_vectors(scratch, area)
    tile, left_product = as_vectors(scratch, 2 * area), as_vectors(scratch, 3 * area)
    for k in range(rows_out * rows_in):
        left[k // rows_in * PITCH + k % rows_in] = broadcast_float(row_matrix, k)
    for k in range(columns_out * columns_in):
        right[k // columns_in * PITCH + k % columns_in] = broadcast_float(column_matrix, k)

    map_size = height * width * channels
    point_stride = batch_size * tiles_y * tiles_x * channels
    for tile_index in range(first_image * tiles_y * tiles_x, end_image * tiles_y * tiles_x):
        image, index_in_image = divmod(tile_index, tiles_y * tiles_x)
        y0 = index_in_image // tiles_x * stride_y - padding_y
        x0 = index_in_image % tiles_x * stride_x - padding_x
        if is_transposed and not index_in_image:  # zero the map that the tiles are added to
            for k in range(0, map_size, LANE_COUNT):
                store_vector(maps, image * map_size + k, map_size - k, make_zero_vector())
        for c in range(0, channels, LANE_COUNT):
            maps_start = image * map_size + (y0 * width + x0) * channels + c
            tiles_start = tile_index * channels + c
            count = channels - c
            for y in range(rows_in):
                for x in range(columns_in):
                    if is_transposed:
                        offset = tiles_start + (y * columns_in + x) * point_stride
                        tile[y * PITCH + x] = load_vector(tiles, offset, count)
                    elif 0 <= y0 + y < height and 0 <= x0 + x < width:
                        offset = maps_start + (y * width + x) * channels
                        tile[y * PITCH + x] = load_vector(maps, offset, count)
                    else:
                        tile[y * PITCH + x] = make_zero_vector()
            sizes = rows_out, columns_in, rows_in
            multiply_matrices(left_product, left, tile, sizes, (PITCH, PITCH, 1, PITCH, 1), False)
            sizes = rows_out, columns_out, columns_in
            multiply_matrices(tile, left_product, right, sizes, (PITCH, PITCH, 1, 1, PITCH), False)
            for y in range(rows_out):
                for x in range(columns_out):
                    value = tile[y * PITCH + x]
                    if not is_transposed:
                        offset = tiles_start + (y * columns_out + x) * point_stride
                        store_vector(tiles, offset, count, value)
                    elif 0 <= y0 + y < height and 0 <= x0 + x < width:
                        offset = maps_start + (y * width + x) * channels
                        store_vector(maps, offset, count, value + load_vector(maps, offset, count))
    buffer[0] = 0  # keeps `scratch` valid: Numba frees an array after its last use
