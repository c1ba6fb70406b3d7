"""A background thread that syncs the journal to MLflow, so that training never blocks on it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pipeline.console import print_message, print_notice_once
from pipeline.errors import PipelineError
from pipeline.journal.lease import LeaseLostError
from pipeline.journal.records import Trial
from pipeline.journal.store import Journal, lock_journal
from pipeline.signals import Interruption
from pipeline.tracking import store
from pipeline.tracking.runs import RunWriter, needs_sync

RUNS_MISSING_MESSAGE = "The runs are missing from the MLflow store; logging them again."
POLL_INTERVAL_SECONDS = 0.5
RETRY_DELAY_SECONDS = 2
SNAPSHOT_INTERVAL_SECONDS = 30
FLUSH_TIMEOUT_SECONDS = 15  # applies only if the store keeps failing, or after an interruption


def reset_missing_runs(journal: Journal) -> None:
    """If the store lacks the top run of `journal`, make the next sync send everything again."""
    if store.is_top_run_missing(journal.header):
        print_message(RUNS_MISSING_MESSAGE, "yellow")
        RunWriter(store.create_client(), journal).reset_runs()


def resend_missing_runs(journal: Journal) -> None:
    """If the store lacks the top run of `journal`, send everything again and wait for it.

    Raises:
        PipelineError: The store keeps failing.
    """
    if store.is_top_run_missing(journal.header):
        with lock_journal(journal.header.id, journal.storage) as lease:
            journal.load_replica()
            with journal.replicate(lease):
                reset_missing_runs(journal)
                if error_message := MlflowSync(journal).flush_and_stop(Interruption()):
                    raise PipelineError(f"Cannot use the MLflow store at {error_message}")


class MlflowSync:
    """Syncs `journal` to MLflow from construction until `flush_and_stop`, retrying on errors."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._error_message: str | None = None
        # By trial number, its record after a sync in which MLflow rejected a request.
        self._rejected_trials: dict[int, Trial] = {}
        # By trial number, or None for the top run, the rejection that ended its sync.
        self._rejection_messages: dict[int | None, str] = {}
        self._last_success_time = time.monotonic()
        self._next_snapshot_time = 0.0
        self._is_snapshot_stale = True
        self._closing = threading.Event()
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="mlflow-sync", daemon=True)
        self._thread.start()

    def flush_and_stop(self, interruption: Interruption) -> str | None:
        """Send all pending updates and stop the thread.

        The wait ends FLUSH_TIMEOUT_SECONDS after the last success if the store keeps failing, and
        that long after this call if `interruption` is requested.

        Returns:
            None if MLflow is up to date, or else the reason why it is not.
        """
        start_time = time.monotonic()
        self._closing.set()
        while self._thread.is_alive():
            self._thread.join(0.05)
            timeout_start = start_time
            if not interruption.requested:
                timeout_start = max(start_time, self._last_success_time)
            is_timed_out = time.monotonic() - timeout_start > FLUSH_TIMEOUT_SECONDS
            if is_timed_out and (self._error_message or interruption.requested):
                self._cancelled.set()
                return self._error_message or "the upload was interrupted"
        return next(iter(self._rejection_messages.values()), None)

    def _run_loop(self) -> None:
        while not self._cancelled.is_set():
            is_final = self._closing.is_set()
            previous_error = self._error_message
            try:
                self._sync_once(is_final)
            except _RunsReset:
                print_message(RUNS_MISSING_MESSAGE, "yellow")
                continue
            except LeaseLostError as error:
                self._rejection_messages = {None: str(error)}
                return
            except Exception as error:  # the journal keeps the data, so any error can be retried
                self._error_message = store.describe_error(error)
                if not previous_error:
                    problem = (
                        "denies access" if store.is_permanent_error(error) else "is unavailable"
                    )
                    print_message(
                        f"MLflow {problem}; training continues. {self._error_message}", "yellow"
                    )
                time.sleep(RETRY_DELAY_SECONDS)
                continue
            self._error_message = None
            if previous_error:
                print_message("MLflow is up to date again.")
            if is_final:
                return
            self._closing.wait(POLL_INTERVAL_SECONDS)

    def _sync_once(self, is_final: bool) -> None:
        journal = self.journal
        writer = RunWriter(store.create_client(), journal)
        header = journal.header
        is_resumed = header.status == "RUNNING" and header.sent_status != "RUNNING"
        if header.sent_status is None or is_resumed:
            self._send_unless_deleted(writer, None, writer.send_top_run)
        for trial in journal.trials:
            trial = journal.get_trial(trial.number)
            if self._cancelled.is_set() or self._rejected_trials.get(trial.number) == trial:
                continue
            if needs_sync(trial, writer.sweep.metric):
                self._send_unless_deleted(writer, trial.number, partial(writer.send_trial, trial))
                self._is_snapshot_stale = True
                trial = trial.model_copy(update={"sent": journal.get_trial(trial.number).sent})
                if needs_sync(trial, writer.sweep.metric):  # retried when the trial changes
                    self._rejected_trials[trial.number] = trial
        if is_final or (self._is_snapshot_stale and time.monotonic() > self._next_snapshot_time):
            for number, (rank, name) in writer.get_unsent_ranks().items():
                send_rank = partial(writer.send_rank, journal.get_trial(number), rank, name)
                self._send_unless_deleted(writer, number, send_rank)
            self._send_unless_deleted(writer, None, writer.send_top_run)
            self._next_snapshot_time = time.monotonic() + SNAPSHOT_INTERVAL_SECONDS
            self._is_snapshot_stale = False
        with suppress(OSError):
            journal.flush_replica()

    def _send_unless_deleted(
        self, writer: RunWriter, trial_number: int | None, send: Callable[[], None]
    ) -> None:
        """Call `send`, ignoring its error if the user has deleted the run.

        `trial_number` is None for the top run. A permanent error is recorded and not raised.
        """
        self.journal.check_lease()
        try:
            send()
            self._rejection_messages.pop(trial_number, None)
        except LeaseLostError:
            raise
        except Exception as error:
            top_run_state = store.get_run_state(writer.client, self.journal.header.run_id)
            if top_run_state == "missing":
                writer.reset_runs()
                raise _RunsReset from None
            sent = None if trial_number is None else self.journal.get_trial(trial_number).sent
            is_active = top_run_state == "active"
            if trial_number is not None and sent and sent.run_id:
                is_active = store.get_run_state(writer.client, sent.run_id) == "active"
                if not is_active:
                    gone = sent.model_copy(update={"gone": True})
                    self.journal.update_trial(trial_number, sent=gone)
            if is_active:
                if not store.is_permanent_error(error):
                    raise
                message = store.describe_error(error)
                self._rejection_messages[trial_number] = message
                print_notice_once(f"MLflow rejected a request; training continues. {message}")
        self._last_success_time = time.monotonic()


class _RunsReset(Exception):
    """The top run was missing and has been recreated, so the sync pass must restart."""
