"""The records of a sweep and its trials. A single run is a sweep of one trial.

Field names and literal values are part of the stored format.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from pipeline.config.schema import Config
from pipeline.training.messages import Epoch

JOURNAL_FORMAT = 3

RunKind = Literal["train", "sweep"]
Status = Literal["RUNNING", "SCHEDULED", "FINISHED", "KILLED", "FAILED"]
Outcome = Literal[
    "running",
    "waiting",  # for the next PBT generation, or for a retry
    "finished",
    "stopped early",
    "pruned",
    "out of time",
    "interrupted",
    "diverged",
    "failed",
    "lost",  # machine faults exhausted `train.retries`
]
ACTIVE_OUTCOMES = ("running", "waiting")
STATUS_BY_OUTCOME: dict[Outcome, Status] = {
    "running": "RUNNING",
    "waiting": "SCHEDULED",
    "finished": "FINISHED",
    "stopped early": "FINISHED",
    "pruned": "FINISHED",
    "out of time": "KILLED",
    "interrupted": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "lost": "FAILED",
}


class JournalRecord(BaseModel):
    """An immutable record whose JSON form preserves NaN and infinity."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Exploit(JournalRecord):
    """A PBT step: after `epoch`, a trial took the weights of trial `donor` and these `params`."""

    epoch: int
    donor: int
    params: dict[str, Any]


class SyncState(JournalRecord):
    """The part of a trial that has been delivered to MLflow."""

    run_id: str | None = None
    described: bool = False  # the run's static params and tags are logged
    hardware: dict[str, str] = {}
    epochs: int = 0  # the number of logged epochs
    exploits: int = 0  # the number of logged exploits
    outcome: Outcome = "running"
    checkpoint: int = 0  # the epoch whose weights the run has
    rank: int = 0  # on the leaderboard
    name: str = ""  # the run name that was sent with `rank`
    gone: bool = False  # the user has deleted the run


class Trial(JournalRecord):
    """One training run: a hyperparameter point with one seed and one fold."""

    number: int  # from 0
    params: dict[str, Any]  # as sampled, before any PBT exploit
    data: dict[str, str]  # the fingerprint of each split
    idle: tuple[str, ...] = ()  # the params that have no effect on this trial's best epoch
    images: dict[str, int] = {}  # the image count of each split
    started: float  # Unix time, as is `ended`
    ended: float | None = None
    outcome: Outcome = "running"
    cause: str = ""  # a one-line error message
    details: str = ""  # the traceback
    hardware: dict[str, str] = {}
    cost: dict[str, int] = {}  # parameter count and FLOPs
    discarded: bool = False  # the weights are deleted because of `sweep.keep`
    epochs: tuple[Epoch, ...] = ()
    exploits: tuple[Exploit, ...] = ()
    sent: SyncState = SyncState()

    @property
    def status(self) -> Status:
        return STATUS_BY_OUTCOME[self.outcome]

    @property
    def is_active(self) -> bool:
        """Whether the trial is training, or waiting for its next attempt."""
        return self.outcome in ACTIVE_OUTCOMES

    @property
    def is_unfinished(self) -> bool:
        """Whether a resume continues the trial. An error after the first epoch may be transient."""
        failed_midway = self.outcome == "failed" and bool(self.epochs)
        return failed_midway or self.outcome in (
            *ACTIVE_OUTCOMES,
            "interrupted",
            "out of time",
            "lost",
        )

    @property
    def train_seconds(self) -> float:
        """The total training time, excluding validation and compilation."""
        return sum(epoch.metrics.get("train/seconds", 0) for epoch in self.epochs)

    def get_display_params(self, epoch: int, keys: Iterable[str]) -> dict[str, Any]:
        """Return the values of `keys` in `epoch`, with None for those that have no effect."""
        params = self.get_params_at_epoch(epoch)
        return {key: None if key in self.idle else params[key] for key in keys}

    def get_params_at_epoch(self, epoch: int) -> dict[str, Any]:
        """Return the params that `epoch` (from 1) trains with, after any earlier PBT exploit."""
        exploited_params = [exploit.params for exploit in self.exploits if exploit.epoch < epoch]
        return exploited_params[-1] if exploited_params else self.params


class JournalHeader(JournalRecord):
    """The sweep-level state of a journal."""

    format: int = JOURNAL_FORMAT
    id: str  # of the original top-level MLflow run
    new_run_id: str | None = None  # its replacement, if MLflow has lost that run
    kind: RunKind
    name: str  # the recipe, sweep or file that it was started from
    config: Config
    storage: str  # the checkpoint root when the sweep started
    store: str  # the tracking URI, without credentials
    experiment_id: str
    started: float  # Unix time, as is `ended`
    register_as: str | None = None
    status: Status = "RUNNING"
    seconds: float = 0  # the elapsed part of `sweep.time_budget`
    ended: float | None = None
    concurrency: int = 1  # the number of trials that were training when the latest one started
    evolved: int = 0  # the last epoch whose PBT exploits are all applied
    has_view: bool = False  # MLflow has a saved view of the trials
    sent_status: Status | None = None  # the status that MLflow has
    cache_keys: tuple[str, ...] = ()  # of the snapshots and features that the sweep uses
    # For a sweep started without manifests: the split algorithm in `data/migration.py`.
    split_version: int | None = None
    generation: int = 0  # the number of drivers so far; of two copies, the higher one is newer
    is_adopted: bool = False  # this copy is not in the CAPSNET_HOME that started the sweep

    @property
    def run_id(self) -> str:
        """The id of the current top-level MLflow run."""
        return self.new_run_id or self.id

    @property
    def is_out_of_time(self) -> bool:
        """Whether the recorded elapsed time exceeds `sweep.time_budget`."""
        budget_seconds = self.config.sweep.time_budget
        return budget_seconds is not None and self.seconds > budget_seconds


class JournalSnapshot(JournalRecord):
    """A complete journal in one file, stored with the top-level run for other machines to read."""

    header: JournalHeader
    trials: list[Trial]
