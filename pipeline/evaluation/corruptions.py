"""Image corruptions. Each maps one image [C, H, W] in 0..1, with any number of channels."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from pipeline.evaluation.perturbations import Corruption


def create_image_generator(image: Tensor) -> Generator:
    """Return a CPU generator that is seeded by the pixels of `image`.

    So an image gets the same random numbers for every model, batch size, order and device.
    """
    return Generator().manual_seed(zlib.crc32(_to_uint8(image).cpu().numpy().tobytes()))


def corrupt_images(images: Tensor, corruption: Corruption) -> Tensor:
    """Apply `corruption` to each of `images` [B, C, H, W], and clip the result to 0..1."""
    corrupt = CORRUPTION_FUNCTIONS[corruption.name]
    outputs = [
        corrupt(image, corruption.level, create_image_generator(image)) for image in images.cpu()
    ]
    return torch.stack(outputs).clamp(0, 1).to(images.device)


def _to_uint8(image: Tensor) -> Tensor:
    return (image * 255).round().to(torch.uint8)


def _raise_brightness(image: Tensor, offset: float, _: Generator) -> Tensor:
    return image + offset


def _reduce_contrast(image: Tensor, factor: float, _: Generator) -> Tensor:
    channel_means = image.mean((1, 2), keepdim=True)
    return channel_means + factor * (image - channel_means)


def _blur_image(image: Tensor, relative_std: float, _: Generator) -> Tensor:
    """The Gaussian's standard deviation is `relative_std` times the shorter side."""
    from torchvision.transforms.v2.functional import gaussian_blur

    side = min(image.shape[1:])
    std = relative_std * side
    kernel_size = 2 * min(math.ceil(3 * std), side - 1) + 1
    return gaussian_blur(image, [kernel_size] * 2, [std] * 2)


def _add_gaussian_noise(image: Tensor, std: float, generator: Generator) -> Tensor:
    return image + std * torch.randn(image.shape, generator=generator)


def _add_impulse_noise(image: Tensor, fraction: float, generator: Generator) -> Tensor:
    selection_draws, value_draws = torch.rand(2, *image.shape, generator=generator)
    return torch.where(selection_draws < fraction, value_draws.round(), image)


def _add_shot_noise(image: Tensor, photon_count: float, generator: Generator) -> Tensor:
    return torch.poisson(image * photon_count, generator) / photon_count


def _compress_as_jpeg(image: Tensor, quality: float, _: Generator) -> Tensor:
    """Unless the image is RGB, each channel is compressed as a grayscale image."""
    from torchvision.transforms.v2.functional import jpeg

    pixels = _to_uint8(image if len(image) == 3 else image.unsqueeze(1))
    return jpeg(pixels, int(quality)).reshape(image.shape) / 255


def _pixelate_image(image: Tensor, scale: float, _: Generator) -> Tensor:
    size = [max(int(side * scale), 1) for side in image.shape[1:]]
    downsampled = F.interpolate(image.unsqueeze(0), size, mode="area")
    return F.interpolate(downsampled, image.shape[1:], mode="nearest-exact")[0]


def _rotate_image(image: Tensor, degrees: float, generator: Generator) -> Tensor:
    """Rotate by `degrees` in a random direction. The corners become black."""
    from torchvision.transforms.v2.functional import InterpolationMode, rotate

    sign = 1 if torch.rand((), generator=generator) < 0.5 else -1
    return rotate(image, sign * degrees, InterpolationMode.BILINEAR)


CORRUPTION_FUNCTIONS: dict[str, Callable[[Tensor, float, Generator], Tensor]] = {
    "brightness": _raise_brightness,
    "contrast": _reduce_contrast,
    "gaussian_blur": _blur_image,
    "gaussian_noise": _add_gaussian_noise,
    "impulse_noise": _add_impulse_noise,
    "jpeg": _compress_as_jpeg,
    "pixelate": _pixelate_image,
    "rotation": _rotate_image,
    "shot_noise": _add_shot_noise,
}
