"""Sweeps through the command line, on real Ray, with real faults."""

import csv
import io
import os
import re
import signal
from itertools import product
from pathlib import Path

import pytest
import torch
from harness import (
    FAULT_INJECTION_ENV,
    TINY_OVERRIDES,
    Process,
    count_completed_epochs,
    get_image_steps,
    get_metric_steps,
    list_trial_runs,
    load_latest_journal,
    start_capsnet,
    wait_until,
)
from test_reports import assert_report_shows_killed_sweep

import pipeline

pytestmark = pytest.mark.slow

GRID = [*TINY_OVERRIDES, "data.limit=400", "sweep.search=grid", "sweep.scheduler=none"]
LOOPBACK_IPS = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def find_ray_directories(sweep):
    arguments = [argument for process in sweep.list_processes() for argument in process.cmdline()]
    prefix = "--temp_dir="
    return {Path(option.removeprefix(prefix)) for option in arguments if option.startswith(prefix)}


def find_running_process(sweep, title):
    return next(
        process
        for process in sweep.list_processes()
        if " ".join(process.cmdline()).startswith(title) and process.status() != "stopped"
    )


def get_metric_values(store, run, key):
    return [metric.value for metric in store.get_metric_history(run.info.run_id, key)]


def assert_runs_match_journal(store, statuses):
    """Assert one run per trial, each epoch logged once, and no extra files. Return the runs."""
    sweep_journal = load_latest_journal()
    runs = list_trial_runs(store, sweep_journal.header.id)
    assert [run.info.status for run in runs] == statuses
    for run, trial in zip(runs, sweep_journal.trials, strict=True):
        expected = list(range(len(trial.epochs)))
        assert (
            get_metric_steps(store, run.info.run_id)
            == get_image_steps(store, run.info.run_id)
            == expected
        )
        names = sweep_journal.get_trial_files(trial.number).list_names()
        assert len(names) <= 2 and all(name.endswith(".ckpt") for name in names)
    return runs


def test_asha_sweep_with_two_workers_prunes_and_registers(store, tmp_path):
    (tmp_path / "pipeline.py").write_text("raise SystemExit('the user has a file of this name')")
    space = "sweep.space={optim.lr: {choice: [0.01, 1e-6, 0.02, 1e-7]}}"
    options = ["train.epochs=3", "train.workers=2", "sweep.concurrency=1", "sweep.asha_grace=1"]
    arguments = [*GRID, space, *options, "sweep.scheduler=asha", "--register", "m", "--json"]
    with Process("capsnet", "sweep", *arguments) as sweep:
        sweep.wait_until(count_completed_epochs)
        assert set() < sweep.get_listening_addresses() <= LOOPBACK_IPS
        (ray_directory,) = find_ray_directories(sweep)
        result = sweep.wait_for_exit().json
        wait_until(lambda: not sweep.list_processes())
    assert not ray_directory.exists()
    line_prefixes = (
        "Data:",
        "Model:",
        "Training:",
        "Resources:",
        "Search:",
        "Note:",
        " ",
        "Sweep:",
        "trial ",
        "Registered",
        "It is",
        "Waiting for",  # on a slow machine, while the workers start
    )
    assert all(line.startswith(line_prefixes) for line in sweep.err.splitlines()), sweep.err
    assert set(result) == {"sweep_id", "best_run_id", "trials"}
    runs = assert_runs_match_journal(
        store, [trial.status for trial in load_latest_journal().trials]
    )
    outcomes = [run.data.tags["capsnet.outcome"] for run in runs]
    assert (outcomes[0], outcomes[1], outcomes[3]) == ("finished", "pruned", "pruned")
    assert runs[1].info.status == "FINISHED"
    assert re.fullmatch(r"[34]\) 0\.\d{4} pruned #1 lr=1e-06", runs[1].info.run_name)
    assert len({run.data.tags["data.fingerprint.val"] for run in runs}) == 1
    assert store.get_run(result["sweep_id"]).info.status == "FINISHED"
    assert store.get_model_version_by_alias("m", "champion").run_id == result["best_run_id"]
    assert [run.info.run_id for run in runs if "test/accuracy" in run.data.metrics] == [
        result["best_run_id"]
    ]

    pruned_id = runs[1].info.run_id
    # The leaderboard shows the first 8 characters of the id.
    assert pipeline.register(pruned_id[:8], name="m").promoted is False
    assert store.get_model_version("m", "2").run_id == pruned_id

    rows = list(csv.DictReader(io.StringIO(start_capsnet("results", "--csv").wait_for_exit().out)))
    assert [row["run_id"] for row in rows] == [trial["run_id"] for trial in result["trials"]]
    other_home_environment = {"CAPSNET_HOME": "other", "MLFLOW_TRACKING_URI": store.tracking_uri}
    assert (
        start_capsnet("results", "--json", env=other_home_environment).wait_for_exit().json
        == result
    )


