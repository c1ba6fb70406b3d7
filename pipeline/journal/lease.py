"""The lease in the checkpoint storage that admits one driver to a sweep, across machines.

It needs only atomic writes and consistent listings, which a directory and S3 both have.

- A driver writes `TOKEN.claim` once, and then lists the claims. It withdraws if there is a new one,
  so of two that start together at most one continues.
- It rewrites `TOKEN.heartbeat` periodically. A successor deletes a claim whose heartbeat stopped.
- Every write and deletion first checks that the claim exists, which depends on no clock.
"""

import errno
import getpass
import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeline.console import print_message
from pipeline.errors import InputError, PipelineError
from pipeline.training.storage import TrialFiles

HEARTBEAT_INTERVAL_SECONDS = 3.0
LEASE_TIMEOUT_SECONDS = 60.0
MIN_MISSED_HEARTBEATS = 3  # observed before a takeover, whatever the modification time says
CLAIM_SUFFIX = ".claim"
HEARTBEAT_SUFFIX = ".heartbeat"


class LeaseLostError(PipelineError):
    """Another driver has taken over the sweep, so this one must not change anything."""


class StorageFullError(InputError):
    """The storage has no space for a lease."""


@dataclass(frozen=True)
class Lease:
    """The claim `token` on the sweep `sweep_id`, whose checkpoints are under `storage`."""

    storage: str
    sweep_id: str
    token: str

    @property
    def files(self) -> TrialFiles:
        return _get_lease_files(self.storage, self.sweep_id)

    def check(self) -> None:
        """Raise `LeaseLostError` if the claim is revoked, or `OSError` if the storage fails."""
        try:
            self.files.read(self.token + CLAIM_SUFFIX)
        except FileNotFoundError:
            raise LeaseLostError(
                f"This process lost its lease on {self.sweep_id} and has stopped: another driver "
                f"took over, or {self.files.get_path()} was deleted. "
                f"For the current state, run: capsnet results {self.sweep_id}"
            ) from None

    def write_heartbeat(self) -> None:
        self.files.write(self.token + HEARTBEAT_SUFFIX, uuid.uuid4().bytes)

    def read_heartbeat(self) -> bytes | None:
        """Return a value that changes with each heartbeat, or None if the lease is released."""
        with suppress(FileNotFoundError):
            return self.files.read(self.token + HEARTBEAT_SUFFIX)
        return None

    def measure_age_seconds(self) -> float:
        """Return the time since the last heartbeat, by the storage's clock if it is writable."""
        probe_name = f"{uuid.uuid4().hex}.clock"
        current_time = time.time()
        with suppress(OSError):
            self.files.write(probe_name, b"")
            current_time = self.files.get_modification_time(probe_name)
            self.files.delete(probe_name)
        return current_time - self.files.get_modification_time(self.token + HEARTBEAT_SUFFIX)

    def revoke(self) -> None:
        for suffix in CLAIM_SUFFIX, HEARTBEAT_SUFFIX:
            self.files.delete(self.token + suffix)


@dataclass(frozen=True)
class FencedFiles(TrialFiles):
    """A directory that the driver and its ranks can change only while `lease` is held."""

    lease: Lease

    def write(self, name: str, content: bytes | memoryview) -> None:
        self.lease.check()
        super().write(name, content)

    def delete(self, name: str) -> None:
        self.lease.check()
        super().delete(name)


