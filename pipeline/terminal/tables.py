"""The commands' results as Rich tables, CSV rows and text."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from pipeline.journal.store import Journal
from pipeline.sweeps.formatting import (
    format_leaderboard_cells,
    format_leaderboard_headings,
    format_setting_value,
    format_status,
)
from pipeline.sweeps.ranking import build_leaderboard_rows
from pipeline.sweeps.results import RunSummary, SweepResults

if TYPE_CHECKING:
    from pipeline.data.summary import DataSummary
    from pipeline.evaluation.results import Evaluation
    from pipeline.registry.results import Registration

STATUS_COLORS = {
    "RUNNING": "cyan",
    "SCHEDULED": "dim",
    "FINISHED": "green",
    "KILLED": "yellow",
    "FAILED": "red",
}


def create_table(*headings: str) -> Table:
    """Create an empty table in the common style. `headings` are not parsed as Rich markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(Text(heading), overflow="fold")
    return table


def render_leaderboard(
    journal: Journal,
    width: int,
    epoch_fractions: Mapping[int, float] = {},
    max_rows: int | None = None,
) -> Table:
    """Render the hyperparameter points of a sweep, best first.

    Args:
        journal: The sweep's journal.
        width: The terminal's width in characters. To fit it, the headings are wrapped, and then
            the run id column is dropped.
        epoch_fractions: For each running trial's number, the completed fraction of its epoch.
        max_rows: The row limit. Points with a running trial displace the worst of the others.
    """
    sweep = journal.header.config.sweep
    points = build_leaderboard_rows(journal.trials, sweep)
    fractions_by_point = []
    for point in points:
        running_trials = [trial for trial in point.trials if trial.number in epoch_fractions]
        fractions_by_point.append([epoch_fractions[trial.number] for trial in running_trials])
    running_first = sorted(range(len(points)), key=lambda index: not fractions_by_point[index])
    rows = []
    for index in sorted(running_first[:max_rows]):
        cells = [Text(cell) for cell in format_leaderboard_cells(points[index], sweep)]
        first_trial = points[index].trials[0]
        if fractions := fractions_by_point[index]:
            cells[1] = Text(
                f"running {min(fractions):3.0%}" if first_trial.hardware else "starting"
            )
        cells[1].style = STATUS_COLORS["RUNNING" if fractions else first_trial.status]
        rows.append(cells)

    headings = format_leaderboard_headings(sweep)
    if _measure_table_width(headings, rows) > width:
        headings = [heading.replace("_", "\n").replace("/", "/\n") for heading in headings]
    if _measure_table_width(headings, rows) > width:
        headings = headings[:-1]
        rows = [cells[:-1] for cells in rows]
    table = create_table(*headings)
    for cells in rows:
        table.add_row(*cells)
    if len(rows) < len(points):
        table.caption = f"and {len(points) - len(rows)} more"
    return table


def _measure_table_width(headings: Sequence[str], rows: Sequence[Sequence[Text]]) -> int:
    widths = []
    for column in zip(headings, *rows, strict=True):
        widths.append(max(len(line) for cell in column for line in str(cell).split("\n")))
    return sum(widths) + 2 * (len(widths) - 1)


def format_registration(result: "Registration") -> str:
    """Describe the registered version in `result`, and whether it became the champion."""
    metrics = result.metrics
    names = dict.fromkeys([result.metric, "test/accuracy", result.metric.replace("val/", "test/")])
    scores = ", ".join(f"{name} {metrics[name]:.4f}" for name in names if name in metrics)
    if result.promoted:
        decision = f"It is now models:/{result.name}@champion"
    else:
        decision = "The champion stays"
    return (
        f"Registered {result.name} version {result.version}: {scores}.\n"
        f"{decision} ({result.reason})."
    )


def render_evaluation(result: "Evaluation") -> Group:
    """Render `result` as a table of per-class metrics, followed by the overall metrics."""
    table = create_table("class", "images", "sensitivity (recall)", "specificity", "precision")
    for name, scores in result.classes.items():
        rates = scores.recall, scores.specificity, scores.precision
        cells = ["" if rate is None else f"{rate:.4f}" for rate in rates]
        table.add_row(Text(escape_control_characters(name)), f"{scores.images:,}", *cells)
    return Group(table, "", *map(Text, _format_overall_metrics(result)))


