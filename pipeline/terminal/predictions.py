"""Streaming writers for predictions, whose memory use does not grow with the number of images."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from pipeline.files import write_csv
from pipeline.inference.results import Explanation, Prediction, PredictionStream
from pipeline.terminal.tables import escape_control_characters, join_labels

MAX_LABEL_WIDTH = 40  # characters
OPTIONAL_FIELDS = ("decision_rule", "cells", "capsules")


def write_predictions_table(predictions: PredictionStream, file: TextIO) -> None:
    """Write `predictions` to `file` as aligned columns of label, score, probability and path."""
    columns = predictions.columns
    label_width = max(map(len, columns.classes)) * (3 if columns.is_multilabel else 1)
    label_width = max(len("label"), min(label_width, MAX_LABEL_WIDTH))
    if columns.decision_rule:
        print(f"Labels: {columns.decision_rule}", file=file)
    headings = "score  probability" if columns.is_calibrated else "score"
    print(f"{'label':{label_width}}  {headings}  path", file=file)
    for prediction in predictions:
        path = escape_control_characters(prediction.path)
        if prediction.label is None:
            error = escape_control_characters(str(prediction.error))
            print(f"{'':{label_width}}  {'error':{len(headings)}}  {path}  ({error})", file=file)
            continue
        scores = prediction.scores
        if isinstance(prediction.label, str):
            class_name = prediction.label
        else:
            class_name = max(scores, key=scores.__getitem__)
        values = f"{scores[class_name]:.3f}"
        if prediction.probabilities:
            values += f"  {prediction.probabilities[class_name]:11.3f}"
        label = escape_control_characters(join_labels(prediction.label))
        print(f"{label:{label_width}}  {values}  {path}", file=file)


def write_predictions_csv(predictions: PredictionStream, file: TextIO) -> None:
    """Write `predictions` to `file` as CSV, with the score and probability of every class."""

    def iter_rows() -> Iterator[Sequence[Any]]:
        yield predictions.columns.headings
        for prediction in predictions:
            row = predictions.columns.build_row(prediction)
            row["label"] = join_labels(prediction.label or "")
            yield list(row.values())

    write_csv(iter_rows(), file)


def write_predictions_json(predictions: Iterable[Prediction | Explanation], file: TextIO) -> None:
    """Write `predictions` to `file` as a JSON array, omitting the OPTIONAL_FIELDS that are None."""
    file.write("[")
    try:
        for index, prediction in enumerate(predictions):
            fields = {
                name: value
                for name, value in vars(prediction).items()
                if value is not None or name not in OPTIONAL_FIELDS
            }
            if fields.get("cells"):  # JSON has no NaN or infinity
                fields["cells"] = json.loads(
                    json.dumps(dict(fields["cells"]), default=str), parse_constant=lambda _: None
                )
            separator = ",\n " if index else ""
            file.write(separator + json.dumps(fields))
    finally:  # keep the JSON valid if the iterator ends with an error about unreadable files
        file.write("]\n")
