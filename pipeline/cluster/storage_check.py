"""Verification that every node can read the checkpoint storage."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from pipeline.errors import InputError, MachineError
from pipeline.training.storage import TrialFiles


class StorageUnreachableError(InputError, MachineError):
    """An input error before a sweep starts, and a retryable machine error during one."""


@dataclass(frozen=True)
class StorageMarker:
    """A file that the driver has written to the checkpoint storage."""

    files: TrialFiles
    name: str

    def check_readable(self, node_ip: str) -> None:
        """Raise `StorageUnreachableError`, naming `node_ip`, if the file is unreadable."""
        try:
            self.files.read(self.name)
        except OSError as error:
            raise StorageUnreachableError(
                f"Node {node_ip} does not see the checkpoint storage {self.files.root}. Set "
                f"storage= to a directory that all nodes share, or to s3://BUCKET/PREFIX. ({error})"
            ) from None


@contextmanager
def create_storage_marker(storage_root: str) -> Iterator[StorageMarker]:
    """Write a marker file under `storage_root`, and delete it on exit.

    Raises:
        InputError: The storage is not writable.
    """
    name = f".marker-{socket.gethostname()}-{os.getpid()}"
    marker = StorageMarker(TrialFiles(storage_root, ""), name)
    try:
        _delete_stale_markers(marker.files)
        marker.files.write(marker.name, b"capsnet")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot write to the checkpoint storage {storage_root}: {error}"
        ) from None
    try:
        yield marker
    finally:
        with suppress(OSError):
            marker.files.delete(marker.name)


def _delete_stale_markers(files: TrialFiles) -> None:
    """Delete the markers of this host's dead drivers, and those of 0.4.1, which name no process."""
    pattern = rf"\.marker-(?:{re.escape(socket.gethostname())}-(?P<pid>\d+)|[0-9a-f]{{32}})"
    for name in files.list_names():
        match = re.fullmatch(pattern, name)
        if match is None:
            continue
        if match["pid"] is None or not psutil.pid_exists(int(match["pid"])):
            files.delete(name)
