"""Loading the images to score a model on: its own splits, or new images that it has not seen."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from capsnet.serving.predictor import Predictor
from pipeline.config.schema import Data
from pipeline.console import print_notice_once
from pipeline.data.cache import READ_ERRORS
from pipeline.data.dataset import Dataset
from pipeline.data.exclusion import exclude_seen_images
from pipeline.data.load import inherit_settings, locate_manifest
from pipeline.data.manifest import Manifest
from pipeline.data.records import Split
from pipeline.errors import InputError
from pipeline.evaluation.manifest_migration import migrate_manifests
from pipeline.evaluation.model_inputs import convert_classes, get_data_settings, load_model_snapshot
from pipeline.journal.store import Journal, iter_journal_headers
from pipeline.training.provenance import read_manifests
from pipeline.training.storage import MANIFEST_PREFIX

INHERITED_FIELDS = (
    *("group", "exclude", "axes", "table_shape"),
    *("image_column", "label_columns", "label_separator", "label_map"),
)


def get_manifests(model: Predictor, data: Data | None = None) -> list[Manifest]:
    """Return the manifest of each run that produced `model`, ancestors first.

    An ensemble has those of all its members, which share one test split.
    A model of release 0.5.0 or earlier is migrated, from its own data or else from `data`.
    """
    if "manifests" in model.checkpoint:
        return read_manifests(model.checkpoint)
    return migrate_manifests(model, data)


def load_own_dataset(model: Predictor, data: Data | None = None) -> Dataset:
    """Load the splits that `model` was trained with, matching the images by content.

    They are searched for in `data` if given. Otherwise the original path is tried, then the paths
    of the other runs in this store. Missing images are omitted; see `Dataset.count_missing_images`.

    Raises:
        InputError: The model has no manifest, or no location has any of its test images.
    """
    manifests = get_manifests(model, data)
    if not manifests or not manifests[-1].settings:
        raise InputError(
            "The model's training data has moved or changed, and its checkpoint has no manifest. "
            "Set data.path=PATH to score the images that it has not seen."
        )
    manifest = manifests[-1]
    if data:
        return locate_manifest(
            manifest, inherit_settings(data, manifest.settings, INHERITED_FIELDS)
        )
    training_data = Data.model_validate(manifest.settings)
    location = training_data.path or training_data.name
    cause = f"None of the test images of this model is in {location}."
    try:
        dataset = locate_manifest(manifest, training_data)
        if len(dataset.test):
            return dataset
    except InputError as error:
        cause = str(error)
    for settings in _iter_alternative_locations(manifest):
        with suppress(InputError):
            dataset = locate_manifest(manifest, settings)
            if len(dataset.test):
                print_notice_once(f"The model's images have moved; using those in {settings.path}.")
                return dataset
    raise InputError(
        f"{cause} "
        "If its images have moved, run: capsnet evaluate MODEL data.path=PATH --own-test-set"
    )


def load_unseen_dataset(model: Predictor, data: Data) -> Dataset:
    """Load `data` as a dataset whose test split has only images that `model` has not seen.

    The candidates are the test split that `data` defines, or all its images if it defines none.

    Raises:
        InputError: The classes or label counts do not match the model, or no image remains.
    """
    if training_data := get_data_settings(model):
        is_same_location = (training_data.name, training_data.path) == (data.name, data.path)
        is_same_subset = training_data.viewpoints == data.viewpoints
        if is_same_location and is_same_subset and training_data.model_extra == data.model_extra:
            data = training_data.model_copy(
                update=data.model_dump(exclude_defaults=True, exclude={"augment"})
            )
            if not data.path:
                return load_own_dataset(model)
        if not data.path:  # a plug-in's dataset needs it to accept floats outside 0..1
            data = data.model_copy(update={"pixel_range": training_data.pixel_range})
        data = inherit_settings(data, training_data.model_dump(), INHERITED_FIELDS)
    snapshot = convert_classes(load_model_snapshot(model, data), model)
    is_test = snapshot.source_splits == Split.TEST
    rows = np.flatnonzero(is_test | ~is_test.any())
    dataset = Dataset(snapshot, data, rows[:0], rows[:0], rows)
    if model.labels_per_image not in (None, dataset.labels_per_image):
        raise InputError(
            f"The model predicts {model.labels_per_image} label(s) per image, but the images in "
            f"{data.path or data.name} have {dataset.labels_per_image or 'varying numbers'}."
        )
    manifests = get_manifests(model, data)
    has_groups = any(manifest.group_hashes.any() for manifest in manifests)
    if has_groups and not snapshot.has_groups and data.group != "none":
        print_notice_once(
            "The model's data had groups, and these images have none. Set data.group, or new "
            "images of a group that it has seen are scored."
        )
    dataset = exclude_seen_images(dataset, manifests, "the model")
    if not len(dataset.test):
        raise InputError(f"No image is left to score: {'. '.join(dataset.notes)}.")
    return dataset


def _iter_alternative_locations(manifest: Manifest) -> Iterator[Data]:
    """Yield the data settings of this store's runs that used some of the manifest's images."""
    tried_paths = {manifest.settings["path"]}
    for directory, header in iter_journal_headers():
        path = header["config"]["data"]["path"]
        if path is None or path in tried_paths:
            continue
        with suppress(InputError, StopIteration, *READ_ERRORS):
            journal = Journal.open(directory)
            files = journal.get_trial_files(0).parent
            name = next(name for name in files.list_names() if name.startswith(MANIFEST_PREFIX))
            digests = Manifest.from_bytes(files.read(name)).identities["digest"]
            if np.isin(manifest.identities["digest"], digests).any():
                tried_paths.add(path)
                yield journal.header.config.data
