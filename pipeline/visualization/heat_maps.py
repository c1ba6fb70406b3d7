"""Occlusion heat maps, drawn over the images that they explain."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageOps

from capsnet.occlusion import compute_occlusion_map
from capsnet.serving.images import to_pixels
from capsnet.serving.predictor import Predictor
from pipeline.console import print_message, track_progress
from pipeline.data.decoding import read_image
from pipeline.data.records import InputRow
from pipeline.errors import InputError, format_suggestion
from pipeline.files import write_file_atomically
from pipeline.inference.inputs import Inputs
from pipeline.inference.model_loading import add_cpu_fallback
from pipeline.inference.prediction import ErrorSummary, decode_inputs
from pipeline.inference.results import Explanation
from pipeline.training import tiles
from pipeline.training.precision import has_bf16

OUTPUT_SUFFIX = ".heat.png"
OUTPUT_SIDE_PIXELS = 448  # smaller images are upscaled by an integer factor, to at most this
MAX_OPACITY = 0.65
SMALL_IMAGE_PIXELS = 64 * 64
CELLS_PER_SIDE = 7
SMALL_IMAGE_CELLS_PER_SIDE = 14


def explain_inputs(
    model: Predictor,
    inputs: Inputs,
    output_directory: Path,
    class_name: str | None,
    cells_per_side: int | None,
) -> Iterator[Explanation]:
    """Write a heat map for each input, and yield its description.

    Args:
        model: The model to explain.
        inputs: The images. Files that end in OUTPUT_SUFFIX are skipped.
        output_directory: Receives the heat maps, at the files' paths below their common parent.
        class_name: The class to explain, or None for each image's predicted class.
        cells_per_side: The size of the occlusion grid, or None to derive it from the image size.

    Raises:
        InputError: If `class_name` is unknown, or all `inputs` are heat maps; or, after the
            last heat map, if some inputs were missing or unreadable.
    """
    if class_name is not None and class_name not in model.classes:
        suggestion = format_suggestion(class_name, model.classes)
        raise InputError(f"The model has no class {class_name!r}. {suggestion}")
    paths = [_get_virtual_path(row) for row in inputs if not row.name.endswith(OUTPUT_SUFFIX)]
    if not paths:
        raise InputError(
            f"Every input file ends in {OUTPUT_SUFFIX}, so it is a heat map. "
            "Pass the original images."
        )
    channels, height, width = model.image_shape
    if not cells_per_side:
        is_small = height * width <= SMALL_IMAGE_PIXELS
        cells_per_side = SMALL_IMAGE_CELLS_PER_SIDE if is_small else CELLS_PER_SIDE
    scale = max(OUTPUT_SIDE_PIXELS // max(height, width), 1)
    preprocessing = replace(model.preprocessing, shape=(channels, height * scale, width * scale))
    common_parent = os.path.commonpath([path.parent for path in paths if path] or [Path("/")])
    rows = (row for row in inputs if not row.name.endswith(OUTPUT_SUFFIX))
    decoded_rows = track_progress(decode_inputs(model, rows), "Explaining", len(paths))
    errors = ErrorSummary()
    for path, (row, pixels) in zip(paths, decoded_rows, strict=True):
        if path is None or isinstance(row.image, InputError) or isinstance(pixels, Exception):
            errors.add_error(str(pixels))
            continue
        label, heat = _compute_heat_map(model, pixels[None], class_name, cells_per_side)
        if not heat.any():
            print_message(
                f"{row.name}: the heat map is blank, because no occluded cell lowers the score."
            )
        original = read_image(row.image, preprocessing, max(preprocessing.shape[1:]))
        image = _overlay_heat_map(to_pixels(original.values, preprocessing), heat)
        image = _restore_aspect_ratio(image, original.size, preprocessing.resize)
        subdirectory = path.parent.relative_to(common_parent)
        output_path = output_directory / subdirectory / f"{path.name}{OUTPUT_SUFFIX}"
        write_file_atomically(output_path, tiles.encode_png(image))
        cell_values = heat.astype(float).round(3).tolist()
        yield Explanation(row.name, model.classes[label], str(output_path), cell_values)
    errors.raise_errors()


def _get_virtual_path(row: InputRow) -> Path | None:
    """Return the absolute path of the file of `row` or else of its name; None if it is missing."""
    if isinstance(row.image, InputError):
        return None
    path = row.image if isinstance(row.image, Path) and "://" not in row.name else Path(row.name)
    return path.parent.resolve() / path.name


@add_cpu_fallback
def _compute_heat_map(
    model: Predictor, pixels: np.ndarray, class_name: str | None, cells_per_side: int
) -> tuple[int, np.ndarray]:
    """Return the index of `class_name`, or else of the predicted class, and its heat map."""
    use_bf16 = model.net.backbone is not None and has_bf16(model.device)
    image = torch.tensor(pixels, device=model.device) / 255
    with torch.inference_mode():
        scores = model.net(image).lengths
    if class_name:
        label = model.classes.index(class_name)
    else:
        label = int((scores + model.decide_labels(scores)).argmax())
    with torch.autocast(model.device.type, torch.bfloat16, use_bf16):
        return label, compute_occlusion_map(
            model.net, image[0], label, cells_per_side, model.batch_size
        ).numpy()


def _overlay_heat_map(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """Draw `heat` over `pixels` in dimmed grayscale, so that it is visible on color and white."""
    image = Image.fromarray(tiles.make_image_grid(torch.tensor(pixels[None]) / 255, 1))
    upsampled = np.asarray(Image.fromarray(heat).resize(image.size, Image.Resampling.BILINEAR))
    colors = colormaps["autumn"](upsampled, alpha=upsampled * MAX_OPACITY, bytes=True)
    background = image.convert("L").point(lambda value: value * 3 // 4).convert("RGBA")
    return Image.alpha_composite(background, Image.fromarray(colors)).convert("RGB")


def _restore_aspect_ratio(
    image: Image.Image, original_size: tuple[int, int], resize_mode: str
) -> Image.Image:
    """Undo stretching or padding to match `original_size`, which is (height, width).

    A cropped image is returned unchanged, because the network saw only the crop.
    """
    if resize_mode == "crop":
        return image
    height, width = (
        max(round(side * max(image.size) / max(original_size)), 1) for side in original_size
    )
    if resize_mode == "pad":
        return ImageOps.fit(image, (width, height))
    return image.resize((width, height))
