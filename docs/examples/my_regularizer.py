"""A routing with a regularizer, which penalizes the entropy of its final couplings.

capsnet train digits --plugin my_regularizer.py model.routing=sparse model.entropy_weight=0.1
"""

from torch import Tensor

from capsnet import Votes, part, squash
from capsnet.parts import NonNegative, Positive, Size


@part("routing", "sparse")
def route_sparsely(
    votes: Votes,
    *,
    routing_iterations: Size = 3,
    routing_scale: Positive = 30.0,  # the entropy of nearly uniform couplings has no gradient
    entropy_weight: NonNegative = 0.01,
) -> Tensor:
    """Return the poses [B, J, O], for B images, I input capsules and J outputs of size O."""
    logits = votes.zeros()
    outputs = squash(votes.weighted_sum(logits.softmax(dim=1)))
    for _ in range(routing_iterations - 1):
        logits = logits + routing_scale * votes.agreement(outputs)
        outputs = squash(votes.weighted_sum(logits.softmax(dim=1)))
    if votes.is_recording:
        couplings = logits.softmax(dim=1)  # [B, J, I]
        entropy = -(couplings * logits.log_softmax(dim=1)).sum(1).mean(1)  # [B]
        votes.add_loss("entropy_loss", entropy_weight * entropy)
        votes.log_metric("max_coupling", couplings.amax(1).mean(1))
    return outputs
