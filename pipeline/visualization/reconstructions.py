"""A figure of a run's reconstructions over the epochs, from the images that it logged."""

import re
import tempfile
from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.figure import Figure
from mlflow import MlflowClient
from PIL import Image

from pipeline.tracking.artifacts import IMAGE_KEY
from pipeline.training import tiles

MAX_EPOCH_COUNT = 8  # evenly spaced; the best epoch may add one
IMAGE_PATH_PATTERN = re.compile(rf"images/{IMAGE_KEY}\+step\+(\d+)\+.*\.png")
GRID_WIDTH_INCHES, MAX_ROW_INCHES = 6.5, 1.2


def download_epoch_images(
    client: MlflowClient, run_id: str, best_epoch: int
) -> dict[int, Image.Image]:
    """Return the run's reconstruction grids by epoch, including the first, best and last."""
    paths_by_epoch = {
        int(match[1]) + 1: file.path
        for file in client.list_artifacts(run_id, "images")
        if (match := IMAGE_PATH_PATTERN.fullmatch(file.path))
    }
    epochs = sorted(paths_by_epoch)
    indices = np.linspace(0, len(epochs) - 1, MAX_EPOCH_COUNT).round()
    images = {}
    with tempfile.TemporaryDirectory() as temp_directory:
        for index, epoch in enumerate(epochs):
            if index in indices or epoch == best_epoch:
                path = client.download_artifacts(run_id, paths_by_epoch[epoch], temp_directory)
                images[epoch] = Image.open(path).convert("RGB")
    return images


def plot_epoch_reconstructions(
    images: Mapping[int, Image.Image], best_epoch: int, image_shape: tuple[int, int, int]
) -> Figure:
    """Plot the first row of each epoch's grid in `images`, whose inputs have `image_shape`."""
    _, height, width = image_shape
    pair = torch.zeros(1, 1, height, 2 * width)
    row_height, row_width, _ = tiles.make_image_grid(pair, tiles.PAIR_COLUMN_COUNT).shape
    row_inches = min(GRID_WIDTH_INCHES * row_height / row_width, MAX_ROW_INCHES)
    size = GRID_WIDTH_INCHES + 0.8, 0.4 + (row_inches + 0.1) * len(images)
    figure = Figure(size, layout="constrained")
    figure.suptitle("Validation images, each left of its reconstruction")
    panels = figure.subplots(len(images), squeeze=False).flat
    for axes, (epoch, image) in zip(panels, images.items(), strict=True):
        axes.imshow(np.asarray(image)[: row_height * image.width // row_width])
        axes.set(xticks=[], yticks=[], frame_on=False)
        label = f"epoch {epoch}\n(best)" if epoch == best_epoch else f"epoch {epoch}"
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    return figure
