"""Writes a dataset as class directories of DICOM files."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

IMAGES_PER_PATIENT = 10


def write_dicom(directory: Path, images: np.ndarray, labels: np.ndarray) -> str:
    """Write uint8 `images` [N, H, W] as uncompressed 16-bit CT slices, and return `data.path`.

    The rescale and the window of each file restore the 8-bit values.
    """
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        dataset = Dataset()
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.PatientID = f"P{index // IMAGES_PER_PATIENT}"
        dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
        dataset.WindowCenter, dataset.WindowWidth = 128, 256
        dataset.set_pixel_data(image.astype(np.uint16) + 1024, "MONOCHROME2", 12)
        file = directory / str(label) / f"{index}.dcm"
        file.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(file, enforce_file_format=True)
    return str(directory)
