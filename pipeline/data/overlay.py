"""MultiMNIST's batch transform: two images of different classes, shifted, added and clipped."""

import numpy as np
import torch
from torch import Tensor

from capsnet.capsules import to_multi_hot
from capsnet.objective import Batch
from pipeline.errors import InputError


def draw_pairs(
    rows: np.ndarray, labels: np.ndarray, max_shift: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Pair each of `rows` [N] with a random one of them that has a different label.

    Returns:
        The rows [N, 2] of each pair in ascending class order, and their (y, x) offsets [N, 2, 2]
        from 0 to `2 * max_shift` pixels.

    Raises:
        InputError: All `rows` have the same label.
    """
    if len(np.unique(labels[rows])) < 2:
        raise InputError(
            f"Overlaid pairs need two classes, but the {len(rows):,} selected image(s) have only "
            "one. Increase data.limit."
        )
    generator = np.random.RandomState(seed)  # its stream is stable across NumPy versions
    partners = rows.copy()
    while (has_same_class := labels[partners] == labels[rows]).any():
        partners[has_same_class] = generator.choice(rows, has_same_class.sum())
    pairs = np.stack([rows, partners], 1)
    pairs = np.take_along_axis(pairs, labels[pairs].argsort(1), 1)
    offsets = generator.randint(2 * max_shift + 1, size=(len(rows), 2, 2))
    return torch.from_numpy(pairs), torch.from_numpy(offsets)


def overlay_pairs(batch: Batch, offsets: Tensor, max_shift: int, class_count: int) -> Batch:
    """Merge consecutive images of `batch` [2B], pasted at `offsets` [2B, 2], into B images.

    The result is padded by `max_shift` on each side, and has multi-hot labels [B, class_count].
    """
    images = batch.images
    count, channels, height, width = images.shape
    canvas = images.new_zeros(count, height + 2 * max_shift, width + 2 * max_shift, channels)
    image_indices = torch.arange(count, device=images.device)[:, None, None]
    y = offsets[:, 0, None, None] + torch.arange(height, device=images.device)[:, None]
    x = offsets[:, 1, None, None] + torch.arange(width, device=images.device)
    canvas[image_indices, y, x] = images.permute(0, 2, 3, 1)
    objects = canvas.permute(0, 3, 1, 2).unflatten(0, (-1, 2))
    labels = to_multi_hot(batch.labels, class_count).unflatten(0, (-1, 2)).any(1)
    return Batch(objects.sum(1).clamp(max=1), labels, objects=objects)
