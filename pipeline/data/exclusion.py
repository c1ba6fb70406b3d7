"""Keeps the images that a model has seen, with their copies and groups, out of its scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.data.copies import find_copies
from pipeline.data.dataset import Dataset
from pipeline.data.manifest import Manifest, hash_groups
from pipeline.data.records import Split
from pipeline.data.snapshot import Snapshot
from pipeline.errors import format_items

TRAINED_SPLITS, SEEN_SPLITS = (Split.TRAIN,), (Split.TRAIN, Split.VAL)


def find_seen_images(
    snapshot: Snapshot, manifests: Sequence[Manifest], splits: Sequence[Split]
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks over `snapshot`, for the images in `splits` of any of the `manifests`.

    The first marks those images and their copies. The second also marks all images that share a
    group with one of them.
    """
    selections = [manifest.select_rows(np.isin(manifest.splits, splits)) for manifest in manifests]
    seen_identities = [selection.identities for selection in selections]
    copy_ids = find_copies(np.concatenate([snapshot.identities, *seen_identities]))
    snapshot_ids, seen_ids = np.split(copy_ids, [len(snapshot.ids)])
    is_copy = np.isin(snapshot_ids, seen_ids)
    is_related = is_copy.copy()
    if snapshot.has_groups:
        for selection in selections:
            hashes = hash_groups(snapshot.groups, selection.salt)
            is_related |= np.isin(hashes, selection.group_hashes) & (hashes != 0)
    return is_copy, np.isin(snapshot.unit_ids, snapshot.unit_ids[is_related])


def exclude_seen_images(
    dataset: Dataset, manifests: Sequence[Manifest], model_name: str
) -> Dataset:
    """Drop validation rows that the runs of `manifests` trained on, and test rows that they saw."""
    if not manifests:
        return dataset
    kept_rows, notes = [], list(dataset.notes)
    for title, rows, splits, verb in (
        ("validation", dataset.val, TRAINED_SPLITS, "trained"),
        ("test", dataset.test, SEEN_SPLITS, "trained or validated"),
    ):
        if len(rows):
            is_copy, is_related = find_seen_images(dataset.snapshot, manifests, splits)
            is_copy, is_related = is_copy[rows], is_related[rows]
            cause = f"{title} images are left out, since {model_name} was {verb} on"
            if is_copy.any():
                notes.append(f"{is_copy.sum():,} {cause} them or on copies")
            in_group = is_related & ~is_copy
            if in_group.any():
                names = format_items(np.unique(dataset.snapshot.groups[rows[in_group]]))
                notes.append(
                    f"{in_group.sum():,} {cause} their groups: {names} (data.group=none keeps them)"
                )
            rows = rows[~is_related]
        kept_rows.append(rows)
    val, test = kept_rows
    return replace(
        dataset,
        val=val,
        test=test,
        notes=tuple(notes),
        excluded_count=dataset.excluded_count + len(dataset.test) - len(test),
        history=tuple(manifests),
        stored_manifest=None,
    )
