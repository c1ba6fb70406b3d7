"""The duration of a sweep's remaining work, for `--dry-run` and for a running sweep."""

import heapq
import math
import random
import statistics
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.config.schema import Config, Sweep
from pipeline.journal.records import Trial
from pipeline.journal.store import Journal
from pipeline.sweeps.ranking import get_metric_sign, has_finite_loss

SIMULATED_TRIAL_COUNT = 1000  # summed over the simulations of one estimate
RECENT_EPOCH_COUNT = 5  # a trial's speed is their mean, so it follows a change of hardware


@dataclass(frozen=True)
class TrialWork:
    """One trial's cost and progress. For an ended trial, `last_epoch` is `completed_epochs`."""

    epoch_seconds: float  # including validation and the checkpoint
    last_epoch: int
    completed_epochs: float = 0
    setup_seconds: float = 0  # of each attempt
    data_limit: int | None = None  # ASHA compares only trials with equal values
    score: float | None = None  # its quantile among the trials, from 0 to 1; None if unknown


def simulate_durations(
    trials: Sequence[TrialWork], sweep: Sweep, concurrency: int, elapsed_seconds: float = 0
) -> list[float]:
    """Return the sorted wall times, in seconds, of simulations that run until all `trials` end.

    Without ASHA there is one simulation. Equal arguments give equal results.

    Args:
        trials: All trials of `sweep`, in the order in which they are scheduled.
        sweep: Gives the scheduler and the time budget.
        concurrency: The number of trials that train at once.
        elapsed_seconds: The elapsed part of `sweep.time_budget`.
    """
    max_seconds = math.inf
    if sweep.time_budget is not None:
        overrun_seconds = max(trial.epoch_seconds for trial in trials)  # epochs are completed
        max_seconds = max(sweep.time_budget - elapsed_seconds, 0) + overrun_seconds
    rng = random.Random(0)
    durations = []
    for _ in range(math.ceil(SIMULATED_TRIAL_COUNT / len(trials)) if sweep.uses_pruning else 1):
        slot_end_times = [0.0] * concurrency
        for trial, last_epoch in zip(trials, _iter_last_epochs(trials, sweep, rng), strict=True):
            epoch_count = last_epoch - trial.completed_epochs
            attempt_count = 1
            if sweep.scheduler == "pbt":
                attempt_count = math.ceil(epoch_count / sweep.pbt_interval)
            seconds = epoch_count * trial.epoch_seconds + attempt_count * trial.setup_seconds
            heapq.heapreplace(slot_end_times, slot_end_times[0] + seconds)
        durations.append(min(max(slot_end_times), max_seconds))
    return sorted(durations)


