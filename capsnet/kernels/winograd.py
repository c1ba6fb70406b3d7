"""Winograd convolution for small filters of stride 1, on the CPU in fp32.

It uses the real points of `transform.py`. A 7×7 tile of a 3×3 filter's outputs takes 81 products
for each pair of channels, instead of 441. bf16 is too imprecise for these points, and a larger
stride saves too few products.

Legend:
    B, H, W    batch size, height and width       maps       [B, C, H, W]
    C, K       input and output channels          weight     [K, C, rows, columns]
    N          tiles in a slice of the batch      tiles      [P, N, C] or [P, N, K]
    P          transform points of a tile         filters    [P, C, K], the transformed weight
"""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .compilation import get_kernel_mode, training_clock
from .cpu import (
    bmm,
    can_use_cpu_kernels,
    compute_differentiable_gradients,
    get_compute_dtype,
    matmul,
    run_without_autocast,
    split_evenly,
)
from .transform import MAX_REAL_POINTS, Size2d, build_transform

# Estimated break-even points of the transforms. A wrong one affects the speed, never the accuracy.
MIN_CHANNELS = 32
MIN_TILE_COUNT = 16
MIN_PRODUCT_RATIO = 2.5  # the direct convolution's products over Winograd's
# Below these product counts, the kernels do not amortize the 0.5 s that it takes to load them.
MIN_TRAINING_PRODUCTS = 1 << 26
MIN_INFERENCE_PRODUCTS = 1 << 29
SLICE_TILE_COUNT = 500  # tiles that are transformed at a time, rounded up to complete images


def convolve(maps: Tensor, conv: nn.Conv2d) -> Tensor | None:
    """`conv(maps)` for `maps` `[B, C, H, W]`, or None if that is unsupported or slower here."""
    weight = conv.weight
    if not (
        get_kernel_mode() != "off"
        and can_use_cpu_kernels(maps, weight)
        and maps.dtype == get_compute_dtype(weight) == torch.float32
        and maps.ndim == 4
        and maps.shape[1] == weight.shape[1]
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and min(weight.shape[:2]) >= MIN_CHANNELS
    ):
        return None
    padding = cast(Size2d, conv.padding)
    filter_size = weight.shape[2:]
    output_size = [maps.shape[2 + a] + 2 * padding[a] - filter_size[a] + 1 for a in (0, 1)]
    if min(output_size) < 1 or max(filter_size) >= MAX_REAL_POINTS:
        return None
    max_tile_size = [MAX_REAL_POINTS - tap_count + 1 for tap_count in filter_size]
    tile_counts = [math.ceil(output_size[a] / max_tile_size[a]) for a in (0, 1)]
    tile_size = tuple(math.ceil(output_size[a] / tile_counts[a]) for a in (0, 1))
    point_count = math.prod(tile_size[a] + filter_size[a] - 1 for a in (0, 1))
    tiles_per_image = math.prod(tile_counts)
    min_products = MIN_TRAINING_PRODUCTS if torch.is_grad_enabled() else MIN_INFERENCE_PRODUCTS
    if (
        len(maps) * tiles_per_image < MIN_TILE_COUNT
        or math.prod([*output_size, *filter_size])
        < MIN_PRODUCT_RATIO * point_count * tiles_per_image
        or len(maps) * math.prod(output_size) * weight.numel() < min_products
    ):
        return None
    output: Tensor = _WinogradConvolution.apply(maps, weight, output_size, tile_size, padding)
    return output if conv.bias is None else output.add_(conv.bias[:, None, None])


class _WinogradConvolution(torch.autograd.Function):
    """The input tiles are computed one slice at a time, and recomputed in the backward pass."""

    @staticmethod
    @run_without_autocast
    def forward(
        ctx: Any,
        maps: Tensor,
        weight: Tensor,
        output_size: Size2d,
        tile_size: Size2d,
        padding: Size2d,
    ) -> Tensor:
        with training_clock.exclude_block():  # importing Numba is slow
            from .tile_loops import TileGrid, from_tiles, to_tiles

        transform = build_transform(tile_size, (weight.shape[2], weight.shape[3]), torch.float32)
        tile_counts = (
            math.ceil(output_size[0] / tile_size[0]),
            math.ceil(output_size[1] / tile_size[1]),
        )
        input_grid = TileGrid(transform.input_axis_matrices, tile_counts, tile_size, padding)
        output_grid = TileGrid(transform.output_axis_matrices, tile_counts, tile_size, (0, 0))
        batch_slices = split_evenly(len(maps), math.ceil(SLICE_TILE_COUNT / math.prod(tile_counts)))
        point_count, tap_count = transform.filter_matrix.shape
        taps = weight.permute(2, 3, 1, 0).reshape(tap_count, -1)
        filters = matmul(transform.filter_matrix, taps).view(point_count, -1, len(weight))
        ctx.save_for_backward(maps, weight, filters)
        ctx.plan = transform, input_grid, output_grid, batch_slices

        inputs = _to_nhwc(maps)
        output = _allocate_maps(len(maps), len(weight), *output_size)
        for samples in batch_slices:
            output_tiles = bmm(to_tiles(inputs[samples], input_grid), filters)
            from_tiles(output_tiles, output_grid, _to_nhwc(output)[samples])
            del output_tiles  # free it before the next slice is allocated
        return output

    @staticmethod
    @run_without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        from .tile_loops import from_tiles, to_tiles

        maps, weight, filters = ctx.saved_tensors
        transform, input_grid, output_grid, batch_slices = ctx.plan
        if torch.is_grad_enabled():
            output = F.conv2d(maps, weight, padding=input_grid.padding)
            return compute_differentiable_gradients(ctx, output, (maps, weight), grad)

        inputs, grad = _to_nhwc(maps), _to_nhwc(grad)
        grad_maps = _allocate_maps(*maps.shape) if ctx.needs_input_grad[0] else None
        grad_filters = grad_weight = None
        for samples in batch_slices:
            grad_tiles = to_tiles(grad[samples], output_grid)
            if grad_maps is not None:
                from_tiles(bmm(grad_tiles, filters.mT), input_grid, _to_nhwc(grad_maps)[samples])
            if ctx.needs_input_grad[1]:
                slice_grad = bmm(to_tiles(inputs[samples], input_grid).mT, grad_tiles)
                grad_filters = slice_grad if grad_filters is None else grad_filters.add_(slice_grad)
        if grad_filters is not None:
            grad_taps = matmul(transform.filter_matrix.T, grad_filters.flatten(1))
            grad_weight = grad_taps.view(*weight.shape[2:], -1, len(weight)).permute(3, 2, 0, 1)
        return grad_maps, grad_weight, None, None, None


def _to_nhwc(maps: Tensor) -> Tensor:
    """`[B, H, W, C]`, contiguous: a view of channels-last maps, and a copy of others."""
    return maps.permute(0, 2, 3, 1).contiguous()


def _allocate_maps(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
