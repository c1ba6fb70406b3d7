"""Occlusion sensitivity: mask each region of an image, and measure the drop in a class's evidence.

It uses only the network's outputs, so it works with any stem and any routing.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .network import CapsNet


@torch.no_grad()
def compute_occlusion_map(
    net: CapsNet, image: Tensor, label: int, cell_count: int, batch_size: int
) -> Tensor:
    """Return a heat map [rows, columns] with a maximum of 1, or zeros if no region matters.

    A window of 2 × 2 cells is filled with the image's median color. It moves one cell at a time and
    extends past the edges, so that four windows occlude each cell.

    Args:
        image: [C, H, W] in 0..1.
        label: The index of the class to explain.
        cell_count: The number of cells along each side, limited to one per pixel.
        batch_size: The number of occluded images in one forward pass.
    """
    row_masks = _build_window_masks(image.shape[1], cell_count).to(image.device)
    column_masks = _build_window_masks(image.shape[2], cell_count).to(image.device)
    positions = torch.cartesian_prod(torch.arange(len(row_masks)), torch.arange(len(column_masks)))
    fill_color = image.flatten(1).median(1).values[:, None, None]
    occluded_evidence = []
    for batch_positions in positions.split(batch_size):
        rows, columns = batch_positions.T
        is_occluded = row_masks[rows, None, :, None] & column_masks[columns, None, None, :]
        occluded_images = torch.where(is_occluded, fill_color, image)
        occluded_evidence.append(_compute_evidence(net, occluded_images, label))
    drops = _compute_evidence(net, image[None], label) - torch.cat(occluded_evidence)
    drops = drops.view(1, len(row_masks), len(column_masks))
    drops -= drops.quantile(0.25).clamp_min(0)  # the drop that a window causes at any position
    heat = F.avg_pool2d(drops, 2, 1)[0].clamp_min(0).cpu()
    return heat / heat.max() if heat.max() > 1e-5 else torch.zeros_like(heat)


def _build_window_masks(side: int, cell_count: int) -> Tensor:
    """Return bool [cell_count + 1, side]: the pixels that each window covers along one axis."""
    cell_count = min(cell_count, side)
    cell_indices = torch.arange(side) * cell_count // side
    offsets = torch.arange(cell_count + 1)[:, None] - cell_indices
    return (offsets == 0) | (offsets == 1)


def _compute_evidence(net: CapsNet, images: Tensor, label: int) -> Tensor:
    """Return [B]: the logit or score of `label`, minus the highest one of any competing class."""
    classes = net.compute_class_capsules(images)
    # Logits still change where the scores have saturated at 0 or 1.
    values = (classes.scores if classes.logits is None else classes.logits).float()
    if net.task.several_labels or net.classes == 1:
        return values[:, label]
    other_values = torch.cat([values[:, :label], values[:, label + 1 :]], 1)
    return values[:, label] - other_values.amax(1)
