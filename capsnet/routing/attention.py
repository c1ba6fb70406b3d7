"""Self-attention routing: Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet" (2021).

Shapes: B images, I input capsules of size D, J output capsules of size O.

    û  votes      [B, J, I, O]
    b  bias       [J, I]        learned log priors
    c  couplings  [B, J, I]     c[j,i] = softmaxⱼ(Σₖ û[j,i] · û[j,k] / √O) + b[j,i]
    v  outputs    [B, J, O]     v[j] = exponential_squash(Σᵢ c[j,i] û[j,i])
"""

import torch
from torch import Tensor, nn

from ..capsules import exponential_squash
from ..kernels.backends.base import tile_positions
from ..layers.votes import Votes, VoteShape


def route_votes(votes: Votes, bias: Tensor) -> Tensor:
    """Return the outputs [B, J, O] for `votes` and the log priors `bias` [J, I]."""
    # Σₖ û[j,i] · û[j,k] = û[j,i] · Σₖ û[j,k], so the I × I attention matrix is never built.
    vote_sum = votes.weighted_sum(votes.zeros() + 1)
    attention = votes.agreement(vote_sum / vote_sum.shape[2] ** 0.5)
    couplings = attention.softmax(1) + bias
    return exponential_squash(votes.weighted_sum(couplings))


def attention_routing(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Route `inputs` [B, I, D] through `weight` [J, I, O, D] to poses [B, J, O].

    `bias` [J, I] holds the log priors.
    """
    return route_votes(Votes(inputs, weight), bias)


class AttentionRouting(nn.Module):
    """Learns one log prior for each output capsule and input type."""

    def __init__(self, shape: VoteShape) -> None:
        super().__init__()
        self.input_count = shape.inputs
        self.bias = nn.Parameter(torch.zeros(shape.outputs, shape.types))

    def forward(self, votes: Votes) -> Tensor:
        return route_votes(votes, tile_positions(self.bias, self.input_count))