def test_sweep_resumes_after_sigint_and_after_sigkill(store, home):
    settings = [
        *TINY_OVERRIDES,
        "data.limit=300",
        "sweep.trials=3",
        "train.epochs=12",
        "sweep.scheduler=none",
    ]
    with start_capsnet("sweep", *settings) as sweep:
        sweep.wait_until(count_completed_epochs)
        os.killpg(sweep.popen.pid, signal.SIGINT)  # as a terminal does
        sweep_id = load_latest_journal().header.id
        assert f"capsnet sweep --resume {sweep_id}" in sweep.wait_for_exit(130).err
        assert "Traceback" not in sweep.err
        wait_until(lambda: not sweep.list_processes())
    interrupted_runs = list_trial_runs(store, sweep_id)
    assert {(run.info.status, run.data.tags["capsnet.outcome"]) for run in interrupted_runs} == {
        ("KILLED", "interrupted")
    }
    assert store.get_run(sweep_id).info.status == "KILLED"
    assert f"--resume {sweep_id}" in " ".join(
        store.get_run(sweep_id).data.tags["mlflow.note.content"].replace("\\", "").split()
    )

    epoch_count = count_completed_epochs()
    with start_capsnet("sweep", "--resume") as sweep:
        sweep.wait_until(lambda: load_latest_journal().header.status == "RUNNING")
        with pytest.raises(pipeline.InputError, match="running in another process"):
            pipeline.sweep(resume=True)
        sweep.wait_until(lambda: count_completed_epochs() > epoch_count + 3)
        (ray_directory,) = find_ray_directories(sweep)
        sweep.popen.kill()
        assert store.get_run(sweep_id).info.status == "RUNNING"
        assert "interrupted" in start_capsnet("results", "--report", "r.html").wait_for_exit().out
        assert "Learning curves" in Path("r.html").read_text()
        assert_report_shows_killed_sweep(Path("r.html").read_text())
        wait_until(lambda: not ray_directory.exists())
        wait_until(lambda: not sweep.list_processes())

    with start_capsnet("sweep", "--resume", sweep_id) as sweep:
        sweep.wait_for_exit()
    runs = assert_runs_match_journal(store, ["FINISHED"] * 3)
    assert {run.info.run_id for run in interrupted_runs} <= {
        run.info.run_id for run in runs
    } and count_completed_epochs() == 36
    assert store.get_run(sweep_id).info.status == "FINISHED"
    assert not list(home.glob("checkpoints/.marker*"))


def test_trial_recovers_bit_exactly_from_killed_and_suspended_ranks(store):
    """Each of the two ranks is killed once and suspended once."""
    space = "sweep.space={train.retries: {choice: [3, 4]}}"
    with start_capsnet(
        "sweep",
        *GRID,
        space,
        "train.workers=2",
        "train.epochs=16",
        "sweep.concurrency=1",
        env=FAULT_INJECTION_ENV,
    ) as sweep:
        faults = product([signal.SIGKILL, signal.SIGSTOP], ["ray::Rank", "ray::ImplicitFunc"])
        for signal_number, title in faults:
            epoch_count = count_completed_epochs()
            sweep.wait_until(lambda: count_completed_epochs() > epoch_count + 1)  # noqa: B023
            find_running_process(sweep, title).send_signal(signal_number)
        assert count_completed_epochs() < 16
        sweep.wait_for_exit()
        wait_until(lambda: not sweep.list_processes())
    assert_runs_match_journal(store, ["FINISHED"] * 2)
    recovered = torch.load(load_latest_journal().get_trial_files(0).get_path("epoch-0016.ckpt"))
    expected = torch.load(load_latest_journal().get_trial_files(1).get_path("epoch-0016.ckpt"))
    torch.testing.assert_close(recovered["state_dict"], expected["state_dict"], rtol=0, atol=0)


