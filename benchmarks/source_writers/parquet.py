"""Writes images as a Hugging Face dataset directory of Parquet files."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ROW_GROUP_SIZE = 100  # as the `datasets` library writes images


def write_parquet(directory: Path, images: np.ndarray, labels: np.ndarray) -> str:
    """Write uint8 `images` [N, H, W] as PNG bytes under `directory`, and return `data.path`."""
    cells = []
    for index, image in enumerate(images):
        content = io.BytesIO()
        Image.fromarray(image).save(content, "PNG")
        cells.append({"bytes": content.getvalue(), "path": f"{index}.png"})
    file = directory / "data" / "train-00000-of-00001.parquet"
    file.parent.mkdir(parents=True)
    pq.write_table(pa.table({"image": cells, "label": labels}), file, ROW_GROUP_SIZE)
    return str(directory)
