"""Result tables with typed cells, which can be rendered for the terminal, as CSV or as LaTeX."""

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.console import Group
from rich.text import Text

from pipeline.errors import InputError, format_items
from pipeline.evaluation.results import PointScores
from pipeline.sweeps.comparison import ComparisonResult
from pipeline.sweeps.formatting import (
    format_mean_and_std,
    format_params,
    format_setting_value,
    shorten_key,
)
from pipeline.terminal.tables import create_table, escape_control_characters

TEST_METRICS = (
    "test/accuracy",
    "test/label_accuracy",
    "test/balanced_accuracy",
    "test/auc",
    "test/f1",
)
# The endings of those keys of an evaluation's metrics that are no scores.
NON_SCORE_SUFFIXES = ("_low", "_high", "/images", "/left_out", "/missing", "/threshold")

Results = Sequence[PointScores] | Sequence[ComparisonResult]


class ScoreCell(NamedTuple):
    """Scores that are shown as their mean and standard deviation. CSV has a column for each."""

    values: Sequence[float]
    has_std: bool = True  # false where a row is one model


class NumberCell(NamedTuple):
    """A number, or None for an empty cell. CSV ignores `format_spec`."""

    value: float | None
    format_spec: str


Cell = str | ScoreCell | NumberCell


class Column(NamedTuple):
    """At least one cell, all of the same type. `select_columns` can also show a hidden column."""

    heading: str
    cells: Sequence[Cell]
    in_text: bool = True  # shown in the terminal and in CSV
    in_latex: bool = True
    metric: str = ""  # the metric whose scores, or differences of scores, the cells hold
    title: str = ""  # replaces the capitalized heading in LaTeX


class ResultTable(NamedTuple):
    """Columns of equal length, and sentences that explain them."""

    columns: list[Column]
    notes: list[str]
    mixes_losses: bool  # whether the rows were trained with different losses


def tabulate_points(points: Sequence[PointScores]) -> ResultTable:
    """Tabulate the settings, validation metrics and test metrics of hyperparameter `points`."""
    params = points[0].params
    columns = []
    for key in params:
        values = [point.params[key] for point in points]
        cells = ["–" if value is None else format_setting_value(value) for value in values]
        columns.append(Column(shorten_key(key, params), cells))
    outcomes = [point.outcome for point in points]
    shows_outcome = set(outcomes) != {"finished"}
    columns.append(Column("outcome", outcomes, shows_outcome, shows_outcome))
    run_counts = [len(point.run_ids) for point in points]
    columns.append(_create_run_count_column(run_counts))

    validation_metrics = [key for key in points[0].metrics if key.startswith("val/")]
    main_names = ["accuracy"]
    main_names += [key.removeprefix("val/") for key in validation_metrics if "loss" not in key]
    prefixes = ["test", *points[0].perturbations]
    main_metrics = [f"{prefix}/{name}" for prefix in prefixes for name in main_names]
    text_metrics = [*validation_metrics, *TEST_METRICS, *main_metrics]
    columns += _create_score_columns(points, text_metrics, main_metrics)
    columns += (column._replace(in_text=False) for column in _create_cost_columns(points))
    return _create_result_table(columns, points, _describe_spread(run_counts))


def tabulate_comparison(
    entries: Sequence[ComparisonResult], row_names: Sequence[str] = ()
) -> ResultTable:
    """Tabulate compared `entries`: models on unseen images, or else runs and sweeps.

    `row_names` replace the names of the entries and, in LaTeX, their settings.
    """
    baseline = entries[0]
    names = row_names or [entry.name for entry in entries]
    tested_prefix, _, metric_name = baseline.metric.partition("/")
    prefixes = ["test", *baseline.perturbations] if baseline.perturbations else []
    metrics = [baseline.metric, *(f"{prefix}/{metric_name}" for prefix in prefixes)]
    differences = [NumberCell(entry.difference, "+.4f") for entry in entries]
    p_values = [NumberCell(entry.p_value, ".3g") for entry in entries]
    has_p_values = any(entry.p_value is not None for entry in entries)
    score_columns = [
        *_create_score_columns(entries, metrics, metrics, has_std=not baseline.image_count),
        Column("difference", differences, in_latex=False, metric=baseline.metric),
        Column(
            "p", p_values, in_latex=has_p_values, title=f"p ({tested_prefix})" if prefixes else "p"
        ),
    ]
    if baseline.image_count:
        image_counts = [NumberCell(entry.image_count, ",d") for entry in entries]
        columns = [Column("model", names), Column("unseen images", image_counts), *score_columns]
        return _create_result_table(columns, entries, _describe_image_sizes(entries))

    settings = [
        format_params(
            {key: value for key, value in entry.params.items() if value is not None}
            | entry.overrides
        )
        for entry in entries
    ]
    run_counts = [len(entry.scores) for entry in entries]
    columns = [
        Column("id", [entry.id[:8] for entry in entries], in_latex=False),
        Column("name", names),
        Column("settings", settings, in_latex=any(settings) and not row_names),
        _create_run_count_column(run_counts),
        *score_columns,
        *_create_cost_columns(entries),
    ]
    notes = _describe_spread(run_counts) + _describe_image_sizes(entries)
    return _create_result_table(columns, entries, notes)


def select_columns(table: ResultTable, headings: Sequence[str]) -> ResultTable:
    """Return `table` with exactly the columns `headings`, in that order, in every format.

    Raises:
        InputError: `table` has no such column.
    """
    columns = {column.heading: column for column in table.columns}
    if unknown_headings := [heading for heading in headings if heading not in columns]:
        raise InputError(
            f"--columns: there is no column {format_items(unknown_headings)}. "
            f"Choose from: {', '.join(columns)}."
        )
    selected = [columns[heading]._replace(in_text=True, in_latex=True) for heading in headings]
    return table._replace(columns=selected)


