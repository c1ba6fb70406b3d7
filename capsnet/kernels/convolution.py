"""A fused CPU kernel for `second(relu(first(images)))`, which is 95% of a CapsNet's arithmetic.

Split by row and column modulo its stride, the second convolution is a sum of stride-1 correlations,
its *phases*: a 9×9 filter of stride 2 has phases of 5×5, 5×4, 4×5 and 4×4 taps. Each is computed as
in `transform.py`, where the sum over channels becomes one matrix product for each point.

Page faults on new memory cost as much as the arithmetic, so the full feature map is never stored.
Features are computed for one phase and one slice of tiles at a time, and recomputed in the backward
pass.

Legend:
    N    tiles                                      tiles       [N, image channels, rows, columns]
    C    channels between the convolutions          patches     [positions, N, F + 1]
    K    channels after them                        filters     [C, F + 1], first weight and bias
    F    weights of one filter of the first layer   features    [positions, N, C]
    P    products (rows) of a transform             w2          [K, C, rows, columns]
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.convolution import Conv, ConvReLU
from .cpu import (
    IS_COMPUTE_BOUND,
    allocate_pooled_like,
    bmm,
    can_use_cpu_kernels,
    compute_differentiable_gradients,
    get_compute_dtype,
    has_hooks,
    matmul,
    run_without_autocast,
    split_evenly,
    to_contiguous,
)
from .tiling import TUNING, ConvolutionPlan, Phase, choose_tile_size
from .transform import CorrelationTransform, build_transform


def run_stem_and_primary(images: Tensor, stem: nn.Module, primary: Any) -> Any:
    """`primary(stem(images))`, with both convolutions in one pass where that is faster.

    Fusion requires that the class of `primary` itself defines `convert_conv_output`, and that
    `primary(x)` equals `primary.convert_conv_output(primary.conv(x))`.
    """
    if (
        can_use_cpu_kernels(images)
        and "convert_conv_output" in vars(type(primary))
        and not has_hooks(primary)
    ):
        maps = _convolve_pair(images, stem, primary.conv)
        if maps is not None:
            return primary.convert_conv_output(maps)
    return primary(stem(images))


def _convolve_pair(images: Tensor, first: nn.Module, second: nn.Conv2d) -> Tensor | None:
    """`second(first(images))`, or None if that is unsupported or slower here."""
    if not (type(first) is ConvReLU and type(second) in (Conv, nn.Conv2d)):
        return None
    if not (_is_fusable(first) and _is_fusable(second)):
        return None
    plan = ConvolutionPlan(
        (first.kernel_size[0], second.kernel_size[0]),
        (first.stride[0], second.stride[0]),
        (first.in_channels, first.out_channels, second.out_channels),
        get_compute_dtype(first.weight),
    )
    if images.dtype not in (plan.dtype, first.weight.dtype) or plan.dtype not in TUNING:
        return None
    total_stride = math.prod(plan.strides)
    rows, columns = ((n - plan.count_pixels(1)) // total_stride + 1 for n in images.shape[2:])
    tile_size = choose_tile_size(plan, len(images), (rows, columns), torch.is_grad_enabled())
    if tile_size is None:
        if len(images) * rows * columns < second.out_channels:
            return _convolve_with_swapped_operands(first(images), second)
        return None

    tiles_y, tiles_x = math.ceil(rows / tile_size[0]), math.ceil(columns / tile_size[1])
    height = plan.count_pixels(tiles_y * tile_size[0])
    width = plan.count_pixels(tiles_x * tile_size[1])
    tiles = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]))
    for axis, output_count in enumerate(tile_size, 2):
        tiles = tiles.unfold(axis, plan.count_pixels(output_count), output_count * total_stride)
    tiles = tiles.movedim(1, 3).flatten(0, 2)
    plan = plan._replace(tile_size=tile_size)
    output = _FusedConvolution.apply(tiles, first.weight, first.bias, second.weight, plan)
    output = output.view(*tile_size, len(images), tiles_y, tiles_x, -1).permute(2, 3, 0, 4, 1, 5)
    maps: Tensor = output.flatten(3, 4).flatten(1, 2)[:, :rows, :columns] + second.bias
    return maps.permute(0, 3, 1, 2)


def _convolve_with_swapped_operands(features: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv(features)`, with the weight as the image and the windows as 1×1 filters.

    PyTorch reorders the filters at every call, and here the windows are the smaller operand.
    """
    kernel_size, stride = conv.kernel_size[0], conv.stride[0]
    features = features.permute(0, 2, 3, 1).contiguous()
    windows = features.unfold(1, kernel_size, stride).unfold(2, kernel_size, stride).movedim(3, 5)
    image = conv.weight.permute(0, 2, 3, 1).reshape(1, conv.out_channels, 1, -1).permute(0, 3, 1, 2)
    output = F.conv2d(image, windows.reshape(-1, image.shape[1], 1, 1))
    return (output.reshape(*windows.shape[:3], -1) + conv.get_parameter("bias")).permute(0, 3, 1, 2)


