"""affNIST's test set, with the training images of `placed-mnist`."""

import io
import zipfile
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.downloads import get_or_download_file, handle_download_errors
from pipeline.data.records import Record, SourceIndex, Split
from pipeline.data.sources import register_source
from pipeline.data.sources.builtin import DIGIT_CLASSES
from pipeline.data.sources.mnist_variants import CANVAS_SIDE, CanvasMnistSource
from pipeline.environment import get_download_directory

BASE_URL = "https://www.cs.toronto.edu/~tijmen/affNIST/32x/transformed/"
ARCHIVE_NAME = "test.mat.zip"
ORIGINAL_COUNT, TRANSFORMS_PER_ORIGINAL = 10_000, 32


class AffnistTestSet(NamedTuple):
    images: np.ndarray  # uint8 [N, 40, 40]
    labels: np.ndarray  # [N]
    original_indices: np.ndarray  # [N], of the MNIST digit that each image transforms


@register_source
class AffnistSource(CanvasMnistSource):
    """The transforms of one digit are a group, since they are not independent test cases."""

    @staticmethod
    def accepts(location: str) -> bool:
        return location == "affnist"

    def read_index(self) -> SourceIndex:
        index = super().read_index()
        records = [record for record in index.records if record.split == Split.TRAIN]
        _, labels, original_indices = self._test_set
        for label, original_index in zip(labels.tolist(), original_indices.tolist(), strict=True):
            record_id, group = f"{self.location}[{len(records)}]", f"digit {original_index}"
            records.append(Record(record_id, (DIGIT_CLASSES[label],), Split.TEST, group))
        return index._replace(records=records, group_origin="the original MNIST digit")

    def iter_images(self) -> Iterator[np.ndarray]:
        yield from islice(super().iter_images(), len(self._splits[Split.TRAIN]))
        yield from self._test_set.images

    @cached_property
    def _test_set(self) -> AffnistTestSet:
        path = get_download_directory() / "affNIST" / ARCHIVE_NAME
        with handle_download_errors(self.location, [BASE_URL + ARCHIVE_NAME], path.parent):
            return read_test_set(get_or_download_file(path, [BASE_URL], read_test_set))


def read_test_set(path: Path) -> AffnistTestSet:
    """Read test.mat or its zip archive. No checksum is published, so the structure is validated.

    It has one MATLAB struct, whose field `image` has a column of row-major pixels per image.

    Raises:
        ValueError: The file is corrupt, or is another of affNIST's files with the same name.
    """
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    image_count = ORIGINAL_COUNT * TRANSFORMS_PER_ORIGINAL
    try:
        source = zipfile.Path(path, path.stem) if path.suffix == ".zip" else path
        fields = loadmat(io.BytesIO(source.read_bytes()), simplify_cells=True)["affNISTdata"]
        pixels, labels = fields["image"], fields["label_int"]
    except (zipfile.BadZipFile, MatReadError, OSError, ValueError, LookupError) as error:
        raise ValueError(f"{path.name} is corrupt or is not affNIST: {error!r}") from None
    # The original's index is found by its values: the field's name is unverified on the real file.
    index_fields = [
        values
        for values in fields.values()
        if np.shape(values) == (image_count,)
        and set(np.unique_counts(values).counts) == {TRANSFORMS_PER_ORIGINAL}
    ]
    if not (
        index_fields
        and (pixels.shape, pixels.dtype) == ((CANVAS_SIDE**2, image_count), np.uint8)
        and labels.shape == (image_count,)
        and np.isin(labels, range(len(DIGIT_CLASSES))).all()
    ):
        raise ValueError(
            f"{path.name} is not the transformed test set, which has {TRANSFORMS_PER_ORIGINAL} "
            f"labelled 8-bit images of {CANVAS_SIDE}×{CANVAS_SIDE} for each of "
            f"{ORIGINAL_COUNT:,} digits. Its field `image` has the shape {list(pixels.shape)}"
        )
    images = pixels.T.reshape(image_count, CANVAS_SIDE, CANVAS_SIDE)
    return AffnistTestSet(images, labels.astype(int), index_fields[0].astype(int))
