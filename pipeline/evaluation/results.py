"""The result types of `evaluate` and `evaluate_all`. Imports neither torch nor MLflow."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.sweeps.formatting import format_mean_and_std


@dataclass(frozen=True)
class ClassScores:
    """The one-vs-rest test metrics of one class."""

    images: int
    recall: float | None  # sensitivity; None if no image has the class
    precision: float | None  # None if the class is never predicted
    specificity: float | None  # None if every image has the class


@dataclass(frozen=True)
class ScoredImage:
    """The true and the predicted labels of one test image."""

    path: str
    truth: str | list[str]
    prediction: str | list[str]
    scores: list[float]  # in the order of the classes
    probabilities: list[float] | None = None  # set if the model is calibrated
    typed_path: str | None = None  # `path` as in the table's cell, or below `data.path` as typed


@dataclass(frozen=True)
class Evaluation:
    """A model's results on one test set."""

    metrics: dict[str, float]  # `test/NAME` on clean images, and `pgd/NAME` and so on
    classes: dict[str, ClassScores]
    images: list[ScoredImage]
    positive: str | None  # the positive class of a binary task
    fingerprint: str  # of the test images
    custom_metric_names: list[str]  # the metrics that plug-ins define
    decision_rule: str  # how scores become labels
    image_shape: tuple[int, int, int]  # the model's input: channels, height and width
    # By the name of each attack or corruption: its description, and the predictions under it.
    perturbations: dict[str, str] = field(default_factory=dict)
    perturbed_images: dict[str, list[ScoredImage]] = field(default_factory=dict)

    def flatten_metrics(self) -> dict[str, float]:
        """Return `metrics` plus the per-class metrics, as `test/recall/NAME` and so on."""
        return self.metrics | {
            f"test/{metric}/{name}": value
            for name, scores in self.classes.items()
            for metric, value in vars(scores).items()
            if value is not None
        }


@dataclass(frozen=True)
class PointScores:
    """The validation and test metrics of one hyperparameter point of a sweep."""

    params: dict[str, Any]
    run_ids: list[str | None]  # one for each seed and fold
    metrics: dict[str, list[float]]  # in the order of `run_ids`
    outcome: str
    cost: dict[str, float]
    loss: dict[str, Any]  # the settings of the training loss
    perturbations: dict[str, str]  # as in `Evaluation`

    def format_metric(self, metric: str) -> str:
        """Format the mean and the spread of `metric` over the seeds and folds."""
        return format_mean_and_std(self.metrics[metric])
