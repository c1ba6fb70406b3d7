"""ROC curves, precision-recall curves and reliability diagrams on the validation images."""

import textwrap
from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torchmetrics.functional.classification import (
    binary_auroc,
    binary_average_precision,
    binary_precision_recall_curve,
    binary_roc,
)

from capsnet.calibration import compute_calibration_error, compute_reliability_bins
from capsnet.labels import Predictions, compute_score_differences
from pipeline.visualization import style
from pipeline.visualization.samples import ModelSamples

MAX_CURVES = 10
AXIS_LIMITS = (-0.02, 1.02)


def plot_roc(samples: ModelSamples) -> Figure:
    """Plot the ROC curves of `samples`, with the operating point if there is a positive class."""
    figure, axes = _create_square_plot(samples, "ROC", "1 − specificity", "sensitivity")
    axes.plot([0, 1], [0, 1], ":", color=style.MUTED_COLOR)
    for name, scores, truth in _iter_class_scores(samples):
        false_positive_rate, true_positive_rate, _ = binary_roc(scores, truth)
        label = f"{name}: AUC {binary_auroc(scores, truth):.3f}"
        axes.plot(false_positive_rate, true_positive_rate, label=label)
    if (positive := samples.model.positive_index) is not None:
        truth = samples.truth[:, positive]
        predicted = samples.predicted[:, positive].float()
        _draw_operating_point(axes, samples, predicted[~truth].mean(), predicted[truth].mean())
    _add_legend(axes)
    return figure


def plot_precision_recall(samples: ModelSamples) -> Figure:
    """Plot the precision-recall curves of `samples`, for the classes that `plot_roc` shows."""
    figure, axes = _create_square_plot(
        samples, "Precision and recall", "recall (sensitivity)", "precision"
    )
    for name, scores, truth in _iter_class_scores(samples):
        precision, recall, _ = binary_precision_recall_curve(scores, truth)
        label = f"{name}: average precision {binary_average_precision(scores, truth):.3f}"
        axes.plot(recall, precision, drawstyle="steps-post", label=label)
    if (positive := samples.model.positive_index) is not None:
        truth = samples.truth[:, positive]
        predicted = samples.predicted[:, positive]
        recall = predicted[truth].float().mean()
        precision = truth[predicted].float().mean()
        _draw_operating_point(axes, samples, recall, precision)
    _add_legend(axes)
    return figure


def plot_reliability(samples: ModelSamples) -> Figure:
    """Plot a reliability diagram of `samples` in ten bins. A marker's area shows its bin's size."""
    model = samples.model
    is_multilabel = model.labels_per_image != 1
    predictions = Predictions(samples.lengths, samples.truth, samples.predicted, is_multilabel)
    subject = "each class" if is_multilabel else "the predicted class"
    if model.positive_index is not None:
        subject = style.format_labels(model.classes)[model.positive_index]
    figure, axes = _create_square_plot(
        samples, "Reliability", f"value for {subject}", "observed frequency"
    )
    axes.plot([0, 1], [0, 1], ":", color=style.MUTED_COLOR)
    series = [("scores", predictions.scores, style.SECONDARY_COLOR)]
    if model.calibration:
        calibrated = model.calibration.compute_probabilities(predictions.scores)
        series.append(("probabilities, fitted\non these images", calibrated, style.PRIMARY_COLOR))
    for name, values, color in series:
        bins = compute_reliability_bins(values, predictions, model.positive_index)
        confidence, frequency, counts = bins
        label = f"{name}: error {compute_calibration_error(bins):.3f}"
        axes.plot(confidence, frequency, color=color, label=label)
        axes.scatter(confidence, frequency, 6 + 200 * counts / counts.sum(), color, clip_on=False)
    _add_legend(axes)
    return figure


def _iter_class_scores(samples: ModelSamples) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name, scores `[N]` and truth `[N]` of the MAX_CURVES classes with the lowest AUC.

    The scores are those that `val/auc` ranks. If there is a positive class, it is the only one.
    """
    names = style.format_labels(samples.model.classes)
    scores, truth = samples.lengths, samples.truth
    has_both_outcomes = truth.any(0) & ~truth.all(0)
    class_indices = has_both_outcomes.nonzero().flatten().tolist()
    if (positive := samples.model.positive_index) is not None:
        scores = compute_score_differences(scores.double())
        class_indices = [index for index in class_indices if index == positive]
    class_indices.sort(key=lambda index: float(binary_auroc(scores[:, index], truth[:, index])))
    for index in class_indices[:MAX_CURVES]:
        yield names[index], scores[:, index], truth[:, index]


def _draw_operating_point(axes: Axes, samples: ModelSamples, x: Tensor, y: Tensor) -> None:
    label = textwrap.fill(f"labels: {samples.model.decision_rule}", 36)
    axes.plot(x, y, "o", color=style.SECONDARY_COLOR, label=label)


def _create_square_plot(
    samples: ModelSamples, title: str, xlabel: str, ylabel: str
) -> tuple[Figure, Axes]:
    figure = Figure((4.2, 4.2))
    axes = figure.subplots()
    title += f" on {len(samples.truth):,} validation images"
    axes.set(
        title=title, xlabel=xlabel, ylabel=ylabel, xlim=AXIS_LIMITS, ylim=AXIS_LIMITS, aspect=1
    )
    return figure, axes


def _add_legend(axes: Axes) -> None:
    """Pass the entries explicitly, because matplotlib skips labels such as `_background`."""
    lines = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    labels = [str(line.get_label()) for line in lines]
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
