"""The cross-entropy loss."""

from torch import Tensor
from torch.nn import functional as F

from ..capsules import Capsules, Task


def compute_cross_entropy(classes: Capsules, present: Tensor, task: Task) -> Tensor:
    """Return the cross-entropy [B]: categorical, or binary and summed if multi-label."""
    logits = classes.log_odds
    if task.several_labels:
        return F.binary_cross_entropy_with_logits(logits, present.float(), reduction="none").sum(1)
    return F.cross_entropy(logits, present.float(), reduction="none")
