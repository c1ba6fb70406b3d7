"""The interface of a routing backend, and the weight formats that it receives.

Legend:
    B, b    sample                      inputs, u    [B, I, D]
    I, i    input capsule               weight, w    [J, T, P, Q], or expanded to [J, I, O, D]
    J, j    output capsule              votes, v     [B, J, I, O]
    D, d    element of an input pose    c            [B, J, I]
    O, o    element of a vote           x, center    [B, J, O]
    T       input types with their own weight matrix, which is P × Q
    R       rows of a pose

With `t[b,j,i,o]` a vote's value or its squared distance from `center[b,j,o]`, a *term* is

    F = Σ c[b,j,i] · x[b,j,o] · t[b,j,i,o].

The sum over the inputs is ∂F/∂x, and the sum over a pose is ∂F/∂c. With and without a center, those
are the four sums of `Votes`. In the backward pass of each, the incoming gradient replaces the
missing factor, and the gradients are F's other derivatives.

A weight is `[J, T, P, Q]`. Input i has the matrix of type `i % T`, which multiplies each of the
R = D / Q rows of its pose, so O = R · P. R is 1 except for matrix poses.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

Factor = Literal["c", "x"]


class Backend(ABC):
    """The sums over the votes of `inputs` `[B, I, D]` and `weight`, with their gradients.

    With `autocast`, the products follow the caller's autocast state.
    """

    def __init__(self, inputs: Tensor, weight: Tensor, autocast: bool = False) -> None:
        self.inputs = inputs
        self.weight = weight
        self.autocast = autocast
        self._votes: Tensor | None = None

    @abstractmethod
    def compute_sum(self, name: Factor, factor: Tensor, center: Tensor | None) -> Tensor:
        """Differentiate a term with respect to the factor that is not passed.

        Args:
            name: Which factor `factor` is.
            factor: c, which broadcasts to `[B, J, I]`, or x, which broadcasts to `[B, J, O]`.
            center: `[B, J, O]` for a quadratic term, or None for a linear one.

        Returns:
            ∂F/∂x `[B, J, O]` if `name` is `c`, and ∂F/∂c `[B, J, I]` if it is `x`.
        """

    @abstractmethod
    def detach(self) -> "Backend":
        """A backend for the same sums, without gradients for `inputs` and `weight`."""

    def disable_autocast(self) -> "Backend":
        """A backend for the same sums in the weight's dtype. A fused backend always uses that."""
        return self

    def build_votes(self) -> Tensor:
        """The votes `[B, J, I, O]`, cached unless the cached ones lack a required gradient."""
        has_trainable_operand = self.inputs.requires_grad or self.weight.requires_grad
        needs_grad = has_trainable_operand and torch.is_grad_enabled()
        if self._votes is None or (needs_grad and not self._votes.requires_grad):
            weight = expand_weight(self.weight, self.inputs)
            with self._select_precision():
                votes = torch.einsum("jiod,bid->bjio", weight, self.inputs)
            self._votes = votes.to(weight.dtype)
        return self._votes

    def _select_precision(self) -> AbstractContextManager[Any]:
        device = "cuda" if self.weight.is_cuda else "cpu"
        return nullcontext() if self.autocast else torch.autocast(device, enabled=False)

    def _broadcast_factor(self, name: Factor, factor: Tensor) -> Tensor:
        """`factor` in float32 and its full shape. Kernels check neither shapes nor devices."""
        if factor.device != self.weight.device:
            raise ValueError(
                f"a tensor passed to Votes is on {factor.device}, but the weight is on "
                f"{self.weight.device}. Create it on the device of votes.inputs."
            )
        size = self.inputs.shape[1] if name == "c" else get_output_dim(self.weight, self.inputs)
        return factor.float().expand(len(self.inputs), len(self.weight), size)


def get_output_dim(weight: Tensor, inputs: Tensor) -> int:
    """O, the size of a vote of `weight` `[J, T, P, Q]` and `inputs` `[B, I, D]`."""
    return inputs.shape[2] // weight.shape[3] * weight.shape[2]


def count_products(weight: Tensor, inputs: Tensor) -> int:
    """B · J · I · O · D: the products in the votes of `inputs` and the expanded `weight`."""
    return inputs.numel() * len(weight) * get_output_dim(weight, inputs)


def expand_weight(weight: Tensor, inputs: Tensor) -> Tensor:
    """Expand `weight` `[J, T, P, Q]` to `[J, I, O, D]`, for `inputs` `[B, I, D]`."""
    if weight.shape[3] != inputs.shape[2]:  # block-diagonal, with one block for each row of a pose
        row_count = inputs.shape[2] // weight.shape[3]
        eye = torch.eye(row_count, dtype=weight.dtype, device=weight.device)
        blocks = eye[:, None, :, None, None] * weight.movedim(1, 3)[:, None, :, None]
        weight = blocks.flatten(3, 4).flatten(1, 2).movedim(3, 1)
    return tile_positions(weight, inputs.shape[1])


def tile_positions(weight: Tensor, input_count: int) -> Tensor:
    """Repeat `weight` `[J, T, ...]`, which a grid's positions share, to `[J, input_count, ...]`."""
    if weight.shape[1] == input_count:
        return weight
    return weight.movedim(1, -1).tile(input_count // weight.shape[1]).movedim(-1, 1)
