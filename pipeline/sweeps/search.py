"""Grid, random and Optuna search. Params are a function of the journal, so a resume is exact."""

import math
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.config.points import get_point_key, iter_distinct_points, iter_grid_points
from pipeline.config.schema import Config, Sweep
from pipeline.config.space import Dimension
from pipeline.journal.records import Trial
from pipeline.sweeps.ranking import build_leaderboard_rows, get_metric_sign

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution

MAX_DRAWS = 20  # to find a point that differs from all earlier trials
MAX_TPE_DRAWS = 5  # the remaining draws are random
SIGNIFICANT_DIGITS = 3  # sampled numbers are rounded so that they are easy to type


class HyperparameterSearch:
    """Suggests the params of each trial of `config.sweep`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.sweep = config.sweep
        self._point_key_cache: dict[str, str] = {}

    def suggest_params(self, trials: Sequence[Trial]) -> dict[str, Any]:
        """Return the params of the trial that follows `trials`, all the earlier ones in order.

        Consecutive trials share a hyperparameter point until each seed has run on each fold.
        """
        sweep = self.sweep
        point_index, run_index = divmod(len(trials), sweep.runs_per_point)
        if run_index > 0:
            params = dict(trials[-1].params)
        elif sweep.search == "grid" or not sweep.space:
            params = dict(self._grid[point_index])
        else:
            params = self._sample_new_point(trials, point_index)
        repeat_index, fold_index = divmod(run_index, sweep.folds)
        if sweep.repeats > 1:
            params["seed"] = self.config.seed + repeat_index
        if sweep.folds > 1:
            params["data.fold"] = f"{fold_index + 1}/{sweep.folds}"
        return params

    @cached_property
    def _grid(self) -> list[dict[str, Any]]:
        iter_points = iter_distinct_points if self.sweep.distinct else iter_grid_points
        return list(iter_points(self.config))

    def _get_point_key(self, params: Mapping[str, Any]) -> str:
        """Return a string that is equal for all points that train the same model."""
        point = {key: params[key] for key in self.sweep.space}
        cache_key = repr(point)
        if cache_key not in self._point_key_cache:
            self._point_key_cache[cache_key] = get_point_key(self.config, point)
        return self._point_key_cache[cache_key]

    def _sample_new_point(self, trials: Sequence[Trial], point_index: int) -> dict[str, Any]:
        """Return an untried point: from TPE, else at random, else from the grid.

        If there is none, return the last draw.
        """
        tried_keys = {self._get_point_key(trial.params) for trial in trials}
        seed_rng = random.Random(f"{self.config.seed} {point_index}")
        for draw_index in range(MAX_DRAWS):
            use_tpe = self.sweep.search == "optuna" and draw_index < MAX_TPE_DRAWS
            params = _sample_point(
                self.config, trials if use_tpe else None, seed_rng.getrandbits(32)
            )
            if self._get_point_key(params) not in tried_keys:
                return params
        for point in iter_grid_points(self.config):
            if self._get_point_key(point) not in tried_keys:
                return point
        return params


def _sample_point(config: Config, history: Sequence[Trial] | None, seed: int) -> dict[str, Any]:
    """Sample with TPE from the trials in `history`, or at random if it is None."""
    import optuna

    sweep = config.sweep
    study = build_study(config, history or ())
    if history is None:
        study.sampler = optuna.samplers.RandomSampler(seed)
    else:
        startup_count = min(10, max(3, sweep.trials // 3))
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=startup_count, seed=seed, constant_liar=True
        )
    sampled_values = study.ask(_build_distributions(sweep)).params
    params = {}
    for key, dimension in sweep.space.items():
        value = sampled_values[key]
        params[key] = (
            dimension.choice[value] if dimension.choice else round_and_clamp(dimension, value)
        )
    return params


def round_and_clamp(dimension: Dimension, value: float) -> float:
    """Round `value` to an integer or to `SIGNIFICANT_DIGITS`, within the bounds of `dimension`."""
    low, high = dimension.bounds
    if dimension.integer:
        return min(max(round(value), low), high)
    scale = min(abs(value), high - low) or high - low  # a narrow range needs more decimals
    decimal_count = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale))
    return min(max(round(value, decimal_count), low), high)


def build_study(config: Config, trials: Sequence[Trial]) -> "Study":
    """Return a maximizing Optuna study with one trial for each hyperparameter point of `trials`.

    A point that failed has the value -inf.
    """
    import optuna
    from optuna.trial import TrialState

    sweep = config.sweep
    distributions = _build_distributions(sweep)
    study = optuna.create_study(direction="maximize")
    for row in sorted(build_leaderboard_rows(trials, sweep), key=lambda row: row.trials[0].number):
        first_trial = row.trials[0]
        direction = get_metric_sign(row.metric)
        result: dict[str, Any]
        if any(trial.is_unfinished for trial in row.trials):
            result = {"state": TrialState.RUNNING}
        elif first_trial.outcome == "pruned":
            scores = {
                epoch.number: direction * epoch.metrics[row.metric] for epoch in first_trial.epochs
            }
            result = {"state": TrialState.PRUNED, "intermediate_values": scores}
        else:
            result = {"value": direction * row.mean if row.best_epochs else -math.inf}
        params = {}
        for key, dimension in sweep.space.items():
            value = first_trial.params[key]
            params[key] = dimension.choice.index(value) if dimension.choice else value
        study.add_trial(optuna.create_trial(params=params, distributions=distributions, **result))
    return study


def _build_distributions(sweep: Sweep) -> "dict[str, BaseDistribution]":
    return {key: _build_distribution(dimension) for key, dimension in sweep.space.items()}


def _build_distribution(dimension: Dimension) -> "BaseDistribution":
    from optuna import distributions

    if dimension.choice:  # by index, because a choice may be a list
        return distributions.CategoricalDistribution(range(len(dimension.choice)))
    if dimension.integer:
        return distributions.IntDistribution(*dimension.integer)
    return distributions.FloatDistribution(*dimension.bounds, log=bool(dimension.loguniform))
