"""Muon for several CPU ranks, each of which updates one column shard of the large matrices.

For a wide matrix X with column shards Xᵣ, the Gram matrix is XXᵀ = Σᵣ XᵣXᵣᵀ, and the update is
p(XXᵀ) X. So the ranks all-reduce only the small Gram matrix. Exchanging gradient shards before
the step and weight shards after it moves as many bytes as the all-reduce that it replaces.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, distributed

from .muon import MOMENTUM, Muon, compute_newton_schulz_factor, multiply_matrices, subtract_update

MIN_SHARDED_VALUES = 2**18  # a smaller matrix costs less to update than its three exchanges do


class ShardedMuon(Muon):
    """`step` expects each rank's local gradient for the weights in `sharded`.

    `state_dict` is a collective. It returns the state of `Muon`, so any number of ranks loads it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rank = distributed.get_rank()
        self._rank_count = distributed.get_world_size()
        self._peers = [rank for rank in range(self._rank_count) if rank != self._rank]
        self.sharded = {
            weight
            for weight in self._row_counts
            if weight.requires_grad
            and weight.numel() >= MIN_SHARDED_VALUES
            and weight.is_contiguous(memory_format=torch.channels_last)
        }

    def state_dict(self) -> dict[str, Any]:
        for weight in self.param_groups[0]["params"]:
            if weight in self.sharded and self.state.get(weight):
                self._all_gather(self._split_momentum(weight))
        return super().state_dict()

    def _update_matrices(
        self, weights: list[Tensor], lr: float | Tensor, weight_decay: float
    ) -> None:
        replicated = [weight for weight in weights if weight not in self.sharded]
        if replicated:
            super()._update_matrices(replicated, lr, weight_decay)
        for weight in (weight for weight in weights if weight in self.sharded):
            gradient = self._reduce_scatter(self._split_columns(weight, cast(Tensor, weight.grad)))
            momentum = self._split_momentum(weight)[self._rank]
            momentum.lerp_(gradient, 1 - MOMENTUM)
            gradient.lerp_(momentum, MOMENTUM)  # Nesterov momentum
            gram = multiply_matrices(gradient, gradient.T)
            distributed.all_reduce(gram)
            shards = self._split_columns(weight, weight)
            update = multiply_matrices(compute_newton_schulz_factor(gram), gradient)
            decayed = shards[self._rank].mul_(1 - lr * weight_decay)
            subtract_update(decayed, update, lr, weight.numel() // len(gram))
            self._all_gather(shards)

    def _split_columns(self, weight: Tensor, values: Tensor) -> Sequence[Tensor]:
        """Return each rank's columns of `values` as a wide matrix: views, if channels-last."""
        matrix = values.movedim(1, 3).reshape(self._row_counts[weight], -1)
        wide = matrix.T if len(matrix) > len(matrix.T) else matrix
        return wide.tensor_split(self._rank_count, 1)

    def _split_momentum(self, weight: Tensor) -> Sequence[Tensor]:
        momentum = self._get_momentum(weight).contiguous(memory_format=torch.channels_last)
        self.state[weight]["momentum"] = momentum
        return self._split_columns(weight, momentum)

    def _reduce_scatter(self, shards: Sequence[Tensor]) -> Tensor:
        """Return this rank's shard summed over all ranks. Gloo's version is a full all-reduce."""
        local = shards[self._rank]
        outgoing = [shards[peer] for peer in self._peers]
        total, *others = self._exchange_tensors(outgoing, [local] * len(self._peers))
        for shard in local, *others:
            total += shard
        return total

    def _all_gather(self, shards: Sequence[Tensor]) -> None:
        remote = [shards[peer] for peer in self._peers]
        received = self._exchange_tensors([shards[self._rank].contiguous()] * len(remote), remote)
        torch._foreach_copy_(remote, received)

    def _exchange_tensors(self, outgoing: list[Tensor], templates: list[Tensor]) -> list[Tensor]:
        """Send a tensor to each peer, and receive one with the shape of its template."""
        incoming = [template.new_empty(template.shape) for template in templates]
        requests = [*map(distributed.irecv, incoming, self._peers)]
        requests += map(distributed.isend, (shard.contiguous() for shard in outgoing), self._peers)
        for request in filter(None, requests):
            request.wait()
        return incoming
