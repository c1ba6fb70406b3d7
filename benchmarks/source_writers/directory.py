"""Class directories of PNG files, the baseline for the other sources."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_directory(directory: Path, images: np.ndarray, labels: np.ndarray) -> str:
    root = directory / "images"
    for label in np.unique(labels):
        (root / str(label)).mkdir(parents=True)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(root / str(label) / f"{index}.png")
    return str(root)
