"""Assigns images to training, validation and test, with no group and no copy in two splits.

Each unit (see `Snapshot.unit_ids`) has a position in 0..1 that is a hash of its group name or its
pixels, and is held out if that is below the requested fraction. So a unit's split does not depend
on any other unit, except where a class would otherwise be missing from a split.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.config.schema import Data
from pipeline.data.dataset import Dataset, interleave_rows
from pipeline.data.groups import get_group_key
from pipeline.data.manifest import hash_groups
from pipeline.data.records import Split
from pipeline.data.snapshot import Snapshot
from pipeline.errors import InputError, format_items

TEST_FRACTION = 0.2  # held out if the data has no test split
TEST_SEED, ORDER_SEED = -1, -2  # fixed, so that no setting moves a test image into training
# The fractional parts of the golden ratio and of the square root of 2, times 2**64.
TEST_STEP, VALIDATION_STEP = 0x9E3779B97F4A7C15, 0x6A09E667F3BCC909
SERIAL_NUMBER = re.compile(r"([0-9]{1,18})\Z")
EXCLUDED = -1
SPLIT_TITLES = {Split.TRAIN: "training", Split.VAL: "validation", Split.TEST: "test"}


def assign_splits(snapshot: Snapshot, data: Data) -> Dataset:
    """Keep the source's own splits, and hold out those that it lacks."""
    splits = snapshot.source_splits.copy()
    holdouts = list_holdouts(splits, data)
    _check_classes(snapshot, splits == Split.TRAIN, len(holdouts) + 1, "splits")
    keys = _compute_unit_keys(snapshot)
    for index, (split, fraction, seed) in enumerate(holdouts):
        rows = np.flatnonzero(splits == Split.TRAIN)
        positions = _compute_positions(snapshot, rows, keys, seed)
        min_remaining = len(holdouts) - index
        splits[rows[_select_holdout(snapshot, rows, positions, fraction, min_remaining)]] = split
    if data.fold:
        fold, fold_count = data.fold_number_and_count
        splits[splits == Split.VAL] = Split.TRAIN
        _check_classes(snapshot, splits == Split.TRAIN, fold_count, "folds")
        rows = np.flatnonzero(splits == Split.TRAIN)
        positions = _compute_positions(snapshot, rows, keys, data.split_seed)
        for number in range(1, fold + 1):
            limit = number / fold_count
            min_remaining = fold_count - number
            is_selected = _select_holdout(snapshot, rows, positions, limit, min_remaining)
            fold_rows = rows[is_selected]
            rows, positions = rows[~is_selected], positions[~is_selected]
        splits[fold_rows] = Split.VAL

    test_count = np.count_nonzero(splits == Split.TEST)
    notes: list[str] = []
    if not snapshot.is_fixed:
        is_official = snapshot.is_official if data.official_split is None else data.official_split
        priority = list(Split)[::-1] if is_official else list(Split)
        for index in 1, 2:
            notes += exclude_overlap(snapshot, splits, priority[index], priority[:index])
    train, val, test = (order_rows(snapshot, splits == split) for split in Split)
    dataset = Dataset(snapshot, data, train, val, test, tuple(notes), int(test_count) - len(test))
    check_splits(dataset)
    _check_classes(snapshot, splits == Split.TRAIN, 1, "splits")
    return dataset


def list_holdouts(source_splits: np.ndarray, data: Data) -> list[tuple[Split, float, int]]:
    """Return the split, fraction and seed of each split that the source lacks."""
    holdouts = (Split.TEST, TEST_FRACTION, TEST_SEED), (Split.VAL, data.validation, data.split_seed)
    return [holdout for holdout in holdouts if holdout[0] not in source_splits]


def check_splits(dataset: Dataset) -> None:
    """Raise `InputError` if a split of `dataset` is empty."""
    for title, rows in zip(SPLIT_TITLES.values(), dataset.splits.values(), strict=True):
        if not len(rows):
            causes = [f"{note}." for note in dataset.notes] or ["There are too few images."]
            raise InputError(" ".join([f"No {title} image is left.", *causes]))


