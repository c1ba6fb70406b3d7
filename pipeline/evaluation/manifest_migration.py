"""Reconstructing the manifest of a model of release 0.5.0 or earlier, whose checkpoint has none."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from capsnet.serving.predictor import Predictor
from pipeline.config.schema import Data
from pipeline.console import print_notice_once
from pipeline.data.cache import READ_ERRORS, compute_key
from pipeline.data.dataset import Dataset
from pipeline.data.exclusion import exclude_seen_images
from pipeline.data.listing import open_sources
from pipeline.data.load import match_digests
from pipeline.data.manifest import Manifest
from pipeline.data.records import Split
from pipeline.data.splits import assign_splits
from pipeline.environment import get_home_directory
from pipeline.errors import InputError
from pipeline.evaluation.model_inputs import (
    convert_classes,
    get_data_settings,
    get_preprocessing,
    load_model_snapshot,
)
from pipeline.files import write_file_atomically
from pipeline.training.provenance import read_manifests


@lru_cache(maxsize=2)
def migrate_manifests(model: Predictor, data: Data | None) -> list[Manifest]:
    """Return the manifests of the runs that produced `model`, reconstructing its own.

    The reconstruction reads the model's original data, or else `data`, and is saved in case the
    data changes later. If the data has already changed, the last manifest is an approximation.
    """
    from pipeline.data.migration import reconstruct_dataset

    stored_manifests = read_manifests(model.checkpoint)
    ancestor_manifests = stored_manifests[:-1]
    training_data = get_data_settings(model)
    data_record = model.checkpoint.get("data")
    locations = [training_data] if training_data and _is_available(training_data) else []
    new_path = data.path if data else None
    if training_data and training_data.path and new_path and new_path != training_data.path:
        locations.append(training_data.model_copy(update={"path": new_path, "image_folder": None}))
    if training_data and data_record:
        split_version = data_record["split_version"]
        fingerprints = data_record["fingerprints"]
        is_refit = split_version == 2 and "calibration" not in model.checkpoint
        key = compute_key(fingerprints, model.preprocessing, model.image_shape)
        file = get_home_directory() / "manifests" / f"{key}.npz"
        manifest = None
        with suppress(*READ_ERRORS):
            manifest = Manifest.from_bytes(file.read_bytes())
        if not manifest:
            for location in locations:
                preprocessing = get_preprocessing(model, location)
                dataset = reconstruct_dataset(
                    location, split_version, fingerprints, ancestor_manifests, preprocessing
                )
                if dataset:
                    manifest = dataset.manifest
                    write_file_atomically(file, manifest.to_bytes())
                    break
        if manifest:
            manifest = manifest.apply_training_settings(training_data.limit, is_refit)
            return [*ancestor_manifests, manifest]
    if training_data and training_data.path and _is_available(training_data):
        with suppress(InputError):
            approximation = _approximate_manifest(model, training_data, stored_manifests)
            return [*stored_manifests, approximation]
    if not stored_manifests:
        print_notice_once(
            "The model's checkpoint does not list its training images, and its training data is "
            "unavailable. Verify that the images to score include no training images."
        )
    return stored_manifests


def _approximate_manifest(
    model: Predictor, data: Data, stored_manifests: list[Manifest]
) -> Manifest:
    """Estimate the splits of a model whose data has changed, so that its test set is unknown."""
    snapshot = load_model_snapshot(model, data)
    if not stored_manifests:
        print_notice_once(
            f"{data.path} has changed since the model was trained, so all of it counts as seen."
        )
        rows = np.arange(len(snapshot.ids))
        return replace(Dataset(snapshot, data, rows, rows[:0], rows[:0]).manifest, settings={})
    print_notice_once(
        f"{data.path} has changed since the model was trained, and its checkpoint has no manifest. "
        "Its test set is the current test split, without the images that it has seen."
    )
    if new_classes := set(snapshot.classes) - set(model.classes):
        data = data.model_copy(update={"label_map": tuple(dict.fromkeys(new_classes).items())})
        snapshot = load_model_snapshot(model, data)
    rows = match_digests(stored_manifests[-1].identities["digest"], snapshot.digests)
    splits = stored_manifests[-1].splits
    train = rows[(rows >= 0) & (splits == Split.TRAIN)]
    val = rows[(rows >= 0) & (splits == Split.VAL)]
    test = assign_splits(snapshot, data).test
    dataset = Dataset(convert_classes(snapshot, model), data, train, val, test)
    unseen_rows = exclude_seen_images(dataset, stored_manifests, "the model").test
    return replace(dataset, test=unseen_rows).manifest


def _is_available(data: Data) -> bool:
    """Return whether `data` is on disk. A migration never downloads a built-in dataset."""
    if data.path:
        return Path(data.path).exists()
    return data.name == "digits" or bool(open_sources(data)[Split.TRAIN].list_files())