@contextmanager
def hold_lease(storage: str, sweep_id: str) -> Iterator[Lease]:
    """Acquire the lease of `sweep_id`, and renew it in a thread during the block.

    Waits up to LEASE_TIMEOUT_SECONDS for the lease of a driver that has stopped renewing it.

    Raises:
        InputError: Another driver renews its lease, or `storage` is not writable.
    """
    try:
        lease = _acquire_lease(storage, sweep_id)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        error_class = StorageFullError if is_full else InputError
        raise error_class(f"Cannot write to the checkpoint storage {storage}: {error}") from None
    released = threading.Event()

    def send_heartbeats() -> None:
        with suppress(LeaseLostError):
            while not released.wait(HEARTBEAT_INTERVAL_SECONDS):
                with suppress(OSError):
                    lease.check()
                    lease.write_heartbeat()

    thread = threading.Thread(target=send_heartbeats, name="lease-heartbeat", daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        released.set()
        thread.join(HEARTBEAT_INTERVAL_SECONDS)
        with suppress(OSError):  # the lease then expires
            lease.revoke()


def find_lease_holder(storage: str, sweep_id: str) -> str | None:
    """Describe the driver with an unexpired lease on `sweep_id`, if `storage` shows one."""
    with suppress(OSError):
        for lease in _list_leases(storage, sweep_id):
            with suppress(FileNotFoundError):
                holder = _describe_holder(lease)
                if holder and lease.measure_age_seconds() < LEASE_TIMEOUT_SECONDS:
                    return holder
    return None


def make_running_error(sweep_id: str, holder: str | None) -> InputError:
    """Return the error for a second driver of `sweep_id`. `holder` describes the first one."""
    return InputError(
        f"{sweep_id} is running in another process{f' ({holder})' if holder else ''}. "
        "Stop that process or wait for it to exit."
    )


def _get_lease_files(storage: str, sweep_id: str) -> TrialFiles:
    return TrialFiles(storage, f"{sweep_id}/leases")


def _list_leases(storage: str, sweep_id: str) -> set[Lease]:
    return {
        Lease(storage, sweep_id, name.removesuffix(CLAIM_SUFFIX))
        for name in _get_lease_files(storage, sweep_id).list_names()
        if name.endswith(CLAIM_SUFFIX)
    }


def _acquire_lease(storage: str, sweep_id: str) -> Lease:
    claim = {
        "user": getpass.getuser(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "pid_namespace": _get_pid_namespace(),
    }
    while True:
        previous_leases = _list_leases(storage, sweep_id)
        for previous_lease in previous_leases:
            with suppress(FileNotFoundError):  # released in the meantime
                _wait_for_expiry(previous_lease)
        lease = Lease(storage, sweep_id, uuid.uuid4().hex)
        lease.write_heartbeat()
        lease.files.write(lease.token + CLAIM_SUFFIX, json.dumps(claim).encode())
        if _list_leases(storage, sweep_id) <= previous_leases | {lease}:
            for previous_lease in previous_leases:
                previous_lease.revoke()
            return lease
        lease.revoke()
        # Both contenders may have withdrawn. The global generator could have the same seed in both.
        time.sleep(random.SystemRandom().uniform(0, HEARTBEAT_INTERVAL_SECONDS))


def _wait_for_expiry(lease: Lease) -> None:
    """Return once `lease` is expired or released. Raise InputError if its holder renews it.

    The wait has a lower and an upper bound, since some file systems use each client's clock.
    """
    holder = _describe_holder(lease)
    if holder is None:
        return
    first_heartbeat = lease.read_heartbeat()
    wait_seconds = max(
        LEASE_TIMEOUT_SECONDS - max(lease.measure_age_seconds(), 0),
        MIN_MISSED_HEARTBEATS * HEARTBEAT_INTERVAL_SECONDS,
    )
    print_message(f"Checking for up to {wait_seconds:.0f} s whether {holder} is still running.")
    deadline = time.monotonic() + wait_seconds
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_INTERVAL_SECONDS / 6)
        heartbeat = lease.read_heartbeat()
        if heartbeat is None:
            return
        if heartbeat != first_heartbeat:
            raise make_running_error(lease.sweep_id, holder)


def _describe_holder(lease: Lease) -> str | None:
    """Return the user, host and pid of `lease`, or None if it ran on this machine and exited."""
    claim = json.loads(lease.files.read(lease.token + CLAIM_SUFFIX))
    if claim["pid_namespace"] == _get_pid_namespace() and _has_exited(claim["pid"]):
        return None
    return f"{claim['user']} on {claim['host']}, pid {claim['pid']}"


def _get_pid_namespace() -> str:
    """Identify the scope of this process's pid. Machines and containers can share a host name."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _has_exited(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # unlike psutil, this finds the processes that `hidepid` conceals
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except (ProcessLookupError, psutil.NoSuchProcess):
        return True
    except PermissionError:
        return False
