"""Routing by agreement: procedure 1 of Sabour, Frosst and Hinton (2017).

Shapes: B images, I input capsules of size D, J output capsules of size O.

    û  votes         [B, J, I, O]
    b  logits        [B, J, I]     zero at first, then b[j,i] += û[j,i] · v[j]
    c  couplings     [B, J, I]     c = softmaxⱼ(b)
    s  total_input   [B, J, O]     s[j] = Σᵢ c[j,i] û[j,i]
    v  outputs       [B, J, O]     v = squash(s)
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..capsules import squash
from ..layers.votes import Votes, VoteShape
from . import make_iteration_range


def route_votes(
    votes: Votes,
    iterations: int,
    bias: Tensor | None,
    leak: bool,
    all_gradients: bool,
    scale: float,
) -> Tensor:
    """Return the outputs [B, J, O]. `dynamic_routing` describes the arguments."""

    def compute_outputs(votes: Votes, logits: Tensor) -> Tensor:
        couplings = _leaky_softmax(logits) if leak else logits.softmax(1)
        total_input = votes.weighted_sum(couplings)
        return squash(total_input if bias is None else total_input + bias)

    # The agreement is linear in v, so b = û · Σ v, summed over the previous iterations.
    logits = output_sum = votes.zeros()
    inner_votes = votes.exact() if all_gradients else votes.exact().detach()
    for _ in make_iteration_range(iterations)[1:]:
        output_sum = output_sum + scale * compute_outputs(inner_votes, logits)
        logits = inner_votes.agreement(output_sum if all_gradients else output_sum.detach())
    return compute_outputs(votes, logits)  # the last iteration, which always has gradients


def _leaky_softmax(logits: Tensor) -> Tensor:
    """Softmax over the J outputs and one extra logit of zero, whose coupling is dropped."""
    return F.pad(logits, (0, 0, 0, 1)).softmax(1)[:, :-1]


def dynamic_routing(
    inputs: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    bias: Tensor | None = None,
    leak: bool = False,
    all_gradients: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """Route `inputs` [B, I, D] through `weight` [J, I, O, D] to poses [B, J, O].

    `bias`, `leak` and `all_gradients` are the variants of the authors' code.

    Args:
        iterations: The number of routing iterations, at least 1.
        bias: [J, O], added before each squash.
        leak: Add an extra logit of zero to each softmax.
        all_gradients: Backpropagate through the couplings too, not only the last weighted sum.
        scale: Multiplies the agreements.
    """
    return route_votes(Votes(inputs, weight), iterations, bias, leak, all_gradients, scale)


class DynamicRouting(nn.Module):
    """`dynamic_routing` with its settings and, with `routing_bias`, a learned bias."""

    def __init__(
        self,
        shape: VoteShape,
        *,
        routing_iterations: int,
        routing_gradient: Literal["last", "all"],
        routing_bias: bool,
        routing_leak: bool,
        routing_scale: float,
    ) -> None:
        super().__init__()
        self.iterations = routing_iterations
        self.leak = routing_leak
        self.scale = routing_scale
        self.all_gradients = routing_gradient == "all"
        initial_bias = torch.zeros(shape.outputs, shape.output_dim)
        self.bias = nn.Parameter(initial_bias) if routing_bias else None

    def forward(self, votes: Votes) -> Tensor:
        return route_votes(
            votes, self.iterations, self.bias, self.leak, self.all_gradients, self.scale
        )
