"""The script behind `make gpu`, on the CPU with Gloo.

The file name must not match test_gpu*.py, because the script runs those files.
"""

import signal
import sys

import forks
import numpy as np
import psutil
import pytest
from harness import ROOT, Process, wait_until

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import workspace
from benchmarks.gpu_check.trials import LoggedTrial, compute_loss_error, count_concurrent_trials


def fork_module(command, **options):
    """Run `python -m MODULE ...` as a fork of the process that has imported the libraries."""
    _, _, module, *arguments = command
    code = f"import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return forks.Fork(["-c", code, *arguments], **options)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_steps(directory, *arguments):
    """Return the exit code, and each step's result and details from the table."""
    exit_code = gpu_check.main(["--device=cpu", f"--output-directory={directory}", *arguments])
    lines = (directory / "results.md").read_text().splitlines()[4:]
    rows = (line.strip("| ").split(" | ") for line in lines)
    return exit_code, {step: (result, details) for step, result, _, details in rows}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "expected_details"),
    [
        ("tests", "skipped"),
        ("two-ranks", "Gloo; loss error: deep+adam"),
        ("asha", "of 4 trials pruned"),
        ("pbt", "exploits in 3 trials"),
        ("shared-gpu", "of 4 trials ran concurrently"),
    ],
)
def test_each_step_passes_on_the_cpu(step, expected_details, tmp_path, home, monkeypatch):
    monkeypatch.setattr(workspace, "Popen", fork_module)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/user.db")
    exit_code, rows = run_steps(tmp_path, "--steps", step, "--timeout=inf")
    assert exit_code == 0, (tmp_path / f"{step}.log").read_text()
    assert rows[step][0] == "passed" and expected_details in rows[step][1]
    assert not home.exists()


def test_a_failed_step_does_not_hide_later_steps(tmp_path, monkeypatch):
    def run_missing_module(workspace):
        return workspace.read_output(workspace.start_module("no_such_module"))

    monkeypatch.setitem(gpu_check.STEPS, "tests", run_missing_module)
    monkeypatch.setitem(gpu_check.STEPS, "asha", lambda _: {}["key"])
    monkeypatch.setitem(gpu_check.STEPS, "benchmark", lambda _: "1 ms")
    exit_code, rows = run_steps(tmp_path, "--steps", "tests", "asha", "benchmark")
    assert exit_code == 1
    assert rows == {
        "tests": ("FAILED", "no_such_module exited with code 1"),
        "asha": ("FAILED", "KeyError('key')"),
        "benchmark": ("passed", "1 ms"),
    }
    assert "No module named no_such_module" in (tmp_path / "tests.log").read_text()


def test_a_timeout_fails_the_step_and_kills_its_process(tmp_path, monkeypatch):
    commands = []

    def run_forever(workspace):
        commands.append(workspace.start_module("timeit", "import signal; signal.pause()"))
        return workspace.read_output(commands[0])

    monkeypatch.setitem(gpu_check.STEPS, "tests", run_forever)
    exit_code, rows = run_steps(tmp_path, "--steps", "tests", "--timeout=0")
    assert (exit_code, rows) == (1, {"tests": ("FAILED", "timeit exceeded the timeout of 0 s")})
    assert not psutil.pid_exists(commands[0].process.pid)


def test_orphans_of_a_crashed_command_are_killed(tmp_path, monkeypatch):
    pid_file = tmp_path / "pid"
    code = (
        "import os, pathlib, subprocess; child = subprocess.Popen(['sleep', '1000']); "
        f"pathlib.Path({str(pid_file)!r}).write_text(str(child.pid)); os._exit(1)"
    )

    def run_crashing_module(workspace):
        return workspace.read_output(workspace.start_module("timeit", code))

    monkeypatch.setitem(gpu_check.STEPS, "tests", run_crashing_module)
    exit_code, _ = run_steps(tmp_path, "--steps", "tests", "--timeout=inf")
    assert exit_code == 1
    wait_until(lambda: not is_running(int(pid_file.read_text())))


@pytest.mark.slow
def test_sigterm_kills_the_steps_and_leaves_no_stale_report(tmp_path):
    (tmp_path / "results.md").write_text("passed")
    log_path = tmp_path / "benchmark.log"
    options = "--device=cpu", "--steps=benchmark", "--timeout=inf", f"--output-directory={tmp_path}"
    with Process(sys.executable, "-m", "benchmarks.gpu_check", *options, cwd=ROOT) as check:
        check.wait_until(log_path.exists)
        children = check.wait_until(psutil.Process(check.popen.pid).children)
        check.popen.terminate()
        check.wait_for_exit(-signal.SIGINT)
    assert not any(is_running(child.pid) for child in children)
    assert "benchmarks.step was canceled" in log_path.read_text()
    assert not (tmp_path / "results.md").exists()


@pytest.mark.parametrize("device_count", [0, 1], ids=["no GPU", "unusable driver"])
def test_a_missing_gpu_is_an_error(device_count, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: device_count)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])
    assert "finds no GPU" in capsys.readouterr().err


def test_the_loss_error_covers_only_the_compared_epochs():
    reference = LoggedTrial({}, {}, np.array([[2.0, 4.0], [1.0, 2.0], [1.0, 1.0]]), [])
    trial = LoggedTrial({}, {}, np.array([[2.0, 4.0], [1.0, 1.5], [9.0, 9.0]]), [])
    assert compute_loss_error(trial, reference, epoch_count=2) == 0.25


@pytest.mark.parametrize(
    ("end_times", "expected"), [([[0, 1], [2, 3], [4, 5]], 1), ([[0, 9], [2, 3], [4, 5]], 2)]
)
def test_only_overlapping_trials_count_as_concurrent(end_times, expected):
    trials = [LoggedTrial({}, {}, np.zeros(0), times) for times in end_times]
    assert count_concurrent_trials(trials) == expected
