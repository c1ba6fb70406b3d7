"""`report.html`: the results of a finished or running sweep."""

from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure

from pipeline.journal.store import Journal
from pipeline.sweeps import analysis, formatting, pbt
from pipeline.sweeps.ranking import build_leaderboard_rows, has_finite_loss
from pipeline.sweeps.state import get_sweep_state
from pipeline.visualization import html, style, sweep_plots


def list_sweep_plots(journal: Journal) -> dict[str, Callable[[], Figure]]:
    """Map the file stem of each plot that `journal` has data for to the function that plots it."""
    sweep = journal.header.config.sweep
    rows = build_leaderboard_rows(journal.trials, sweep)
    scored_rows = [row for row in rows if row.get_scores()]
    plots: dict[str, Callable[[], Figure]] = {}
    if scored_rows:
        plots["curve-score"] = partial(sweep_plots.plot_learning_curves, rows, sweep.ranking_metric)
    if any(has_finite_loss(epoch) for trial in journal.trials for epoch in trial.epochs):
        plots["curve-loss"] = partial(sweep_plots.plot_learning_curves, rows, "train/loss")
    if scored_rows and sweep.space:
        plots["parallel"] = partial(sweep_plots.plot_parallel_coordinates, rows, sweep)
        for key in sweep.space:
            plots[f"setting-{key}"] = partial(sweep_plots.plot_score_by_setting, rows, sweep, key)
    # A pruned trial's time and score cover only a part of its training.
    completed_rows = [
        row for row in scored_rows if row.trials[0].outcome in ("finished", "stopped early")
    ]
    for cost_name in sweep_plots.COST_LABELS:
        measured_rows = [row for row in completed_rows if cost_name in row.cost]
        cost_varies = len({row.cost[cost_name] for row in measured_rows}) > 1
        if measured_rows and (cost_name == "seconds" or cost_varies):
            plots[f"cost-{cost_name}"] = partial(
                sweep_plots.plot_score_by_cost, measured_rows, cost_name
            )
    if fractions := analysis.estimate_importance(rows, sweep):
        plots["importance"] = partial(sweep_plots.plot_importance, fractions)
    return plots


def render_report(journal: Journal) -> bytes:
    """Render the self-contained HTML report of the sweep in `journal`."""
    header = journal.header
    sweep = header.config.sweep
    rows = build_leaderboard_rows(journal.trials, sweep)
    best_trial = rows[0].trials[0] if rows and rows[0].best_epochs else None
    history = []
    if best_trial:
        history = pbt.trace_history(
            journal.trials, best_trial.number, rows[0].best_epochs[0].number
        )
    return html.render_template(
        "report.html",
        header=header,
        name=formatting.get_sweep_name(header),
        trial_count=len(journal.trials),
        state=get_sweep_state(journal),
        headings=formatting.format_leaderboard_headings(sweep),
        rows=[formatting.format_leaderboard_cells(row, sweep) for row in rows],
        failed_trials=[trial for trial in journal.trials if trial.status == "FAILED"],
        figures={name: _render_data_uri(plot) for name, plot in list_sweep_plots(journal).items()},
        min_point_count=analysis.get_min_point_count(sweep),
        pruning=_summarize_pruning(journal),
        best_trial=best_trial,
        history=history,
        format_params=formatting.format_params,
        reproduce_command=best_trial and formatting.format_reproduce_command(header, best_trial),
    )


def _render_data_uri(plot: Callable[[], Figure]) -> str:
    return "data:image/svg+xml;base64," + html.encode_base64(style.render_figure(plot, "svg"))


def _summarize_pruning(journal: Journal) -> dict[str, float]:
    """Count the trained epochs and those that pruning saved, and estimate the saved time."""
    pruned_trials = [trial for trial in journal.trials if trial.outcome == "pruned"]
    saved_epochs = 0
    saved_seconds = 0.0
    for trial in pruned_trials:
        max_epochs = trial.params.get("train.epochs", journal.header.config.train.epochs)
        skipped_epochs = max_epochs - len(trial.epochs)
        saved_epochs += skipped_epochs
        saved_seconds += skipped_epochs * trial.epochs[-1].metrics["train/seconds"]
    return {
        "trial_count": len(pruned_trials),
        "trained_epochs": sum(len(trial.epochs) for trial in journal.trials),
        "saved_epochs": saved_epochs,
        "saved_seconds": saved_seconds,
    }