def count_max_folds(dataset: Dataset) -> int:
    """Return the fewest units that a class has among the training and validation images."""
    rows = np.append(dataset.train, dataset.val)
    return int(_build_membership(dataset.snapshot, rows)[1].sum(0).min())


def _build_membership(snapshot: Snapshot, rows: np.ndarray) -> tuple[np.ndarray, Any]:
    """Return each row's unit index, and a sparse 0/1 matrix [units, classes]."""
    from scipy.sparse import csr_array

    units = np.unique(snapshot.unit_ids[rows], return_inverse=True)[1]
    labels = snapshot.labels[rows]
    indices, classes = np.nonzero(labels) if labels.ndim == 2 else (slice(None), labels)
    shape = units.max(initial=0) + 1, len(snapshot.classes)
    return units, csr_array((np.ones(len(classes), int), (units[indices], classes)), shape).sign()


def _check_classes(snapshot: Snapshot, mask: np.ndarray, min_units: int, purpose: str) -> None:
    classes = np.array(snapshot.classes, object)
    if len(classes) < 2:
        raise InputError(
            f"Training needs at least two classes, but the data has only {format_items(classes)}. "
            "Check data.path and data.label_map."
        )
    counts = _build_membership(snapshot, np.flatnonzero(mask))[1].sum(0)
    if not counts.all():
        raise InputError(
            f"There is no training image of class {format_items(classes[counts == 0])}, though the "
            "validation or test set or the class list has it. Check the spelling, add images, or "
            "rename or drop the class with data.label_map."
        )
    if (counts < min_units).any():
        unit_name = "different images"
        remedy = "Add images, or merge or drop the class with data.label_map."
        if snapshot.has_groups:
            examples = format_items(np.unique(snapshot.groups[snapshot.groups != ""]), 2)
            unit_name = f"groups (such as {examples})"
            remedy += " If images of one group may be in different splits, set data.group=none."
        raise InputError(
            f"Class {format_items(classes[counts < min_units])} has fewer than {min_units} "
            f"{unit_name}, too few for {min_units} {purpose}. {remedy}"
        )


def _compute_unit_keys(snapshot: Snapshot) -> np.ndarray:
    """Return uint64 [2, N]: a hash and a serial number for each image's unit.

    They are those of its group name, as "P" and 17 for "P17", or else its lowest digest and 0.
    """
    names, name_indices = np.unique(snapshot.groups, return_inverse=True)
    parsed = [SERIAL_NUMBER.split(get_group_key(name), 1) for name in names.tolist()]
    prefixes = np.array([f"#{tokens[0]}" for tokens in parsed])
    numbers = np.array([int(tokens[1]) if tokens[1:] else 0 for tokens in parsed], np.uint64)
    has_no_group = snapshot.groups == ""
    hashes = np.where(has_no_group, snapshot.digests, hash_groups(prefixes, "")[name_indices])
    keys = np.stack([hashes, numbers[name_indices]])
    order = np.lexsort((*keys, has_no_group))
    _, first, inverse = np.unique(snapshot.unit_ids[order], return_index=True, return_inverse=True)
    representatives = np.empty_like(order)
    representatives[order] = order[first][inverse]
    return keys[:, representatives]


def _compute_positions(
    snapshot: Snapshot, rows: np.ndarray, keys: np.ndarray, seed: int
) -> np.ndarray:
    """Return a position in 0..1 for each of `rows`.

    Serial numbers advance the position by an irrational step. That spreads consecutive patient ids
    evenly, where independent hashes could put half of 30 patients in the test set. A fixed dataset
    never grows, so it uses quantiles per class, which give exact fractions.
    """
    hashes, numbers = keys[:, rows]
    step = TEST_STEP if seed == TEST_SEED else VALIDATION_STEP * (seed + 1) % 2**64
    positions = ((_scramble_keys(hashes, seed) + numbers * np.uint64(step)) >> 11) / 2**53
    if snapshot.is_fixed:
        for members in group_by_stratum(np.arange(len(rows)), snapshot.strata[rows]):
            ranks = np.searchsorted(np.sort(positions[members]), positions[members])
            positions[members] = (ranks + 0.5) / len(members)
    return positions


