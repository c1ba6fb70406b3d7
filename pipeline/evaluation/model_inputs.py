"""Decoding a dataset as a model expects it: with its preprocessing and its classes."""

from dataclasses import replace

import numpy as np

from capsnet.serving.images import Preprocessing
from capsnet.serving.predictor import Predictor
from pipeline.config.schema import Data
from pipeline.data.dataset import pad_shape
from pipeline.data.labels import match_class_names
from pipeline.data.listing import open_sources
from pipeline.data.load import load_snapshot
from pipeline.data.records import Split
from pipeline.data.snapshot import Snapshot
from pipeline.errors import InputError, format_items, format_suggestion


def get_data_settings(model: Predictor) -> Data | None:
    """Return the data settings that `model` was trained with, if its checkpoint has them."""
    data_record = model.checkpoint.get("data")
    return data_record and Data.model_validate(data_record["settings"])


def get_preprocessing(model: Predictor, data: Data) -> Preprocessing:
    """Return the preprocessing of `model`, minus the margin that `data` adds to overlay pairs."""
    margin = open_sources(data)[Split.TRAIN].overlay_shift
    return replace(model.preprocessing, shape=pad_shape(model.image_shape, -margin))


def load_model_snapshot(model: Predictor, data: Data) -> Snapshot:
    """Decode `data` with the preprocessing of `model`."""
    return load_snapshot(data, get_preprocessing(model, data))


def convert_classes(snapshot: Snapshot, model: Predictor) -> Snapshot:
    """Return `snapshot` with labels that index the classes of `model`.

    Raises:
        InputError: `snapshot` has a class that the model lacks.
    """
    names = match_class_names(snapshot.classes, model.classes).values()
    if unknown_names := [name for name in names if name not in model.classes]:
        raise InputError(
            f"The model has no class {format_items(unknown_names)}. "
            f"{format_suggestion(unknown_names[0], model.classes)} "
            "data.label_map renames or drops classes."
        )
    indices = np.array([model.classes.index(name) for name in names])
    if snapshot.labels.ndim == 1:
        labels = indices[snapshot.labels]
    else:
        labels = snapshot.labels @ np.eye(len(model.classes), dtype=bool)[indices]
    return replace(snapshot, labels=labels, classes=model.classes)
