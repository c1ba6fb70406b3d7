"""Kills a private Ray's processes and deletes its directory when the driver exits or is killed.

Otherwise Ray's agents would run for another minute, and its logs would never be deleted. This file
is also the script of the cleanup process, so it imports nothing from the package.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

SESSION_VARIABLE = "CAPSNET_RAY_SESSION"
# In characters. A socket's path is limited to 107, and Ray appends 80 to the directory.
MAX_DIRECTORY_LENGTH = 25


@contextmanager
def create_session_directory() -> Iterator[str]:
    """Yield a temporary directory for Ray, which a separate process deletes afterwards.

    That process first kills every process that was started with the directory in the environment
    variable `SESSION_VARIABLE`. The variable is inherited, so it also identifies orphans.
    """
    is_short = len(tempfile.gettempdir()) + len("/ray-12345678") <= MAX_DIRECTORY_LENGTH
    directory = tempfile.mkdtemp(prefix="ray-", dir=None if is_short else "/tmp")
    command = [sys.executable, "-P", __file__, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield directory


def _kill_session_processes(directory: str) -> int:
    """Return how many processes were killed."""
    killed_count = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(SESSION_VARIABLE) == directory:
                process.kill()
                killed_count += 1
    return killed_count


def main() -> None:
    directory = sys.argv[1]
    sys.stdin.read()  # returns when the driver's end of the pipe closes
    while _kill_session_processes(directory):  # a process may have forked during the scan
        pass
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main()
