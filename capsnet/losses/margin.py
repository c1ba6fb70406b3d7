"""The margin loss: equation 4 of Sabour, Frosst and Hinton (2017)."""

from torch import Tensor

from ..capsules import Capsules, Task, to_multi_hot


def margin_loss(
    lengths: Tensor,
    labels: Tensor,
    present_margin: float = 0.9,
    absent_margin: float = 0.1,
    absent_weight: float = 0.5,
    *,
    reduce: bool = True,
) -> Tensor:
    """Return the margin loss of `lengths` [B, J], summed over the classes.

    Args:
        labels: Class indices [B], or multi-hot rows [B, J].
        present_margin: m⁺, the length below which a present class is penalized.
        absent_margin: m⁻, the length above which an absent class is penalized.
        absent_weight: λ, the weight of the absent classes.
        reduce: Return the mean over the images in place of the losses [B].
    """
    present_losses = (present_margin - lengths).relu().square()
    absent_losses = absent_weight * (lengths - absent_margin).relu().square()
    losses = present_losses.where(to_multi_hot(labels, lengths.shape[1]), absent_losses).sum(1)
    return losses.mean() if reduce else losses


def compute_margin_losses(
    classes: Capsules,
    present: Tensor,
    task: Task,
    *,
    present_margin: float,
    absent_margin: float,
    absent_weight: float,
) -> Tensor:
    """Return the `margin_loss` [B] of the class scores."""
    margins = present_margin, absent_margin, absent_weight
    return margin_loss(classes.scores, present, *margins, reduce=False)
