"""An `.npz` file: `images` and `labels`, or arrays per split such as `train_images`, `x_test`."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from pipeline.data import groups
from pipeline.data.axes import SIGNAL_HINT, VOLUME_HINT, has_bands_first
from pipeline.data.labels import normalize_class_name
from pipeline.data.records import SPLIT_NAMES, DataSource, InputRow, Record, SourceIndex, Split
from pipeline.data.sources import register_source
from pipeline.errors import InputError, format_items

ARRAY_NAMES = (("images", "labels"), ("x", "y"))
MEDMNIST_ARRAYS = {f"{split.name.lower()}_{name}" for split in Split for name in ARRAY_NAMES[0]}
NAME_TEMPLATES = {"{}": Split.TRAIN} | {
    template: split
    for name, split in SPLIT_NAMES.items()
    for template in (name + "_{}", "{}_" + name)
}


class _ArrayPair(NamedTuple):
    image_name: str
    label_name: str
    template: str
    shape: tuple[int, ...]


@register_source
class NpzSource(DataSource):
    @staticmethod
    def accepts(location: str) -> bool:
        return location.lower().endswith(".npz") and Path(location).is_file()

    def list_files(self) -> list[Path]:
        return [Path(self.location)]

    def read_index(self) -> SourceIndex:
        with self._open_archive() as archive:
            pairs = _find_array_pairs(archive)
            names = {name.lower(): name for name in archive}
            has_bands_first(pairs[0].shape[1:], self.data.axes, self.location)
            class_array = names.get("classes", names.get("class_names"))
            labels, classes = parse_labels(
                np.concatenate([archive[pair.label_name] for pair in pairs]),
                archive[class_array] if class_array else None,
            )
            records: list[Record] = []
            group_origin = ""
            for pair in pairs:
                group_names = [""] * pair.shape[0]
                if name := self._find_group_array(names, pair.template):
                    group_names = archive[name].ravel().astype(str).tolist()
                    group_origin = group_origin or f"the array {name}"
                if len(group_names) != pair.shape[0]:
                    raise ValueError(
                        f"{name} has {len(group_names):,} values, but needs one for each of the "
                        f"{pair.shape[0]:,} images of {pair.image_name}"
                    )
                splits = [NAME_TEMPLATES[pair.template]] * pair.shape[0]
                if pair.template == "{}" and "split" in names:
                    splits = _parse_splits(archive[names["split"]], pair.shape[0])
                rows = enumerate(zip(splits, group_names, strict=True), len(records))
                for row, (split, group) in rows:
                    records.append(Record(f"{self.location}[{row}]", labels[row], split, group))
        is_official = names.keys() == MEDMNIST_ARRAYS
        return SourceIndex(records, classes, group_origin, is_official=is_official)

    def iter_images(self) -> Iterator[np.ndarray]:
        with self._open_archive() as archive:
            for pair in _find_array_pairs(archive, requires_labels=False):
                transpose = has_bands_first(pair.shape[1:], self.data.axes, self.location)
                for image in _iter_rows(archive.zip.open(f"{pair.image_name}.npy")):
                    yield image.transpose(1, 2, 0) if transpose else image

    def iter_inputs(self) -> Iterator[InputRow]:
        for row, image in enumerate(self.iter_images()):
            yield InputRow(f"{self.location}[{row}]", image)

    @contextmanager
    def _open_archive(self) -> Iterator[Any]:
        try:
            with zipfile.ZipFile(self.location), np.load(self.location) as archive:
                yield archive
        except (ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot use {self.location}: {error}.") from None

    def _find_group_array(self, names: Mapping[str, str], template: str) -> str | None:
        prefix, suffix = template.split("{}")
        candidates = {
            lowercase.removeprefix(prefix).removesuffix(suffix): name
            for lowercase, name in names.items()
            if lowercase.startswith(prefix) and lowercase.endswith(suffix)
        }
        if match := groups.find_group_column(list(candidates), self.data.group, self.location):
            return candidates[match]
        if name := groups.find_group_column(list(names), self.data.group, self.location):
            raise ValueError(
                f"it has {name}, but no {template.format(name)}. Give each split its own array "
                "of groups, or set data.group=none"
            )
        return None


def _find_array_pairs(archive: Any, requires_labels: bool = True) -> list[_ArrayPair]:
    names = {name.lower(): name for name in archive}
    pairs = []
    for template in NAME_TEMPLATES:
        for pair in ARRAY_NAMES:
            images, labels = map(template.format, pair)
            if images not in names:
                continue
            shape, _, dtype = _read_header(archive.zip.open(f"{names[images]}.npy"))
            if requires_labels and (
                labels not in names or archive[names[labels]].shape[:1] != shape[:1]
            ):
                raise ValueError(
                    f"{images} of shape {list(shape)} needs an array {labels} of the same length, "
                    "with the images on the first axis"
                )
            if len(shape) not in (3, 4) or not all(shape) or dtype.kind not in "buif":
                hint = {2: f". {SIGNAL_HINT}", 5: f". {VOLUME_HINT}"}.get(len(shape), "")
                raise ValueError(
                    f"{images} is {dtype} of shape {list(shape)}. The network is 2-D, and needs "
                    f"numbers of shape [N, H, W], [N, H, W, C] or [N, C, H, W]{hint}"
                )
            pairs.append(_ArrayPair(names[images], names.get(labels, ""), template, shape))
    if not pairs:
        raise ValueError(f"it needs `images` and `labels`, but has {format_items(names)}")
    if len(shapes := {pair.shape[1:] for pair in pairs}) > 1:
        raise ValueError(f"its images differ in shape: {format_items(shapes)}")
    return pairs


def _parse_splits(array: np.ndarray, image_count: int) -> list[Split]:
    names = [name.strip().lower() for name in array.ravel().astype(str).tolist()]
    if len(names) != image_count or not set(names) <= SPLIT_NAMES.keys():
        raise ValueError(f"split needs train, val or test for each of the {image_count:,} images")
    return [SPLIT_NAMES[name] for name in names]


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if npy.read_magic(member) == (1, 0):
        return npy.read_array_header_1_0(member)
    return npy.read_array_header_2_0(member)


def _iter_rows(member: IO[bytes]) -> Iterator[np.ndarray]:
    (row_count, *shape), is_fortran_order, dtype = _read_header(member)
    if is_fortran_order:  # rows are not contiguous, so they cannot be streamed
        member.seek(0)
        yield from npy.read_array(member)
        return
    for _ in range(row_count):
        yield np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def parse_labels(
    labels: np.ndarray, class_names: np.ndarray | None
) -> tuple[list[tuple[str, ...]], list[str]]:
    """Return each image's class names, and the ordered classes if the file defines them."""
    is_multi_hot = labels.ndim == 2 and labels.shape[1] > 1
    if is_multi_hot:
        if not np.isin(labels, (0, 1)).all():
            raise ValueError(
                f"labels of shape {list(labels.shape)} are multi-hot, so they must be 0 or 1"
            )
        class_count = labels.shape[1]
        indices = [np.flatnonzero(row).tolist() for row in labels]
    elif labels.dtype.kind in "US":
        return [(normalize_class_name(name),) for name in labels.ravel().astype(str).tolist()], []
    elif labels.size != len(labels) or not (labels % 1 == 0).all() or labels.min() < 0:
        raise ValueError("labels must be strings, non-negative integers, or multi-hot rows")
    elif class_names is None:
        return [(str(int(number)),) for number in labels.ravel()], []
    else:
        class_count = int(labels.max()) + 1
        indices = labels.reshape(-1, 1).astype(int).tolist()
    names = range(class_count) if class_names is None else class_names.astype(str)
    classes = [normalize_class_name(str(name)) for name in names]
    has_too_many = is_multi_hot and len(classes) > class_count
    if has_too_many or len(set(classes)) < max(class_count, len(classes)):
        raise ValueError(
            f"the labels need {class_count} different class names, not {format_items(classes)}"
        )
    return [tuple(classes[index] for index in row) for row in indices], classes
