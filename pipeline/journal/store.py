"""Reading, writing, locking and finding journals, each a directory of JSON files.

Only the driver writes a journal. An event counts as committed once it is written here. The driver
keeps a replica beside the checkpoints, from which another machine can continue the sweep.
"""

import fnmatch
import json
import re
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from pipeline.config.migrate import migrate_format_1_config
from pipeline.config.schema import Config
from pipeline.console import print_notice_once
from pipeline.environment import get_home_directory
from pipeline.errors import InputError
from pipeline.files import write_file_atomically
from pipeline.journal.lease import (
    FencedFiles,
    Lease,
    LeaseLostError,
    find_lease_holder,
    hold_lease,
    make_running_error,
)
from pipeline.journal.records import JOURNAL_FORMAT, JournalHeader, JournalSnapshot, RunKind, Trial
from pipeline.training.storage import TrialFiles

RecordT = TypeVar("RecordT", bound=BaseModel)
HEADER_FILENAME = "sweep.json"
TRIAL_FILE_PATTERN = "trial-*.json"
REPLICA_DIRECTORY = "journal"  # in the sweep's directory in the checkpoint storage
RUN_ID_PATTERN = re.compile("[0-9a-f]{6,32}")  # a run id or a prefix of one


class UnsupportedFormatError(InputError):
    """A journal record has a format version that this release cannot read."""


def _get_journal_root() -> Path:
    return get_home_directory() / "journals"


def get_storage_root(config: Config) -> str:
    """Return the directory or URI under which the checkpoints of `config` are stored."""
    return config.storage or str(get_home_directory() / "checkpoints")


def parse_record(record_type: type[RecordT], content: bytes, origin: object) -> RecordT:
    """Parse the JSON `content` as `record_type`, migrating older journal formats.

    Raises:
        UnsupportedFormatError: The content has a newer format.
        InputError: The content is invalid. Both messages name `origin`.
    """
    try:
        fields = json.loads(content)
        header = fields.get("header", fields)
        _migrate_header(header)
        version = header.get("format", JOURNAL_FORMAT)
        if version != JOURNAL_FORMAT:
            raise UnsupportedFormatError(
                f"Cannot read {origin}: its format is {version}, and this release reads up to "
                f"{JOURNAL_FORMAT}. Upgrade capsnet-pipeline."
            )
        return record_type.model_validate(fields)
    except (ValueError, AttributeError, KeyError) as error:
        raise InputError(f"Cannot read {origin}: {error}") from None


def _migrate_header(header: dict[str, Any]) -> None:
    """Upgrade a header of format 1 or 2 to format 3, in place."""
    if header.get("format") == 1:
        header["config"] = migrate_format_1_config(header["config"])
        header |= {"format": 3, "split_version": 1}
    elif header.get("format") == 2:
        header["config"]["origins"].pop("data.version", None)
        split_version = header["config"]["data"].pop("version")
        header |= {"format": 3, "split_version": split_version}


def _format_trial_filename(number: int) -> str:
    return f"trial-{number:04d}.json"


def _serialize_header(header: JournalHeader) -> bytes:
    return header.model_dump_json(indent=1).encode()


