"""Summarizes a dataset after splitting and preprocessing, as notes and as counts."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from capsnet.serving.images import FULL_RANGES
from pipeline.config.schema import Data
from pipeline.data.dataset import Dataset
from pipeline.data.labels import decode_labels
from pipeline.data.snapshot import Snapshot
from pipeline.errors import format_items

MAX_BALANCED_RATIO = 2  # of the training images in the largest class to those in the smallest
MIN_PHOTO_SIDE = 96  # pixels, from which shrinking to the default size loses much
LEFT_OUT = "left out"


@dataclass(frozen=True)
class ImageRow:
    path: str  # `FILE[ROW]` for an image in an array or a table
    label: str | list[str]
    split: str  # train, val, test or "left out"
    group: str | None


@dataclass(frozen=True)
class DataSummary:
    counts: dict[str, dict[str, int]]  # by split and class
    totals: dict[str, int]  # images by split
    groups: dict[str, int]  # by split; empty without groups
    notes: list[str]
    images: list[ImageRow]


def summarize_dataset(dataset: Dataset, data: Data) -> DataSummary:
    """Return the counts, notes and images of `dataset`, with `data.limit` applied."""
    snapshot = dataset.snapshot
    splits = dataset.splits | {"train": dataset.train[: data.limit]}
    split_names = np.full(len(snapshot.ids), LEFT_OUT)
    for name, rows in splits.items():
        split_names[rows] = name
    if LEFT_OUT in split_names:
        splits[LEFT_OUT] = np.flatnonzero(split_names == LEFT_OUT)
    notes = [_describe_sizes(snapshot), *iter_notes(dataset, data)]
    if not _count_copies(snapshot):
        notes.append("No image has a copy")
    counts = {
        name: dict(
            zip(snapshot.classes, snapshot.count_images_per_class(rows).tolist(), strict=True)
        )
        for name, rows in splits.items()
    }
    group_counts = {name: len(set(snapshot.groups[rows]) - {""}) for name, rows in splits.items()}
    labels = decode_labels(snapshot.labels, snapshot.classes)
    groups = [group or None for group in snapshot.groups.tolist()]
    return DataSummary(
        counts,
        {name: len(rows) for name, rows in splits.items()},
        group_counts if snapshot.has_groups else {},
        notes,
        list(map(ImageRow, snapshot.ids, labels, split_names.tolist(), groups)),
    )


def describe_imbalance(dataset: Dataset, max_ratio: float = MAX_BALANCED_RATIO) -> str | None:
    """Return a note on class imbalance, or None. Images without a label may be the majority."""
    snapshot, rows = dataset.snapshot, dataset.train
    counts = snapshot.count_images_per_class(rows)
    fractions = {f"are {n!r}": c / len(rows) for n, c in zip(snapshot.classes, counts, strict=True)}
    minority = min(fractions, key=fractions.__getitem__)
    fractions["have no label"] = np.mean(snapshot.strata[rows] == 0)
    majority = max(fractions, key=fractions.__getitem__)
    if fractions[majority] <= max_ratio * fractions[minority]:
        return None
    return (
        f"The classes are unbalanced: of the training images, {fractions[majority]:.1%} "
        f"{majority} and {fractions[minority]:.1%} {minority}"
    )


def describe_resizing(snapshot: Snapshot, rows: np.ndarray | slice = slice(None)) -> str | None:
    """Return a note if the median size of `rows` is not the network's input size, or None."""
    height, width = np.median(snapshot.sizes[rows], 0).astype(int)
    _, new_height, new_width = snapshot.preprocessing.shape
    if (height, width) == (new_height, new_width):
        return None
    verb = "shrunk" if height > new_height or width > new_width else "enlarged"
    return f"Images are {verb} from {height}×{width} to {new_height}×{new_width}"


def iter_notes(dataset: Dataset, data: Data) -> Iterator[str]:
    """Yield the notes on preprocessing, copies, exclusions and imbalance, which affect scores."""
    snapshot = dataset.snapshot
    if resizing := describe_resizing(snapshot):
        yield f"{resizing} (data.image_size)"
        if data.path and not data.image_size and min(snapshot.source_shape[1:]) >= MIN_PHOTO_SIDE:
            yield (
                "For photos of this size a pretrained backbone is far more accurate: "
                f"capsnet train photos data.path={shlex.quote(data.path)}"
            )
    for kind, (black, white) in snapshot.preprocessing.ranges.items():
        if (black, white) != FULL_RANGES[kind]:
            yield f"Values from {black:g} to {white:g} become black to white (data.pixel_range)"
    yield from snapshot.notes
    if count := _count_copies(snapshot):
        handling = "the set is used as published" if snapshot.is_fixed else "none is in two splits"
        yield f"Copies of other images: {count:,}; {handling}"
        yield from _describe_label_conflicts(snapshot)
    yield from dataset.notes
    if imbalance := describe_imbalance(dataset):
        yield imbalance


def _describe_sizes(snapshot: Snapshot) -> str:
    by_area = snapshot.sizes[np.argsort(snapshot.sizes.prod(1))]
    sizes = dict.fromkeys(f"{height}×{width}" for height, width in by_area[[0, -1]])
    shape = "×".join(map(str, snapshot.preprocessing.shape))
    return f"The images are {' to '.join(sizes)}, and the network gets {shape}"


def _count_copies(snapshot: Snapshot) -> int:
    return len(snapshot.copy_ids) - len(np.unique(snapshot.copy_ids))


def _describe_label_conflicts(snapshot: Snapshot) -> Iterator[str]:
    _, first_rows, inverse = np.unique(snapshot.copy_ids, return_index=True, return_inverse=True)
    originals = first_rows[inverse]
    ids = snapshot.ids
    differs = (snapshot.labels != snapshot.labels[originals]).reshape(len(ids), -1).any(1)
    if pairs := [f"{ids[originals[row]]} = {ids[row]}" for row in np.flatnonzero(differs)]:
        yield f"Copies whose labels differ: {len(pairs):,}, as {format_items(pairs, 3)}"
