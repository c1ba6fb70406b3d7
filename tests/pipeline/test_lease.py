"""The lease and the replica, with a CAPSNET_HOME for each machine and scripted scores."""

import errno
import json
import os
import shutil
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from harness import list_trial_runs, set_environment_variables, wait_until
from test_sweep_rules import score_by_learning_rate, simulate_epochs
from test_sync import create_tracked_coordinator, score_by_trial_number, sync_journal

import pipeline
from pipeline import InputError
from pipeline.config import plugins
from pipeline.journal import lease as leases
from pipeline.journal.lease import Lease, LeaseLostError, find_lease_holder, hold_lease
from pipeline.journal.store import find_journal_directory, lock_journal
from pipeline.signals import Interruption
from pipeline.sweeps.coordinator import Coordinator
from pipeline.tracking import lookup
from pipeline.tracking.sync import MlflowSync
from pipeline.training.storage import TrialFiles

SWEEP_ID = "0123456789abcdef"
PBT_OVERRIDES = "sweep.scheduler=pbt", "sweep.pbt_interval=2", "sweep.trials=4", "train.epochs=6"


@pytest.fixture
def storage(tmp_path):
    return str(tmp_path / "storage")


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_INTERVAL_SECONDS", 0.05)


def write_claim(storage, age_seconds=0, **fields) -> Lease:
    """Store the lease of a driver on another machine, whose heartbeat has this age."""
    lease = Lease(storage, SWEEP_ID, uuid.uuid4().hex)
    claim = {"user": "ada", "host": "node7", "pid": 42, "pid_namespace": "other"} | fields
    lease.files.write(f"{lease.token}.claim", json.dumps(claim).encode())
    lease.write_heartbeat()
    heartbeat_time = time.time() - age_seconds
    os.utime(lease.files.get_path(f"{lease.token}.heartbeat"), (heartbeat_time, heartbeat_time))
    return lease


@pytest.mark.parametrize("age_seconds", [0, 3600, -3600])
def test_renewed_lease_is_not_taken_over_at_any_clock_offset(storage, monkeypatch, age_seconds):
    lease = write_claim(storage, age_seconds)
    monkeypatch.setattr(time, "sleep", lambda _: lease.write_heartbeat())
    with pytest.raises(InputError, match="ada on node7, pid 42"), hold_lease(storage, SWEEP_ID):
        pass
    lease.check()


@pytest.mark.parametrize("age_seconds", [0, 3600, -3600])
def test_unrenewed_lease_expires(storage, short_intervals, monkeypatch, age_seconds):
    monkeypatch.setattr(leases, "LEASE_TIMEOUT_SECONDS", 0.2)
    expired_lease = write_claim(storage, age_seconds)
    with hold_lease(storage, SWEEP_ID) as lease:
        first_heartbeat = lease.read_heartbeat()
        wait_until(lambda: lease.read_heartbeat() != first_heartbeat)
        with pytest.raises(LeaseLostError):
            expired_lease.check()
    assert find_lease_holder(storage, SWEEP_ID) is None


def test_readers_use_the_clock_of_the_storage(storage, monkeypatch):
    write_claim(storage, age_seconds=61, user="expired")
    assert find_lease_holder(storage, SWEEP_ID) is None
    write_claim(storage)
    future_time = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: future_time)
    assert find_lease_holder(storage, SWEEP_ID) == "ada on node7, pid 42"


def test_lease_of_exited_local_process_ends_immediately(storage, monkeypatch):
    with subprocess.Popen(["true"]) as process:
        pass
    write_claim(storage, pid=process.pid, pid_namespace=leases._get_pid_namespace())
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("waited for the expiry"))
    assert find_lease_holder(storage, SWEEP_ID) is None
    with hold_lease(storage, SWEEP_ID):
        assert f"pid {os.getpid()}" in find_lease_holder(storage, SWEEP_ID)


