"""Sums over votes with a constant offset for each input, `v[j,i] = W[j,i] u[i] + offsets[i]`.

In homogeneous coordinates that is a linear map, `[W[j,i] | offsets[i]] [u[i]; 1]`, so any backend
computes the sums without building the votes. `base.py` has the legend of shapes.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .base import Backend, Factor, expand_weight
from .selection import create_backend


class OffsetBackend(Backend):
    """Delegates to a backend in homogeneous coordinates. `inputs` and `weight` keep the size D."""

    def __init__(self, homogeneous: Backend) -> None:
        super().__init__(homogeneous.inputs[..., :-1], homogeneous.weight[..., :-1])
        self._homogeneous = homogeneous

    def compute_sum(self, name: Factor, factor: Tensor, center: Tensor | None) -> Tensor:
        return self._homogeneous.compute_sum(name, factor, center)

    def detach(self) -> Backend:
        return OffsetBackend(self._homogeneous.detach())

    def disable_autocast(self) -> Backend:
        return OffsetBackend(self._homogeneous.disable_autocast())

    def build_votes(self) -> Tensor:
        return self._homogeneous.build_votes()


def create_offset_backend(inputs: Tensor, weight: Tensor, offsets: Tensor | None) -> Backend:
    """Like `create_backend`, with `offsets` `[I, O]` added to the votes unless they are None."""
    if offsets is None:
        return create_backend(inputs, weight)
    # Both are built with I as the last axis in memory, which is how the kernels read them.
    linear = expand_weight(weight, inputs).movedim(1, 3)
    column = offsets.T[None, :, None].expand(weight.shape[0], -1, -1, -1)
    homogeneous_weight = torch.cat([linear, column], 2).movedim(3, 1)
    homogeneous_inputs = F.pad(inputs.mT, (0, 0, 0, 1), value=1).mT
    return OffsetBackend(create_backend(homogeneous_inputs, homogeneous_weight))
