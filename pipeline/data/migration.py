"""Reconstructs the splits of runs from release 0.5.0 and earlier, which stored no manifest.

Such a run has its data settings, a fingerprint of each split, and a split version: 1 up to release
0.4.1, and 2 in 0.5.0. The algorithms here must never change.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from capsnet.serving.images import FULL_RANGES, Preprocessing, to_pixels
from pipeline.config.schema import Data
from pipeline.data.copies import find_copies
from pipeline.data.dataset import Dataset
from pipeline.data.exclusion import (
    SEEN_SPLITS,
    TRAINED_SPLITS,
    exclude_seen_images,
    find_seen_images,
)
from pipeline.data.identity import IDENTITY_DTYPE, compute_digest
from pipeline.data.image_files import TABLE_EXTENSIONS
from pipeline.data.load import load_snapshot
from pipeline.data.manifest import Manifest
from pipeline.data.records import Split
from pipeline.data.snapshot import Snapshot
from pipeline.data.sources.builtin import read_digits
from pipeline.data.splits import (
    exclude_overlap,
    group_by_stratum,
    list_holdouts,
    order_rows,
    shuffle_rows,
)
from pipeline.errors import InputError

# The rows of `seen` in a checkpoint of format 2.
SEEN_DTYPE = np.dtype([("digest", "<u8"), ("sketch", "i1", 32), ("form", "u1")])
SWAP_CANDIDATE_COUNT, MAX_SWAPS = 100, 100


def convert_seen_list(train: np.ndarray, val: np.ndarray) -> Manifest:
    """Return a manifest with only the identities, from the uint8 arrays of one run in `seen`."""
    seen = train.view(SEEN_DTYPE), val.view(SEEN_DTYPE)
    identities = np.zeros(sum(map(len, seen)), IDENTITY_DTYPE)
    for name in SEEN_DTYPE.names or ():
        identities[name] = np.concatenate(seen)[name]
    splits = np.repeat(np.array([Split.TRAIN, Split.VAL], np.int8), list(map(len, seen)))
    zeros = np.zeros(len(splits), np.uint64)
    return Manifest(identities, zeros, splits, zeros, "", [], Preprocessing((1, 1, 1)), {}, {}, 0)


def reconstruct_dataset(
    data: Data,
    version: int,
    fingerprints: Mapping[str, str] | None,
    history: Sequence[Manifest] = (),
    preprocessing: Preprocessing | None = None,
) -> Dataset | None:
    """Return the dataset with these `fingerprints`, or None if the data has changed.

    Args:
        fingerprints: None for a fold that no trial has used yet.
        history: Of the model that the run started from.
        preprocessing: The model's, if there is one.
    """
    for settings, snapshot in _iter_candidate_snapshots(data, version, preprocessing):
        # Some layouts were read as having no splits, and are now recognized.
        for splits in snapshot.source_splits, np.zeros_like(snapshot.source_splits):
            with suppress(ValueError, IndexError):  # too few images for the algorithm
                dataset = _assign_splits(snapshot, splits.copy(), settings, version, history)
                if fingerprints in (None, dataset.fingerprints):
                    return _finalize_dataset(dataset, snapshot, version)
    return None


def _iter_candidate_snapshots(
    data: Data, version: int, preprocessing: Preprocessing | None
) -> Iterator[tuple[Data, Snapshot]]:
    """Yield the ways to read `data` as the old releases may have, the most likely first."""
    variants = [data]
    if data.path:
        is_array = data.path.lower().endswith(".npz") or bool(data.table_shape)
        is_table = data.path.lower().endswith(TABLE_EXTENSIONS)
        options = {
            "axes": [data.axes, "NHWC", "NCHW"] if is_array else [None],
            "group": [data.group, "none"] if version == 2 else ["none"],
            "label_separator": [data.label_separator, "|", ";"] if is_table else [None],
            "exclude": [()],  # with these two, no layout is reported as ambiguous
            "label_map": [()],
            "extra_band": [data.extra_band if version == 2 else "alpha"],
        }
        updates = (dict(zip(options, values, strict=True)) for values in product(*options.values()))
        variants = list(dict.fromkeys(data.model_copy(update=update) for update in updates))
    for variant in variants:
        with suppress(InputError):
            if version == 2:
                yield variant, load_snapshot(variant, preprocessing, tiff_tags=False)
                continue
            shape = (preprocessing or load_snapshot(variant, tiff_tags=False).preprocessing).shape
            # Version 1 scaled files by their type, and arrays by their highest value.
            maxima = (1, 255, 65535) if data.path and not is_table else (255,)
            scaled = (dict.fromkeys(("integer", "float"), (0, maximum)) for maximum in maxima)
            for ranges in {"integer": FULL_RANGES["integer"]}, *scaled:
                with suppress(InputError):
                    yield variant, load_snapshot(variant, Preprocessing(shape, ranges))


def _assign_splits(
    snapshot: Snapshot, splits: np.ndarray, data: Data, version: int, history: Sequence[Manifest]
) -> Dataset:
    identities = snapshot.identities.copy()
    identities["detail"] = 0
    snapshot = replace(snapshot, identities=identities, copy_ids=find_copies(identities))
    lowest_digests = np.full(snapshot.unit_ids.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest_digests, snapshot.unit_ids, snapshot.digests)
    keys = lowest_digests[snapshot.unit_ids]
    hashed_snapshot = snapshot
    select_holdout = _select_holdout_v2
    if version == 1:  # it hashed the pixels after preprocessing
        images = snapshot.images
        if data.name == "digits":
            images = np.array(
                [to_pixels(i[..., None], snapshot.preprocessing) for i in read_digits()[0]]
            )
        identities = identities.copy()
        identities["digest"] = keys = np.array(list(map(compute_digest, images)), np.uint64)
        hashed_snapshot = replace(
            snapshot, identities=identities, source_shape=list(images.shape[1:])
        )
        select_holdout = _select_holdout_v1
    holdouts = list_holdouts(splits, data)
    for index, (split, fraction, seed) in enumerate(holdouts):
        rows = shuffle_rows(keys, splits == Split.TRAIN, seed)
        splits[select_holdout(hashed_snapshot, rows, fraction, len(holdouts) - index)] = split
    if data.fold:
        splits[splits == Split.VAL] = Split.TRAIN
        rows = shuffle_rows(keys, splits == Split.TRAIN, data.split_seed)
        splits[_select_fold(hashed_snapshot, rows, *data.fold_number_and_count)] = Split.VAL
    test_count = int(np.count_nonzero(splits == Split.TEST))
    if version == 2 and data.path:
        overlaps = [(Split.VAL, [Split.TRAIN]), (Split.TEST, [Split.TRAIN, Split.VAL])]
        if snapshot.is_official:
            overlaps = [(Split.TRAIN, [Split.VAL, Split.TEST])]
        for split, others in overlaps:
            list(exclude_overlap(snapshot, splits, split, others))
    train, val, test = (order_rows(hashed_snapshot, splits == split) for split in Split)
    if history:
        val = val[~find_seen_images(snapshot, history, TRAINED_SPLITS)[1][val]]
        test = test[~find_seen_images(snapshot, history, SEEN_SPLITS)[1][test]]
    return Dataset(
        hashed_snapshot, data, train, val, test, (), test_count - len(test), tuple(history)
    )


def _finalize_dataset(dataset: Dataset, snapshot: Snapshot, version: int) -> Dataset:
    """Return `dataset` on `snapshot`, with a manifest that keeps the old fingerprints."""
    fingerprints = dataset.fingerprints
    dataset = replace(dataset, snapshot=snapshot)
    if version == 1 and not snapshot.is_official:  # its test set may have copies of seen images
        filtered = exclude_seen_images(dataset, [dataset.manifest], "the model")
        dataset = replace(dataset, test=filtered.test, excluded_count=filtered.excluded_count)
    return replace(dataset, stored_manifest=replace(dataset.manifest, fingerprints=fingerprints))


def _select_holdout_v1(
    snapshot: Snapshot, rows: np.ndarray, fraction: float, min_remaining: int
) -> np.ndarray:
    selected = []
    for members in group_by_stratum(rows, snapshot.strata):
        max_count = len(members) - min_remaining
        digests = snapshot.digests[members]
        count = min(max(round(len(members) * fraction), 1), max_count)
        with_copies = count + np.count_nonzero(digests[count:] == digests[count - 1])
        selected.append(members[: max(0, with_copies if with_copies <= max_count else count)])
    return np.concatenate(selected)


def _select_holdout_v2(
    snapshot: Snapshot, rows: np.ndarray, fraction: float, min_remaining: int
) -> np.ndarray:
    units, strata = _rank_units(snapshot, rows)
    sizes = np.bincount(units)
    is_selected = np.zeros(len(sizes), bool)
    for members in group_by_stratum(np.arange(len(sizes)), strata):
        offsets = np.cumsum(sizes[members]) - sizes[members]
        count = np.count_nonzero(offsets < max(round(sizes[members].sum() * fraction), 1))
        is_selected[members[: max(min(count, len(members) - min_remaining), 0)]] = True
    if snapshot.has_groups:
        _balance_groups(is_selected, units, snapshot.strata[rows], fraction, min_remaining)
    return rows[is_selected[units]]


def _rank_units(snapshot: Snapshot, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's unit, numbered by first occurrence, and each unit's rarest stratum."""
    _, first, inverse = np.unique(snapshot.unit_ids[rows], return_index=True, return_inverse=True)
    units = np.argsort(np.argsort(first))[inverse]
    rarest_first = np.argsort(np.bincount(snapshot.strata[rows]), kind="stable")
    ranks = np.full(len(first), len(rarest_first))
    np.minimum.at(ranks, units, np.argsort(rarest_first)[snapshot.strata[rows]])
    return units, rarest_first[ranks]


