"""The protocol between the driver and the ranks: an `Attempt` out, and rank 0's messages back."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from pipeline.config.schema import Config
from pipeline.environment import redact_secrets
from pipeline.errors import PipelineError
from pipeline.training.faults import is_machine_fault
from pipeline.training.storage import TrialFiles


@dataclass(frozen=True)
class Attempt:
    """A request to train a trial from a checkpoint until the driver stops it.

    A first start, a retry, a resume and a PBT generation are all attempts.
    """

    trial_number: int
    config: Config
    files: TrialFiles
    start_checkpoint: str | None  # a checkpoint name in `files`; None starts from scratch
    epoch_count: int  # decides whether to compile, so it includes the epochs before a resume


@dataclass(frozen=True)
class Started:
    """Sent before the first epoch of an attempt."""

    hardware: dict[str, str]  # see `gather_hardware_info`
    cost: dict[str, int]  # parameter count and FLOPs


@dataclass(frozen=True)
class Progress:
    """Sent periodically with the completed `fraction` of the current epoch."""

    fraction: float


@dataclass(frozen=True)
class Heartbeat:
    """Shows that rank 0's process is alive, whether or not training makes progress."""


@dataclass(frozen=True)
class Epoch:
    """Sent after an epoch's checkpoint is stored. The driver replies whether to continue.

    The journal stores these fields.
    """

    number: int  # from 1
    time: float  # Unix time
    metrics: dict[str, float]
    system: dict[str, float] = field(default_factory=dict)  # each rank's resource usage
    # The wall time with validation and the checkpoint, without compilation. 0 if not recorded.
    seconds: float = 0

    @property
    def step(self) -> int:
        """The MLflow step. It starts at 0, as MLflow's image slider does."""
        return self.number - 1


@dataclass(frozen=True)
class Failure:
    """Ends an attempt with an error."""

    cause: str  # one line
    details: str  # the traceback
    is_retryable: bool  # a machine or its storage failed rather than the trial, so a retry can help

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Describe `error` with secrets redacted. The cause names the innermost plug-in frame."""
        message = str(error)
        if not isinstance(error, PipelineError):
            message = f"{type(error).__name__}: {message}"
        cause = message.strip().partition("\n")[0]
        for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
            if "_plugin_" in frame.f_globals.get("__name__", ""):
                cause += f" ({frame.f_code.co_filename}, line {line_number})"
                break
        details = "".join(traceback.format_exception(error))
        return cls(redact_secrets(cause), redact_secrets(details), is_machine_fault(error))


Message = Started | Heartbeat | Progress | Epoch | Failure
ReportFunction = Callable[[Message], bool]  # returns whether the attempt should continue
