"""Several attempts in one process, and the GPU training loop, both on the CPU."""

import errno
import threading
from itertools import groupby

import forks
import pytest
import torch
from harness import FAULT_INJECTION_ENV, TINY_OVERRIDES, Process, load_latest_journal
from training_runs import (
    MUON_OVERRIDES,
    NOISY_ROUTING_OVERRIDES,
    SMALL_MODEL_OVERRIDES,
    make_attempt,
    read_weights,
    run_concurrently,
    run_fit,
)

import pipeline
from capsnet.checkpoint import deserialize_checkpoint
from capsnet.module import ReplayedModule
from pipeline.errors import MachineError
from pipeline.training import fit, hardware
from pipeline.training.rank_context import RankContext
from pipeline.training.storage import TrialFiles

CONTEXT = RankContext(thread_count=1, shares_gpu=True)
SETTINGS = [
    *SMALL_MODEL_OVERRIDES,
    *MUON_OVERRIDES,
    *NOISY_ROUTING_OVERRIDES,
    "model.primary_stride=12",
    "data.limit=90",
    "train.epochs=3",
]
SETTINGS += ["train.batch_size=20", "data.validation=0.02", "optim.schedule=linear"]


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    """The final weights of seed 0, trained alone and one step at a time."""
    directory = tmp_path_factory.mktemp("baseline")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPSNET_HOME", str(directory))
        attempt = make_attempt(directory, SETTINGS)
        run_fit(attempt, CONTEXT)
    return read_weights(attempt)


def use_gpu_loop(monkeypatch):
    """Enable batch groups, and checkpoint writes on a background thread."""
    monkeypatch.setattr(hardware, "uses_overlap", lambda _: True)
    monkeypatch.setattr(fit, "MAX_GROUP_SIZE", 2)


def assert_identical(weights, expected_weights):
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


@pytest.mark.slow
def test_weights_are_independent_of_concurrent_attempts(expected_weights, monkeypatch, tmp_path):
    use_gpu_loop(monkeypatch)
    thread_ids = []
    monkeypatch.setattr(
        ReplayedModule, "on_train_batch_end", lambda *_: thread_ids.append(threading.get_ident())
    )
    variants = ["seed=0", "seed=1", "model.fault=raise", "seed=0"]
    attempts = [
        make_attempt(tmp_path / str(index), [*SETTINGS, variant])
        for index, variant in enumerate(variants)
    ]
    futures = run_concurrently(attempts, CONTEXT)
    with pytest.raises(ValueError, match="the routing failed"):
        futures[2].result()
    assert len(futures[1].result()) == 3
    assert len(list(groupby(thread_ids))) > 2 * len(attempts)  # their steps were interleaved
    assert_identical(read_weights(attempts[0]), expected_weights)
    assert_identical(read_weights(attempts[3]), expected_weights)


def test_resume_across_loops_is_exact_and_stop_writes_no_later_checkpoint(
    expected_weights, tmp_path
):
    for start_epoch in range(3):
        attempt = make_attempt(tmp_path, SETTINGS, start_epoch)
        with pytest.MonkeyPatch.context() as patch:
            if start_epoch == 1:
                use_gpu_loop(patch)
            assert len(run_fit(attempt, CONTEXT, last_epoch=start_epoch + 1)) == 1
        assert not any(f"{start_epoch + 2:04d}" in name for name in attempt.files.list_names())
    assert_identical(read_weights(attempt), expected_weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["epoch-0001.resume", "epoch-0003.ckpt"])
def test_background_write_error_fails_the_attempt(monkeypatch, tmp_path, name):
    use_gpu_loop(monkeypatch)

    def write_or_fail(files, file_name, content):
        if file_name == name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(TrialFiles, "write", write_or_fail)
    with pytest.raises(MachineError, match="No space left"):
        run_fit(make_attempt(tmp_path, SETTINGS), CONTEXT)


@pytest.mark.slow
def test_trials_recover_from_a_crash_of_the_shared_process(expected_weights, store, tmp_path):
    """On one logical GPU. The second trial crashes the shared process, then its fallback."""
    settings = [*TINY_OVERRIDES, *SETTINGS, "train.gpus_per_worker=0.5", "train.retries=0"]
    settings += ["sweep.search=grid", "sweep.scheduler=none"]
    settings.append("sweep.space={model.fault: {choice: [never, exit, raise]}}")
    script = """
from pipeline.cluster import resources, session
from pipeline.commands import placement
for module in session, placement:
    module.detect_local_node_groups = lambda: [resources.NodeGroup(cpu_count=2, gpu_count=1)]
from pipeline.cli import main
main()"""
    environment = FAULT_INJECTION_ENV | {"WORKERS_FILE": str(tmp_path / "workers")}
    with Process("-c", script, "sweep", *settings, env=environment, popen=forks.Fork) as run:
        run.wait_for_exit()
    healthy, crashed, failed = load_latest_journal().trials
    assert (healthy.outcome, crashed.outcome, failed.outcome) == ("finished", "lost", "failed")
    assert failed.cause.startswith("ValueError: the routing failed")
    assert [epoch.number for epoch in healthy.epochs] == [1, 2, 3]
    assert_identical(
        deserialize_checkpoint(load_latest_journal().get_trial_files(0).read("epoch-0003.ckpt"))[
            "state_dict"
        ],
        expected_weights,
    )
    first_pid, second_pid, *_ = (tmp_path / "workers").read_text().split()
    assert first_pid == second_pid


@pytest.mark.slow
def test_single_run_with_the_gpu_loop_stops_early_and_equals_the_cpu_loop(
    store, in_process, monkeypatch
):
    overrides = [*TINY_OVERRIDES, "data.limit=100", "train.epochs=20", "train.patience=1"]
    overrides += ["optim.lr=1e-12", "sweep.metric=val/accuracy"]
    expected = pipeline.train("digits", overrides)
    use_gpu_loop(monkeypatch)
    actual = pipeline.train("digits", overrides)
    assert actual.status == "FINISHED" and len(load_latest_journal().trials[0].epochs) == 2
    assert actual.metrics["val/loss"] == expected.metrics["val/loss"]
