"""The baseline's directory as an S3 prefix, on the server of `benchmarks.seaweedfs`."""

import uuid
from pathlib import Path

import numpy as np

from benchmarks.seaweedfs import upload_path
from benchmarks.source_writers.directory import write_directory


def write_s3(directory: Path, images: np.ndarray, labels: np.ndarray) -> str:
    return upload_path(Path(write_directory(directory, images, labels)), uuid.uuid4().hex)
