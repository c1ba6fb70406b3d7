"""The state machine of a sweep. It is independent of Ray; a runner drives it in three steps:

1. `schedule_attempt` picks a waiting trial or creates one (`search.py`). With PBT it applies the
   exploits between generations (`pbt.py`).
2. `handle_message` records what the attempt reports. After each epoch it decides whether the trial
   continues (`pruning.py`), writes the journal, and then deletes checkpoints (`retention.py`).
3. `close` records the final status of the sweep (`ranking.py`).
"""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pipeline.config.effects import get_effective_settings
from pipeline.config.resolve import apply_params
from pipeline.config.schema import Config, Data
from pipeline.data.dataset import Dataset
from pipeline.journal.records import ACTIVE_OUTCOMES, Outcome, Status, Trial
from pipeline.journal.store import Journal
from pipeline.sweeps import pbt, retention
from pipeline.sweeps.pruning import Pruner
from pipeline.sweeps.ranking import find_best_epoch, find_best_trial, has_finite_loss
from pipeline.sweeps.search import HyperparameterSearch
from pipeline.training.messages import Attempt, Epoch, Failure, Message, Progress, Started


class Coordinator:
    """Schedules the attempts of a new or resumed sweep, and records their results.

    Args:
        journal: The sweep's state. Missing trials are recreated, and unfinished ones queued.
        datasets: The dataset for each `config.data.source` that the trials can have.
    """

    def __init__(self, journal: Journal, datasets: Mapping[Data, Dataset]) -> None:
        self.journal = journal
        self.datasets = datasets
        self.config = journal.header.config
        self.sweep = self.config.sweep
        # For each trial with a running attempt, the completed fraction of its current epoch.
        self.running_trials: dict[int, float] = {}
        # Trials that this resume will continue. Each keeps its outcome until it is scheduled.
        self._queued_numbers: set[int] = set()
        self._started_numbers: set[int] = set()  # trials whose latest attempt has got its resources
        self._failure_counts: Counter[int] = Counter()  # by trial, since its last completed epoch
        self._search = HyperparameterSearch(self.config)
        self._recreate_missing_trials()
        self._pruner = Pruner(self.sweep, journal.trials) if self.sweep.uses_pruning else None
        self._start_time = time.monotonic() - journal.header.seconds
        self._queue_unfinished_trials()

    @property
    def is_done(self) -> bool:
        """Whether all trials have ended and no further trial may be created."""
        return not self._active_trials and not self._can_add_trial()

    @property
    def ended_trial_count(self) -> int:
        """The number of trials that this coordinator will not train any further."""
        return len(self.journal.trials) - len(self._active_trials)

    @property
    def epoch_fractions(self) -> dict[int, float]:
        """`running_trials`, and 0 for each trial that this resume has yet to continue."""
        return dict.fromkeys(set(self._queued_numbers), 0.0) | self.running_trials

    def schedule_attempt(self) -> Attempt | None:
        """Mark the next trial as running and return its attempt, or None if none can start now."""
        if self._is_out_of_time():
            for waiting_trial in self._waiting_trials:
                self._record_out_of_time(waiting_trial)
        trial = self._select_pbt_trial() if self._uses_pbt else self._select_trial()
        if trial is None:
            return None
        if trial.outcome != "running":
            self.journal.update_trial(
                trial.number, outcome="running", ended=None, cause="", details=""
            )
        self._queued_numbers.discard(trial.number)
        self._started_numbers.discard(trial.number)
        self.running_trials[trial.number] = 0
        config = apply_params(self.config, trial.get_params_at_epoch(len(trial.epochs) + 1))
        epoch_count = config.train.last_epoch
        if self._uses_pbt:
            epoch_count = min(epoch_count, self.sweep.pbt_interval)
        files = self.journal.get_trial_files(trial.number)
        return Attempt(
            trial.number, config, files, retention.get_start_checkpoint(trial), epoch_count
        )

    def handle_message(self, attempt: Attempt, message: Message) -> bool:
        """Record a `message` from `attempt`, and return whether the attempt should continue."""
        number = attempt.trial_number
        match message:
            case Started():
                self.journal.update_trial(number, hardware=message.hardware, cost=message.cost)
                self._started_numbers.add(number)
                self._record_concurrency()
            case Progress():
                self.running_trials[number] = message.fraction
            case Epoch():
                self._commit_epoch(attempt, message)
            case Failure():
                self._handle_failure(attempt, message)
        return number in self.running_trials

    def close(self, interrupted: bool) -> None:
        """End all active trials and record the sweep's status, which is KILLED if `interrupted`."""
        self._queued_numbers.clear()
        for trial in self._active_trials:
            self._record_outcome(trial.number, "interrupted")
        self.running_trials.clear()
        status: Status = "KILLED"
        if not interrupted:
            status = "FINISHED" if find_best_trial(self.journal.trials, self.sweep) else "FAILED"
        self._discard_weights()
        last_end_time = max((trial.ended or 0 for trial in self.journal.trials), default=0)
        self.journal.update_header(
            status=status, seconds=self._elapsed_seconds, ended=last_end_time or time.time()
        )

    # Resuming

    def _recreate_missing_trials(self) -> None:
        recorded_numbers = {trial.number for trial in self.journal.trials}
        for number in range(max(recorded_numbers, default=0)):
            if number not in recorded_numbers:
                self._create_trial(number)

    def _queue_unfinished_trials(self) -> None:
        for trial in self.journal.unfinished_trials:
            if self._is_out_of_time():
                self._record_out_of_time(trial)
                continue
            self._queued_numbers.add(trial.number)
            if trial.is_active:  # its driver was killed
                self.journal.update_trial(trial.number, outcome="interrupted", ended=time.time())

    def _record_out_of_time(self, trial: Trial) -> None:
        """End a waiting `trial`. A failed one keeps its outcome and cause."""
        self._queued_numbers.discard(trial.number)
        if trial.status != "FAILED" and trial.outcome != "out of time":
            self._record_outcome(trial.number, "out of time")

    # Scheduling

    def _select_trial(self) -> Trial | None:
        waiting_trials = self._waiting_trials
        return waiting_trials[0] if waiting_trials else self._add_trial()

    def _select_pbt_trial(self) -> Trial | None:
        """A generation ends when all active trials reach the next multiple of `pbt_interval`."""
        interval = self.sweep.pbt_interval
        min_epoch_count = 0
        if not self._can_add_trial():
            min_epoch_count = min((len(trial.epochs) for trial in self._active_trials), default=0)
        if min_epoch_count > 0 and min_epoch_count % interval == 0 and not self.running_trials:
            self._apply_exploits(min_epoch_count)
        generation = min_epoch_count // interval
        for trial in self._waiting_trials:
            if len(trial.epochs) // interval == generation:
                return trial
        return self._add_trial()

    def _apply_exploits(self, epoch_number: int) -> None:
        """Exploits are a function of the journal, so a resume applies any that a crash skipped."""
        journal = self.journal
        has_later_epoch = any(len(trial.epochs) > epoch_number for trial in journal.trials)
        if journal.header.evolved >= epoch_number or has_later_epoch:
            return
        for trial, exploit in pbt.iter_exploits(self.config, self._active_trials):
            if all(applied.epoch != epoch_number for applied in trial.exploits):
                donor_files = journal.get_trial_files(exploit.donor)
                retention.copy_checkpoint(
                    donor_files, journal.get_trial_files(trial.number), epoch_number
                )
                journal.update_trial(trial.number, exploits=(*trial.exploits, exploit))
        journal.update_header(evolved=epoch_number)

    def _can_add_trial(self) -> bool:
        """The first trial is created regardless of the time budget."""
        trial_count = len(self.journal.trials)
        return trial_count < self.sweep.trial_count and (
            trial_count == 0 or not self._is_out_of_time()
        )

    def _add_trial(self) -> Trial | None:
        return self._create_trial(len(self.journal.trials)) if self._can_add_trial() else None

    def _create_trial(self, number: int) -> Trial:
        params = self._search.suggest_params(self.journal.trials[:number])
        config = apply_params(self.config, params)
        dataset = self.datasets[config.data.source]
        image_counts = {split: len(rows) for split, rows in dataset.splits.items()}
        image_counts["train"] = len(dataset.get_training_rows(config))
        trial = Trial(
            number=number,
            params=params,
            data=dataset.fingerprints,
            idle=_list_inactive_keys(params, config),
            images=image_counts,
            started=time.time(),
        )
        return self.journal.put_trial(trial)

    # Recording results

    def _record_concurrency(self) -> None:
        count = len(self._started_numbers & self.running_trials.keys())
        if count and count != self.journal.header.concurrency:
            self.journal.update_header(concurrency=count)

    def _commit_epoch(self, attempt: Attempt, epoch: Epoch) -> None:
        """Append `epoch` to its trial, and end the attempt if the trial or the generation ends."""
        number = attempt.trial_number
        trial = self.journal.trials[number]
        epochs = (*trial.epochs, epoch)
        outcome = self._determine_outcome(attempt, epochs)
        cause = ""
        if outcome == "diverged":
            cause = (
                f"The loss is not finite in epoch {epoch.number}. "
                f"Try an optim.lr below {attempt.config.optim.lr:g}."
            )
        idle = trial.idle
        if trial.exploits and find_best_epoch(epochs, self.sweep.metric) is epoch:
            idle = _list_inactive_keys(trial.params, attempt.config)
        self._record_outcome(number, outcome, epochs=epochs, cause=cause, idle=idle)
        if self.sweep.time_budget:
            self.journal.update_header(seconds=self._elapsed_seconds)
        del self._failure_counts[number]
        self.running_trials[number] = 0
        if outcome != "running":
            del self.running_trials[number]

    def _determine_outcome(self, attempt: Attempt, epochs: tuple[Epoch, ...]) -> Outcome:
        """Apply the stopping rules, in order of precedence, to the last of `epochs`."""
        train = attempt.config.train
        epoch = epochs[-1]
        best = find_best_epoch(epochs, self.sweep.metric)
        if best is None or not has_finite_loss(epoch):
            return "diverged"
        if epoch.number >= train.last_epoch:
            return "finished"
        if train.patience and epoch.number - best.number >= train.patience:
            return "stopped early"
        if self._pruner and self._pruner.should_prune(
            self.journal.get_trial(attempt.trial_number), epoch
        ):
            return "pruned"
        if self._is_out_of_time():
            return "out of time"
        ends_generation = self._uses_pbt and epoch.number % self.sweep.pbt_interval == 0
        return "waiting" if ends_generation else "running"

    def _handle_failure(self, attempt: Attempt, failure: Failure) -> None:
        """End the attempt. After a machine fault, the trial waits for a retry if it has one."""
        number = attempt.trial_number
        del self.running_trials[number]
        self._failure_counts[number] += 1
        if failure.is_retryable and self._failure_counts[number] <= attempt.config.train.retries:
            self.journal.update_trial(number, outcome="waiting")
            return
        outcome: Outcome = "lost" if failure.is_retryable else "failed"
        self._record_outcome(number, outcome, cause=failure.cause, details=failure.details)

    def _record_outcome(self, number: int, outcome: Outcome, **changes: Any) -> None:
        """Write the trial's record, and only then delete its stale checkpoints."""
        end_time = None if outcome in ACTIVE_OUTCOMES else time.time()
        trial = self.journal.update_trial(number, outcome=outcome, ended=end_time, **changes)
        self._delete_stale_checkpoints(trial)
        if not trial.is_active:
            self._discard_weights()

    def _delete_stale_checkpoints(self, trial: Trial) -> None:
        with suppress(OSError):  # retried after the trial's next epoch
            self.journal.flush_replica()  # the replica must not refer to a deleted checkpoint
            files = self.journal.get_trial_files(trial.number)
            retention.delete_stale_checkpoints(files, trial, self.sweep.metric)

    def _discard_weights(self) -> None:
        for trial in retention.select_trials_to_discard(self.journal.trials, self.sweep):
            self._delete_stale_checkpoints(self.journal.update_trial(trial.number, discarded=True))

    # Derived state

    @property
    def _uses_pbt(self) -> bool:
        return self.sweep.scheduler == "pbt"

    @property
    def _active_trials(self) -> list[Trial]:
        """The trials that have not ended, with or without a running attempt."""
        return [
            trial
            for trial in self.journal.trials
            if trial.is_active or trial.number in self._queued_numbers
        ]

    @property
    def _waiting_trials(self) -> list[Trial]:
        return [trial for trial in self._active_trials if trial.number not in self.running_trials]

    @property
    def _elapsed_seconds(self) -> float:
        """The sweep's wall time, summed over resumes."""
        return time.monotonic() - self._start_time

    def _is_out_of_time(self) -> bool:
        return self.sweep.time_budget is not None and self._elapsed_seconds > self.sweep.time_budget


def _list_inactive_keys(params: Mapping[str, Any], config: Config) -> tuple[str, ...]:
    """Return the keys of `params` that have no effect under `config`."""
    return tuple(sorted(params.keys() - get_effective_settings(config).keys() - {"data.augment"}))
