"""A complete plug-in: routing by agreement, with a temperature in the softmax.

capsnet train digits plugins=[my_routing.py] model.routing=mine model.temperature=0.5
"""

from torch import Tensor

from capsnet import Votes, part, squash
from capsnet.parts import Positive, Size


@part("routing", "mine")
def mine(votes: Votes, *, routing_iterations: Size = 3, temperature: Positive = 1.0) -> Tensor:
    """Return the poses [B, J, O], for B images, I input capsules and J outputs of size O."""
    logits = votes.zeros()  # [B, J, 1]
    for _ in range(routing_iterations):
        couplings = (logits / temperature).softmax(dim=1)  # [B, J, I]
        outputs = squash(votes.weighted_sum(couplings))  # [B, J, O]
        logits = logits + votes.agreement(outputs)  # [B, J, I]
    return outputs
