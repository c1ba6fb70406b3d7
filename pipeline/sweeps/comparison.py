"""Comparison of sweeps or runs with a baseline, by a paired t-test over seeds and folds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.config.effects import select_parts
from pipeline.config.resolve import apply_params
from pipeline.config.schema import LOSS_METRICS, Config
from pipeline.errors import InputError
from pipeline.sweeps.ranking import LeaderboardRow

# The sections whose settings can tell apart two runs of one recipe.
DISTINGUISHING_SECTIONS = ("model.", "loss.", "optim.", "train.", "data.")


class ScoredRun(NamedTuple):
    """The score of one seed on one fold."""

    seed: int
    fold: str | None
    fingerprint: str  # of the scored images
    score: float


@dataclass(frozen=True)
class ComparisonEntry:
    """One sweep or run to compare, represented by its best hyperparameter point."""

    id: str
    name: str
    params: dict[str, Any]
    runs: list[ScoredRun]
    cost: dict[str, float]
    metrics: dict[str, list[float]] = field(default_factory=dict)  # further scores of `runs`
    loss: dict[str, Any] = field(default_factory=dict)
    explicit_settings: dict[str, Any] = field(default_factory=dict)  # by the recipe or the user
    image_shape: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class ComparisonResult:
    """One row of a comparison. The first row is the baseline."""

    id: str
    name: str
    params: dict[str, Any]
    metric: str
    scores: list[float]
    mean: float
    std: float | None  # None for a single score
    cost: dict[str, float]
    difference: float | None  # `mean` minus the baseline's; None for the baseline
    p_value: float | None  # two-sided, paired; None without two pairs whose differences vary
    image_count: int | None = None  # set in a comparison of models, which is paired by image
    # All scores by metric. Under a perturbation, these include the clean ones.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    # The settings that distinguish the row from the others of the same name.
    overrides: dict[str, Any] = field(default_factory=dict)
    loss: dict[str, Any] = field(default_factory=dict)  # the settings of the training loss
    perturbations: dict[str, str] = field(default_factory=dict)  # the descriptions, by name
    image_shape: tuple[int, int, int] | None = None  # the model's input, if test images were scored


def compare_entries(
    entries: Sequence[ComparisonEntry], metric: str, perturbations: Mapping[str, str] = {}
) -> list[ComparisonResult]:
    """Compare the `metric` scores of each of `entries` with those of the first.

    `perturbations` describes, by name, the attacks and corruptions that were scored.

    Raises:
        InputError: Two entries were scored on different images.
    """
    baseline = entries[0]
    baseline_fingerprints = {run.fingerprint for run in baseline.runs}
    is_validation = metric.startswith("val/")
    rows: list[ComparisonResult] = []
    for entry in entries:
        if {run.fingerprint for run in entry.runs} != baseline_fingerprints:
            raise InputError(
                f"{baseline.name} ({baseline.id[:8]}) and {entry.name} ({entry.id[:8]}) have "
                f"{metric} on different images, so their scores cannot be compared. Train both on "
                "the same data, with the same data.validation, data.split_seed and folds."
                + (" Or compare them with --metric test/accuracy." if is_validation else "")
            )
        scores = [run.score for run in entry.runs]
        mean = statistics.fmean(scores)
        is_baseline = not rows
        rows.append(
            ComparisonResult(
                id=entry.id,
                name=entry.name,
                params=entry.params,
                metric=metric,
                scores=scores,
                mean=mean,
                std=statistics.stdev(scores) if len(scores) > 1 else None,
                cost=entry.cost,
                difference=None if is_baseline else mean - rows[0].mean,
                p_value=None if is_baseline else _compute_p_value(baseline.runs, entry.runs),
                metrics=entry.metrics | {metric: scores},
                overrides=_find_distinguishing_settings(entry, entries),
                loss=entry.loss,
                perturbations=dict(perturbations),
                image_shape=entry.image_shape,
            )
        )
    return rows


def get_loss_settings(config: Config, row: LeaderboardRow) -> dict[str, Any]:
    """Return the `loss` section of the point `row`, with its routing's losses under `added`.

    It is empty if the user has not passed a plug-in of `config`, whose parts may set defaults.
    """
    try:
        selection = select_parts(apply_params(config, row.params))
    except InputError:
        return {}
    has_decoder = selection.values["model.decoder"] != "none"
    loss = trim_loss_settings(selection.get_section("loss"), has_decoder)
    added_losses = [
        key.removeprefix("train/")
        for key, value in row.best_epochs[0].metrics.items()
        if value and key.startswith("train/") and key.endswith("loss")
        if key.replace("train/", "val/") not in LOSS_METRICS
    ]
    return loss | {"added": added_losses} if added_losses else loss


def trim_loss_settings(loss: Mapping[str, Any], has_decoder: bool) -> dict[str, Any]:
    """Return the section `loss`, without the reconstruction settings if they have no effect."""
    has_reconstruction = has_decoder and loss["reconstruction_weight"]
    return {
        key: value
        for key, value in loss.items()
        if has_reconstruction or key not in ("reconstruction_weight", "reconstruction_values")
    }


def _find_distinguishing_settings(
    entry: ComparisonEntry, entries: Sequence[ComparisonEntry]
) -> dict[str, Any]:
    """Return the explicit settings of `entry` that an entry of the same name does not share."""
    other_settings = [other.explicit_settings for other in entries if other.name == entry.name]
    return {
        key: value
        for key, value in entry.explicit_settings.items()
        if key.startswith(DISTINGUISHING_SECTIONS)
        and key not in (*entry.params, "data.fold")
        and any(settings.get(key, ...) != value for settings in other_settings)
    }


def _compute_p_value(baseline_runs: Sequence[ScoredRun], runs: Sequence[ScoredRun]) -> float | None:
    """Return the p-value of a two-sided t-test on the runs, paired by seed and fold."""
    from scipy.special import stdtr  # importing `scipy.stats` would take almost a second

    scores = {(run.seed, run.fold): run.score for run in runs}
    differences = [
        scores[baseline.seed, baseline.fold] - baseline.score
        for baseline in baseline_runs
        if (baseline.seed, baseline.fold) in scores
    ]
    if len(differences) < 2:
        return None
    std = statistics.stdev(differences)
    if std < 1e-12:
        return None
    t_statistic = statistics.fmean(differences) / std * math.sqrt(len(differences))
    return float(2 * stdtr(len(differences) - 1, -abs(t_statistic)))
