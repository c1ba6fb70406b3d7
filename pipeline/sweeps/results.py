"""The result types of the Python API. Their field names are also the keys of `--json` output."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from pipeline.journal.records import Trial
from pipeline.journal.store import Journal
from pipeline.sweeps.ranking import (
    LeaderboardRow,
    build_leaderboard_rows,
    find_best_epoch,
    find_best_trial,
)


@dataclass(frozen=True)
class TrialResult:
    """One trial of a sweep. `params` and `metrics` are those of its best epoch."""

    run_id: str | None
    status: str
    params: dict[str, Any]
    metrics: dict[str, float]
    outcome: str


@dataclass(frozen=True)
class SweepResults:
    """A sweep's trials in leaderboard order. `best_run_id` is None if no trial has a score."""

    sweep_id: str
    best_run_id: str | None
    trials: list[TrialResult]


@dataclass(frozen=True)
class RunResult:
    """A single training run. `metrics` are those of its best epoch."""

    run_id: str
    status: str
    metrics: dict[str, float]
    model_uri: str


@dataclass(frozen=True)
class RunSummary:
    """A sweep or run in the output of `capsnet list`."""

    id: str
    name: str
    status: str
    kind: str
    started: float  # Unix time
    user: str = ""  # who started it; only for a shared MLflow store


def build_sweep_results(journal: Journal) -> SweepResults:
    """Return the results of all trials in `journal`, best first."""
    sweep = journal.header.config.sweep
    trial_results = []
    for row in build_leaderboard_rows(journal.trials, sweep):
        aggregates = _aggregate_metrics(row)
        trial_results += [
            _build_trial_result(trial, sweep.metric, aggregates) for trial in row.trials
        ]
    best_run_id = trial_results[0].run_id if find_best_trial(journal.trials, sweep) else None
    return SweepResults(journal.header.run_id, best_run_id, trial_results)


def _aggregate_metrics(row: LeaderboardRow) -> dict[str, float]:
    """Return `mean/` and `std/` of each finite validation metric, if `row` has several scores."""
    if row.std is None:
        return {}
    aggregates = {}
    for metric in row.best_epochs[0].metrics:
        scores = [epoch.metrics.get(metric, math.nan) for epoch in row.best_epochs]
        if metric.startswith("val/") and all(map(math.isfinite, scores)):
            aggregates[f"mean/{metric}"] = statistics.fmean(scores)
            aggregates[f"std/{metric}"] = statistics.stdev(scores)
    return aggregates


def _build_trial_result(trial: Trial, metric: str, aggregates: dict[str, float]) -> TrialResult:
    epoch = find_best_epoch(trial.epochs, metric)
    metrics: dict[str, float] = {}
    if epoch:
        cost = {**trial.cost, "seconds": trial.train_seconds}
        metrics = {"epoch": epoch.number, **epoch.metrics, **aggregates}
        metrics |= {f"cost/{name}": value for name, value in cost.items()}
    params = trial.get_params_at_epoch(epoch.number if epoch else 0)
    return TrialResult(trial.sent.run_id, trial.status, params, metrics, trial.outcome)
