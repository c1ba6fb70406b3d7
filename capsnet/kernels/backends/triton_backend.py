"""The `triton` backend: the kernels of `triton_kernels.py` as differentiable PyTorch operators.

All sums over the same votes share one pass for the gradient of the inputs, and one for that of the
weight. For that, each sum takes a *slot*: placeholders in the shapes of its term, which occupy no
memory. The sum's backward pass returns its term as their gradient, so autograd delivers all terms
to the backward pass of `create_slots`. That needs no state, so `torch.compile` can trace it.

`base.py` has the legend of shapes, and `triton_kernels.py` the packed layouts of u, w, c and x.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import triton_launch as launch
from .base import Backend, Factor
from .reference import ReferenceBackend, differentiate_sum

SLOT_COUNT = 6  # per `create_slots` call: this many for linear and this many for quadratic terms


class TritonBackend(Backend):
    """The sums on a GPU. `packed` is u and w, if `inputs` and `weight` were packed before."""

    def __init__(self, inputs: Tensor, weight: Tensor, packed: Sequence[Tensor] = ()) -> None:
        super().__init__(inputs.float(), weight)
        self._u, self._w = packed or _pack_operands(self.inputs, weight)
        self._slots: dict[int, list[list[Tensor]]] = {2: [], 3: []}  # by the length of a term

    def detach(self) -> Backend:
        packed = self._u.detach(), self._w.detach()
        return TritonBackend(self.inputs.detach(), self.weight.detach(), packed)

    def compute_sum(self, name: Factor, factor: Tensor, center: Tensor | None) -> Tensor:
        factor = self._broadcast_factor(name, factor)
        if name == "x":
            factor = self._pad_pose(factor)
        if center is not None:
            center = self._pad_pose(self._broadcast_factor("x", center))
        slot = self._take_slot(2 if center is None else 3)
        result = compute_vote_sum(self._u, self._w, factor, center, name, *slot)
        if name == "x" or self.weight.shape[2] % 4 == 0:
            return result
        padded_rows = result.unflatten(2, (self._u.shape[3], -1))
        return padded_rows[..., : self.weight.shape[2]].flatten(2)

    def _pad_pose(self, pose: Tensor) -> Tensor:
        return _pad_axis(pose.unflatten(2, (self._u.shape[3], -1)), 3).flatten(2)

    def _take_slot(self, length: int) -> list[Tensor | None]:
        """Unused placeholders for c, x and center, for a term of `length` tensors."""
        if not (torch.is_grad_enabled() and (self._u.requires_grad or self._w.requires_grad)):
            return [None] * 3
        if not self._slots[length]:
            for slot in _group_slots(create_slots(self._u, self._w)):
                self._slots[len(slot)].append(slot)
        return [*self._slots[length].pop(), None][:3]


def _pad_axis(tensor: Tensor, axis: int) -> Tensor:
    """Pad `axis` with zeros to a multiple of 4."""
    padding = -tensor.shape[axis] % 4
    if padding == 0:
        return tensor
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [0, padding])


def _pack_operands(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    u = _pad_axis(inputs.unflatten(2, (-1, weight.shape[3])), 3).unflatten(3, (-1, 4))
    w = _pad_axis(_pad_axis(weight, 2), 3).unflatten(3, (-1, 4)).unflatten(2, (-1, 4))
    return u.permute(0, 3, 1, 2, 4).contiguous(), w.permute(0, 4, 3, 1, 2, 5).contiguous()


def _create_reference(u: Tensor, w: Tensor) -> Backend:
    """The reference backend for packed operands, with their padding."""
    weight = w.permute(0, 3, 4, 2, 1, 5).flatten(4).flatten(2, 3)
    return ReferenceBackend(u.permute(0, 2, 3, 1, 4).flatten(2), weight, autocast=False)


def _get_term_shapes(u: Tensor, w: Tensor) -> list[tuple[int, int, int]]:
    """The padded shapes of c, x and center."""
    pose_shape = u.shape[0], w.shape[0], u.shape[3] * w.shape[4] * 4
    return [(u.shape[0], w.shape[0], u.shape[2]), pose_shape, pose_shape]


def _group_slots(tensors: Sequence[Any]) -> list[list[Any]]:
    """The result of `create_slots`, or its gradient, as `[c, x]` and `[c, x, center]` lists."""
    starts = range(0, len(tensors), 5)
    linear_slots = [list(tensors[n : n + 2]) for n in starts]
    quadratic_slots = [list(tensors[n + 2 : n + 5]) for n in starts]
    return linear_slots + quadratic_slots


def _allocate_slots(u: Tensor, w: Tensor) -> list[Tensor]:
    shapes = _get_term_shapes(u, w)
    return [u.new_empty_strided(shape, (0, 0, 0)) for shape in (shapes[:2] + shapes) * SLOT_COUNT]


create_slots = torch.library.custom_op("capsnet::create_slots", _allocate_slots, mutates_args=())
create_slots.register_fake(_allocate_slots)


def _save_slot_context(ctx: Any, inputs: Sequence[Tensor], output: Any) -> None:
    ctx.save_for_backward(*inputs)
    ctx.set_materialize_grads(False)


def _differentiate_slots(ctx: Any, gradients: Sequence[Tensor | None]) -> Any:
    terms = [term for term in _group_slots(gradients) if term[0] is not None]
    tensors = [tensor for term in terms for tensor in term]
    lengths = [len(term) for term in terms]
    operands = ctx.saved_tensors
    return tuple(
        compute_operand_derivative(*operands, tensors, lengths, name) if need and terms else None
        for name, need in zip("uw", ctx.needs_input_grad, strict=True)
    )


create_slots.register_autograd(_differentiate_slots, setup_context=_save_slot_context)


@torch.library.custom_op("capsnet::compute_vote_sum", mutates_args=())
def compute_vote_sum(
    u: Tensor,
    w: Tensor,
    factor: Tensor,
    center: Tensor | None,
    name: str,
    c_slot: Tensor | None,
    x_slot: Tensor | None,
    center_slot: Tensor | None,
) -> Tensor:
    """`Backend.compute_sum` on packed tensors."""
    term = (factor, None, center) if name == "c" else (None, factor, center)
    return launch.compute_factor_derivatives(u, w, term, (name == "x", name == "c", False))[0]


@compute_vote_sum.register_fake
def _allocate_vote_sum(
    u: Tensor, w: Tensor, factor: Any, center: Any, name: str, *_: Any
) -> Tensor:
    return u.new_empty(_get_term_shapes(u, w)[1 if name == "c" else 0])


def _save_sum_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.name = inputs[4]


def _differentiate_vote_sum(ctx: Any, gradient: Tensor) -> Any:
    if torch.is_grad_enabled():
        return differentiate_sum(ctx, gradient, _create_reference)
    u, w, factor, center = ctx.saved_tensors
    _, _, needs_factor, needs_center, _, *needs_slot = ctx.needs_input_grad
    term = (factor, gradient, center) if ctx.name == "c" else (gradient, factor, center)
    grad_factor = grad_center = None
    if needs_factor or needs_center:
        needs = [needs_factor and ctx.name == "c", needs_factor and ctx.name == "x", needs_center]
        results = compute_factor_derivatives(u, w, *term, needs)
        grad_factor = results[0] if needs_factor else None
        grad_center = results[-1] if needs_center else None
    grad_slots = [tensor if need else None for tensor, need in zip(term, needs_slot, strict=True)]
    return None, None, grad_factor, grad_center, None, *grad_slots


compute_vote_sum.register_autograd(_differentiate_vote_sum, setup_context=_save_sum_context)


@torch.library.custom_op("capsnet::compute_factor_derivatives", mutates_args=())
def compute_factor_derivatives(
    u: Tensor, w: Tensor, c: Tensor, x: Tensor, center: Tensor | None, needs: list[bool]
) -> list[Tensor]:
    """A term's derivatives with respect to those of c, x and center that `needs` selects."""
    return launch.compute_factor_derivatives(u, w, (c, x, center), needs)


@compute_factor_derivatives.register_fake
def _allocate_factor_derivatives(u: Tensor, w: Tensor, *arguments: Any) -> list[Tensor]:
    shapes = zip(_get_term_shapes(u, w), arguments[-1], strict=True)
    return [u.new_empty(shape) for shape, need in shapes if need]


@torch.library.custom_op("capsnet::compute_operand_derivative", mutates_args=())
def compute_operand_derivative(
    u: Tensor, w: Tensor, tensors: list[Tensor], lengths: list[int], name: str
) -> Tensor:
    """∂/∂u or ∂/∂w, by `name`, of a sum of terms. Term k is the next `lengths[k]` of `tensors`."""
    remaining = iter(tensors)
    terms = [[next(remaining) for _ in range(length)] for length in lengths]
    compute = launch.compute_input_derivative if name == "u" else launch.compute_weight_derivative
    return compute(u, w, terms)


@compute_operand_derivative.register_fake
def _allocate_operand_derivative(
    u: Tensor, w: Tensor, tensors: Any, lengths: Any, name: str
) -> Any:
    return u.new_empty(u.shape if name == "u" else w.shape)
