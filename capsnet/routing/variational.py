"""Routing by variational Bayes: Ribeiro, Leontidis and Kollias (2020).

The output capsules are a mixture of Gaussians with diagonal covariances, fitted to the votes. The
priors are α = κ = 1, a mean of 0, Ψ = I and ν = O + 1.

Shapes: B images, I input capsules of size D, J output capsules of size O.

    v           votes           [B, J, I, O]
    a           activations     [B, 1, I]     of the input capsules
    γ           couplings       [B, J, I]     the responsibilities
    r = γ a     vote_weights    [B, J, I]
    R = Σᵢ r    weight_sum      [B, J, 1]
    α = κ, ν    kappa, nu       [B, J, 1]     posterior parameters
    m           mean            [B, J, O]     the posterior mean, which is the output pose
    Ψ⁻¹         scatter         [B, J, O]     its diagonal
    E[ln |Λ|]   log_precision   [B, J, 1]
    E[ln π]     log_mixing      [B, J, 1]
    βu, βa      beta_u, beta_a  [J]           learned offsets
"""

import math

import torch
from torch import Tensor, nn

from ..capsules import Capsules
from ..kernels.cpu import is_exporting
from ..layers.batch_norm import BatchNorm
from ..layers.votes import Votes, VoteShape
from . import make_iteration_range


def route_votes(
    votes: Votes, beta_u: Tensor, beta_a: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    """Return the poses [B, J, O] and the logits [B, J], both before batch normalization."""
    votes = votes.exact()
    activations = votes.activations.unsqueeze(1)
    couplings = votes.zeros().softmax(1)
    dim = votes.output_dim
    dim_indices = torch.arange(dim, dtype=activations.dtype, device=activations.device)
    for iteration in make_iteration_range(iterations):
        # Update the posterior of each Gaussian.
        vote_weights = couplings * activations
        weight_sum = vote_weights.sum(2, keepdim=True)
        kappa = 1 + weight_sum
        nu = dim + 1 + weight_sum
        mean = votes.weighted_sum(couplings, vote_weights) / kappa
        # The paper's 1 + Σ r (v − μ)² + R μ² / κ, without the sample mean μ, which needs R > 0.
        scatter = 1 + votes.weighted_squares(vote_weights, mean) + mean.square()
        log_precision = (math.log(2) + digamma((nu - dim_indices) / 2) - scatter.log()).sum(2, True)
        log_mixing = digamma(kappa) - digamma(kappa.sum(1, keepdim=True))
        if iteration < iterations:
            # Update the responsibilities.
            log_prior = log_mixing + log_precision / 2 - dim / (2 * kappa)
            couplings = (log_prior + votes.distance(mean, -nu / (2 * scatter))).softmax(1)
    entropy = (dim * math.log(2 * math.pi * math.e) - log_precision) / 2
    return mean, beta_a - beta_u - (log_mixing.exp() * entropy).squeeze(2)


def digamma(x: Tensor) -> Tensor:
    """Return ψ(x) for x ≥ 1.

    ONNX has no such operator, so an export uses ψ(x) = ψ(x + 20) − Σₖ 1 / (x + k), for k < 20, and
    the asymptotic series of ψ(x + 20). Its error is below 1e-7.
    """
    if not is_exporting():
        return x.digamma()
    shifted = x + 20
    denominators = x.unsqueeze(-1) + torch.arange(20.0, device=x.device)
    return shifted.log() - (0.5 + 1 / 12 / shifted) / shifted - denominators.reciprocal().sum(-1)


def variational_routing(
    inputs: Tensor,
    activations: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
) -> tuple[Tensor, Tensor]:
    """Route `inputs` [B, I, D] with `activations` [B, I] through `weight` [J, I, O, D].

    `beta_u` and `beta_a` are the offsets [J]. Returns the poses [B, J, O] and the scores [B, J],
    before the layer's batch normalization and sigmoid.
    """
    return route_votes(Votes(inputs, weight, activations), beta_u, beta_a, iterations)


class VariationalRouting(nn.Module):
    """Learns the offsets βu and βa, and batch-normalizes the poses and the logits."""

    def __init__(self, shape: VoteShape, *, routing_iterations: int) -> None:
        super().__init__()
        self.iterations = routing_iterations
        self.beta_u = nn.Parameter(torch.zeros(shape.outputs))
        self.beta_a = nn.Parameter(torch.zeros(shape.outputs))
        self.pose_norm = BatchNorm(shape.outputs, affine=False)
        self.score_norm = BatchNorm(shape.outputs, affine=False)

    def forward(self, votes: Votes) -> Capsules:
        pose, logits = route_votes(votes, self.beta_u, self.beta_a, self.iterations)
        logits = self.score_norm(logits)
        return Capsules(self.pose_norm(pose), logits.sigmoid(), logits=logits)
