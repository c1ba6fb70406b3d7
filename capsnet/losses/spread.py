"""The spread loss of Hinton, Sabour and Frosst (2018)."""

from torch import Tensor

from ..capsules import Capsules, Task, to_multi_hot


def spread_loss(
    scores: Tensor, labels: Tensor, margin: Tensor | float = 0.9, *, reduce: bool = True
) -> Tensor:
    """Penalize each present class whose score is not `margin` above that of each absent class.

    Args:
        scores: [B, J].
        labels: Class indices [B], or multi-hot rows [B, J].
        reduce: Return the mean over the images in place of the losses [B].
    """
    present = to_multi_hot(labels, scores.shape[1])
    violations = (margin - (scores.unsqueeze(2) - scores.unsqueeze(1))).relu().square()
    losses = (violations * (present.unsqueeze(2) & ~present.unsqueeze(1))).sum((1, 2))
    return losses.mean() if reduce else losses


def compute_spread_losses(
    classes: Capsules,
    present: Tensor,
    task: Task,
    *,
    first_margin: float,
    last_margin: float,
) -> Tensor:
    """Return the `spread_loss` [B], with a margin that grows linearly during training.

    Validation uses `last_margin`, so that the losses of different epochs are comparable.
    """
    margin = first_margin + (last_margin - first_margin) * task.progress
    return spread_loss(classes.scores, present, margin, reduce=False)
