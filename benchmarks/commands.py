"""Run `capsnet` as a subprocess with a temporary CAPSNET_HOME, and measure its time and memory."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.environment import override_environment
from pipeline.journal.store import Journal, find_journal_directory

POLL_INTERVAL_SECONDS = 0.05


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory of the main process, without mapped files


@contextmanager
def use_temporary_home() -> Iterator[Path]:
    """Point CAPSNET_HOME at a new directory, which is deleted when the block exits."""
    with tempfile.TemporaryDirectory() as directory, override_environment(CAPSNET_HOME=directory):
        yield Path(directory)


def run_capsnet(
    *arguments: object, on_poll: Callable[[psutil.Popen], None] | None = None
) -> ResourceUsage:
    """Run `capsnet` with `arguments`, and return its wall time and peak memory.

    Args:
        arguments: The command line, converted with `str`.
        on_poll: Called with the process between memory samples, instead of a short sleep.

    Raises:
        SystemExit: With the command's stderr, if the command fails.
    """
    command = [sys.executable, "-m", "pipeline", *map(str, arguments)]
    start_time = time.perf_counter()
    max_bytes = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                max_bytes = max(max_bytes, memory.rss - memory.shared)
            if on_poll:
                on_poll(process)
            else:
                time.sleep(POLL_INTERVAL_SECONDS)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return ResourceUsage(time.perf_counter() - start_time, max_bytes / 1e6)


def open_latest_journal() -> Journal:
    """Open the journal of the most recent run or sweep in CAPSNET_HOME."""
    directory = find_journal_directory()
    assert directory is not None
    return Journal.open(directory)
