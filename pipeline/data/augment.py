"""Batched random affine warps, shifts and erasing, and per-image crops and colour jitter.

Coordinates are normalized to -1..1 along each side. Only shift, rotation, scale and flip consume
random numbers while they are disabled, so the other settings then leave a seed's draws intact.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from pipeline.config.schema import Augment

NORMAL_STD = 1 / 3  # of `distribution=normal`, as a fraction of a setting's largest value
BACKGROUND_TOLERANCE = 0.5 / 255  # a pixel this close to the background's value is background


def draw_fractions(shape: tuple[int, ...], augment: Augment, generator: torch.Generator) -> Tensor:
    """Return values in -1..1 from `augment.distribution`, which is symmetric about 0."""
    fractions = torch.rand(shape, generator=generator) * 2 - 1
    if augment.distribution == "uniform":
        return fractions
    return (fractions.erfinv() * (math.sqrt(2) * NORMAL_STD)).clamp(-1, 1)


def draw_warps(
    count: int, augment: Augment, size: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """Return [count, 2, 3] affine maps from output to input coordinates.

    `size` is the images' height and width.
    """
    height, width = size
    aspect_ratio = width / height
    angle, zoom, x, y, flip = draw_fractions((5, count), augment, generator)
    if augment.rotate and augment.rotate_probability < 1:
        angle = angle * (torch.rand(count, generator=generator) < augment.rotate_probability)
    angle = angle * math.radians(augment.rotate)
    scale = 1 + zoom * augment.scale
    cos, sin = angle.cos() / scale, angle.sin() / scale
    flip_sign = torch.where(flip < 0, -1, 1) if augment.flip else 1

    def compute_shift(fraction: Tensor, side_length: int) -> Tensor:
        if not augment.whole_pixels:
            return fraction * (2 * augment.shift)
        max_pixels = round(augment.shift * side_length)
        pixels = (fraction * (max_pixels + 0.5)).round().clamp(-max_pixels, max_pixels)
        return pixels * (2 / side_length)

    x_row = [cos * flip_sign, -sin / aspect_ratio, compute_shift(x, width)]
    y_row = [sin * aspect_ratio * flip_sign, cos, compute_shift(y, height)]
    warps = torch.stack(x_row + y_row, 1).view(count, 2, 3)
    if augment.shear or augment.stretch:
        shear, stretch = draw_fractions((2, count, 1), augment, generator)
        warps[..., 1] += warps[..., 0] * (shear * math.radians(augment.shear)).tan() / aspect_ratio
        warps[..., 0] /= 1 + stretch * augment.stretch
    if augment.squeeze:
        warps[..., 0] /= 1 - draw_fractions((count, 1), augment, generator).abs() * augment.squeeze
    return warps


def warp_images(images: Tensor, warps: Tensor) -> Tensor:
    """Apply `warps` [B, 2, 3] to `images` [B, C, H, W], padding with the border pixels."""
    grid = F.affine_grid(warps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def shift_within_margins(images: Tensor, fractions: Tensor) -> Tensor:
    """Shift `images` [B, C, H, W] by whole pixels, so that only background leaves the frame.

    `fractions` [B, 2] in -1..1 are the y and x shifts, relative to the margin in their direction.
    A margin consists of the rows or columns that have only the value of the top left pixel.
    """
    is_foreground = (images - images[..., :1, :1]).abs() > BACKGROUND_TOLERANCE
    for axis, other_axis, fraction in (2, 3, fractions[:, 0]), (3, 2, fractions[:, 1]):
        is_occupied = is_foreground.any((1, other_axis)).byte()  # [B, H] or [B, W]
        margin = torch.where(fraction < 0, is_occupied.argmax(1), is_occupied.flip(1).argmax(1))
        shift = (fraction * (margin + 0.5)).round().long().clamp(-margin, margin)
        side_length = images.shape[axis]
        indices = (torch.arange(side_length, device=images.device) - shift[:, None]) % side_length
        indices = indices[:, None, :, None] if axis == 2 else indices[:, None, None, :]
        images = images.gather(axis, indices.expand_as(images))
    return images


def apply_crop_and_jitter(images: Tensor, seeds: Tensor, augment: Augment) -> Tensor:
    """Crop and colour-jitter each of `images` [B, C, H, W] with its own entry of `seeds` [B].

    A crop keeps the aspect ratio. Unless the images are RGB, each band is treated as a grey image.
    """
    from torchvision.transforms import v2

    band_count, height, width = images.shape[1:]
    transforms = []
    if augment.crop < 1:
        ratio_range = (width / height,) * 2
        transforms.append(v2.RandomResizedCrop((height, width), (augment.crop, 1), ratio_range))
    if augment.colour or augment.hue:
        strength = augment.colour  # of brightness, contrast and saturation
        transforms.append(v2.ColorJitter(strength, strength, strength, augment.hue))
    transform = v2.Compose(transforms)
    outputs = []
    with torch.random.fork_rng(devices=()):
        for image, seed in zip(images, seeds.tolist(), strict=True):
            torch.default_generator.manual_seed(seed)
            outputs.append(transform(image if band_count == 3 else image.unsqueeze(1)))
    return torch.stack(outputs).view_as(images)


def draw_patches(count: int, augment: Augment, generator: torch.Generator) -> Tensor:
    """Return [count, 5] rectangles to erase: centre y and x, half height and width, fill value.

    The rectangle of an image that is not selected for erasing has size zero.
    """
    selection, y, x, height, width, fill_value = torch.rand(6, count, generator=generator)
    max_size = augment.erase_size * (selection < augment.erase)
    half_height = (0.25 + 0.75 * height) * max_size
    half_width = (0.25 + 0.75 * width) * max_size
    return torch.stack([2 * y - 1, 2 * x - 1, half_height, half_width, fill_value], 1)


def draw_cutouts(
    count: int, augment: Augment, size: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """Return [count, 5] black rectangles of one size, in the format of `draw_patches`.

    Each stays its own size away from the border where that fits, since the border of a centred
    object is mostly background. `size` is the images' height and width.
    """
    centres, half_sizes = [], []
    for side_length in size:
        pixel_count = max(1, round(augment.cutout * side_length))
        max_start = side_length - pixel_count
        margin = min(pixel_count, max_start // 2)
        start = torch.randint(margin, max_start - margin + 1, (count,), generator=generator)
        centres.append((2 * start + pixel_count) / side_length - 1)
        half_sizes.append(torch.full((count,), pixel_count / side_length))
    return torch.stack([*centres, *half_sizes, torch.zeros(count)], 1)


def erase_patches(images: Tensor, patches: Tensor) -> Tensor:
    """Fill one rectangle of `patches` [B, 5] in each of `images` [B, C, H, W]."""
    y, x, half_height, half_width, fill_value = patches.T[..., None, None, None]
    pixel_y, pixel_x = (
        (torch.arange(length, device=images.device) * 2 + 1) / length - 1
        for length in images.shape[2:]
    )
    is_inside = ((pixel_y[:, None] - y).abs() < half_height) & ((pixel_x - x).abs() < half_width)
    return torch.where(is_inside, fill_value, images)