def _format_overall_metrics(result: "Evaluation") -> Iterable[str]:
    metrics = {name.removeprefix("test/"): value for name, value in result.metrics.items()}

    def format_interval(name: str) -> str:
        return f"(95% interval {metrics[f'{name}_low']:.4f} to {metrics[f'{name}_high']:.4f})"

    interval = format_interval("accuracy")
    yield f"Accuracy {metrics['accuracy']:.4f} on {metrics['images']:,} images {interval}"
    yield f"Balanced accuracy {metrics['balanced_accuracy']:.4f}, F1 {metrics['f1']:.4f}"
    if "auc" in metrics:
        yield f"AUC {metrics['auc']:.4f} {format_interval('auc')}"
    if result.positive:
        if "threshold" in metrics:
            yield f"For {result.positive!r}, from a probability of {metrics['threshold']:.4g}:"
        else:
            yield f"For {result.positive!r}:"
        for name in "sensitivity", "specificity":
            if name in metrics:
                yield f"  {name} {metrics[name]:.4f} {format_interval(name)}"
    elif "sensitivity" in metrics and "specificity" in metrics:
        yield (
            f"Sensitivity {metrics['sensitivity']:.4f}, specificity {metrics['specificity']:.4f}, "
            "as means over the classes"
        )
    if "calibration_error" in metrics:
        yield f"Calibration error {metrics['calibration_error']:.4f}"
    if "label_accuracy" in metrics:
        label_accuracy = metrics["label_accuracy"]
        yield f"Label accuracy {label_accuracy:.4f} (accuracy requires all labels of an image)"
    for name in result.custom_metric_names:
        if name in metrics:
            yield f"{name} {metrics[name]:.4f}"
    yield f"Labels: {result.decision_rule}"
    if metrics["missing"]:
        yield f"Missing: {metrics['missing']:,} images of the model's test set were not found"
    if metrics["left_out"]:
        yield f"Left out: {metrics['left_out']:,} images that are not eligible for scoring"
    for name, description in result.perturbations.items():
        key = f"{name}/accuracy"
        yield f"Under {description}: accuracy {metrics[key]:.4f} {format_interval(key)}"


def iter_evaluation_rows(result: "Evaluation") -> Iterable[Sequence[Any]]:
    """Yield a CSV header, and the labels and scores of each image in `result`."""
    headings = list_score_headings(result.classes, bool(result.images[0].probabilities))
    headings += [f"{name}/prediction" for name in result.perturbed_images]
    yield ["path", "truth", "prediction", *headings]
    for image, *perturbed in zip(result.images, *result.perturbed_images.values(), strict=True):
        perturbed_labels = [join_labels(other.prediction) for other in perturbed]
        values = *image.scores, *(image.probabilities or ()), *perturbed_labels
        path = image.typed_path or image.path
        yield [path, join_labels(image.truth), join_labels(image.prediction), *values]


def list_score_headings(classes: Collection[str], is_calibrated: bool) -> list[str]:
    """Return `score/NAME` for all `classes`, followed by `probability/NAME` if `is_calibrated`."""
    prefixes = ["score", "probability"] if is_calibrated else ["score"]
    return [f"{prefix}/{name}" for prefix in prefixes for name in classes]


def render_data_counts(summary: "DataSummary") -> Table:
    """Render the image counts of `summary`, with a row per class and a column per split."""
    table = create_table("class", *summary.counts)
    for name in summary.counts["train"]:
        cells = [f"{class_counts[name]:,}" for class_counts in summary.counts.values()]
        table.add_row(Text(escape_control_characters(name)), *cells)
    table.add_section()
    for name, split_counts in ("all images", summary.totals), ("groups", summary.groups):
        if split_counts:
            table.add_row(name, *(f"{count:,}" for count in split_counts.values()), style="bold")
    return table


def iter_image_rows(summary: "DataSummary") -> Iterable[Sequence[Any]]:
    """Yield a CSV header, and the label, split and group of each image in `summary`."""
    yield ["path", "label", "split", "group"]
    for image in summary.images:
        yield [image.path, join_labels(image.label), image.split, image.group]


def join_labels(labels: str | list[str]) -> str:
    """Join multiple `labels` with semicolons. A single label is returned unchanged."""
    return labels if isinstance(labels, str) else ";".join(labels)


def render_run_list(runs: Sequence[RunSummary]) -> Table:
    """Render the id, name, kind, status, local start time and, if known, the user of `runs`."""
    user_columns = ["user"] if any(run.user for run in runs) else []
    table = create_table("id", "name", "kind", "status", "started", *user_columns)
    for run in runs:
        start_time = datetime.fromtimestamp(run.started).strftime("%Y-%m-%d %H:%M")
        status = Text(format_status(run.status), STATUS_COLORS[run.status])
        name = Text(escape_control_characters(run.name))
        user_cells = [Text(escape_control_characters(run.user))] if user_columns else []
        table.add_row(run.id[:8], name, run.kind, status, start_time, *user_cells)
    return table


def escape_control_characters(value: str) -> str:
    """Escape the control characters in `value`, so that a terminal does not interpret them."""
    return value if value.isprintable() else repr(value)[1:-1]


def iter_result_rows(results: SweepResults) -> Iterable[Sequence[Any]]:
    """Yield a CSV header, and the status, settings and metrics of each trial in `results`."""
    param_names = dict.fromkeys(key for trial in results.trials for key in trial.params)
    metric_names = dict.fromkeys(key for trial in results.trials for key in trial.metrics)
    yield ["run_id", "status", "outcome", *param_names, *metric_names]
    for trial in results.trials:
        params = [format_setting_value(trial.params[name]) for name in param_names]
        metrics = [trial.metrics.get(name) for name in metric_names]
        yield [trial.run_id, trial.status, trial.outcome, *params, *metrics]
