"""The runner on Ray Tune, which schedules the attempts, reuses actors and delivers messages."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from pipeline.cluster.capacity import Capacity
from pipeline.cluster.nodes import PENDING_WARNING_SECONDS
from pipeline.cluster.ranks import (
    LOST_RANK_CAUSE,
    UNRESPONSIVE_RANK_CAUSE,
    UNRESPONSIVE_TIMEOUT_SECONDS,
)
from pipeline.cluster.ray_internals import kill_trial_actor, read_trial_error, reserve_cached_actor
from pipeline.cluster.resources import describe_bundles, is_gpu_fraction
from pipeline.cluster.shared_dataset import share_datasets
from pipeline.cluster.shared_gpu import start_registry
from pipeline.cluster.storage_check import StorageMarker
from pipeline.cluster.trainable import Opaque, run_attempt
from pipeline.console import print_message
from pipeline.environment import override_environment, redact_secrets
from pipeline.signals import Interruption
from pipeline.sweeps.coordinator import Coordinator
from pipeline.training.messages import Attempt, Failure


def run_on_tune(
    capacity: Capacity, marker: StorageMarker, coordinator: Coordinator, interruption: Interruption
) -> None:
    """Run each of `coordinator`'s attempts as a Tune trial. Ray must be connected.

    Args:
        capacity: Gives the concurrency limit and each attempt's resources.
        marker: Lets each rank verify that it can read the checkpoint storage.
        coordinator: Supplies the attempts and handles their messages.
        interruption: Stops all trials once it is requested.

    Raises:
        Exception: The first error of `coordinator`, after Tune has stopped.
    """
    bridge = _TuneBridge(capacity, coordinator)
    sweep_files = coordinator.journal.get_trial_files(0).parent
    datasets = share_datasets(coordinator.datasets, sweep_files, interruption)
    if interruption.requested:
        return
    trainable = tune.with_parameters(run_attempt, datasets=datasets, marker=marker)
    variables = {
        # `suggest_config` enforces the concurrency limit instead.
        "TUNE_MAX_PENDING_TRIALS_PG": str(coordinator.sweep.trial_count),
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # a resume reads the journal, not Tune's state
        "RAY_AIR_NEW_OUTPUT": "0",
    }

    def build_placement_group(config: dict[str, Opaque]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory(config["bundles"].value)

    def should_stop_all() -> bool:
        return interruption.requested or bool(bridge.errors)

    context = ray.get_runtime_context()
    session_directory = Path(context.get_temp_dir(), context.get_session_name())
    with (
        closing(bridge),
        override_environment(**variables),
        tempfile.TemporaryDirectory(dir=session_directory) as storage_directory,
    ):
        tune.run(
            tune.with_resources(trainable, build_placement_group),
            name=coordinator.journal.header.id,
            search_alg=_DelegatingSearcher(bridge.suggest_config),
            scheduler=_ActorRetainingScheduler() if coordinator.sweep.scheduler == "pbt" else None,
            stop=_DelegatingStopper(bridge.handle_result, should_stop_all),
            callbacks=[_StepCallback(bridge.monitor_trials)],
            num_samples=-1,
            reuse_actors=True,
            storage_path=storage_directory,
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    if bridge.errors:
        raise bridge.errors[0]


class _TuneBridge:
    """Maps Tune's trials to the coordinator's attempts. `tune_id` is the id of a Tune trial."""

    def __init__(self, capacity: Capacity, coordinator: Coordinator) -> None:
        self.capacity = capacity
        self.coordinator = coordinator
        self.attempts: dict[str, Attempt] = {}  # the active attempts, by `tune_id`
        self.seconds_since_message: dict[str, float] = {}
        # Tune wraps callback exceptions, so they are re-raised after `tune.run` returns.
        self.errors: list[Exception] = []
        self.monitor_time = time.monotonic()
        self.pending_seconds = 0.0
        self.registry: Any = None  # a `SharedRankRegistry`, once a trial needs a fraction of a GPU

    def close(self) -> None:
        if self.registry is not None:
            ray.kill(self.registry)

    def suggest_config(self, tune_id: str) -> Any:
        """Return the next attempt's Tune config, None if there is none yet, or `FINISHED`."""
        try:
            has_capacity = len(self.attempts) < self.capacity.get_concurrency_limit()
            attempt = self.coordinator.schedule_attempt() if has_capacity else None
        except Exception as error:
            self.errors.append(error)
            return Searcher.FINISHED
        if attempt is None:
            return Searcher.FINISHED if self.coordinator.is_done else None
        self.attempts[tune_id] = attempt
        bundles = self.capacity.build_bundles(attempt.config)
        shares_gpu = is_gpu_fraction(bundles[0])
        if shares_gpu and self.registry is None:
            self.registry = start_registry()
        return {
            "attempt": Opaque(attempt),
            "bundles": Opaque(bundles),
            "registry": Opaque(self.registry if shares_gpu else None),
        }

    def handle_result(self, tune_id: str, result: dict[str, Any]) -> bool:
        """Pass the message in `result` to the coordinator, and return whether to stop the trial."""
        if tune_id not in self.attempts or self.errors:
            return False
        message = result["message"].value
        self.seconds_since_message[tune_id] = 0
        try:
            if self.coordinator.handle_message(self.attempts[tune_id], message):
                return False
        except Exception as error:
            self.errors.append(error)
        del self.attempts[tune_id]
        return not isinstance(message, Failure)  # after a failure, the trainable raises

    def monitor_trials(self, trials: list[Trial]) -> None:
        """Poll for failures: some call no hook of Tune, and Tune cannot detect a frozen rank 0."""
        now = time.monotonic()
        elapsed_seconds = min(now - self.monitor_time, 1)  # the driver may have been suspended
        self.monitor_time = now
        active_trials = [trial for trial in trials if trial.trial_id in self.attempts]
        for trial in active_trials:
            if trial.status == Trial.ERROR:
                details, is_out_of_memory = read_trial_error(trial)
                cause = "The node ran out of memory." if is_out_of_memory else LOST_RANK_CAUSE
                self._fail_attempt(trial.trial_id, cause, redact_secrets(details))
            elif trial.status == Trial.RUNNING:
                self._kill_if_unresponsive(trial, elapsed_seconds)
        self._warn_if_all_pending(active_trials, elapsed_seconds)

    def _kill_if_unresponsive(self, trial: Trial, elapsed_seconds: float) -> None:
        tune_id = trial.trial_id
        # The count starts below zero, so that the first message may take up to `train.timeout`.
        initial_seconds = min(
            UNRESPONSIVE_TIMEOUT_SECONDS - self.attempts[tune_id].config.train.timeout, 0
        )
        self.seconds_since_message.setdefault(tune_id, initial_seconds)
        self.seconds_since_message[tune_id] += elapsed_seconds
        if self.seconds_since_message[tune_id] > UNRESPONSIVE_TIMEOUT_SECONDS:
            kill_trial_actor(trial)
            self._fail_attempt(tune_id, UNRESPONSIVE_RANK_CAUSE)

    def _warn_if_all_pending(self, trials: list[Trial], elapsed_seconds: float) -> None:
        if not trials or any(trial.status != Trial.PENDING for trial in trials):
            self.pending_seconds = 0
            return
        previous_seconds = self.pending_seconds
        self.pending_seconds += elapsed_seconds
        if previous_seconds <= PENDING_WARNING_SECONDS < self.pending_seconds:
            bundles = trials[0].config["bundles"].value
            print_message(
                f"Waiting for resources: a trial needs {describe_bundles(bundles)}.", "yellow"
            )

    def _fail_attempt(self, tune_id: str, cause: str, details: str = "") -> None:
        self.coordinator.handle_message(
            self.attempts.pop(tune_id), Failure(cause, details, is_retryable=True)
        )


class _ActorRetainingScheduler(FIFOScheduler):
    """Tune stops idle actors unless trials are pending, and between PBT generations none is."""

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        reserve_cached_actor(tune_controller, trial)


class _DelegatingSearcher(Searcher):
    def __init__(self, suggest_config: Callable[[str], Any]) -> None:
        super().__init__()
        self._suggest_config = suggest_config

    def suggest(self, trial_id: str) -> Any:
        return self._suggest_config(trial_id)

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """Do nothing: the coordinator has already handled the trial's last message."""


class _DelegatingStopper(tune.Stopper):
    def __init__(
        self,
        should_stop_trial: Callable[[str, dict[str, Any]], bool],
        should_stop_all: Callable[[], bool],
    ) -> None:
        self._should_stop_trial = should_stop_trial
        self._should_stop_all = should_stop_all

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._should_stop_trial(trial_id, result)

    def stop_all(self) -> bool:
        return self._should_stop_all()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles the stopper into its experiment state, which is never restored


class _StepCallback(tune.Callback):
    def __init__(self, monitor_trials: Callable[[list[Trial]], None]) -> None:
        self._monitor_trials = monitor_trials

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        self._monitor_trials(trials)
