"""Predicting the labels of input rows in batches."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.config.devices import convert_device_errors
from pipeline.config.schema import Data
from pipeline.console import track_progress
from pipeline.data.decoding import decode_images
from pipeline.data.records import InputRow
from pipeline.errors import InputError
from pipeline.inference.inputs import Inputs
from pipeline.inference.results import OutputColumns, Prediction, PredictionStream

if TYPE_CHECKING:
    from capsnet.serving.predictor import Predictor

LAYOUT_FIELDS = ("axes", "table_shape")
MAX_REPORTED_ERRORS = 10


class ErrorSummary:
    """Counts the inputs that failed, and keeps the first MAX_REPORTED_ERRORS messages."""

    def __init__(self) -> None:
        self._messages: list[str] = []
        self._error_count = 0

    def add_error(self, message: str) -> None:
        self._error_count += 1
        if len(self._messages) < MAX_REPORTED_ERRORS:
            self._messages.append(message)

    def raise_errors(self) -> None:
        """Raise InputError if any error was added."""
        if not self._error_count:
            return
        lines = [f"{self._error_count:,} input(s) are missing or unreadable:", *self._messages]
        if omitted_count := self._error_count - len(self._messages):
            lines.append(f"And {omitted_count:,} more.")
        raise InputError("\n".join(lines))


def open_inputs(model: "Predictor", paths: Sequence[str | Path]) -> Inputs:
    """Open `paths`, whose arrays and pixel rows have the layout of the model's training data."""
    settings = (model.checkpoint.get("data") or {}).get("settings", {})
    layout = Data.model_validate(settings).model_dump(include=set(LAYOUT_FIELDS))
    return Inputs(paths, Data().model_copy(update=layout))


def build_columns(model: "Predictor", inputs: Inputs, capsules: bool) -> OutputColumns:
    """Return the columns of the predictions of `model` for `inputs`.

    Raises:
        InputError: `capsules` is true, and the model has none.
    """
    if capsules and not model.net.has_class_capsules:
        raise InputError("--capsules needs a capsule network, but the model has no capsules.")
    tables = [(row.name, row.cells) for row in inputs.first_rows if row.cells]
    path_matches = [cells["path"] == name for name, cells in tables if "path" in cells]
    return OutputColumns(
        input_names=list(dict.fromkeys(name for _, cells in tables for name in cells)),
        has_path_column=bool(path_matches) and all(path_matches),
        classes=model.classes,
        is_calibrated=bool(model.calibration),
        is_multilabel=model.labels_per_image != 1,
        decision_rule=model.decision_rule if model.overrides_probabilities else None,
        has_capsules=capsules,
    )


def stream_predictions(model: "Predictor", inputs: Inputs, capsules: bool) -> PredictionStream:
    """Return a prediction for each input. If some have errors, InputError follows the last."""

    def iter_predictions() -> Iterator[Prediction]:
        predictions = predict_inputs(model, inputs, capsules)
        if not sys.stdout.isatty():  # in a terminal, the printed results show the progress
            predictions = track_progress(predictions, "Predicting", None)
        errors = ErrorSummary()
        for prediction in predictions:
            if prediction.error:
                errors.add_error(prediction.error)
            yield prediction
        errors.raise_errors()

    return PredictionStream(build_columns(model, inputs, capsules), iter_predictions())


def predict_inputs(
    model: "Predictor", rows: Iterable[InputRow], capsules: bool
) -> Iterator[Prediction]:
    """Yield a prediction for each of `rows`, in order."""
    decoded = decode_inputs(model, rows)
    while batch := list(islice(decoded, model.batch_size)):
        images = [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]
        with convert_device_errors():
            output = model.predict_batches([np.stack(images)], capsules) if images else {}
        results = zip(*(values.tolist() for values in output.values()), strict=True)
        for row, pixels in batch:
            if not isinstance(pixels, np.ndarray):
                yield Prediction(row.name, None, {}, error=str(pixels), cells=row.cells)
                continue
            result = dict(zip(output, next(results), strict=True))
            for key in result.keys() & {"scores", "probabilities"}:
                values = (round(value, 6) for value in result[key])
                result[key] = dict(zip(model.classes, values, strict=True))
            yield Prediction(row.name, cells=row.cells, **result)


def decode_inputs(
    model: "Predictor", rows: Iterable[InputRow]
) -> Iterator[tuple[InputRow, np.ndarray | Exception]]:
    """Yield each of `rows` with its pixels [C, H, W], or with its error."""
    rows, prefetched_rows = tee(rows)
    # A missing image is passed as empty content, which bounds the number of prefetched rows.
    images = (
        (name, b"" if isinstance(image, InputError) else image)
        for name, image, _ in prefetched_rows
    )
    for row, result in zip(rows, decode_images(images, model.preprocessing), strict=True):
        yield row, row.image if isinstance(row.image, InputError) else result
