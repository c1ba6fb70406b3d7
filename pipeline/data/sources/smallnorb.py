"""smallNORB: stereo pairs of 50 toys in 5 categories, from 162 viewpoints under 6 lightings."""

import gzip
import hashlib
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.downloads import get_or_download_file, handle_download_errors
from pipeline.data.records import DataSource, Record, SourceIndex, Split
from pipeline.data.sources import register_source
from pipeline.environment import get_download_directory

MIRRORS = (
    "https://cs.nyu.edu/~yann/data/norb-v1.0-small/",
    "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/",
)
FILE_PREFIXES = {
    Split.TRAIN: "smallnorb-5x46789x9x18x6x2x96x96-training",
    Split.TEST: "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
FILE_KINDS = ("dat", "cat", "info")
# The MD5 of each .mat.gz file and of the .mat file in it, as coder3000/SR-CapsNet lists them.
CHECKSUMS = {
    "training-dat": ("66054832f9accfe74a0f4c36a75bc0a2", "8138a0902307b32dfa0025a36dfa45ec"),
    "training-cat": ("23c8b86101fbf0904a000b43d3ed2fd9", "fd5120d3f770ad57ebe620eb61a0b633"),
    "training-info": ("51dee1210a742582ff607dfd94e332e3", "19faee774120001fc7e17980d6960451"),
    "testing-dat": ("e4ad715691ed5a3a5f138751a4ceb071", "e9920b7f7b2869a8f1a12e945b2c166c"),
    "testing-cat": ("5aa791cd7e6016cf957ce9bdb93b8603", "fd5120d3f770ad57ebe620eb61a0b633"),
    "testing-info": ("a9454f3864d7fd4bb3ea7fc3eb84924e", "7c5b871cc69dcadec1bf6a18141f5edc"),
}
DTYPES_BY_MAGIC = {0x1E3D4C54: "<i4", 0x1E3D4C55: "u1"}
CLASSES = ["animal", "human", "airplane", "truck", "car"]
INSTANCE_COLUMN, ELEVATION_COLUMN, AZIMUTH_COLUMN = range(3)  # of an `info` matrix
# By `data.viewpoints`: a column of `info`, and the values in it that are trained on.
FAMILIAR_VIEWPOINTS = {
    "azimuth": (AZIMUTH_COLUMN, (30, 32, 34, 0, 2, 4)),  # in units of 10°
    "elevation": (ELEVATION_COLUMN, (0, 1, 2)),  # 30°, 35° and 40°
}


class StereoPairs(NamedTuple):
    images: np.ndarray  # uint8 [N, 2, H, W]
    categories: np.ndarray  # [N]
    instances: np.ndarray  # [N]


@register_source
class SmallNorbSource(DataSource):
    """Each camera's image is one record, and each toy is a group."""

    @staticmethod
    def accepts(location: str) -> bool:
        return location == "smallnorb"

    def list_files(self) -> list[Path]:
        return []  # the checksums fix their content

    def read_index(self) -> SourceIndex:
        records: list[Record] = []
        for split, pairs in self._splits.items():
            for category, instance in zip(pairs.categories, pairs.instances, strict=True):
                label = CLASSES[category]
                for _ in range(pairs.images.shape[1]):
                    record_id = f"{self.location}[{len(records)}]"
                    records.append(Record(record_id, (label,), split, f"{label} {instance}"))
        return SourceIndex(records, CLASSES, "the object instance", is_official=True, is_fixed=True)

    def iter_images(self) -> Iterator[np.ndarray]:
        for pairs in self._splits.values():
            for pair in pairs.images:
                yield from pair

    @cached_property
    def _splits(self) -> dict[Split, StereoPairs]:
        directory = get_download_directory() / "smallNORB"
        paths = {
            split: [directory / f"{prefix}-{kind}.mat.gz" for kind in FILE_KINDS]
            for split, prefix in FILE_PREFIXES.items()
        }
        urls = [MIRRORS[0] + path.name for split_paths in paths.values() for path in split_paths]
        with handle_download_errors(self.location, urls, directory):
            return {split: self._read_split(split, paths[split]) for split in paths}

    def _read_split(self, split: Split, paths: list[Path]) -> StereoPairs:
        files = [get_or_download_file(path, MIRRORS, verify_checksum) for path in paths]
        for file in files:
            verify_checksum(file)
        images, categories, info = map(read_matrix, files)
        rows: slice | np.ndarray = slice(None)
        if self.data.viewpoints in FAMILIAR_VIEWPOINTS:
            column, values = FAMILIAR_VIEWPOINTS[self.data.viewpoints]
            rows = np.isin(info[:, column], values, invert=split == Split.TEST)
        return StereoPairs(images[rows], categories[rows], info[rows, INSTANCE_COLUMN])


def verify_checksum(path: Path) -> None:
    """Raise ValueError unless the .mat or .mat.gz file at `path` is the published one."""
    archive_md5, matrix_md5 = CHECKSUMS[path.name.split("-", 2)[2].partition(".")[0]]
    expected = archive_md5 if path.suffix == ".gz" else matrix_md5
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if actual != expected:
        raise ValueError(f"{path.name} is corrupt: its MD5 is {actual}, not {expected}")


def read_matrix(path: Path) -> np.ndarray:
    """Read NORB's binary matrix format, which is not MATLAB's despite the suffix .mat.

    The header is little-endian int32: a magic number for the element type, the number of
    dimensions, and at least three sizes. The elements follow in row-major order.
    """
    content = path.read_bytes()
    if path.suffix == ".gz":
        content = gzip.decompress(content)
    magic, dimension_count = struct.unpack_from("<2i", content)
    shape = struct.unpack_from(f"<{dimension_count}i", content, 8)
    header_size = 8 + 4 * max(dimension_count, 3)
    return np.frombuffer(content, DTYPES_BY_MAGIC[magic], offset=header_size).reshape(shape)
