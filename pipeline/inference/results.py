"""The result types of `predict` and `explain`. Imports neither torch nor MLflow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

INPUT_PREFIX = "input/"  # of an input column that has the name of a result column
RESULT_NAMES = ("label", "decision_rule", "capsules", "error")
RESULT_PREFIXES = ("score/", "probability/")


@dataclass(frozen=True)
class Prediction:
    """A model's output for one input. With an `error`, it has no label and no scores."""

    path: str  # as typed, or `FILE[ROW]`
    label: str | list[str] | None  # a list for a multi-label model
    scores: dict[str, float]  # by class, such as the capsule lengths
    probabilities: dict[str, float] | None = None  # set if the model is calibrated
    decision_rule: str | None = None  # set if the label may not be the most probable class
    error: str | None = None  # why the image is missing or unreadable
    cells: Mapping[str, Any] | None = None  # the input table's row, by column name
    capsules: list[list[float]] | None = None  # [classes, dimensions], if requested


@dataclass(frozen=True)
class OutputColumns:
    """The columns of predictions as a table: those of the inputs, then those of the results."""

    input_names: Sequence[str]
    has_path_column: bool  # whether the input column `path` holds `Prediction.path`
    classes: Sequence[str]
    is_calibrated: bool
    is_multilabel: bool
    decision_rule: str | None
    has_capsules: bool

    @cached_property
    def input_headings(self) -> dict[str, str]:
        """The heading of each input column, which no other column has."""
        reserved_names = RESULT_NAMES if self.has_path_column else ("path", *RESULT_NAMES)
        used_names = set(self.input_names)
        headings = {}
        for name in self.input_names:
            heading = name
            if name in reserved_names or name.startswith(RESULT_PREFIXES):
                while heading in used_names:
                    heading = INPUT_PREFIX + heading
                used_names.add(heading)
            headings[name] = heading
        return headings

    @cached_property
    def headings(self) -> list[str]:
        """All column names, in order."""
        return list(self.build_row(Prediction("", None, {})))

    def build_row(self, prediction: Prediction) -> dict[str, Any]:
        """Return the values of `prediction` by heading, with None for those that it lacks."""
        cells = prediction.cells or {}
        row: dict[str, Any] = {} if self.has_path_column else {"path": prediction.path}
        row |= {heading: cells.get(name) for name, heading in self.input_headings.items()}
        if self.has_path_column and "path" not in cells:
            row["path"] = prediction.path
        row["label"] = prediction.label
        row |= {f"score/{name}": prediction.scores.get(name) for name in self.classes}
        if self.is_calibrated:
            probabilities = prediction.probabilities or {}
            row |= {f"probability/{name}": probabilities.get(name) for name in self.classes}
        if self.decision_rule:
            row["decision_rule"] = prediction.decision_rule
        if self.has_capsules:
            row["capsules"] = prediction.capsules
        row["error"] = prediction.error
        return row


class PredictionStream(Iterator[Prediction]):
    """An iterator of predictions, whose `columns` are known before the first one."""

    def __init__(self, columns: OutputColumns, predictions: Iterator[Prediction]) -> None:
        self.columns = columns
        self._predictions = predictions

    def __next__(self) -> Prediction:
        return next(self._predictions)


@dataclass(frozen=True)
class Explanation:
    """A heat map for one image."""

    path: str
    label: str  # the class that the heat map explains
    file: str  # the path of the rendered heat map
    heat: list[list[float]]  # [H, W] over the preprocessed image, in 0..1
