"""Grids of small images. Imports no plotting library, so that workers can use it."""

import io
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

OBJECT_COLORS = torch.tensor([[1.0, 0.35, 0.0], [0.0, 0.65, 1.0]])  # RGB; they sum to white
# 50 pairs in 5 columns form a square, the shape of MLflow's image charts.
MAX_IMAGE_PAIRS = 50
PAIR_COLUMN_COUNT = 5
TARGET_WIDTH = 1000  # in pixels; a grid is upscaled by the largest integer factor that fits


def _select_display_channels(images: Tensor) -> Tensor:
    """Keep the first three channels of `images` [..., C, H, W], or only the first if C < 3."""
    channel_count = 3 if images.shape[-3] >= 3 else 1
    return images[..., :channel_count, :, :]


def colorize_objects(objects: Tensor) -> Tensor:
    """Sum `objects` [B, K, C, H, W] to RGB [B, 3, H, W]. If K is 2, each has its own color."""
    objects = _select_display_channels(objects.detach().float().nan_to_num().cpu())
    if objects.shape[1] == 2:
        objects = objects * OBJECT_COLORS[:, :, None, None]
    return objects.sum(1).clamp(0, 1).expand(-1, 3, -1, -1)


def make_image_grid(images: Tensor, column_count: int) -> np.ndarray:
    """Arrange `images` [N, C, H, W] in [0, 1] on a white grid, as uint8 [height, width, 3]."""
    image_count, _, height, width = images.shape
    gap = max(2, height // 10)
    row_count = math.ceil(image_count / column_count)
    grid = torch.ones(3, row_count * (height + gap) - gap, column_count * (width + gap) - gap)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        top = row * (height + gap)
        left = column * (width + gap)
        grid[:, top : top + height, left : left + width] = _select_display_channels(image)
    return grid.mul(255).round().byte().permute(1, 2, 0).numpy()


def render_reconstruction_pairs(images: Tensor, reconstructions: Tensor) -> bytes:
    """Return a PNG of `images` [B, C, H, W], each left of its `reconstructions` [B, K, C, H, W]."""
    pairs = torch.cat([colorize_objects(images.unsqueeze(1)), colorize_objects(reconstructions)], 3)
    grid = Image.fromarray(make_image_grid(pairs[:MAX_IMAGE_PAIRS], PAIR_COLUMN_COUNT))
    scale = max(1, TARGET_WIDTH // grid.width)
    return encode_png(
        grid.resize((grid.width * scale, grid.height * scale), Image.Resampling.NEAREST)
    )


def encode_png(image: Image.Image) -> bytes:
    """Encode `image` as a PNG."""
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=3)
    return buffer.getvalue()