def test_one_of_simultaneous_drivers_acquires_the_lease(storage, short_intervals, monkeypatch):
    """Each driver sees no claim before any of them writes one."""
    barrier = threading.Barrier(3)
    waited_threads = set()
    list_leases = leases._list_leases

    def list_leases_simultaneously(*arguments):
        result = list_leases(*arguments)
        if threading.get_ident() not in waited_threads:
            waited_threads.add(threading.get_ident())
            barrier.wait()
        return result

    monkeypatch.setattr(leases, "_list_leases", list_leases_simultaneously)
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        results = [pool.submit(stack.enter_context, hold_lease(storage, SWEEP_ID)) for _ in "abc"]
        error_types = sorted(type(result.exception()).__name__ for result in results)
    assert error_types == ["InputError", "InputError", "NoneType"]


@pytest.fixture
def use_machine(store, in_process, tmp_path):
    """Return a context manager that selects a user's own CAPSNET_HOME, and the shared store."""
    return lambda user: set_environment_variables(
        CAPSNET_HOME=tmp_path / user, LOGNAME=user, MLFLOW_TRACKING_URI=store.tracking_uri
    )


@contextmanager
def drive_sweep(coordinator: Coordinator):
    """Resume the sweep of `coordinator` from the current CAPSNET_HOME, and yield a coordinator."""
    journal = lookup.find_journal_to_resume(coordinator.journal.header.id[:8], "sweep")
    with lock_journal(journal.header.id, journal.storage) as lease:
        journal = lookup.reopen_journal(journal)
        with journal.replicate(lease):
            yield Coordinator(journal, coordinator.datasets)


def start_sweep(*overrides, epoch_count=3) -> Coordinator:
    """Simulate a sweep whose driver dies after `epoch_count` epochs. MLflow has only the first."""
    with drive_sweep(create_tracked_coordinator(*overrides)) as coordinator:
        simulate_epochs(coordinator, score_by_learning_rate, max_epochs=1)
        sync_journal(coordinator.journal)
    with drive_sweep(coordinator) as coordinator:
        simulate_epochs(coordinator, score_by_learning_rate, max_epochs=epoch_count - 1)
    return coordinator


def finish_sweep(coordinator: Coordinator):
    """Return each trial's params, exploits, scores and final weights."""
    with drive_sweep(coordinator) as coordinator:
        trials = simulate_epochs(coordinator, score_by_learning_rate)
        coordinator.close(interrupted=False)
        sync_journal(coordinator.journal)
    return [
        (
            trial.params,
            trial.exploits,
            [epoch.metrics for epoch in trial.epochs],
            coordinator.journal.get_trial_files(trial.number).read(
                f"epoch-{len(trial.epochs):04d}.ckpt"
            ),
        )
        for trial in trials
    ]


@pytest.mark.slow
def test_other_machine_resumes_exactly_and_stale_journal_is_replaced(use_machine, store):
    with use_machine("ada"):
        expected = finish_sweep(create_tracked_coordinator(*PBT_OVERRIDES))
        coordinator = start_sweep(*PBT_OVERRIDES, epoch_count=11)
    sweep_id = coordinator.journal.header.id
    assert any(exploits for _, exploits, *_ in expected)
    with use_machine("bob"):
        assert [run.status for run in pipeline.list_runs()] == ["KILLED", "FINISHED"]
        assert finish_sweep(coordinator) == expected
        results = pipeline.results(sweep_id)
    with use_machine("ada"):
        assert pipeline.results(sweep_id) == results
        assert {run.status for run in pipeline.list_runs()} == {"FINISHED"}
        assert finish_sweep(coordinator) == expected
    assert [run.info.status for run in list_trial_runs(store, sweep_id)] == ["FINISHED"] * 4