def _select_holdout(
    snapshot: Snapshot, rows: np.ndarray, positions: np.ndarray, limit: float, min_remaining: int
) -> np.ndarray:
    """Return a mask over `rows` of the units whose position is below `limit`.

    Each class then gets at least one selected unit, and keeps at least `min_remaining` others.
    """
    units, membership = _build_membership(snapshot, rows)
    unit_positions = np.ones(membership.shape[0])
    np.minimum.at(unit_positions, units, positions)
    is_selected = unit_positions < limit
    by_class = membership.T.tocsr()
    totals = membership.sum(0)

    def list_members(class_index: np.integer) -> np.ndarray:
        members = by_class[[class_index]].indices
        return members[np.argsort(unit_positions[members], kind="stable")]

    for class_index in np.flatnonzero(totals - by_class @ is_selected < min_remaining):
        members = list_members(class_index)
        selected = members[is_selected[members]]
        is_selected[selected[max(len(members) - min_remaining, 0) :]] = False
    counts = by_class @ is_selected
    for class_index in np.flatnonzero(counts == 0):
        for unit in list_members(class_index):
            classes = membership[[unit]].indices
            if not counts[class_index] and (totals - counts > min_remaining)[classes].all():
                is_selected[unit] = True
                counts[classes] += 1
            if counts[class_index]:
                break
    return is_selected[units]


def exclude_overlap(
    snapshot: Snapshot, splits: np.ndarray, split: Split, others: list[Split]
) -> Iterator[str]:
    """Mark the rows of `split` that share a unit with `others` as EXCLUDED, and yield notes."""
    in_others = np.isin(splits, others)
    overlaps = (splits == split) & np.isin(snapshot.unit_ids, snapshot.unit_ids[in_others])
    is_copy = overlaps & np.isin(snapshot.copy_ids, snapshot.copy_ids[in_others])
    splits[overlaps] = EXCLUDED
    title = SPLIT_TITLES[split]
    other_titles = " or ".join(SPLIT_TITLES[other] for other in others)
    if is_copy.any():
        note = f"{is_copy.sum():,} {title} images are left out as copies of {other_titles} images"
        yield f"{note} (data.official_split=true keeps them)" if split == Split.TEST else note
    is_group_member = overlaps & ~is_copy
    if is_group_member.any():
        yield (
            f"{is_group_member.sum():,} {title} images are left out, since the source's split "
            f"divides their groups, which also have {other_titles} images: "
            f"{format_items(np.unique(snapshot.groups[is_group_member]))} (data.group=none keeps "
            "them)"
        )


def _scramble_keys(keys: np.ndarray, seed: int) -> np.ndarray:
    """Multiply by an odd number modulo 2**64, which is a different permutation for each seed."""
    factor = np.frombuffer(hashlib.sha256(str(seed).encode()).digest()[:8], "<u8") | np.uint64(1)
    return keys * factor


def shuffle_rows(keys: np.ndarray, mask: np.ndarray, seed: int) -> np.ndarray:
    """Return the rows of `mask` in a pseudorandom order, from their uint64 `keys` and `seed`."""
    rows = np.flatnonzero(mask)
    return rows[np.argsort(_scramble_keys(keys[rows], seed), kind="stable")]


def group_by_stratum(rows: np.ndarray, strata: np.ndarray) -> list[np.ndarray]:
    """Partition `rows` by their value in `strata`, keeping the order within each stratum."""
    rows = rows[np.argsort(strata[rows], kind="stable")]
    return np.split(rows, np.unique(strata[rows], return_index=True)[1][1:])


def order_rows(snapshot: Snapshot, mask: np.ndarray) -> np.ndarray:
    """Return the rows of `mask` in an order that follows their content, stratified by prefix."""
    rows = shuffle_rows(snapshot.digests, mask, ORDER_SEED)
    return interleave_rows(group_by_stratum(rows, snapshot.strata))
