"""EM routing: procedure 1 of Hinton, Sabour and Frosst, "Matrix Capsules with EM Routing" (2018).

Each output capsule is a Gaussian with a diagonal covariance, fitted to the votes.

Shapes: B images, I input capsules of size D, J output capsules of size O.

    V       votes                [B, J, I, O]
    aᵢ      activations          [B, 1, I]     of the input capsules
    R       couplings            [B, J, I]     the E-step's assignment probabilities
    R aᵢ    vote_weights         [B, J, I]
    μ, σ²   mean, variance       [B, J, O]     μ is the output pose
    βu, βa  beta_u, beta_a       [J]           learned costs
    λ       inverse_temperature                times 1 − 0.95ᵗ in iteration t
    aⱼ      sigmoid(logits)      [B, J]        the output activations
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..capsules import Capsules
from ..layers.votes import Votes, VoteShape
from . import make_iteration_range

EPSILON = 1e-12


def route_votes(
    votes: Votes, beta_u: Tensor, beta_a: Tensor, iterations: int, inverse_temperature: float
) -> Capsules:
    """Return the output capsules after `iterations` M-steps, with an E-step between each two."""
    votes = votes.exact()
    activations = votes.activations.unsqueeze(1)
    couplings = votes.zeros() + 1
    for iteration in make_iteration_range(iterations):
        # M-step
        vote_weights = couplings * activations
        weight_sum = vote_weights.sum(2, keepdim=True)
        mean = votes.weighted_sum(couplings, vote_weights) / (weight_sum + EPSILON)
        variance = votes.weighted_squares(vote_weights, mean) / (weight_sum + EPSILON) + EPSILON
        log_std = variance.log() / 2
        cost = (weight_sum * (beta_u.unsqueeze(1) + log_std)).sum(2)
        logits = inverse_temperature * (1 - 0.95**iteration) * (beta_a - cost)
        if iteration < iterations:
            # E-step: R = softmaxⱼ(log aⱼ + log N(V; μ, σ²)), without the terms that are constant.
            log_prior = (F.logsigmoid(logits) - log_std.sum(2)).unsqueeze(2)
            couplings = (log_prior + votes.distance(mean, -0.5 / variance)).softmax(1)
    return Capsules(mean, logits.sigmoid(), logits=logits)


def em_routing(
    inputs: Tensor,
    activations: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    *,
    inverse_temperature: float = 0.01,
) -> tuple[Tensor, Tensor]:
    """Route `inputs` [B, I, D] with `activations` [B, I] through `weight` [J, I, O, D].

    `beta_u` and `beta_a` are the costs [J]. Iteration t, from 1, has
    λ = `inverse_temperature` · (1 − 0.95ᵗ). Returns the poses [B, J, O] and the scores [B, J].
    """
    votes = Votes(inputs, weight, activations)
    outputs = route_votes(votes, beta_u, beta_a, iterations, inverse_temperature)
    return outputs.pose, outputs.scores


class EmRouting(nn.Module):
    """Learns the costs βu and βa."""

    def __init__(
        self, shape: VoteShape, *, routing_iterations: int, inverse_temperature: float
    ) -> None:
        super().__init__()
        self.iterations = routing_iterations
        self.inverse_temperature = inverse_temperature
        self.beta_u = nn.Parameter(torch.zeros(shape.outputs))
        self.beta_a = nn.Parameter(torch.zeros(shape.outputs))

    def forward(self, votes: Votes) -> Capsules:
        return route_votes(
            votes, self.beta_u, self.beta_a, self.iterations, self.inverse_temperature
        )
