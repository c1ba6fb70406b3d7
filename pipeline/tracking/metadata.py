"""The params, datasets, tags and names of MLflow runs, built from a journal without requests."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from capsnet.plugins import Plugin
from pipeline.config.keys import get_settings, is_run_metadata
from pipeline.config.resolve import apply_params
from pipeline.config.schema import MAX_TAG_KEY_LENGTH, TAG_KEY_CHARACTERS, Config, Sweep
from pipeline.config.sweep_checks import PBT_KEYS
from pipeline.journal.records import Trial
from pipeline.journal.store import Journal
from pipeline.sweeps import formatting
from pipeline.sweeps.ranking import build_leaderboard_rows, find_best_epoch
from pipeline.tracking import pages
from pipeline.tracking.versions import get_version_tags

MAX_VALUE_LENGTH = 5000
MAX_RUN_NAME_LENGTH = 240
LEADER_MARK = "★"
SUMMARY_TAG = "capsnet.summary"
DATASET_CONTEXTS = {"train": "training", "val": "validation", "test": "testing"}


def build_trial_config(config: Config, trial: Trial) -> Config:
    """Return the sweep's `config` with the params that trained the best checkpoint of `trial`."""
    return apply_params(config, _get_best_epoch_params(trial, config.sweep))


def build_trial_params(config: Config) -> dict[str, str]:
    """Return the settings of `config` outside the `sweep` section as MLflow params."""
    params = _build_params(config)
    return {key: value for key, value in params.items() if not key.startswith("sweep.")}


def build_trial_run_params(config: Config, trial: Trial) -> dict[str, str]:
    """Return the params of `config` for the run of `trial`.

    MLflow params are immutable, so those that PBT may change are omitted until `trial` ends.
    """
    params = build_trial_params(config)
    if config.sweep.scheduler != "pbt":
        return params
    if trial.is_unfinished:
        params = {key: value for key, value in params.items() if not key.startswith(PBT_KEYS)}
    return params | {
        f"initial.{key}": formatting.format_setting_value(value)
        for key, value in trial.params.items()
    }


def build_sweep_params(config: Config) -> dict[str, str]:
    """Return the params of a sweep's top run. A searched setting has its dimension as the value."""
    params = _build_params(config)
    params |= {key: str(dimension) for key, dimension in config.sweep.space.items()}
    return params | {"sweep.trials": str(config.sweep.point_count)}


def build_datasets(config: Config, trial: Trial) -> dict[str, Dataset]:
    """Return an MLflow dataset for each split of `trial`, with its fingerprint as the digest."""
    path = config.data.path
    name = Path(path).name if path else config.data.name
    source_type = ("s3" if path.startswith("s3://") else "local") if path else "code"
    source = json.dumps({"uri": path} if path else {"tags": {}})
    datasets = {}
    for split, fingerprint in trial.data.items():
        profile = json.dumps({"num_rows": trial.images[split]}) if trial.images else None
        datasets[split] = Dataset(
            f"{name} {split}"[:500], fingerprint, source_type, source, profile=profile
        )
    return datasets


def build_dataset_inputs(config: Config, trial: Trial) -> list[DatasetInput]:
    """Return the datasets of `trial` as the inputs of a run."""
    return [
        DatasetInput(dataset, [InputTag("mlflow.data.context", DATASET_CONTEXTS[split])])
        for split, dataset in build_datasets(config, trial).items()
    ]


def build_code_tags(config: Config) -> dict[str, str]:
    """Return the tags with the code and library versions, and each plug-in's digest."""
    plugin_tags = {_format_plugin_tag_key(plugin): plugin.digest for plugin in config.code}
    return get_version_tags() | plugin_tags


def build_description_tags(journal: Journal, tags: Mapping[str, str]) -> dict[str, str]:
    """Return the tags that update the generated summary, and no other text of the description.

    `tags` are the top run's current ones. SUMMARY_TAG holds the previous summary, which identifies
    it within a user's text.
    """
    summary = pages.format_run_description(journal)[:MAX_VALUE_LENGTH]
    description = tags.get(pages.DESCRIPTION_TAG, "")
    new_description = description or summary
    if previous_summary := tags.get(SUMMARY_TAG):
        new_description = description.replace(previous_summary, summary, 1) or summary
    if new_description == description or len(new_description) > MAX_VALUE_LENGTH:
        return {SUMMARY_TAG: summary}
    return {SUMMARY_TAG: summary, pages.DESCRIPTION_TAG: new_description}


def format_trial_name(trial: Trial, sweep: Sweep) -> str:
    """Format the number of `trial` and the effective params of its best epoch."""
    params = _get_best_epoch_params(trial, sweep)
    active_params = {key: value for key, value in params.items() if key not in trial.idle}
    name = f"#{trial.number} {formatting.format_params(active_params)}"
    return name.strip()[:MAX_RUN_NAME_LENGTH]


def iter_ranked_names(journal: Journal) -> Iterator[tuple[Trial, int, str]]:
    """Yield each trial with its 1-based rank and its run name, such as `2) 0.9100 pruned #5 lr=1`.

    The name repeats the rank, the score and the outcome, because the MLflow UI drops the columns
    of a saved view when the page is reloaded.
    """
    sweep = journal.header.config.sweep
    rows = build_leaderboard_rows(journal.trials, sweep)
    for rank, trial in enumerate((trial for row in rows for trial in row.trials), 1):
        words = [LEADER_MARK if rank == 1 and rows[0].best_epochs else f"{rank})"]
        best = find_best_epoch(trial.epochs, sweep.metric)
        if best and sweep.ranking_metric in best.metrics and trial.status != "FAILED":
            words.append(f"{best.metrics[sweep.ranking_metric]:.4f}")
        if not trial.is_active and trial.outcome != "finished":
            words.append(trial.outcome)
        words.append(format_trial_name(trial, sweep))
        yield trial, rank, " ".join(words)[:MAX_RUN_NAME_LENGTH]


def _get_best_epoch_params(trial: Trial, sweep: Sweep) -> dict[str, Any]:
    best = find_best_epoch(trial.epochs, sweep.metric)
    return trial.get_params_at_epoch(best.number if best else 0)


def _build_params(config: Config) -> dict[str, str]:
    """Return all settings except `sweep.space`, `name` and `tags` as MLflow params."""
    values = {
        key: value
        for key, value in get_settings(config).items()
        if value is not None and key != "sweep.space" and not is_run_metadata(key)
    }
    return {
        key: formatting.format_setting_value(value)[:MAX_VALUE_LENGTH]
        for key, value in values.items()
    }


def _format_plugin_tag_key(plugin: Plugin) -> str:
    """Return a valid tag key for `plugin`. A changed name gets the digest, to stay unique."""
    key = f"capsnet.plugin.{plugin.name}"
    valid_key = re.sub(f"[^{TAG_KEY_CHARACTERS}]", "_", key)[:MAX_TAG_KEY_LENGTH]
    if valid_key == key:
        return key
    suffix = f".{plugin.digest}"
    return valid_key[: MAX_TAG_KEY_LENGTH - len(suffix)] + suffix