def _balance_groups(
    is_selected: np.ndarray,
    units: np.ndarray,
    strata: np.ndarray,
    fraction: float,
    min_remaining: int,
) -> None:
    """Swap units in and out of `is_selected` while the strata approach `fraction`."""
    from scipy.sparse import csr_array

    strata = np.unique(strata, return_inverse=True)[1]
    images = csr_array((np.ones(len(units), np.float32), (units, strata)))
    groups = images.sign()
    targets = images.sum(0) * fraction
    max_groups = groups.sum(0) - min_remaining
    for _ in range(MAX_SWAPS):
        removable = np.flatnonzero(is_selected)[:SWAP_CANDIDATE_COUNT]
        addable = np.flatnonzero(~is_selected)[:SWAP_CANDIDATE_COUNT]
        totals = []  # [removable + 1, addable + 1, strata], where index 0 moves no unit
        for table in images, groups:
            removed, added = (
                np.pad(table[candidates].toarray(), ((1, 0), (0, 0)))
                for candidates in (removable, addable)
            )
            totals.append(is_selected @ table - removed[:, None] + added)
        penalties = 1e4 * (totals[0] == 0), 1e6 * (totals[1] > max_groups)
        costs = (np.square(totals[0] / targets - 1) + penalties[0] + penalties[1]).sum(2)
        row, column = np.unravel_index(costs.argmin(), costs.shape)
        if costs[row, column] > costs[0, 0] - 1e-4:
            return
        is_selected[removable[row - 1 : row]] = False
        is_selected[addable[column - 1 : column]] = True


def _select_fold(snapshot: Snapshot, rows: np.ndarray, fold: int, fold_count: int) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    units, strata = _rank_units(snapshot, rows)
    if snapshot.has_groups:
        folds = StratifiedGroupKFold(fold_count).split(rows, snapshot.strata[rows], units)
        return rows[list(folds)[fold - 1][1]]
    selected_units = list(StratifiedKFold(fold_count).split(strata, strata))[fold - 1][1]
    return rows[np.isin(units, selected_units)]
