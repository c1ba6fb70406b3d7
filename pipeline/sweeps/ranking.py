"""Ranking of epochs, trials and hyperparameter points, by validation metrics only."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pipeline.config.schema import Sweep
from pipeline.journal.records import Trial
from pipeline.training.messages import Epoch


def get_metric_sign(metric: str) -> int:
    """Return -1 if `metric` is minimized and 1 if it is maximized."""
    return -1 if metric.endswith("loss") else 1


def compute_ranking_key(metrics: Mapping[str, float], sweep: Sweep) -> tuple[float, float]:
    """Return a key for comparing the `metrics` of different trials; higher is better.

    The margin loss breaks ties, or the AUC if `sweep.space` changes the definition of that loss.
    """
    tie_breaker = (
        "val/auc" if sweep.list_keys_changing_metric("val/margin_loss") else "val/margin_loss"
    )
    return (
        get_metric_sign(sweep.ranking_metric) * metrics.get(sweep.ranking_metric, 0),
        get_metric_sign(tie_breaker) * metrics.get(tie_breaker, 0),
    )


def has_finite_loss(epoch: Epoch) -> bool:
    """Return whether the training and validation losses of `epoch` are finite."""
    return all(math.isfinite(epoch.metrics.get(name, 0)) for name in ("train/loss", "val/loss"))


def find_best_epoch(epochs: Iterable[Epoch], metric: str) -> Epoch | None:
    """Return the best of `epochs` by `metric`, then margin loss; None if none has finite losses."""

    def compute_key(epoch: Epoch) -> tuple[float, float]:
        if metric not in epoch.metrics:  # a refit has no validation, so its last epoch is the best
            return epoch.number, 0
        return get_metric_sign(metric) * epoch.metrics[metric], -epoch.metrics["val/margin_loss"]

    return max(filter(has_finite_loss, epochs), key=compute_key, default=None)


@dataclass(frozen=True)
class LeaderboardRow:
    """One hyperparameter point, with a trial for each seed and fold.

    Attributes:
        trials: The scored trials first, by fold and then best first. The first represents the row.
        best_epochs: The best epoch of each scored trial, in the order of `trials`. The scored
            trials are the finished ones or, if there are none, all that have a score.
        metric: The ranking metric.
    """

    trials: list[Trial]
    best_epochs: list[Epoch]
    metric: str

    def get_scores(self, metric: str | None = None) -> list[float]:
        """Return each scored trial's value of `metric`, by default the ranking metric."""
        name = metric or self.metric
        return [epoch.metrics[name] for epoch in self.best_epochs if name in epoch.metrics]

    @property
    def params(self) -> dict[str, Any]:
        """The params of the first trial in its best epoch."""
        return self.trials[0].get_params_at_epoch(
            self.best_epochs[0].number if self.best_epochs else 0
        )

    @property
    def mean(self) -> float:
        """The mean score over seeds and folds, or NaN without a score."""
        return statistics.fmean(self.get_scores() or [math.nan])

    @property
    def std(self) -> float | None:
        """The sample standard deviation over seeds and folds, or None without two scores."""
        scores = self.get_scores()
        return statistics.stdev(scores) if len(scores) > 1 else None

    @property
    def cost(self) -> dict[str, float]:
        """The parameter count, the FLOPs per image and the mean training seconds of a trial."""
        scored_trials = self.trials[: len(self.best_epochs) or 1]
        mean_seconds = statistics.fmean(trial.train_seconds for trial in scored_trials)
        return {**scored_trials[0].cost, "seconds": mean_seconds}


def build_leaderboard_rows(trials: Sequence[Trial], sweep: Sweep) -> list[LeaderboardRow]:
    """Group `trials`, which are sorted by number, into hyperparameter points, best first.

    With several seeds or folds, points rank by their number of finished trials before their score.
    """

    def compute_key(row: LeaderboardRow) -> tuple[float, ...]:
        trial_keys = [compute_ranking_key(epoch.metrics, sweep) for epoch in row.best_epochs]
        mean_key = map(statistics.fmean, zip(*trial_keys, strict=True))
        finished_count = 0
        if sweep.runs_per_point > 1:
            finished_count = sum(trial.status == "FINISHED" for trial in row.trials)
        return bool(row.best_epochs), finished_count, *mean_key

    points = groupby(trials, lambda trial: trial.number // sweep.runs_per_point)
    rows = [_build_row(point_trials, sweep) for _, point_trials in points]
    return sorted(rows, key=compute_key, reverse=True)


def _build_row(trials: Iterable[Trial], sweep: Sweep) -> LeaderboardRow:
    scored: list[tuple[Trial, Epoch]] = []
    unscored_trials = []
    for trial in trials:
        epoch = find_best_epoch(trial.epochs, sweep.metric)
        if epoch and trial.status != "FAILED":
            scored.append((trial, epoch))
        else:
            unscored_trials.append(trial)
    scored.sort(key=lambda pair: compute_ranking_key(pair[1].metrics, sweep), reverse=True)
    # Folds have different validation images, so scores are compared only within a fold.
    scored.sort(key=lambda pair: pair[0].number % sweep.folds)
    finished = [(trial, epoch) for trial, epoch in scored if trial.status == "FINISHED"]
    if finished:  # an incomplete trial would bias the mean
        unscored_trials += [trial for trial, _ in scored if trial.status != "FINISHED"]
        scored = finished
    scored_trials = [trial for trial, _ in scored]
    best_epochs = [epoch for _, epoch in scored]
    return LeaderboardRow(scored_trials + unscored_trials, best_epochs, sweep.ranking_metric)


def find_best_trial(trials: Sequence[Trial], sweep: Sweep) -> tuple[Trial, Epoch] | None:
    """Return the best point's first trial and its best epoch, or None if no trial has a score."""
    rows = build_leaderboard_rows(trials, sweep)
    if rows and rows[0].best_epochs:
        return rows[0].trials[0], rows[0].best_epochs[0]
    return None
