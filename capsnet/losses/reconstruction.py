"""The reconstruction loss, which is added to the classification loss if there is a decoder."""

from torch import Tensor


def reconstruction_loss(
    reconstructions: Tensor, images: Tensor, max_values: int = 0, *, reduce: bool = True
) -> Tensor:
    """Return the unweighted squared error of `reconstructions`, summed over each of the `images`.

    Args:
        max_values: For an image with more values, the loss is the mean error times `max_values`.
            0 disables this limit.
        reduce: Return the mean over the images in place of the losses [B].
    """
    errors = (reconstructions - images).square().flatten(1)
    losses = errors.mean(1) * max_values if 0 < max_values < errors.shape[1] else errors.sum(1)
    return losses.mean() if reduce else losses
