"""Loads the dataset that the settings name, or that a manifest lists."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np

from capsnet.serving.images import Preprocessing
from pipeline.config.schema import PREPROCESSING_FIELDS, READING_FIELDS, Data
from pipeline.console import show_spinner
from pipeline.data.axes import SIGNAL_HINT
from pipeline.data.cache import (
    compute_key,
    compute_state_key,
    get_or_create_snapshot,
    record_mirror_paths,
)
from pipeline.data.dataset import Dataset
from pipeline.data.exclusion import exclude_seen_images
from pipeline.data.labels import decode_labels, match_class_names
from pipeline.data.listing import create_listing, open_sources
from pipeline.data.manifest import Manifest
from pipeline.data.records import Split
from pipeline.data.snapshot import Snapshot
from pipeline.data.sources.mirrored import list_mirror_paths
from pipeline.data.splits import assign_splits, check_splits
from pipeline.environment import get_download_directory
from pipeline.errors import InputError

MAX_DEFAULT_ASPECT_RATIO = 8


def load_dataset(
    data: Data, history: Sequence[Manifest] = (), snapshot: Snapshot | None = None
) -> Dataset:
    """Split the images of `data` for a new run.

    Args:
        history: The manifests of the model that training starts from.
        snapshot: The result of `load_snapshot(data)`, if the caller has it.
    """
    snapshot = snapshot or load_snapshot(data)
    _, height, width = snapshot.source_shape
    if not data.image_size and max(height / width, width / height) > MAX_DEFAULT_ASPECT_RATIO:
        raise InputError(
            f"The images are {height}×{width}, which the default size would distort: resizing "
            f"mixes neighbouring rows, which may be separate signals. Set "
            f"'data.image_size=[{height},{width}]' to keep the size, or another to resize. "
            f"The network is 2-D. {SIGNAL_HINT}."
        )
    dataset = exclude_seen_images(assign_splits(snapshot, data), history, "the model to start from")
    ignored_tags = not all(manifest.preprocessing.tiff_tags for manifest in history)
    if ignored_tags and any(name.lower().endswith((".tif", ".tiff")) for name in snapshot.ids):
        # An ancestor identified these files without their tags, possibly as negatives.
        preprocessing = replace(snapshot.preprocessing, tiff_tags=False)
        untagged = replace(dataset, snapshot=load_snapshot(data, preprocessing))
        dataset = replace(
            exclude_seen_images(untagged, history, "the model to start from"), snapshot=snapshot
        )
    check_splits(dataset)
    return dataset


def load_snapshot(
    data: Data,
    preprocessing: Preprocessing | None = None,
    *,
    strict: bool = True,
    tiff_tags: bool = True,
) -> Snapshot:
    """Return the decoded images of `data`, from the cache if its files have not changed.

    Args:
        preprocessing: A model's, or None to learn one.
        strict: See `DataSource`.
        tiff_tags: That field of a learned preprocessing.
    """
    sources = open_sources(data, strict)
    with show_spinner("Listing the images"):
        state_key = compute_state_key(f for source in sources.values() for f in source.list_files())
        state_key += sources[Split.TRAIN].hash_content()
    settings = data.model_dump(include={*READING_FIELDS, *(data.model_extra or ())})
    source_key = compute_key(settings, strict, data.path or str(get_download_directory()))
    request_key = compute_key(data.model_dump(include=set(PREPROCESSING_FIELDS)), tiff_tags)
    if preprocessing:
        request_key = compute_key(preprocessing)

    def create_snapshot(file: IO[bytes]) -> Snapshot:
        from pipeline.data.snapshot_builder import build_snapshot

        record_mirror_paths(source_key, state_key, list_mirror_paths(sources.values()))
        return build_snapshot(create_listing(sources), preprocessing, tiff_tags, source_key, file)

    return get_or_create_snapshot(source_key, state_key, request_key, create_snapshot)


def load_readable_images(data: Data, preprocessing: Preprocessing) -> Snapshot:
    """Return a snapshot for looking up known images, even if training would reject `data`."""
    try:
        return load_snapshot(data, preprocessing)
    except InputError:
        return load_snapshot(data, preprocessing, strict=False)


def inherit_settings(data: Data, model_settings: Mapping[str, Any], names: Sequence[str]) -> Data:
    """Return `data` with each of a model's settings in `names` that is unset and valid for it.

    New data in the model's layout then gets the same groups and labels without repeating them.
    """
    model_data, defaults = Data.model_validate(model_settings), Data()
    inherited = {
        name: getattr(model_data, name)
        for name in names
        if getattr(data, name) == getattr(defaults, name) != getattr(model_data, name)
    }
    if not data.path or not inherited:
        return data
    subsets = [inherited]
    for omitted_name in inherited:
        subsets.append({name: value for name, value in inherited.items() if name != omitted_name})
    subsets.append({name: value for name, value in inherited.items() if name == "group"})
    for subset in filter(None, subsets):
        candidate = data.model_copy(update=subset)
        with suppress(InputError):
            create_listing(open_sources(candidate))
            return candidate
    return data


def locate_manifest(manifest: Manifest, data: Data) -> Dataset:
    """Find the images of `manifest` by content among those of `data`.

    The result has the manifest's splits, labels and preprocessing. Images that are not found are
    omitted.
    """
    snapshot = load_readable_images(data, manifest.preprocessing)
    rows = match_digests(manifest.identities["digest"], snapshot.digests)
    is_found = rows >= 0
    notes = _describe_label_changes(snapshot, manifest.select_rows(is_found))
    snapshot = snapshot.with_labels(rows[is_found], manifest.labels[is_found], manifest.classes)
    train, val, test = (rows[is_found & (manifest.splits == split)] for split in Split)
    stored = replace(manifest, settings=data.source.model_dump(mode="json"))
    return Dataset(snapshot, data, train, val, test, notes, manifest.excluded_count, (), stored)


def match_digests(digests: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Return a distinct index into `available` for each of `digests`, or -1 if none is left."""
    indices = defaultdict(list)
    for index, digest in reversed(list(enumerate(available.tolist()))):
        indices[digest].append(index)
    return np.array([indices[d].pop() if indices[d] else -1 for d in digests.tolist()], np.int64)


def _describe_label_changes(snapshot: Snapshot, manifest: Manifest) -> tuple[str, ...]:
    """A label is unchanged if any identical image has it, since copies may differ in theirs."""
    if not snapshot.classes:
        return ()

    def list_pairs(
        digests: np.ndarray, labels: np.ndarray, classes: list[str]
    ) -> set[tuple[int, frozenset[str]]]:
        names = decode_labels(labels, list(match_class_names(classes, manifest.classes).values()))
        sets = (frozenset([name] if isinstance(name, str) else name) for name in names)
        return set(zip(digests.tolist(), sets, strict=True))

    stored_pairs = list_pairs(manifest.identities["digest"], manifest.labels, manifest.classes)
    count = len(stored_pairs - list_pairs(snapshot.digests, snapshot.labels, snapshot.classes))
    if not count:
        return ()
    return (f"The labels of {count:,} images have changed; the run's stored labels are used",)
