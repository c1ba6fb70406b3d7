"""The file CAPSNET_SWEEP_ID_FILE, through which a restarted batch job finds its own sweep.

As a script, this prints the epoch count of that sweep, which shows whether a job made progress.
"""

import os
from pathlib import Path

from pipeline.files import write_file_atomically
from pipeline.journal.records import JournalHeader
from pipeline.journal.store import Journal, find_journal_directory


def _get_path() -> Path | None:
    path = os.environ.get("CAPSNET_SWEEP_ID_FILE")
    return Path(path).expanduser() if path else None


def read_sweep_id() -> str | None:
    """Return the id in the file, or None if the variable is unset or the file does not exist."""
    path = _get_path()
    return path.read_text().strip() if path and path.exists() else None


def write_sweep_id(header: JournalHeader) -> None:
    """Write the id of `header` to the file, if the variable is set and `header` is a sweep's."""
    if (path := _get_path()) and header.kind == "sweep":
        write_file_atomically(path, header.id.encode())


def count_epochs() -> int:
    """Return the number of stored epochs in all trials of the file's sweep, or 0 without one."""
    sweep_id = read_sweep_id()
    directory = find_journal_directory(sweep_id) if sweep_id else None
    return sum(len(trial.epochs) for trial in Journal.open(directory).trials) if directory else 0


if __name__ == "__main__":
    print(count_epochs())
