"""The `DataSource` protocol, which every input format implements."""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.config.schema import Data
from pipeline.errors import InputError

# An image file, the content of one, or an array of shape [H, W] or [H, W, C].
RawImage = Path | bytes | np.ndarray


class Split(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2


SPLIT_NAMES = {
    "train": Split.TRAIN,
    "training": Split.TRAIN,
    "val": Split.VAL,
    "valid": Split.VAL,
    "validation": Split.VAL,
    "test": Split.TEST,
    "testing": Split.TEST,
}


class Record(NamedTuple):
    """The metadata of one image."""

    id: str  # shown to the user: a path, or `FILE[ROW]`
    labels: tuple[str, ...]
    split: Split = Split.TRAIN
    group: str = ""
    relative_path: str = ""  # what a `data.group` pattern is matched against


class SourceIndex(NamedTuple):
    """The records of a source, with the properties that they share."""

    records: list[Record]
    classes: Sequence[str] = ()  # in output order; empty to derive them from the labels
    group_origin: str = ""  # where `Record.group` comes from, as in "the column patient_id"
    notes: Sequence[str] = ()
    is_official: bool = False  # the default of `data.official_split`
    is_fixed: bool = False  # a published dataset, which never grows


class InputRow(NamedTuple):
    """One input of `predict`."""

    name: str  # the path as the user typed it, or `FILE[ROW]`
    image: RawImage | InputError  # the error if the image cannot be located
    cells: Mapping[str, Any] | None = None  # a table's own columns, without image bytes


class DataSource(Protocol):
    """Reads one input format. Each is a module in `sources/` that calls `register_source`.

    Attributes:
        location: A path, an s3:// URI, or the name of a built-in dataset.
        strict: If false, the caller only looks up known images by content. The source may then
            omit labels, and should skip invalid records instead of raising `InputError`.
        overlay_shift: If positive, batches overlay pairs of images; see `overlay.py`.
    """

    location: str
    data: Data
    strict: bool
    overlay_shift: int = 0

    def __init__(self, location: str, data: Data, strict: bool = True) -> None:
        self.location, self.data, self.strict = location, data, strict

    @staticmethod
    def accepts(location: str) -> bool:
        """Return whether this source reads `location`."""

    def list_files(self) -> Sequence[Path]:
        """Return the files whose modification invalidates a cached snapshot."""

    def hash_content(self) -> str:
        """Return a hash of the data that is in none of those files."""
        return ""

    def read_index(self) -> SourceIndex:
        """Return the records, without decoding any image."""

    def iter_images(self) -> Iterator[RawImage]:
        """Yield the image of each record, in order. This may be called several times."""

    def iter_inputs(self) -> Iterator[InputRow]:
        """Yield every input of a non-strict source. A table yields one for each of its rows."""
        names = (record.id for record in self.read_index().records)
        return map(InputRow, names, self.iter_images())
