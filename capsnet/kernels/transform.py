"""Fast correlation (Winograd's and the DFT's) in the form `y = Aᵀ[(G w) ⊙ (B x)]`.

Legend:
    x, w, y    the n inputs, r filter taps and m outputs of one axis, with n = m + r - 1
    B, G, A    the transforms of x, w and y, with one row for each elementwise product

**One axis.** For any vector z, `z·y = Σ z[i] w[k] x[i+k] = x·(z*w)`, where z*w is the product of
two polynomials. Its n coefficients follow from its values at n points:
`z*w = V⁻¹[(A z) ⊙ (G w)]`, where the rows of A, G and V evaluate polynomials with m, r and n
coefficients at those points. That holds for every z, so the formula above is true with `B = V⁻ᵀ`,
at n products instead of m·r.

**Two axes.** The points form a grid, and each matrix is the Kronecker product of the two axes'.

**Real points** (Toom-Cook) cost one product each, but V's condition number grows exponentially with
n, so they are used only for small tiles, and never in bf16. Written as (cos θ, sin θ), for
polynomials `Σ c[k] cosᵏθ sinᵈ⁻ᵏθ`, they are evenly spaced and include 0 and infinity.

**Roots of unity** (the DFT) keep V orthogonal at any size. With real data, conjugate points
give conjugate terms, so a pair adds up to 2 Re(a·g·b), and that takes three real products:
`Re(a·g·b) = 4/3 Σ Re(ωa) Re(ωg) Re(ωb)` over the cube roots ω of 1. (Expand each Re(u) as
(u + ū)/2: every term but a·g·b and its conjugate keeps a factor ω or ω², and sums to zero.)

For 6×6 outputs of a 5×5 filter, that is 100 or 148 products instead of 900.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

Size2d = tuple[int, int]  # rows, columns

MAX_REAL_POINTS = 10  # on one axis. The relative error in fp32 is 3e-5, and 8e-5 with 11.


class CorrelationTransform(NamedTuple):
    """Each matrix is `[products, positions]`, with the positions in row-major order."""

    input_matrix: Tensor  # B
    filter_matrix: Tensor  # G
    output_matrix: Tensor  # A
    input_axis_matrices: tuple[Tensor, ...] = ()  # B's Kronecker factors, with real points only
    output_axis_matrices: tuple[Tensor, ...] = ()  # A's


def _uses_real_points(tile_size: Size2d, filter_size: Size2d, dtype: torch.dtype) -> bool:
    point_count = max(m + r - 1 for m, r in zip(tile_size, filter_size, strict=True))
    return dtype != torch.bfloat16 and point_count <= MAX_REAL_POINTS


def estimate_products_per_input(
    tile_size: Size2d, filter_size: Size2d, dtype: torch.dtype
) -> float:
    """The approximate rows per input position of `build_transform` for the same arguments."""
    return 1 if _uses_real_points(tile_size, filter_size, dtype) else 1.5


@cache
def build_transform(
    tile_size: Size2d, filter_size: Size2d, dtype: torch.dtype
) -> CorrelationTransform:
    """The matrices, in `dtype`, for `tile_size` outputs of a filter with `filter_size` taps."""
    is_real = _uses_real_points(tile_size, filter_size, dtype)
    with torch.device("cpu"):
        rows = _build_axis_transform(tile_size[0], filter_size[0], is_real)
        columns = _build_axis_transform(tile_size[1], filter_size[1], is_real)
        b, g, a = map(torch.kron, rows[:3], columns[:3])
        if not is_real:
            grid_size = len(rows.input_matrix), len(columns.input_matrix)
            b = _to_real_rows(b, grid_size, pair_scale=8 / 3)
            g = _to_real_rows(g, grid_size)
            a = _to_real_rows(a, grid_size)
        axes = (rows, columns) if is_real else ()
        return CorrelationTransform(
            _round_preserving_row_sums(b, dtype),
            g.to(dtype),
            a.to(dtype),
            tuple(axis.input_matrix.to(dtype) for axis in axes),
            tuple(axis.output_matrix.to(dtype) for axis in axes),
        )


def _build_axis_transform(output_count: int, tap_count: int, is_real: bool) -> CorrelationTransform:
    point_count = output_count + tap_count - 1
    angle = torch.arange(point_count, dtype=torch.float64).unsqueeze(1) * math.pi / point_count

    def build_vandermonde(coefficient_count: int) -> Tensor:
        k = torch.arange(coefficient_count)
        return angle.cos() ** k * angle.sin() ** k.flip(0) if is_real else (2j * angle * k).exp()

    return CorrelationTransform(
        build_vandermonde(point_count).inverse().T.contiguous(),
        build_vandermonde(tap_count),
        build_vandermonde(output_count),
    )


def _to_real_rows(matrix: Tensor, grid_size: Size2d, pair_scale: float = 1) -> Tensor:
    """One row for each real point of the grid, and three for each conjugate pair."""
    point = torch.arange(len(matrix))
    conjugate = point.view(grid_size).flip(0, 1).roll((1, 1), (0, 1)).flatten()
    pairs = pair_scale * matrix[point < conjugate]
    omega = complex(-1, math.sqrt(3)) / 2
    return torch.cat([matrix[point == conjugate], pairs, omega * pairs, omega**2 * pairs]).real


def _round_preserving_row_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Carry each rounding error along its row, so that the inputs' mean biases no product."""
    columns = []
    carry = torch.zeros_like(matrix[:, 0])
    for column in matrix.T:
        columns.append((column + carry).to(dtype))
        carry += column - columns[-1]
    return torch.stack(columns, 1)
