"""The tiles and grids of the Triton kernels, on tensors packed as `triton_kernels.py` describes.

A launch depends on the shapes alone, with no timing, so every run adds in the same order.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, knobs, next_power_of_2
from triton.language import constexpr

from ..compilation import training_clock
from . import triton_kernels as kernels

WARP_SIZE = 32
TARGET_THREAD_COUNT = 1 << 17  # a loop is split until the grid has about this many
MIN_STEP_COUNT = 4  # loop iterations in one split
MAX_SPLIT_COUNT = 65_535  # CUDA's limit on grid axis 1


def _exclude_compile_time(*, times: knobs.CompileTimes, **_: Any) -> None:
    training_clock.exclude_seconds(times.total / 1e6)  # from microseconds


knobs.compilation.listener = _exclude_compile_time


class PackedShape(NamedTuple):
    """The sizes that a kernel is compiled for, in the letters of `base.py`."""

    inputs: int  # I
    types: int  # T
    outputs: int  # J
    rows: int  # R
    p_blocks: int  # P/4
    q_blocks: int  # Q/4


class TileConfig(NamedTuple):
    """How a program divides its work. All are powers of two."""

    threads: int
    samples: int  # in each thread's registers
    inputs: int  # in each thread's registers
    input_lanes: int  # threads along I
    output_lanes: int = 1  # threads along J
    chunk_lanes: int = 1  # threads along a vote


# For Q up to 4, up to 8, and above.
FACTOR_TILES = TileConfig(256, 4, 1, 4, 2), TileConfig(256, 4, 1, 4, 2), TileConfig(256, 4, 1, 4, 2)
INPUT_TILES = TileConfig(128, 2, 2, 8), TileConfig(128, 2, 1, 16), TileConfig(128, 2, 1, 16)
WEIGHT_TILES = TileConfig(128, 2, 2, 8), TileConfig(128, 2, 1, 8), TileConfig(128, 2, 1, 8)


def compute_factor_derivatives(
    u: Tensor, w: Tensor, term: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor]:
    """The derivatives of `term` with respect to those of `(c, x, center)` that `needs` selects."""
    shape = _get_shape(u, w)
    batch_size = len(u)
    tile = _choose_factor_tile(shape, batch_size)
    sample_lanes = tile.threads // (tile.chunk_lanes * tile.input_lanes * tile.output_lanes)
    sample_groups = cdiv(batch_size, tile.samples * sample_lanes)
    program_count = sample_groups * cdiv(shape.outputs, tile.output_lanes)
    step_count = cdiv(shape.inputs, tile.inputs * tile.input_lanes)
    split_count, step_count = _split_loop(step_count, program_count * tile.threads)

    partial_shape = split_count, batch_size, shape.outputs, shape.rows * shape.p_blocks * 4
    grad_c = u.new_empty(batch_size, shape.outputs, shape.inputs) if needs[0] else None
    grad_x, grad_center = (u.new_empty(partial_shape) if need else None for need in needs[1:])
    c, x, center = _pack_term(term)
    arguments = u, w, c, x, center, grad_c, grad_x, grad_center, batch_size, step_count
    c_length = 0 if c is None else c.shape[2]
    grid = program_count, split_count
    _launch_kernel(kernels.factor_derivatives_kernel, grid, (*arguments, c_length), shape, tile)
    results = [
        _sum_partials(partials) for partials in (grad_x, grad_center) if partials is not None
    ]
    return results if grad_c is None else [grad_c, *results]


def compute_input_derivative(u: Tensor, w: Tensor, terms: Sequence[Sequence[Tensor]]) -> Tensor:
    """∂/∂u of the sum of `terms`, each of which is `(c, x)` or `(c, x, center)`."""
    shape = _get_shape(u, w)
    tile = _choose_tile(INPUT_TILES, shape, len(u), shape.inputs)
    lane_count = cdiv(shape.inputs, tile.inputs * tile.input_lanes) * tile.input_lanes
    thread_count = lane_count * shape.rows * cdiv(len(u), tile.samples)
    split_count, step_count = _split_loop(shape.outputs * shape.p_blocks, thread_count)
    partials = u.new_empty(split_count, *u.shape)
    grid = cdiv(thread_count, tile.threads), split_count
    _launch_on_terms(kernels.input_derivative_kernel, grid, u, w, terms, partials, step_count, tile)
    return _sum_partials(partials)


def compute_weight_derivative(u: Tensor, w: Tensor, terms: Sequence[Sequence[Tensor]]) -> Tensor:
    """∂/∂w of the sum of `terms`, each of which is `(c, x)` or `(c, x, center)`."""
    shape = _get_shape(u, w)
    tile = _choose_tile(WEIGHT_TILES, shape, len(u), shape.types)
    lane_count = cdiv(shape.types, tile.inputs * tile.input_lanes) * tile.input_lanes
    thread_count = lane_count * math.prod([shape.rows, shape.p_blocks, shape.outputs])
    step_count = cdiv(len(u), tile.samples) * (shape.inputs // shape.types)
    split_count, step_count = _split_loop(step_count, thread_count)
    partials = w.new_empty(split_count * shape.rows, *w.shape)
    grid = cdiv(thread_count, tile.threads), split_count
    _launch_on_terms(
        kernels.weight_derivative_kernel, grid, u, w, terms, partials, step_count, tile
    )
    return _sum_partials(partials)


def _choose_tile(
    tiles: Sequence[TileConfig], shape: PackedShape, batch_size: int, input_count: int
) -> TileConfig:
    """The tile for this Q, reduced to fit the batch, `input_count` and the registers."""
    tile = tiles[min(shape.q_blocks, len(tiles)) - 1]
    if shape.q_blocks > 4:
        tile = tile._replace(samples=1, inputs=1)
    input_lanes = _fit_size(tile.input_lanes, input_count)
    return tile._replace(
        samples=_fit_size(tile.samples, batch_size),
        inputs=_fit_size(tile.inputs, input_count // input_lanes),
        input_lanes=input_lanes,
    )


def _choose_factor_tile(shape: PackedShape, batch_size: int) -> TileConfig:
    tile = _choose_tile(FACTOR_TILES, shape, batch_size, shape.inputs)
    chunk_lanes = next_power_of_2(shape.rows * shape.p_blocks)
    input_lanes = min(tile.input_lanes, tile.threads // chunk_lanes)
    output_lanes = min(tile.output_lanes, tile.threads // chunk_lanes // input_lanes)
    return tile._replace(
        input_lanes=input_lanes, output_lanes=output_lanes, chunk_lanes=chunk_lanes
    )


def _launch_kernel(
    kernel: Any,
    grid: tuple[int, int],
    arguments: Sequence[Any],
    shape: PackedShape,
    tile: TileConfig,
) -> None:
    options = {"num_warps": tile.threads // WARP_SIZE, "num_stages": 1}
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, _wrap_fields(shape), _wrap_fields(tile), **options)


@lru_cache(typed=True)
def _wrap_fields(constants: PackedShape | TileConfig) -> Any:
    """Triton 3.6 does not treat the fields of a `tl.constexpr` tuple as `tl.constexpr`."""
    return type(constants)._make(map(constexpr, constants))


def _launch_on_terms(
    kernel: Any,
    grid: tuple[int, int],
    u: Tensor,
    w: Tensor,
    terms: Sequence[Sequence[Tensor]],
    partials: Tensor,
    step_count: int,
    tile: TileConfig,
) -> None:
    packed = tuple(_pack_term(term) for term in terms)
    c_lengths = tuple(term[0].shape[2] for term in packed)
    arguments = u, w, packed, partials, len(u), step_count, c_lengths
    _launch_kernel(kernel, grid, arguments, _get_shape(u, w), tile)


def _pack_term(term: Sequence[Any]) -> tuple[Any, ...]:
    """Make the tensors contiguous. A c that is broadcast over the inputs becomes `[B, J, 1]`."""
    c, *poses = term
    if c is not None and c.stride(2) == 0:
        c = c[:, :, :1]
    return tuple(None if tensor is None else _align_vectors(tensor) for tensor in (c, *poses))


def _align_vectors(tensor: Tensor) -> Tensor:
    """Make `tensor` contiguous and 16-byte aligned, so that every call uses the same binary."""
    tensor = tensor.contiguous()
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _get_shape(u: Tensor, w: Tensor) -> PackedShape:
    _, q_blocks, inputs, rows, _ = u.shape
    outputs, _, _, types, p_blocks, _ = w.shape
    return PackedShape(inputs, types, outputs, rows, p_blocks, q_blocks)


def _fit_size(size: int, limit: int) -> int:
    """`size`, or the largest power of two up to `limit` if that is smaller."""
    return min(size, 1 << (limit.bit_length() - 1))


def _split_loop(step_count: int, thread_count: int) -> tuple[int, int]:
    """The number of splits, and the steps in each."""
    split_count = min(max(TARGET_THREAD_COUNT // thread_count, 1), MAX_SPLIT_COUNT)
    split_steps = max(cdiv(step_count, split_count), min(MIN_STEP_COUNT, step_count))
    return cdiv(step_count, split_steps), split_steps


def _sum_partials(partials: Tensor) -> Tensor:
    return partials.sum(0) if len(partials) > 1 else partials.squeeze(0)
