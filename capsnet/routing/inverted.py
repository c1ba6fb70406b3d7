"""Inverted dot-product attention routing: Tsai, Srivastava, Goh and Salakhutdinov (2020).

`route_votes` is their sequential variant, in which each layer finishes before the next starts.
`layers/concurrent.py` has their concurrent variant.

Shapes: B images, I input capsules of size D, J output capsules of size O.

    v  votes      [B, J, I, O]
    r  couplings  [B, J, I]     uniform at first, then r[j,i] = softmaxⱼ(p[j] · v[j,i] / √O)
    p  pose       [B, J, O]     p[j] = LayerNorm(Σᵢ r[j,i] v[j,i])
"""

from collections.abc import Callable

from torch import Tensor, nn

from ..capsules import layer_norm
from ..layers.votes import Votes, VoteShape
from . import make_iteration_range


def update_pose(votes: Votes, pose: Tensor | None, normalize: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the poses [B, J, O] of one iteration. `pose` is the previous one's, or None."""
    logits = votes.zeros() if pose is None else votes.agreement(pose / pose.shape[2] ** 0.5)
    return normalize(votes.weighted_sum(logits.softmax(1)))


def route_votes(votes: Votes, iterations: int, normalize: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the poses [B, J, O]. `normalize` is the layer normalization over O."""
    votes = votes.exact()
    pose = update_pose(votes, None, normalize)
    for _ in make_iteration_range(iterations)[1:]:
        pose = update_pose(votes, pose, normalize)
    return pose


def inverted_attention_routing(inputs: Tensor, weight: Tensor, iterations: int = 2) -> Tensor:
    """Route `inputs` [B, I, D] through `weight` [J, I, O, D] to poses [B, J, O].

    The layer normalization has no learned scale or shift.
    """
    return route_votes(Votes(inputs, weight), iterations, layer_norm)


class InvertedRouting(nn.Module):
    """Learns the scale and the shift of the layer normalization."""

    def __init__(self, shape: VoteShape, *, routing_iterations: int) -> None:
        super().__init__()
        self.iterations = routing_iterations
        self.norm = nn.LayerNorm(shape.output_dim)

    def forward(self, votes: Votes) -> Tensor:
        return route_votes(votes, self.iterations, self.norm)
