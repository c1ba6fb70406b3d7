"""Figures of a sweep: learning curves, and the score against the settings and the cost.

`rows` are always leaderboard rows, one for each hyperparameter point, best first.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from pipeline.config.schema import Sweep
from pipeline.config.space import Dimension
from pipeline.sweeps.analysis import compute_coordinates, compute_pareto_front, normalize_value
from pipeline.sweeps.formatting import format_setting_value, shorten_key
from pipeline.sweeps.ranking import LeaderboardRow, get_metric_sign, has_finite_loss
from pipeline.visualization import style


class SeriesStyle(NamedTuple):
    color: str
    line_style: str
    marker: str


CATEGORY_STYLES = {
    "best": SeriesStyle(style.PRIMARY_COLOR, "-", "o"),
    "pruned": SeriesStyle(style.SECONDARY_COLOR, "--", "x"),
    "failed": SeriesStyle(style.TEXT_COLOR, ":", "s"),
    "others": SeriesStyle(style.MUTED_COLOR, "-", "."),
}
# Each plot is a separate figure, so that its text stays readable on a narrow screen.
WIDTH_INCHES, HEIGHT_INCHES = 4.2, 2.9
AXIS_INCHES = 2.7  # the minimum length of a setting's axis
COST_LABELS = {
    "parameters": "parameters",
    "flops": "FLOPs per image",
    "seconds": "seconds of training",
}


def plot_learning_curves(rows: Sequence[LeaderboardRow], metric: str) -> Figure:
    """Plot `metric` by epoch for every trial in `rows`, with a marker at its last epoch."""
    figure, axes = _create_plot()
    legend_lines = {}
    for row in reversed(rows):
        for trial in row.trials:
            values = [epoch.metrics[metric] for epoch in trial.epochs if has_finite_loss(epoch)]
            if not values:
                continue
            category = "failed" if trial.status == "FAILED" else _categorize_row(row, rows)
            color, line_style, marker = CATEGORY_STYLES[category]
            (legend_lines[category],) = axes.plot(
                range(1, len(values) + 1),
                values,
                color=color,
                linestyle=line_style,
                linewidth=2 if category == "best" else 1,
                marker=marker,
                markevery=[-1],
            )
    axes.set(xlabel="epoch", ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(legend_lines.values(), legend_lines, frameon=False)
    return figure


def plot_parallel_coordinates(rows: Sequence[LeaderboardRow], sweep: Sweep) -> Figure:
    """Plot `rows` across one horizontal axis for each setting of `sweep`, and one for the score.

    The line of a failed point ends before the score's axis. A line is interrupted at the axis of a
    setting that has no effect on its point.
    """
    means = [row.mean for row in rows if row.best_epochs]
    normalize = Normalize(min(means), max(max(means), min(means) + 1e-4))
    colormap = colormaps["viridis_r" if get_metric_sign(sweep.ranking_metric) > 0 else "viridis"]
    ticks = [_compute_ticks(dimension) for dimension in sweep.space.values()]
    rotated_inches = [
        style.estimate_width_inches(labels) for _, labels in ticks if _get_rotation(labels)
    ]
    row_inches = max(0.75, 0.2 + max(rotated_inches, default=0))
    figure = Figure((WIDTH_INCHES, 0.8 + row_inches * len(ticks)), layout="constrained")
    axes = figure.subplots()
    for row in reversed(rows):
        if row.best_epochs:
            xs = [*compute_coordinates(row, sweep), normalize(row.mean)]
            line_width = 2.5 if row is rows[0] else 1
            axes.plot(xs, range(len(xs)), ".-", color=colormap(xs[-1]), linewidth=line_width)
        elif _categorize_row(row, rows) == "failed":
            xs = compute_coordinates(row, sweep)
            axes.plot(xs, range(len(xs)), ":s", color=style.TEXT_COLOR, markersize=4)
    score_ticks = [0.0, 1.0], [f"{normalize.vmin:.4f}", f"{normalize.vmax:.4f}"]
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.8}
    for y, (xs, labels) in enumerate([*ticks, score_ticks]):
        axes.axhline(y, color=style.MUTED_COLOR, linewidth=1, zorder=0)
        rotation = _get_rotation(labels)
        for x, label in zip(xs, labels, strict=True):
            text = axes.annotate(label, (x, y), (0, 4), textcoords="offset points", bbox=box)
            text.set(rotation=rotation, ha="center", va="bottom")
    names = [*(shorten_key(key, sweep.space) for key in sweep.space), sweep.ranking_metric]
    axes.set_yticks(range(len(names)), [re.sub("([_/])", "\\1\n", name) for name in names])
    axes.set(xticks=[], xlim=(-0.1, 1.1), ylim=(len(names) - 0.9, -0.3), frame_on=False)
    return figure


def plot_score_by_setting(rows: Sequence[LeaderboardRow], sweep: Sweep, key: str) -> Figure:
    """Plot the scores of the `rows` that `key` affects. Failed points are on the x axis."""
    figure, axes = _create_plot()
    setting_index = list(sweep.space).index(key)
    for row in reversed(rows):
        category = _categorize_row(row, rows)
        color, _, marker = CATEGORY_STYLES[category]
        x = compute_coordinates(row, sweep)[setting_index]
        if math.isnan(x):
            continue
        if row.best_epochs:
            axes.errorbar(x, row.mean, row.std, fmt=marker.replace(".", "o"), color=color)
        elif category == "failed":
            transform = axes.get_xaxis_transform()
            axes.plot(x, 0, marker, color=color, transform=transform, clip_on=False)
    positions, labels = _compute_ticks(sweep.space[key])
    axes.set_xticks(positions, labels)
    if rotation := _get_rotation(labels):
        axes.tick_params("x", labelrotation=rotation)
        figure.set_figheight(HEIGHT_INCHES + style.estimate_width_inches(labels))
    axes.set(xlabel=key, ylabel=sweep.ranking_metric, xlim=(-0.05, 1.05))
    return figure


def plot_score_by_cost(rows: Sequence[LeaderboardRow], cost_name: str) -> Figure:
    """Plot the scores of `rows` and their Pareto front against `cost_name` of COST_LABELS."""
    figure, axes = _create_plot()
    pareto_front = compute_pareto_front(rows, cost_name)
    series = (rows, style.MUTED_COLOR, ""), (pareto_front, style.PRIMARY_COLOR, "-")
    for series_rows, color, line_style in series:
        costs = [row.cost[cost_name] for row in series_rows]
        means = [row.mean for row in series_rows]
        axes.plot(costs, means, marker="o", drawstyle="steps-post", color=color, ls=line_style)
    for position, tied_rows in groupby(pareto_front, lambda row: (row.cost[cost_name], row.mean)):
        label = " ".join(f"#{row.trials[0].number}" for row in tied_rows)
        axes.annotate(label, position, (0, 5), textcoords="offset points", ha="center")
    axes.set(xlabel=COST_LABELS[cost_name], ylabel=rows[0].metric)
    axes.margins(0.1)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter("{x:g}" if cost_name == "seconds" else EngFormatter(sep=""))
    return figure


def plot_importance(fractions: Mapping[str, float]) -> Figure:
    """Plot a bar for each setting in `fractions`, its part of the total permutation importance."""
    figure = Figure((WIDTH_INCHES, 0.4 + 0.3 * len(fractions)), layout="constrained")
    axes = figure.subplots()
    names = [shorten_key(key, fractions) for key in fractions]
    bars = axes.barh(names, list(fractions.values()), color=style.PRIMARY_COLOR)
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    axes.set(xlim=(0, 1.2), xticks=[])
    axes.invert_yaxis()
    axes.spines["bottom"].set_visible(False)
    return figure


def _categorize_row(row: LeaderboardRow, rows: Sequence[LeaderboardRow]) -> str:
    """Return the key of CATEGORY_STYLES for `row`, which is one of `rows`."""
    if not row.best_epochs and any(trial.status == "FAILED" for trial in row.trials):
        return "failed"
    if row is rows[0]:
        return "best"
    return "pruned" if row.trials[0].outcome == "pruned" else "others"


def _create_plot() -> tuple[Figure, Axes]:
    figure = Figure((WIDTH_INCHES, HEIGHT_INCHES), layout="constrained")
    return figure, figure.subplots()


def _get_rotation(labels: Sequence[str]) -> int:
    """Return the rotation of `labels` in degrees: 90 if they would overlap on a setting's axis."""
    return 90 if style.estimate_width_inches(labels) * len(labels) > AXIS_INCHES else 0


def _compute_ticks(dimension: Dimension) -> tuple[list[float], list[str]]:
    """Return tick positions in [0, 1] and labels: every choice, or a range's ends and middle."""
    if dimension.choice:
        values = dimension.choice
        labels = style.format_labels([format_setting_value(value) for value in values])
    else:
        space_evenly = np.geomspace if dimension.loguniform else np.linspace
        exact_values = space_evenly(*dimension.bounds, 3)
        if dimension.integer:
            values = [round(value) for value in exact_values]
        else:
            values = [float(f"{value:.3g}") for value in exact_values]
        labels = [f"{value:g}" for value in values]
    return [normalize_value(dimension, value) for value in values], labels