def _is_fusable(conv: nn.Conv2d) -> bool:
    """Whether `conv` is as CapsNet builds it: square, unpadded, with a bias and without hooks."""
    return (
        not has_hooks(conv)
        and (conv.padding, conv.dilation, conv.groups) == ((0, 0), (1, 1), 1)
        and len(set(conv.kernel_size)) == len(set(conv.stride)) == 1
        and conv.bias is not None
        and can_use_cpu_kernels(conv.weight, conv.bias)
    )


class _FusedConvolution(torch.autograd.Function):
    """Tiles of pixels → outputs `[positions, N, K]`, without the second convolution's bias."""

    @staticmethod
    @run_without_autocast
    def forward(
        ctx: Any, tiles: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, plan: ConvolutionPlan
    ) -> Tensor:
        ctx.save_for_backward(tiles, w1, b1, w2)
        ctx.plan = plan
        filters = _pack_filters(w1, b1, plan)
        output = w2.new_zeros(math.prod(plan.tile_size), len(tiles), len(w2))
        for tile_slice, phase, transform in _iter_work_items(tiles, plan):
            features = _compute_features(_extract_patches(tiles[tile_slice], phase, plan), filters)
            transformed = _transform_inputs(transform, features)
            del features
            for k in split_evenly(len(w2), TUNING[plan.dtype].slice_channels):
                products = bmm(transformed, _transform_weight(transform, w2[k], phase).mT)
                output[:, tile_slice, k].add_(_apply_matrix(transform.output_matrix.T, products))
            del transformed
        return output

    @staticmethod
    @run_without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved_tensors = ctx.saved_tensors
        tiles, w1, b1, w2 = saved_tensors
        plan: ConvolutionPlan = ctx.plan
        if torch.is_grad_enabled():
            features = F.conv2d(tiles.to(w1.dtype), w1, b1, plan.strides[0]).relu()
            output = F.conv2d(features, w2, None, plan.strides[1]).flatten(2).movedim(2, 0)
            return compute_differentiable_gradients(ctx, output, saved_tensors, grad)

        filters = _pack_filters(w1, b1, plan)
        grad_tiles = torch.zeros_like(tiles) if ctx.needs_input_grad[0] else None
        grad_filters = torch.zeros_like(filters, dtype=w1.dtype)
        grad_w2 = allocate_pooled_like(w2)
        grad = to_contiguous(grad, plan.dtype)
        for tile_slice, phase, transform in _iter_work_items(tiles, plan):
            # With x the features and g = A dy: dw = Gᵀ[gᵀ (B x)] and dx = Bᵀ[g (G w)].
            g = _apply_matrix(transform.output_matrix, grad[:, tile_slice])
            patches = _extract_patches(tiles[tile_slice], phase, plan)
            patches_transposed = patches.flatten(0, 1).T.contiguous()
            for c in split_evenly(len(w1), TUNING[plan.dtype].slice_channels):
                features = _compute_features(patches, filters[c])
                dw = bmm(g.mT, _transform_inputs(transform, features))
                dw = _apply_matrix(transform.filter_matrix.T, dw)
                grad_taps = _select_taps(grad_w2[:, c], phase)
                if tile_slice.start == 0:
                    grad_taps.copy_(dw.view_as(grad_taps))
                else:
                    grad_taps.add_(dw.view_as(grad_taps))

                dx = bmm(g, _transform_weight(transform, w2[:, c], phase))
                dx = _transform_inputs(transform, dx, is_transposed=True)
                torch.ops.aten.threshold_backward(dx, features, 0, grad_input=dx)  # of the ReLU
                dx = dx.flatten(0, 1)
                grad_filters[c] += matmul(patches_transposed, dx).T
                if grad_tiles is not None:
                    _add_patches(grad_tiles[tile_slice], matmul(dx, filters[c]), phase, plan)
                del features, dw, dx  # malloc keeps a small heap mapped between steps
            del g
        return grad_tiles, grad_filters[:, :-1].view_as(w1), grad_filters[:, -1], grad_w2, None