def test_failed_trials_record_their_cause_and_do_not_stop_the_sweep(store, home):
    space = "sweep.space={seed: {choice: [101, 102, 103, 1]}}"
    options = ["train.workers=2", "train.epochs=1", "train.retries=0", "data.limit=50", "--json"]
    with start_capsnet("sweep", *GRID, space, *options, env=FAULT_INJECTION_ENV) as sweep:
        result = sweep.wait_for_exit().json
        wait_until(lambda: not sweep.list_processes())
    runs = assert_runs_match_journal(store, ["FAILED", "FAILED", "FAILED", "FINISHED"])
    assert result["best_run_id"] == runs[3].info.run_id
    causes = [run.data.tags["capsnet.error"] for run in runs[:3]]
    assert causes[0] == "ValueError: injected fault with ***"
    assert "allocate memory" in causes[1] and "was lost" in causes[2]
    traceback = Path(store.download_artifacts(runs[0].info.run_id, "traceback.txt", "."))
    assert "in trigger_fault" in traceback.read_text() and "s3cr3t" not in sweep.err
    assert not any(b"s3cr3t" in file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_sweep_fails_if_all_trials_fail(store, tmp_path):
    long_directory = tmp_path / ("t" * 90)  # too long for Ray's socket paths
    long_directory.mkdir()
    options = ["optim.lr=1e30", "data.limit=150", "pictures=true"]
    options += ["sweep.trials=2", "sweep.concurrency=1"]
    with start_capsnet(
        "sweep", *TINY_OVERRIDES, *options, env={"TMPDIR": str(long_directory)}
    ) as sweep:
        assert "Every trial failed. The loss is not finite" in sweep.wait_for_exit(1).err
    assert_runs_match_journal(store, ["FAILED"] * 2)
    assert store.get_run(load_latest_journal().header.id).info.status == "FAILED"
    report = Path(store.download_artifacts(load_latest_journal().header.id, "report.html", "."))
    assert "Trial 1, diverged" in report.read_text()


def test_pbt_copies_weights_and_applies_mutated_hyperparameters(store, monkeypatch, tmp_path):
    """Through the Python API. The trial with the lowest learning rate copies a donor's weights."""
    space = "sweep.space={optim.lr: {choice: [1e-7, 0.008, 0.01]}}"
    monkeypatch.setenv("PYTHONPATH", FAULT_INJECTION_ENV["PYTHONPATH"])
    monkeypatch.setenv("WORKERS_FILE", str(tmp_path / "workers"))  # to check actor reuse
    constant_schedule = ["optim.schedule=exponential", "optim.lr_decay=1", "optim.warmup=0"]
    pipeline.sweep(
        "digits",
        [
            *GRID,
            space,
            *constant_schedule,
            "sweep.scheduler=pbt",
            "sweep.pbt_interval=2",
            "train.epochs=3",
            "sweep.concurrency=2",
        ],
    )
    runs = assert_runs_match_journal(store, ["FINISHED"] * 3)
    recipient = load_latest_journal().trials[0]
    (exploit,) = recipient.exploits
    learning_rates = get_metric_values(store, runs[0], "train/learning_rate")
    assert learning_rates == [1e-7, 1e-7, exploit.params["optim.lr"]]
    donor_loss = load_latest_journal().trials[exploit.donor].epochs[1].metrics["train/loss"]
    losses = [epoch.metrics["train/loss"] for epoch in recipient.epochs]
    assert losses[2] < donor_loss < losses[1]
    params = runs[0].data.params
    best_learning_rate = learning_rates[int(runs[0].data.metrics["val/best_epoch"]) - 1]
    assert (float(params["optim.lr"]), params["initial.optim.lr"]) == (best_learning_rate, "1e-07")
    assert get_metric_values(store, runs[0], "pbt/optim.lr") == learning_rates
    worker_pids = Path("workers").read_text().split()
    assert len(worker_pids) == 6 and len(set(worker_pids)) == 2
    assert f"from trial {exploit.donor}" in runs[0].data.tags["capsnet.pbt.after_epoch_2"]