def _create_run_count_column(run_counts: Sequence[int]) -> Column:
    cells = [NumberCell(count, "d") for count in run_counts]
    return Column("runs", cells, in_latex=len(set(run_counts)) > 1)


def _create_score_columns(
    results: Results,
    text_metrics: Collection[str],
    latex_metrics: Collection[str],
    has_std: bool = True,
) -> list[Column]:
    return [
        Column(
            metric,
            [ScoreCell(result.metrics.get(metric, ()), has_std) for result in results],
            metric in text_metrics,
            metric in latex_metrics,
            metric,
        )
        for metric in dict.fromkeys(key for result in results for key in result.metrics)
        if not metric.endswith(NON_SCORE_SUFFIXES) or metric in text_metrics
    ]


def _create_cost_columns(results: Results) -> list[Column]:
    def create_cells(key: str, unit: float, format_spec: str) -> list[NumberCell]:
        values = [result.cost.get(key) for result in results]
        if unit != 1:
            values = [value and value / unit for value in values]
        return [NumberCell(value, format_spec) for value in values]

    return [
        Column("parameters", create_cells("parameters", 1, ",.0f")),
        Column("MFLOPs", create_cells("flops", 1e6, ",.1f"), in_latex=False),
        Column("seconds", create_cells("seconds", 1, ",.1f"), in_latex=False),
    ]


def _create_result_table(columns: list[Column], results: Results, notes: list[str]) -> ResultTable:
    """Add notes on the perturbations and, if they differ, on the losses of `results`."""
    if descriptions := results[0].perturbations.values():
        notes = [*notes, f"Perturbations: {'; '.join(descriptions)}."]
    row_numbers_by_loss: dict[str, list[str]] = {}
    losses = [result.loss for result in results]
    for row_number, loss in enumerate(losses, 1):
        row_numbers_by_loss.setdefault(_describe_loss(loss, losses), []).append(str(row_number))
    mixes_losses = len(row_numbers_by_loss) > 1
    if mixes_losses:
        groups = [
            f"{loss} in {'rows' if len(numbers) > 1 else 'row'} {', '.join(numbers)}"
            for loss, numbers in row_numbers_by_loss.items()
        ]
        notes = [*notes, f"The rows differ in their training loss: {'; '.join(groups)}."]
    return ResultTable(columns, notes, mixes_losses)


def _describe_spread(run_counts: Sequence[int]) -> list[str]:
    if max(run_counts) == 1:
        return []
    count_text = run_counts[0] if len(set(run_counts)) == 1 else "each row's"
    return [f"Mean ± standard deviation over {count_text} runs."]


def _describe_image_sizes(entries: Sequence[ComparisonResult]) -> list[str]:
    """Perturbations apply at each model's input size, so different sizes need a note."""
    sizes = ["×".join(map(str, (entry.image_shape or ())[1:])) for entry in entries]
    if len(set(sizes)) == 1 or not entries[0].perturbations:
        return []
    return [f"The rows are perturbed at different input sizes: {', '.join(sizes)}."]


def _describe_loss(loss: Mapping[str, Any], all_losses: Sequence[Mapping[str, Any]]) -> str:
    """Describe `loss` by its name and the settings that have another value in `all_losses`."""
    if not loss:
        return "unknown without --plugin"
    terms = [loss["name"], *loss.get("added", ())]
    if "reconstruction_weight" in loss:
        terms.append("reconstruction")
    differing_settings = {
        key: value
        for key, value in loss.items()
        if key not in ("name", "added")
        and any(other.get(key, value) != value for other in all_losses)
    }
    suffix = f" ({format_params(differing_settings)})" if differing_settings else ""
    return escape_control_characters(" + ".join(terms).replace("_", " ") + suffix)


def render_rich_table(table: ResultTable) -> Group:
    """Render `table` and its notes for the terminal."""
    columns = [column for column in table.columns if column.in_text]
    rich_table = create_table(*(column.heading for column in columns))
    for row in zip(*(column.cells for column in columns), strict=True):
        rich_table.add_row(*(Text(format_cell(cell)) for cell in row))
    return Group(rich_table, *(Text(note, "dim") for note in table.notes))


def iter_csv_rows(table: ResultTable) -> Iterator[list[Any]]:
    """Yield the header and the rows of `table` for a CSV writer, with unrounded numbers."""
    columns = [column for column in table.columns if column.in_text]
    header = []
    for column in columns:
        header.append(column.heading)
        if isinstance(column.cells[0], ScoreCell) and column.cells[0].has_std:
            header.append(f"std/{column.heading}")
    yield header
    for row in zip(*(column.cells for column in columns), strict=True):
        yield [value for cell in row for value in _get_csv_values(cell)]


def format_cell(cell: Cell) -> str:
    """Format `cell` as plain text."""
    if isinstance(cell, NumberCell):
        return "" if cell.value is None else format(cell.value, cell.format_spec)
    if isinstance(cell, ScoreCell):
        return format_mean_and_std(cell.values)
    return escape_control_characters(cell)


def _get_csv_values(cell: Cell) -> list[Any]:
    if isinstance(cell, ScoreCell):
        mean = statistics.fmean(cell.values) if cell.values else None
        standard_deviation = statistics.stdev(cell.values) if len(cell.values) > 1 else None
        return [mean, standard_deviation] if cell.has_std else [mean]
    return [cell.value if isinstance(cell, NumberCell) else cell]