def _iter_work_items(
    tiles: Tensor, plan: ConvolutionPlan
) -> Iterator[tuple[slice, Phase, CorrelationTransform]]:
    tile_slices = plan.split_tiles(len(tiles))
    for tile_slice, (phase, filter_size) in product(tile_slices, plan.iter_phases()):
        yield tile_slice, phase, build_transform(plan.tile_size, filter_size, plan.dtype)


def _apply_matrix(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix` `[rows, positions]` times `x` `[*positions, a, b]`, which gives `[rows, a, b]`."""
    columns = to_contiguous(x, matrix.dtype).view(matrix.shape[1], -1)
    return matmul(matrix, columns).view(-1, *x.shape[-2:])


def _transform_inputs(
    transform: CorrelationTransform, x: Tensor, is_transposed: bool = False
) -> Tensor:
    """`B x`, or `Bᵀ x` if `is_transposed`. One axis at a time takes a fifth of the products."""
    if not (IS_COMPUTE_BOUND and transform.input_axis_matrices):
        matrix = transform.input_matrix
        return _apply_matrix(matrix.T if is_transposed else matrix, x)
    row_matrix, column_matrix = transform.input_axis_matrices
    if is_transposed:
        row_matrix, column_matrix = row_matrix.T, column_matrix.T
    row_product = _apply_matrix(row_matrix, x).view(len(row_matrix), len(column_matrix), -1)
    return column_matrix.expand(len(row_matrix), -1, -1).bmm(row_product).view_as(x)


def _transform_weight(transform: CorrelationTransform, weight: Tensor, phase: Phase) -> Tensor:
    """`G w` for one phase of `weight`, `[P, K, C]`."""
    return _apply_matrix(transform.filter_matrix, _select_taps(weight, phase))


def _select_taps(weight: Tensor, phase: Phase) -> Tensor:
    """A view of one phase of `weight`, `[rows, columns, K, C]`."""
    return weight.permute(2, 3, 0, 1)[phase]


def _select_windows(tiles: Tensor, phase: Phase, plan: ConvolutionPlan) -> Tensor:
    """A view of the pixels under each of one phase's features, `[rows, columns, N, *filter]`."""
    kernel_size, stride = plan.kernel_sizes[0], plan.strides[0]
    windows = tiles.unfold(2, kernel_size, stride).unfold(3, kernel_size, stride)
    return windows.movedim((2, 3), (0, 1))[phase]


def _extract_patches(tiles: Tensor, phase: Phase, plan: ConvolutionPlan) -> Tensor:
    """The flattened windows, `[positions, N, F + 1]`. The last column is 1, for the bias."""
    windows = _select_windows(tiles.to(plan.dtype), phase, plan)
    patches = windows.new_empty(*windows.shape[:3], windows.shape[3:].numel() + 1)
    patches[..., -1] = 1
    patches[..., :-1].view_as(windows).copy_(windows)
    return patches.flatten(0, 1)


def _add_patches(tiles: Tensor, patches: Tensor, phase: Phase, plan: ConvolutionPlan) -> None:
    """The transpose of `_extract_patches`: add each value to its source pixel in `tiles`."""
    pixel_indices = torch.arange(tiles.numel(), device="cpu").view_as(tiles)
    window_indices = _select_windows(pixel_indices, phase, plan)
    tiles.put_(window_indices, patches[:, :-1].to(tiles.dtype), accumulate=True)


def _pack_filters(weight: Tensor, bias: Tensor, plan: ConvolutionPlan) -> Tensor:
    return torch.cat([weight.flatten(1), bias.unsqueeze(1)], 1).to(plan.dtype)


def _compute_features(patches: Tensor, filters: Tensor) -> Tensor:
    """The first convolution and its ReLU, `[positions, N, C]`."""
    return matmul(patches.flatten(0, 1), filters.T).relu_().unflatten(0, patches.shape[:2])
