"""Data parallelism with explicit collectives, which a CUDA graph can capture."""

from collections.abc import Iterable, Set

import torch
from torch import Tensor, distributed, nn


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with the values that they have on rank 0."""
    for tensor in tensors:
        contiguous = tensor.contiguous()
        distributed.broadcast(contiguous, 0)
        tensor.copy_(contiguous)


class GradientReducer:
    """Sums the gradients of all ranks in one all-reduce, whose size never changes.

    A parameter that no rank used keeps `grad=None`, so the optimizer skips it as on one rank. Ranks
    may differ in which gradients they have: a compiled step gives zeros where an eager one gives
    None. The gradients of `sharded` parameters stay local, for the optimizer to reduce.
    """

    def __init__(self, module: nn.Module, sharded: Set[Tensor] = frozenset()) -> None:
        self._parameters = [weight for weight in module.parameters() if weight.requires_grad]
        reduced = [weight for weight in self._parameters if weight not in sharded]
        sizes = [weight.numel() for weight in reduced]
        self._buffer = self._parameters[0].new_zeros(sum(sizes) + len(self._parameters))
        *segments, self._usage_counts = self._buffer.split([*sizes, len(self._parameters)])
        self._views: dict[Tensor, Tensor] = {
            weight: segment.as_strided(weight.shape, torch.empty_like(weight).stride())
            for weight, segment in zip(reduced, segments, strict=True)
        }
        self._flags = {False: self._buffer.new_zeros(()), True: self._buffer.new_ones(())}
        self._is_used = [True] * len(self._parameters)

    @torch.no_grad()
    def all_reduce(self) -> None:
        """Replace each unsharded parameter's gradient by its sum over all ranks."""
        gradients = [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in self._views
        ]
        if gradients:
            torch._foreach_copy_(list(self._views.values()), gradients)
        flags = [self._flags[weight.grad is not None] for weight in self._parameters]
        torch.stack(flags, out=self._usage_counts)
        distributed.all_reduce(self._buffer)
        # A capture cannot read device values, so it keeps the result of the last warm-up step.
        if not (self._buffer.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._is_used = self._usage_counts.bool().tolist()
        for weight, is_used in zip(self._parameters, self._is_used, strict=True):
            if not is_used:
                weight.grad = None
            elif weight in self._views:
                weight.grad = self._views[weight]
            elif weight.grad is None:
                weight.grad = torch.zeros_like(weight)
