"""Check the GPU path from the model's tests to a registered model: `make gpu`.

Each step has its own processes, MLflow store, log and timeout, so a failure affects no other step.
"""

import argparse
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import joblib
import torch

from . import steps
from .workspace import CheckError, Workspace

CONCURRENT_STEPS = {
    "tests": steps.run_model_tests,
    "two-ranks": steps.check_two_ranks,
    "asha": steps.check_asha_sweep,
    "pbt": steps.check_pbt_sweep,
    "shared-gpu": steps.check_shared_gpu,
}
EXCLUSIVE_STEPS = {"full-gpu": steps.run_full_gpu_tests, "benchmark": steps.run_step_benchmark}
STEPS: dict[str, Callable[[Workspace], str]] = {**CONCURRENT_STEPS, **EXCLUSIVE_STEPS}
CORES_PER_STEP = 3
DEFAULT_TIMEOUT_SECONDS = 230  # with 15 cores there are two phases, which end within 8 minutes


class StepResult(NamedTuple):
    step: str
    passed: bool
    seconds: float
    details: str


class StepRunner:
    def __init__(self, gpu_ids: list[str], output_directory: Path, timeout: float) -> None:
        self.gpu_ids = gpu_ids
        self.output_directory = output_directory
        self.timeout = timeout

    def run_steps(self, names: Sequence[str], job_count: int) -> list[StepResult]:
        """Run the steps in `names`, `job_count` at a time."""
        executor = ThreadPoolExecutor(job_count)
        canceled = threading.Event()
        try:
            return list(executor.map(lambda name: self._run_step(name, canceled), names))
        finally:  # after a signal, which does not reach the steps' process sessions
            executor.shutdown(wait=False, cancel_futures=True)
            canceled.set()
            executor.shutdown()

    def _run_step(self, name: str, canceled: threading.Event) -> StepResult:
        start_time = time.monotonic()
        log_path = self.output_directory / f"{name}.log"
        log_path.write_text("")
        # Ray's sockets are in this directory, and their paths are limited to 107 bytes.
        with (
            tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory,
            closing(
                Workspace(Path(directory), log_path, self.gpu_ids, self.timeout, canceled)
            ) as workspace,
        ):
            try:
                details = STEPS[name](workspace)
                passed = True
            except Exception as error:
                workspace.append_log(traceback.format_exc())
                details = str(error) if isinstance(error, CheckError) else repr(error)
                passed = False
        result = StepResult(name, passed, time.monotonic() - start_time, details)
        print(format_row(result), file=sys.stderr, flush=True)
        return result


def format_row(result: StepResult) -> str:
    status = "passed" if result.passed else "FAILED"
    details = " ".join(result.details.replace("|", "/").split())
    return f"| {result.step} | {status} | {result.seconds:.0f} | {details} |"


def format_report(results: Sequence[StepResult], gpu_count: int, seconds: float) -> str:
    device = f"{gpu_count} × {torch.cuda.get_device_name()}" if gpu_count else "No GPU"
    title = f"{device}, {joblib.cpu_count()} cores, torch {torch.__version__}: {seconds:.0f} s"
    header = "| Step | Result | Seconds | Details |\n|---|---|---|---|"
    return "\n".join([title, "", header, *map(format_row, results), ""])


def list_gpu_ids() -> list[str]:
    """Return the visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    # device_count() asks NVML, which also counts GPUs whose driver is too old for this torch.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_ids.split(",")[:gpu_count]
    return [str(index) for index in range(gpu_count)]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output-directory", type=Path, default=Path("build/gpu"))
    parser.add_argument(
        "--timeout", type=float, default=DEFAULT_TIMEOUT_SECONDS, help="seconds for each step"
    )
    options = parser.parse_args(arguments)
    gpu_ids = list_gpu_ids() if options.device == "cuda" else []
    if options.device == "cuda" and not gpu_ids:
        parser.error(f"torch {torch.__version__} finds no GPU. --device cpu runs on the CPU.")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    report_path = options.output_directory / "results.md"
    report_path.unlink(missing_ok=True)  # an interrupted run must not leave an earlier report

    start_time = time.monotonic()
    runner = StepRunner(gpu_ids, options.output_directory, options.timeout)
    job_count = max(joblib.cpu_count() // CORES_PER_STEP, 1)
    results = runner.run_steps(
        [name for name in CONCURRENT_STEPS if name in options.steps], job_count
    )
    results += runner.run_steps([name for name in EXCLUSIVE_STEPS if name in options.steps], 1)
    report = format_report(results, len(gpu_ids), time.monotonic() - start_time)
    report_path.write_text(report, encoding="utf-8")
    print(f"\n{report}\nThis table and each step's log are in {options.output_directory}.")
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    for signal_number in signal.SIGTERM, signal.SIGHUP:  # clean up as after Ctrl-C
        signal.signal(signal_number, signal.default_int_handler)
    sys.exit(main())
