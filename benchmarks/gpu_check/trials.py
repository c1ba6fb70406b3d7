"""The trials of a sweep as MLflow recorded them, and comparisons between trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlflow import MlflowClient

from .workspace import CheckError

LOSS_METRICS = ("train/loss", "val/loss")


@dataclass(frozen=True)
class LoggedTrial:
    params: dict[str, Any]
    tags: dict[str, str]
    losses: np.ndarray  # [epoch, metric of LOSS_METRICS]
    epoch_end_times: list[int]  # milliseconds


def read_trial(tracking_uri: str, result: Mapping[str, Any], expects_gpu: bool) -> LoggedTrial:
    """Read the trial or run that `--json` printed as `result` from the store at `tracking_uri`.

    Raises:
        CheckError: If it did not finish, or its device contradicts `expects_gpu`.
    """
    client = MlflowClient(tracking_uri)
    run_id = result["run_id"]
    tags = client.get_run(run_id).data.tags
    if result["status"] != "FINISHED":
        raise CheckError(f"a trial is {result['status']}: {tags.get('capsnet.error')}")
    if (tags["capsnet.device"] != "cpu") != expects_gpu:
        raise CheckError(f"a trial ran on the wrong device: {tags['capsnet.device']}")
    histories = [
        sorted(client.get_metric_history(run_id, name), key=lambda point: point.step)
        for name in LOSS_METRICS
    ]
    losses = np.array([[point.value for point in history] for history in histories]).T
    end_times = [point.timestamp for point in histories[0]]
    return LoggedTrial(result.get("params", {}), tags, losses, end_times)


def compute_loss_error(trial: LoggedTrial, reference: LoggedTrial, epoch_count: int) -> float:
    """Return the largest relative difference of the losses in the first `epoch_count` epochs."""
    if trial.losses.shape != reference.losses.shape:
        raise CheckError(f"a trial has {len(trial.losses)} epochs, not {len(reference.losses)}")
    return float(np.abs(trial.losses / reference.losses - 1)[:epoch_count].max())


def count_concurrent_trials(trials: Sequence[LoggedTrial]) -> int:
    """Return the maximum overlap of `trials`, each from its first epoch's end to its last's."""
    intervals = [(trial.epoch_end_times[0], trial.epoch_end_times[-1]) for trial in trials]
    return max(
        sum(start <= start_time <= end for start, end in intervals) for start_time, _ in intervals
    )
