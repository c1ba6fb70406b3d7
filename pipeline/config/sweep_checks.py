"""Reject a sweep whose search, scheduler or metric cannot work with its search space."""

import math
from typing import Any

from pipeline.config.effects import count_cached_views
from pipeline.config.keys import check_key, get_defaults
from pipeline.config.plugins import load_catalog
from pipeline.config.resolve import apply_params, iter_boundary_configs
from pipeline.config.schema import MAX_TRIALS, Config
from pipeline.errors import InputError

SWEEP_LEVEL_KEYS = (
    "experiment",
    "storage",
    "pictures",
    "plugins",
    "train.init_from",
    "train.device",
)
PREPROCESSING_KEYS = (
    "data.image_size",
    "data.resize",
    "data.channels",
    "data.pixel_range",
    "data.window",
)
SEARCHABLE_DATA_KEYS = ("data.augment", "data.limit", *PREPROCESSING_KEYS)
PBT_KEYS = ("optim.", "loss.", "data.augment", "train.batch_size", "model.routing_iterations")


def check_sweep(config: Config) -> None:
    """Raise InputError if the sweep of `config` cannot run, or any boundary value is invalid."""
    sweep = config.sweep
    defaults = get_defaults(load_catalog(config.code))
    for key, dimension in sweep.space.items():
        check_key(key, defaults)
        if problem := _find_dimension_problem(config, key, defaults.get(key)):
            raise InputError(f"sweep.space cannot vary {key} as {dimension}: {problem}.")
    if sweep.scheduler == "pbt" and (sweep.runs_per_point > 1 or sweep.point_count < 2):
        raise InputError("PBT needs sweep.trials of 2 or more, with one seed and no folds.")
    if (config.train.refit_epoch or "train.refit_epoch" in sweep.space) and sweep.trial_count > 1:
        raise InputError("train.refit_epoch leaves no validation images to rank trials by.")
    if sweep.folds > 1 and config.data.fold:
        raise InputError(
            f"data.fold={config.data.fold} selects one fold, and --folds {sweep.folds} runs all. "
            "Set only one of the two."
        )
    if sweep.trial_count > MAX_TRIALS:
        raise InputError(
            f"This sweep has {sweep.trial_count:,} trials; the limit is {MAX_TRIALS:,}."
        )
    _check_feature_dimensions(config)


def _accepts_fractions(config: Config, key: str, default: Any) -> bool:
    """Return whether `key` takes floats. If its `default` is None, a trial value is validated."""
    if default is not None:
        return type(default) is float
    low, high = config.sweep.space[key].bounds
    try:
        apply_params(config, {key: low + (high - low) / math.pi})  # never an integer
    except InputError:
        return False
    return True


def _find_dimension_problem(config: Config, key: str, default: Any) -> str | None:
    """Return why the sweep cannot vary `key`, whose default value is `default`, if it cannot."""
    sweep = config.sweep
    dimension = sweep.space[key]
    is_continuous = dimension.values is None
    if key.startswith("sweep.") or key in SWEEP_LEVEL_KEYS:
        return "it applies to the whole sweep"
    if key.startswith("data.") and not key.startswith(SEARCHABLE_DATA_KEYS):
        return (
            "trials would be ranked on different validation images. "
            "To average over splits, use --folds K; for other data, run another sweep"
        )
    if is_continuous and sweep.search == "grid":
        return "a grid needs {choice: [...]} or {integer: [low, high]}"
    if is_continuous and not _accepts_fractions(config, key, default):
        return "it takes no fractions, so use choice or integer"
    if dimension.choice is None and key in PREPROCESSING_KEYS:
        return "each value is a dataset to prepare, so list them with choice"
    if sweep.scheduler == "pbt" and not key.startswith(PBT_KEYS):
        return f"PBT changes settings during training, and only {', '.join(PBT_KEYS)} can change"
    if sweep.scheduler == "pbt" and key in ("optim.name", "optim.muon_routing"):
        return "PBT copies the optimizer's state, which only the same optimizer can load"
    if key == "seed" and sweep.repeats > 1:
        return f"sweep.repeats={sweep.repeats} already varies the seed"
    is_metric_fixed = config.origins.get("sweep.metric") == "user" or sweep.scheduler == "pbt"
    if is_metric_fixed and key in sweep.list_keys_changing_metric(sweep.metric):
        return (
            f"it changes the definition of {sweep.metric}, so trials could not be compared. "
            f"Give {key} a fixed value, or choose another sweep.metric"
        )
    return None


def _check_feature_dimensions(config: Config) -> None:
    """Require `choice` for keys that affect cached features, which precede the first trial."""
    view_count = max(map(count_cached_views, iter_boundary_configs(config)))
    feature_keys: tuple[str, ...] = ()
    if view_count:
        feature_keys += ("model.pool", "model.feature_depths", "train.cached_views")
    if view_count > 1:
        feature_keys += ("data.augment",)
    for key, dimension in config.sweep.space.items():
        if key.startswith(feature_keys) and dimension.choice is None:
            raise InputError(
                f"sweep.space cannot vary {key} as {dimension}: each value has features of its "
                "own to compute, so list them with choice, or set train.cached_views=0."
            )