def estimate_seconds_left(
    journal: Journal,
    epoch_fractions: Mapping[int, float] = {},
    default_epoch_seconds: float | None = None,
) -> float | None:
    """Return the remaining training time of `journal`, or None without a measured epoch.

    Args:
        journal: A running or resumed sweep.
        epoch_fractions: The completed fraction of the epoch, by running or queued trial's number.
        default_epoch_seconds: The duration of an epoch, to use until one has been completed.
    """
    header = journal.header
    sweep = header.config.sweep
    trials = {trial.number: trial for trial in journal.trials}
    measured_seconds = {
        number: _get_epoch_seconds(trial) for number, trial in trials.items() if trial.epochs
    }
    if measured_seconds:
        default_epoch_seconds = statistics.fmean(measured_seconds.values())
    if default_epoch_seconds is None:
        return None
    seconds_by_point = {
        number // sweep.runs_per_point: seconds for number, seconds in measured_seconds.items()
    }
    default_last_epoch = _get_mean_last_epoch(header.config)
    scores = _rank_first_rung_scores(trials.values(), sweep)
    works = []
    for number in range(sweep.trial_count):
        point_seconds = seconds_by_point.get(number // sweep.runs_per_point, default_epoch_seconds)
        epoch_seconds = measured_seconds.get(number, point_seconds)
        trial = trials.get(number)
        if trial is None:
            works.append(TrialWork(epoch_seconds, default_last_epoch))
            continue
        last_epoch = trial.params.get("train.epochs", default_last_epoch)
        if trial.status in ("FINISHED", "FAILED") and number not in epoch_fractions:
            last_epoch = len(trial.epochs)
        completed_epochs = min(len(trial.epochs) + epoch_fractions.get(number, 0), last_epoch)
        data_limit = trial.params.get("data.limit")
        works.append(
            TrialWork(
                epoch_seconds,
                last_epoch,
                completed_epochs,
                data_limit=data_limit,
                score=scores.get(number),
            )
        )
    concurrency = min(header.concurrency, sweep.concurrency or header.concurrency)
    return statistics.fmean(simulate_durations(works, sweep, concurrency, header.seconds))


def _get_epoch_seconds(trial: Trial) -> float:
    return statistics.fmean(
        epoch.seconds or epoch.metrics.get("train/seconds", 0)
        for epoch in trial.epochs[-RECENT_EPOCH_COUNT:]
    )


def _get_mean_last_epoch(config: Config) -> int:
    dimension = config.sweep.space.get("train.epochs")
    if dimension is None:
        return config.train.last_epoch
    return round(statistics.fmean(map(float, dimension.choice or dimension.bounds)))


def _rank_first_rung_scores(trials: Iterable[Trial], sweep: Sweep) -> dict[int, float]:
    """Return, by trial number, the quantile of each score that ASHA's first rung has recorded."""
    if not sweep.uses_pruning:
        return {}
    metric = sweep.ranking_metric
    scores = {
        trial.number: get_metric_sign(metric) * epoch.metrics[metric]
        for trial in trials
        for epoch in trial.epochs[sweep.asha_grace - 1 : sweep.asha_grace]
        if has_finite_loss(epoch) and metric in epoch.metrics
    }
    worst_first = sorted(scores, key=scores.__getitem__)
    return {number: (index + 0.5) / len(scores) for index, number in enumerate(worst_first)}


def _iter_last_epochs(
    trials: Sequence[TrialWork], sweep: Sweep, rng: random.Random
) -> Iterator[int]:
    """Yield the epoch at which each of `trials` ends, if it keeps its rank at all rungs of ASHA."""
    scores = [rng.random() if trial.score is None else trial.score for trial in trials]
    sorted_scores: dict[tuple[int | None, int], list[float]] = defaultdict(list)  # by limit, rung
    for trial, score in zip(trials, scores, strict=True):
        for rung in _iter_rungs(sweep, trial.completed_epochs):
            insort(sorted_scores[trial.data_limit, rung], score)
    for trial, score in zip(trials, scores, strict=True):
        last_epoch = trial.last_epoch
        for rung in _iter_rungs(sweep, trial.last_epoch):
            if rung > trial.completed_epochs:
                rung_scores = sorted_scores[trial.data_limit, rung]
                is_pruned = score < _compute_cutoff(rung_scores, sweep.asha_reduction)
                insort(rung_scores, score)
                if is_pruned:
                    last_epoch = rung
                    break
        yield last_epoch


def _iter_rungs(sweep: Sweep, max_epoch: float) -> Iterator[int]:
    """Yield the epochs up to `max_epoch` after which ASHA prunes."""
    rung = sweep.asha_grace
    while rung <= max_epoch and sweep.uses_pruning:
        yield rung
        rung *= sweep.asha_reduction


def _compute_cutoff(sorted_scores: Sequence[float], reduction: int) -> float:
    """Return ASHA's interpolated quantile. Tune's scheduler is too slow for a live display."""
    if not sorted_scores:
        return -math.inf
    position = (1 - 1 / reduction) * (len(sorted_scores) - 1)
    lower, upper = sorted_scores[math.floor(position)], sorted_scores[math.ceil(position)]
    return lower + (upper - lower) * (position % 1)
