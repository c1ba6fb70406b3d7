"""The `numba` backend: the sums on a CPU, through the kernels of `vote_loops.py`.

`base.py` has the legend of shapes, and defines a term.
"""

from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..compilation import training_clock
from ..cpu import run_without_autocast
from .base import Backend, Factor, expand_weight
from .reference import ReferenceBackend, differentiate_sum


class NumbaBackend(Backend):
    """All sums over the same votes share one pass for the gradients of the inputs and the weight.

    Each sum's backward pass only records its term. They all depend on `_token`, whose own backward
    pass therefore runs last.
    """

    def __init__(self, inputs: Tensor, weight: Tensor) -> None:
        # The kernels read I as the last axis, which is how the layers store it.
        weight = expand_weight(weight, inputs)
        inputs = inputs.mT.contiguous().float().mT
        super().__init__(inputs, weight.movedim(1, 3).contiguous().movedim(3, 1))
        # Keyed by autograd's graph task id, since a retained graph has several backward passes.
        self._terms: dict[int, list[Any]] = defaultdict(list)
        self._token = _OperandGradients.apply(self.inputs, self.weight, self._terms)

    def detach(self) -> Backend:
        return NumbaBackend(self.inputs.detach(), self.weight.detach())

    def compute_sum(self, name: Factor, factor: Tensor, center: Tensor | None) -> Tensor:
        factor = self._broadcast_factor(name, factor).contiguous()
        center = None if center is None else self._broadcast_factor("x", center).contiguous()
        tensors = self.inputs, self.weight, factor, center
        return _VoteSum.apply(*tensors, self._token, self._terms, name)


class _OperandGradients(torch.autograd.Function):
    """Returns the token. Its backward pass differentiates all recorded terms for u and w."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, terms: Any) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.terms = terms
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        terms = ctx.terms.pop(torch._C._current_graph_task_id(), None)
        if not terms:
            return None, None, None
        inputs, weight = ctx.saved_tensors
        results = _compute_derivatives({"u", "w"}, inputs, weight, terms)
        return results["u"].mT, results["w"].movedim(3, 1), None


class _VoteSum(torch.autograd.Function):
    """`Backend.compute_sum`. Its backward pass differentiates for the factor and the center."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        factor: Tensor,
        center: Tensor | None,
        token: Tensor,
        terms: Any,
        name: Factor,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, factor, center)
        ctx.terms = terms
        ctx.name = name
        if name == "c":
            return _compute_derivatives({"x"}, inputs, weight, [(factor, None, center)])["x"]
        return _compute_derivatives({"c"}, inputs, weight, [(None, factor, center)])["c"]

    @staticmethod
    @run_without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            return differentiate_sum(ctx, grad, ReferenceBackend)
        inputs, weight, factor, center = ctx.saved_tensors
        needs_factor, needs_center, needs_token = ctx.needs_input_grad[2:5]
        grad = grad.contiguous()
        term = (factor, grad, center) if ctx.name == "c" else (grad, factor, center)
        names = {ctx.name} if needs_factor else set()
        if needs_center:
            names.add("center")
        results = _compute_derivatives(names, inputs, weight, [term]) if names else {}
        if needs_token:
            ctx.terms[torch._C._current_graph_task_id()].append(term)
        return None, None, results.get(ctx.name), results.get("center"), None, None, None


def _compute_derivatives(names: set[str], inputs: Tensor, weight: Tensor, terms: Any) -> Any:
    u, w = inputs.mT.contiguous(), weight.movedim(1, 3).contiguous()
    return _import_vote_loops().compute_derivatives(names, u, w, terms)


@cache
def _import_vote_loops() -> Any:
    with training_clock.exclude_block():  # importing Numba is slow
        from .. import vote_loops
    return vote_loops