class Journal:
    """The header and the trials of one sweep, with the trials sorted by number.

    Records are immutable, and each change is written to disk before other threads can read it.
    """

    def __init__(self, snapshot: JournalSnapshot) -> None:
        self.header = snapshot.header
        self.trials = list(snapshot.trials)
        self.directory = _get_journal_root() / self.header.id
        self._write_lock = threading.RLock()
        self._lease: Lease | None = None
        self._unreplicated_files: dict[str, bytes] = {}  # contents by filename

    @classmethod
    def create(cls, header: JournalHeader) -> Self:
        """Write a new journal with `header` and no trials."""
        journal = cls(JournalSnapshot(header=header, trials=[]))
        journal.update_header()
        return journal

    @classmethod
    def open(cls, directory: Path, header: JournalHeader | None = None) -> Self:
        """Read the journal in `directory`. Corrupt trial files are skipped with a warning.

        Args:
            header: Used instead of the header file, if given.

        Raises:
            UnsupportedFormatError: The header file has a newer format.
            InputError: The header file is corrupt.
            OSError: A file cannot be read.
        """
        header_path = directory / HEADER_FILENAME
        header = header or parse_record(JournalHeader, header_path.read_bytes(), header_path)
        trials = []
        for path in sorted(directory.glob(TRIAL_FILE_PATTERN)):
            try:
                trials.append(parse_record(Trial, path.read_bytes(), path))
            except InputError:
                print_notice_once(f"{path} is corrupt. Use --resume {directory.name} to repair it.")
        return cls(JournalSnapshot(header=header, trials=trials))

    @property
    def unfinished_trials(self) -> list[Trial]:
        """The trials that a resume continues."""
        return [trial for trial in self.trials if trial.is_unfinished]

    @property
    def remaining_trial_count(self) -> int:
        """The number of trials that are unfinished or have not started."""
        return len(self.unfinished_trials) + self.header.config.sweep.trial_count - len(self.trials)

    @property
    def missing_trial_numbers(self) -> list[int]:
        """The numbers of the trials that must have started but have no record."""
        recorded_numbers = {trial.number for trial in self.trials}
        if self.header.status == "FINISHED" and not self.header.is_out_of_time:
            expected_numbers = range(self.header.config.sweep.trial_count)
        else:
            expected_numbers = range(max(recorded_numbers, default=0))
        return sorted(set(expected_numbers) - recorded_numbers)

    @property
    def storage(self) -> str:
        """The checkpoint root. The default one follows a moved or copied CAPSNET_HOME."""
        header = self.header
        return header.storage if header.is_adopted else get_storage_root(header.config)

    @property
    def has_live_driver(self) -> bool:
        """Whether a process on any machine is running the sweep."""
        sweep_id = self.header.id
        return is_locked(sweep_id) or find_lease_holder(self.storage, sweep_id) is not None

    def get_trial(self, number: int) -> Trial:
        """Return the trial with this `number`, which must exist."""
        trials = self.trials  # another thread may replace the list
        return trials[bisect_left(trials, number, key=lambda trial: trial.number)]

    def get_trial_files(self, number: int) -> TrialFiles:
        """Return the checkpoint directory of trial `number`."""
        return self._get_files(f"trial-{number:04d}")

    def create_snapshot(self) -> JournalSnapshot:
        """Return the current header and trials as one immutable record."""
        return JournalSnapshot(header=self.header, trials=list(self.trials))

    def update_header(self, **changes: Any) -> None:
        """Set the header fields in `changes` and write the header."""
        with self._write_lock:
            header = self.header.model_copy(update=changes)
            self._write_record(HEADER_FILENAME, _serialize_header(header))
            self.header = header

    def put_trial(self, trial: Trial, write: bool = True) -> Trial:
        """Add or replace `trial` and return it. With `write=False`, only memory is changed."""
        with self._write_lock:
            if write:
                self._write_trial(trial)
            other_trials = [other for other in self.trials if other.number != trial.number]
            self.trials = sorted([*other_trials, trial], key=lambda record: record.number)
            return trial

    def update_trial(self, number: int, **changes: Any) -> Trial:
        """Set the fields in `changes` on trial `number`, write it and return the new record."""
        with self._write_lock:
            trial = self.get_trial(number).model_copy(update=changes)
            # The sync is idempotent, so its progress may reach the replica later.
            self._write_trial(trial, defer_replication=changes.keys() == {"sent"})
            return self.put_trial(trial, write=False)

    # The replica

    def load_replica(self, add_missing_trials: bool = False) -> bool:
        """In memory, replace the records by the replica's if a later driver has written those.

        Args:
            add_missing_trials: Otherwise, take from the replica the trials that have no record.

        Returns:
            Whether the storage has a replica.

        Raises:
            InputError: The replica is corrupt or has a newer format.
            OSError: The storage failed.
        """
        files = self._get_files(REPLICA_DIRECTORY)

        def read_record(record_type: type[RecordT], name: str) -> RecordT:
            return parse_record(record_type, files.read(name), files.get_path(name))

        try:
            header = read_record(JournalHeader, HEADER_FILENAME)
        except FileNotFoundError:
            return False
        is_newer = header.generation > self.header.generation
        if is_newer or add_missing_trials:
            trials = [] if is_newer else list(self.trials)
            names = set(fnmatch.filter(files.list_names(), TRIAL_FILE_PATTERN))
            names -= {_format_trial_filename(trial.number) for trial in trials}
            trials += [read_record(Trial, name) for name in names]
            self.trials = sorted(trials, key=lambda trial: trial.number)
        if is_newer:
            self.header = header.model_copy(
                update={"id": self.header.id, "is_adopted": self.header.is_adopted}
            )
        return True

    @contextmanager
    def replicate(self, lease: Lease) -> Iterator[None]:
        """Write all records as a new generation, and replicate each change during the block.

        Every change, and every write to a trial's files, first checks `lease`.
        """
        self._lease = lease
        try:
            self._write_generation()
            yield
        finally:
            with self._write_lock:
                with suppress(OSError, LeaseLostError):
                    self.flush_replica()
                self._lease = None
                self._unreplicated_files.clear()

    def flush_replica(self) -> None:
        """Bring the replica up to date, or raise `OSError`."""
        with self._write_lock:
            for name, content in list(self._unreplicated_files.items()):
                self._get_files(REPLICA_DIRECTORY).write(name, content)
                del self._unreplicated_files[name]

    def check_lease(self) -> None:
        """Raise `LeaseLostError` if the storage shows that another driver has taken over."""
        if lease := self._lease:
            with suppress(OSError):
                lease.check()

    def _write_generation(self) -> None:
        """Write the replica before the local copy, and in each the header last.

        After a crash at any point, the copy with the higher generation is therefore complete.
        """
        header = self.header.model_copy(update={"generation": self.header.generation + 1})
        contents = {
            _format_trial_filename(trial.number): trial.model_dump_json().encode()
            for trial in self.trials
        }
        contents[HEADER_FILENAME] = _serialize_header(header)
        self._unreplicated_files = dict(contents)
        self.flush_replica()
        if not self.directory.exists():  # the previous header makes readers load the replica
            write_file_atomically(self.directory / HEADER_FILENAME, _serialize_header(self.header))
        for path in self.directory.glob(TRIAL_FILE_PATTERN):
            if path.name not in contents:
                path.unlink()
        for name, content in contents.items():
            write_file_atomically(self.directory / name, content)
        self.header = header

    def _write_trial(self, trial: Trial, defer_replication: bool = False) -> None:
        content = trial.model_dump_json().encode()
        self._write_record(_format_trial_filename(trial.number), content, defer_replication)

    def _write_record(self, name: str, content: bytes, defer_replication: bool = False) -> None:
        self.check_lease()
        write_file_atomically(self.directory / name, content)
        if self._lease:
            self._unreplicated_files[name] = content
            if not defer_replication:
                with suppress(OSError):  # no checkpoint is deleted until a later flush succeeds
                    self.flush_replica()

    def _get_files(self, name: str) -> TrialFiles:
        location = self.storage, f"{self.header.id}/{name}"
        return FencedFiles(*location, self._lease) if self._lease else TrialFiles(*location)