def test_driver_without_lease_changes_nothing(use_machine, store, tmp_path):
    def read_all_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    with use_machine("ada"), drive_sweep(create_tracked_coordinator()) as coordinator:
        journal = coordinator.journal
        simulate_epochs(coordinator, score_by_trial_number, max_epochs=1)
        files = journal.get_trial_files(0)
        files.lease.revoke()
        expected = read_all_files()
        for change in (
            lambda: files.write("epoch-0002.ckpt", b""),
            lambda: files.delete("epoch-0001.ckpt"),
            lambda: files.parent.write("backbone.pt", b""),
            lambda: coordinator.close(interrupted=True),
        ):
            with pytest.raises(LeaseLostError):
                change()
        assert "lost its lease" in MlflowSync(journal).flush_and_stop(Interruption())
        assert read_all_files() == expected


def test_checkpoints_are_kept_while_the_replica_is_unwritable(store, monkeypatch):
    write_file = TrialFiles.write

    def write_unless_replica(files, name, content):
        if name.endswith(".json"):
            raise OSError("No space left on device")
        write_file(files, name, content)

    def score_by_epoch(trial_number, epoch_number, config):
        return epoch_number / 10

    with drive_sweep(create_tracked_coordinator("train.epochs=4")) as coordinator:
        files = coordinator.journal.get_trial_files(0)
        simulate_epochs(coordinator, score_by_epoch, max_epochs=1)
        coordinator.running_trials.clear()
        with monkeypatch.context() as patch:
            patch.setattr(TrialFiles, "write", write_unless_replica)
            simulate_epochs(coordinator, score_by_epoch, max_epochs=1)
        assert {"epoch-0001.resume", "epoch-0002.resume"} <= set(files.list_names())


@pytest.mark.slow
def test_resume_needs_an_explicit_reference_and_the_plugins(use_machine, monkeypatch):
    Path("mine.py").write_text("import pathlib\npathlib.Path('executed').touch()")
    with use_machine("ada"):
        start_sweep("name=paper", "plugins=[mine.py]")
        sweep_id = start_sweep().journal.header.id
    Path("executed").unlink()
    monkeypatch.setattr(plugins, "_trusted_digests", set())
    with use_machine("bob"):
        assert pipeline.results("t").sweep_id == sweep_id
        for reference in None, "t":
            with pytest.raises(InputError, match="pass an id from `capsnet list`"):
                pipeline.sweep(reference, resume=True)
        with pytest.raises(InputError, match="needs the plug-in mine"):
            pipeline.sweep("paper", resume=True)
        assert not Path("executed").exists() and find_journal_directory() is None
        own_id = start_sweep().journal.header.id
        shutil.rmtree(find_journal_directory())
        assert pipeline.results("t").sweep_id == own_id
    with use_machine("eve"), pytest.raises(InputError, match="Several users"):
        pipeline.results("t")


@pytest.mark.slow
def test_inaccessible_storage_is_named(use_machine, storage):
    with use_machine("ada"):
        coordinator = start_sweep(f"storage={storage}")
    with use_machine("bob"):
        finish_sweep(coordinator)
    sweep_id = coordinator.journal.header.id
    shutil.rmtree(storage)
    with use_machine("eve"):
        assert len(pipeline.results(sweep_id[:8]).trials) == 3  # from MLflow's copy
        with pytest.raises(InputError, match=f"cannot read its checkpoint storage {storage}"):
            pipeline.sweep(sweep_id, resume=True)
        assert not Path(storage).exists()
    with use_machine("ada"), pytest.raises(InputError, match="Another machine has continued"):
        pipeline.sweep(resume=True)


def test_delete_frees_a_full_storage(store, monkeypatch, in_process):
    def raise_storage_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    journal = create_tracked_coordinator().journal
    files = journal.get_trial_files(0)
    files.write("epoch-0001.ckpt", b"weights")
    monkeypatch.setattr(TrialFiles, "write", raise_storage_full)
    pipeline.delete(journal.header.id)
    assert not files.list_names() and not journal.directory.exists()
