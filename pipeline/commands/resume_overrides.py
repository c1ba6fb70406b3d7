"""The settings that a resume may change."""

from pipeline.config.keys import get_defaults, get_settings
from pipeline.config.load import amend_config
from pipeline.config.overrides import Overrides
from pipeline.config.points import set_distinct_count
from pipeline.config.schema import LOCATION_FIELDS, Config
from pipeline.errors import InputError
from pipeline.journal.store import Journal

# These decide where and how long a sweep runs, but not what a trial computes.
RESUME_KEYS = (
    *(f"data.{name}" for name in LOCATION_FIELDS),
    "train.device",
    "train.workers",
    "train.cpus_per_worker",
    "train.gpus_per_worker",
    "train.retries",
    "train.timeout",
    "sweep.trials",
    "sweep.concurrency",
    "sweep.time_budget",
    "sweep.keep",
    "pictures",
)


def apply_resume_overrides(journal: Journal, overrides: Overrides) -> Config:
    """Return the config of `journal` with `overrides` applied.

    Raises:
        InputError: A changed key is not in RESUME_KEYS, or `sweep.trials` cannot take its value.
    """
    stored_config = journal.header.config
    config = amend_config(stored_config, overrides)
    stored_values = get_defaults() | get_settings(stored_config)
    for key, value in get_settings(config).items():
        if value != stored_values.get(key) and key not in RESUME_KEYS:
            raise InputError(f"A resume cannot change {key}, only {', '.join(RESUME_KEYS)}.")
    stored_sweep = stored_config.sweep
    trial_count = config.sweep.trials
    if trial_count == stored_sweep.trials:
        return config
    if stored_sweep.search == "grid" or not stored_sweep.space or stored_sweep.scheduler == "pbt":
        raise InputError(
            f"A resume cannot change sweep.trials from {stored_sweep.trials} to {trial_count}. "
            "That needs a random or Optuna search with a sweep.space, and no PBT."
        )
    config = set_distinct_count(config)
    if config.sweep.trial_count < len(journal.trials):
        raise InputError(
            f"sweep.trials cannot be {trial_count}: more have started already "
            f"({len(journal.trials)}, counting each seed and fold)."
        )
    if trial_count > stored_sweep.trials and config.sweep.point_count == stored_sweep.point_count:
        raise InputError(
            f"sweep.trials={trial_count} adds no trial: the sweep already covers all "
            f"{stored_sweep.point_count} points of sweep.space."
        )
    return config