@contextmanager
def lock_journal(sweep_id: str, storage: str) -> Iterator[Lease]:
    """Hold the file lock of `sweep_id` in CAPSNET_HOME, and its lease in `storage`.

    Both end if the process dies.

    Raises:
        InputError: Another process holds one of them, or `storage` is not writable.
    """
    try:
        lock = _create_file_lock(sweep_id).acquire(timeout=1)
    except Timeout:
        raise make_running_error(sweep_id, find_lease_holder(storage, sweep_id)) from None
    with lock, hold_lease(storage, sweep_id) as lease:
        yield lease


def is_locked(sweep_id: str) -> bool:
    """Return whether a process holds the file lock of `sweep_id` in CAPSNET_HOME."""
    try:
        with _create_file_lock(sweep_id).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _create_file_lock(sweep_id: str) -> FileLock:
    return FileLock(_get_journal_root() / f"{sweep_id}.lock")


def find_journal_by_trial_run(run_id: str) -> Path | None:
    """Return the directory of the journal with a trial whose run id starts with `run_id`."""
    pattern = f'"run_id":"{run_id}'.encode()
    for path in _get_journal_root().glob(f"*/{TRIAL_FILE_PATTERN}"):
        if pattern in path.read_bytes():
            return path.parent
    return None


def iter_journal_headers() -> Iterator[tuple[Path, dict[str, Any]]]:
    """Iterate over each journal's directory and unvalidated header, newest first.

    Corrupt headers are skipped with a warning.
    """
    entries = []
    for directory in filter(Path.is_dir, _get_journal_root().glob("*")):
        path = directory / HEADER_FILENAME
        try:
            header = json.loads(path.read_bytes())
            entries.append((header["started"], directory, header))
        except (OSError, ValueError, KeyError, TypeError):
            if not is_locked(directory.name):
                print_notice_once(f"{path} is corrupt. Use --resume {directory.name} to repair it.")
    entries.sort(key=lambda entry: entry[:2], reverse=True)
    return ((directory, header) for _, directory, header in entries)


def find_journal_directory(
    run_reference: str | None = None, kind: RunKind | None = None
) -> Path | None:
    """Return the directory of the newest matching journal in CAPSNET_HOME, or None.

    Args:
        run_reference: An id prefix, the setting `name`, or the recipe, sweep or file that the run
            was started from. None matches every journal.
        kind: Restricts the match to this kind, unless it is a match by id.

    Raises:
        InputError: The id prefix is ambiguous.
    """
    id_prefix = run_reference if run_reference and RUN_ID_PATTERN.fullmatch(run_reference) else None
    if id_prefix:
        directories = [path for path in _get_journal_root().glob(f"{id_prefix}*") if path.is_dir()]
        if len(directories) > 1:
            raise InputError(
                f"The id prefix {id_prefix} matches {len(directories)} runs. Use a longer prefix."
            )
        if directories:
            return directories[0]
    for directory, header in iter_journal_headers():
        names = header["name"], Path(header["name"]).stem, header.get("config", {}).get("name")
        if run_reference in (None, *names) and kind in (None, header["kind"]):
            return directory
        if id_prefix and (header.get("new_run_id") or "").startswith(id_prefix):
            return directory
    return None
