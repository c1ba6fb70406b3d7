"""A zip file of the baseline's directory."""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.source_writers.directory import write_directory


def write_zip(directory: Path, images: np.ndarray, labels: np.ndarray) -> str:
    root = write_directory(directory, images, labels)
    return shutil.make_archive(root, "zip", root)
