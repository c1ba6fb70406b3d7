"""The `reference` backend: plain PyTorch, for every device, precision and transform.

The two quadratic sums build the votes. The two linear sums are regrouped instead:

    Σᵢ c[j,i] v[j,i] = W[j] · (c[j] ⊙ u)
    x[j] · v[j,i]    = (W[j,i]ᵀ x[j]) · u[i]

`base.py` has the legend of shapes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..cpu import (
    MIN_ONEDNN_PRODUCTS,
    can_use_cpu_kernels,
    compute_differentiable_gradients,
    get_compute_dtype,
    matmul,
    split_evenly,
)
from .base import Backend, Factor, expand_weight

MAX_SLICE_PRODUCTS = 1 << 25  # in one slice of the batch
# Bounds the temporary `[B, D, I]` of one output capsule to 4 MB, which stays in the CPU's cache.
MAX_SLICE_INPUT_VALUES = 1 << 20
MIN_SLICE_SAMPLES = 32  # takes precedence, because each slice reads the entire weight


class ReferenceBackend(Backend):
    """The sums in PyTorch operations, on the expanded weight `[J, I, O, D]`."""

    def __init__(self, inputs: Tensor, weight: Tensor, autocast: bool = True) -> None:
        super().__init__(inputs, expand_weight(weight, inputs), autocast)

    def detach(self) -> Backend:
        return ReferenceBackend(self.inputs.detach(), self.weight.detach(), self.autocast)

    def disable_autocast(self) -> Backend:
        return ReferenceBackend(self.inputs.to(self.weight.dtype), self.weight, autocast=False)

    def compute_sum(self, name: Factor, factor: Tensor, center: Tensor | None) -> Tensor:
        # Only inference on a CPU is sliced: large temporaries cause page faults there.
        if torch.is_grad_enabled() or not can_use_cpu_kernels(self.inputs, self.weight):
            return self._compute_unsliced_sum(name, factor, center)
        if center is None and self._should_loop_over_outputs(factor):
            return self._compute_sum_by_output(name, factor)
        slices = split_evenly(len(self.inputs), max(MAX_SLICE_PRODUCTS // self.weight.numel(), 1))
        if len(slices) == 1:
            return self._compute_unsliced_sum(name, factor, center)
        shape = len(self.inputs), len(self.weight), -1
        sums = []
        for samples in slices:
            factor_slice = factor.expand(shape)[samples]
            center_slice = None if center is None else center.expand(shape)[samples]
            backend = ReferenceBackend(self.inputs[samples], self.weight, self.autocast)
            sums.append(backend._compute_unsliced_sum(name, factor_slice, center_slice))
        return torch.cat(sums)

    def _should_loop_over_outputs(self, factor: Tensor) -> bool:
        """Whether one output capsule's product is in float32, and amortizes a separate call."""
        with self._select_precision():
            dtypes = {get_compute_dtype(self.weight), self.inputs.dtype, factor.dtype}
        return (
            dtypes == {torch.float32}
            and can_use_cpu_kernels(factor)
            and self.inputs.numel() * self.weight.shape[2] >= MIN_ONEDNN_PRODUCTS
        )

    def _compute_sum_by_output(self, name: Factor, factor: Tensor) -> Tensor:
        """A linear sum without gradients, with one matrix product per slice and output capsule."""
        inputs = self.inputs.mT.contiguous()  # [B, D, I]
        weight = self.weight.movedim(1, 3).flatten(2)  # [J, O, D·I]
        slice_size = max(MAX_SLICE_INPUT_VALUES // inputs[0].numel(), MIN_SLICE_SAMPLES)
        with self._select_precision():
            if name == "c" and factor.shape[2] == 1:  # one product serves all output capsules
                totals = matmul(inputs.flatten(1), weight.flatten(0, 1).T)
                return totals.unflatten(1, weight.shape[:2]) * factor
            factor = self._broadcast_factor(name, factor)
            sum_size = weight.shape[1] if name == "c" else inputs.shape[2]
            sums = inputs.new_empty(len(inputs), len(weight), sum_size)
            for samples in split_evenly(len(inputs), slice_size):
                u = inputs[samples]
                for j, w in enumerate(weight):
                    if name == "c":
                        sums[samples, j] = matmul((factor[samples, j, None] * u).flatten(1), w.T)
                    else:
                        sums[samples, j] = matmul(factor[samples, j], w).view_as(u).mul_(u).sum(1)
        return sums

    def _compute_unsliced_sum(self, name: Factor, factor: Tensor, center: Tensor | None) -> Tensor:
        if center is not None or self._votes is not None:
            votes = self.build_votes()
            terms = votes if center is None else (votes - center[:, :, None]).square()
            summed_axis, kept_axis = (2, 3) if name == "c" else (3, 2)
            return (factor.unsqueeze(kept_axis) * terms).sum(summed_axis)
        # Sum over D last: J × D short products saturate a GPU, and J long ones do not.
        with self._select_precision():
            if name == "x":
                projected = torch.einsum("bjo,jiod->bjdi", factor, self.weight)
                summands = projected * self.inputs.mT.unsqueeze(1)
            elif factor.shape[2] == 1:
                summands = torch.einsum("bid,jiod->bjdo", self.inputs, self.weight)
                summands = summands * factor.unsqueeze(3)
            else:
                weighted = factor.unsqueeze(2) * self.inputs.mT.unsqueeze(1)
                summands = torch.einsum("bjdi,jiod->bjdo", weighted, self.weight)
        return summands.to(self.weight.dtype).sum(2)


def differentiate_sum(
    ctx: Any, gradient: Tensor, create_backend: Callable[[Tensor, Tensor], Backend]
) -> Any:
    """A fused sum's backward pass under `create_graph=True`, through `create_backend(u, w)`.

    `ctx` has the factor's `name`, and has saved the first four arguments: u, w, factor and center.
    """
    # A factor may itself depend on the inputs. Views keep that path out of these gradients.
    views: Any = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
    u, w, factor, center = views
    output = create_backend(u, w).compute_sum(ctx.name, factor, center)
    return compute_differentiable_gradients(ctx, output, views, gradient)
