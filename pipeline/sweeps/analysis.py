"""Analysis of a leaderboard: hyperparameter importance, and the Pareto front of score and cost."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from pipeline.config.schema import Sweep
from pipeline.config.space import Dimension
from pipeline.sweeps.ranking import LeaderboardRow, get_metric_sign, has_finite_loss

MIN_POINTS = 10
MIN_POINTS_PER_SETTING = 4
MIN_EXPLAINED_VARIANCE = 0.3  # as a fraction of the scores' variance, on held-out points
FOLD_COUNT = 10
SHUFFLE_COUNT = 10
TREE_COUNT = 30


def normalize_value(dimension: Dimension, value: float) -> float:
    """Map `value` to [0, 1] along `dimension`. A choice maps to the center of its bin."""
    if dimension.choice:
        return (dimension.choice.index(value) + 0.5) / len(dimension.choice)
    values = np.array([*dimension.bounds, value])
    low, high, position = np.log(values) if dimension.loguniform else values
    return float((position - low) / (high - low))


def compute_coordinates(row: LeaderboardRow, sweep: Sweep) -> list[float]:
    """Return the coordinate in [0, 1] of `row` along each dimension of `sweep.space`.

    It is NaN for a setting that has no effect on the point, such as the routing of a CNN.
    """
    return [
        math.nan if key in row.trials[0].idle else normalize_value(dimension, row.params[key])
        for key, dimension in sweep.space.items()
    ]


def get_min_point_count(sweep: Sweep) -> int:
    """Return the number of completed points that `estimate_importance` requires for `sweep`."""
    return max(MIN_POINTS, MIN_POINTS_PER_SETTING * len(sweep.space))


def estimate_importance(rows: Sequence[LeaderboardRow], sweep: Sweep) -> dict[str, float]:
    """Estimate each setting's permutation importance with a forest that predicts the scores.

    Returns:
        Fractions that sum to 1, largest first. Empty for PBT, for fewer than two settings, for too
        few completed `rows`, or if the forest explains too little of the variance. A setting that
        affects none of the points is omitted.
    """
    rows = [
        row
        for row in rows
        if row.best_epochs and not any(trial.is_unfinished for trial in row.trials)
    ]
    if sweep.scheduler == "pbt" or len(sweep.space) < 2 or len(rows) < get_min_point_count(sweep):
        return {}
    coordinates = np.array([compute_coordinates(row, sweep) for row in rows])
    scores = _get_comparable_scores(rows, sweep.ranking_metric)
    is_active = ~np.isnan(coordinates).all(0)
    if not is_active.any():
        return {}
    errors = _compute_permutation_errors(coordinates[:, is_active], scores)
    baseline_error = errors[0]
    added_errors = (errors[1:] - baseline_error).clip(0)
    if baseline_error >= (1 - MIN_EXPLAINED_VARIANCE) * scores.var() or not added_errors.any():
        return {}
    keys = compress(sweep.space, is_active)
    fractions = zip(keys, (added_errors / added_errors.sum()).tolist(), strict=True)
    return dict(sorted(fractions, key=lambda item: -item[1]))


def _get_comparable_scores(rows: Sequence[LeaderboardRow], metric: str) -> np.ndarray:
    """Return each row's score. After pruning, only the epochs up to the first pruning count."""
    trials = [row.trials[0] for row in rows]
    pruned_epoch_counts = [len(trial.epochs) for trial in trials if trial.outcome == "pruned"]
    if not pruned_epoch_counts:
        return np.array([row.mean for row in rows])
    epoch_count = min(pruned_epoch_counts)
    scores = []
    for trial in trials:
        epochs = filter(has_finite_loss, trial.epochs[:epoch_count])
        scores.append(max(get_metric_sign(metric) * epoch.metrics[metric] for epoch in epochs))
    return np.array(scores)


def _compute_permutation_errors(coordinates: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Cross-validate a forest that predicts `scores` [N] from `coordinates` [N, D].

    A NaN coordinate is replaced by a random value of its column and is not resampled. A constant
    would let the forest infer other settings from it, which would lower their importance.

    Returns:
        Mean squared errors [1 + D]: with unchanged inputs, then with each column resampled.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    point_count, column_count = coordinates.shape
    rng = np.random.RandomState(0)
    errors = np.zeros(1 + column_count)
    is_missing = np.isnan(coordinates)
    column_values = [values[~np.isnan(values)] for values in coordinates.T]
    for held_out in np.array_split(rng.permutation(point_count), FOLD_COUNT):
        samples = np.column_stack([rng.choice(values, point_count) for values in column_values])
        imputed = np.where(is_missing, samples, coordinates)
        forest = ExtraTreesRegressor(TREE_COUNT, random_state=0)
        forest.fit(np.delete(imputed, held_out, 0), np.delete(scores, held_out))
        inputs = np.tile(imputed[held_out], (len(errors), SHUFFLE_COUNT, 1))
        for column, values in enumerate(column_values):
            has_setting = np.tile(~is_missing[held_out, column], SHUFFLE_COUNT)
            inputs[column + 1, has_setting, column] = rng.choice(values, has_setting.sum())
        predictions = forest.predict(inputs.reshape(-1, column_count)).reshape(len(errors), -1)
        residuals = predictions - np.tile(scores[held_out], SHUFFLE_COUNT)
        errors += np.square(residuals).sum(1) / SHUFFLE_COUNT / point_count
    return errors


def compute_pareto_front(rows: Sequence[LeaderboardRow], cost_name: str) -> list[LeaderboardRow]:
    """Return the `rows` that are Pareto-optimal in score and `cost_name`, cheapest first."""
    front: list[LeaderboardRow] = []
    for row in sorted(
        rows, key=lambda row: (row.cost[cost_name], -get_metric_sign(row.metric) * row.mean)
    ):
        if not front:
            front.append(row)
            continue
        previous = front[-1]
        is_tied = (row.cost[cost_name], row.mean) == (previous.cost[cost_name], previous.mean)
        if is_tied or get_metric_sign(row.metric) * (row.mean - previous.mean) > 0:
            front.append(row)
    return front
