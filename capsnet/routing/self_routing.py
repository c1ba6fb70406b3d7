"""Self-routing: Hahn, Pyeon and Kim (2019). Each input computes its couplings from its own pose.

Shapes: B images, I input capsules of size D, J output capsules of size O.

    u    votes.inputs  [B, I, D]
    û    votes         [B, J, I, O]
    a    activations   [B, 1, I]     of the input capsules
    G    gate          [J, I, D]     learned, as is its bias g [J, I]
    c    couplings     [B, J, I]     c[j,i] = softmaxⱼ(G[j,i] · u[i] + g[j,i])
    c a  vote_weights  [B, J, I]
         pose          [B, J, O]     Σᵢ c[j,i] a[i] û[j,i] / Σᵢ c[j,i] a[i]
         scores        [B, J]        Σᵢ c[j,i] a[i] / Σᵢ a[i]
"""

import torch
from torch import Tensor, nn

from ..capsules import Capsules
from ..kernels.backends.base import tile_positions
from ..layers.votes import Votes, VoteShape

EPSILON = 1e-12


def route_votes(votes: Votes, gate: Tensor, gate_bias: Tensor) -> Capsules:
    """Return the output capsules for `votes`, `gate` [J, I, D] and `gate_bias` [J, I]."""
    activations = votes.activations.unsqueeze(1)
    gate_votes = Votes(votes.inputs, gate.unsqueeze(2))  # G · u is a vote with O = 1
    couplings = (gate_votes.agreement(votes.zeros() + 1) + gate_bias).softmax(1)
    vote_weights = couplings * activations
    weight_sum = vote_weights.sum(2, keepdim=True)
    pose = votes.weighted_sum(couplings, vote_weights) / (weight_sum + EPSILON)
    scores = (weight_sum / (activations.sum(2, keepdim=True) + EPSILON)).squeeze(2)
    return Capsules(pose, scores, logits=(scores + EPSILON).log())


def self_routing(
    inputs: Tensor, activations: Tensor, weight: Tensor, gate: Tensor, gate_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Route `inputs` [B, I, D] with `activations` [B, I] through `weight` [J, I, O, D].

    `gate` [J, I, D] and `gate_bias` [J, I] map each input to its routing logits. Returns the poses
    [B, J, O] and the scores [B, J], which sum to 1 over J.
    """
    outputs = route_votes(Votes(inputs, weight, activations), gate, gate_bias)
    return outputs.pose, outputs.scores


class SelfRouting(nn.Module):
    """Learns the gates. They are stored divided by `gate_scale`, which scales their learning rate.

    They must grow from zero to logits of several units, far more than any other weight changes.
    """

    scores_add_up_to_one = True
    needs_adam_lr = True  # `Muon` lowers the learning rate of these parameters

    def __init__(self, shape: VoteShape, *, gate_scale: float) -> None:
        super().__init__()
        self.input_count = shape.inputs
        self.scale = gate_scale
        self.gate = nn.Parameter(torch.zeros(shape.outputs, shape.input_dim, shape.types).mT)
        self.gate_bias = nn.Parameter(torch.zeros(shape.outputs, shape.types))

    def forward(self, votes: Votes) -> Capsules:
        gate = self.scale * self.gate
        gate_bias = tile_positions(self.scale * self.gate_bias, self.input_count)
        return route_votes(votes, gate, gate_bias)
