"""Plain-text formatting of a sweep: names, leaderboard cells and command lines."""

import json
import math
import shlex
import statistics
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from pipeline.config.keys import get_defaults, is_run_metadata
from pipeline.config.resolve import DEPENDENT_SECTIONS, get_explicit_settings
from pipeline.config.schema import Config, Sweep
from pipeline.journal.records import JournalHeader, Trial
from pipeline.sweeps.ranking import LeaderboardRow


def format_duration(seconds: float) -> str:
    """Format `seconds` as H:MM:SS, rounded up, with the days before it if there are any."""
    return str(timedelta(seconds=math.ceil(seconds)))


def format_setting_value(value: Any) -> str:
    """Format a setting's `value` in command-line syntax."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "))


def shorten_key(key: str, keys: Mapping[str, Any]) -> str:
    """Return `key` without its section if that is unambiguous among `keys`."""
    name = key.rpartition(".")[2]
    return name if sum(other.endswith(name) for other in keys) == 1 else key


def format_params(params: Mapping[str, Any]) -> str:
    """Format `params` as space-separated `key=value` pairs with shortened keys."""
    return " ".join(
        f"{shorten_key(key, params)}={format_setting_value(value)}" for key, value in params.items()
    )


def format_status(status: str) -> str:
    """Return the word that the commands and pages use for MLflow's run `status`."""
    return "interrupted" if status == "KILLED" else status.lower()


def get_sweep_name(header: JournalHeader) -> str:
    """Return the `name` setting of `header`, or else the name of its recipe, sweep or file."""
    return header.config.name or get_source_name(header.name)


def get_source_name(source: str) -> str:
    """Return the display name of `source`, a recipe, a sweep or a config file."""
    return Path(source).stem


def format_mean_and_std(values: Sequence[float]) -> str:
    """Format the mean of `values` and, for two or more, their sample standard deviation."""
    if not values:
        return ""
    std_suffix = f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.4f}{std_suffix}"


def get_display_metrics(sweep: Sweep) -> list[str]:
    """Return the ranking metric, plus the accuracy if it is a loss, which is hard to interpret."""
    return (
        [sweep.ranking_metric, "val/accuracy"]
        if sweep.ranking_metric.endswith("loss")
        else [sweep.ranking_metric]
    )


def format_leaderboard_headings(sweep: Sweep) -> list[str]:
    """Return the column headings for `format_leaderboard_cells`."""
    param_headings = [shorten_key(key, sweep.space) for key in sweep.space]
    return ["trial", "status", "epochs", *get_display_metrics(sweep), *param_headings, "run"]


def format_leaderboard_cells(row: LeaderboardRow, sweep: Sweep) -> list[str]:
    """Format `row` as one string for each column of the leaderboard."""
    best_trial = row.trials[0]
    params = row.params
    scores = [format_mean_and_std(row.get_scores(metric)) for metric in get_display_metrics(sweep)]
    if row.best_epochs and sweep.runs_per_point > 1:
        scores[0] += f" (n={len(row.best_epochs)})"
    return [
        ",".join(map(str, sorted(trial.number for trial in row.trials))),
        ", ".join(dict.fromkeys(trial.outcome for trial in row.trials)),
        str(len(best_trial.epochs)),
        *scores,
        *(
            "–" if key in best_trial.idle else format_setting_value(params[key])
            for key in sweep.space
        ),
        (best_trial.sent.run_id or "")[:8],
    ]


def format_plugin_options(header: JournalHeader) -> str:
    """Format a `--plugin` option, with a leading space, for each plug-in of the sweep."""
    return "".join(f" --plugin {shlex.quote(plugin.path)}" for plugin in header.config.code)


def format_resume_command(header: JournalHeader) -> str:
    """Format the command that resumes the sweep or run of `header`."""
    return f"capsnet {header.kind} --resume {header.id}{format_plugin_options(header)}"


def build_trial_overrides(config: Config, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides that turn the recipe `defaults` into `config` with `params`.

    No plug-in is executed.
    """
    default_values = get_defaults()
    values = get_explicit_settings(config, params)
    values |= {"plugins": list(config.plugins), "sweep.metric": config.sweep.metric}

    def is_required(key: str, value: Any) -> bool:
        if key in ("sweep.metric", "data.resize") or key.startswith(DEPENDENT_SECTIONS):
            return True
        is_trial_setting = not (key.startswith("sweep.") or is_run_metadata(key))
        return is_trial_setting and value != default_values.get(key, ...)

    return {key: value for key, value in values.items() if is_required(key, value)}


def format_reproduce_command(header: JournalHeader, trial: Trial) -> str:
    """Format the command that reproduces `trial`.

    It includes the trial's precision and thread count, because both affect rounding.
    """
    values = build_trial_overrides(header.config, trial.params)
    for key, hardware_key in ("train.precision", "precision"), ("train.cpus_per_worker", "threads"):
        if hardware_key in trial.hardware:
            values[key] = trial.hardware[hardware_key]
    overrides = [f"{key}={format_setting_value(value)}" for key, value in values.items()]
    return shlex.join(["capsnet", "train", "defaults", *overrides])
