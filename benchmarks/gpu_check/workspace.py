"""One step's directory, MLflow store, log, deadline and child processes."""

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import Any

import psutil

PROJECT_ROOT = Path(__file__).parents[2]
POLL_INTERVAL_SECONDS = 0.1
# These would direct a step to the user's own store, cluster or device.
REMOVED_VARIABLE_PREFIXES = ("MLFLOW_", "RAY_ADDRESS", "CAPSNET_DEVICE")


class CheckError(Exception):
    """A step found a fault. The message goes into the result table."""


@dataclass(frozen=True)
class Command:
    name: str
    process: "Popen[bytes]"
    stdout_path: Path


class Workspace:
    """Starts, awaits and cleans up the commands of one step.

    Args:
        directory: The commands' CAPSNET_HOME, which also holds their MLflow store.
        log_path: The file that receives the commands' output.
        gpu_ids: Values for CUDA_VISIBLE_DEVICES. Without any, the step runs on the CPU.
        timeout: Seconds for the entire step.
        canceled: Once another thread sets it, the current or next wait fails.
    """

    def __init__(
        self,
        directory: Path,
        log_path: Path,
        gpu_ids: list[str],
        timeout: float,
        canceled: threading.Event,
    ) -> None:
        self.directory = directory
        self.log_path = log_path
        self.gpu_ids = gpu_ids
        self.timeout = timeout
        self.tracking_uri = f"sqlite:///{directory / 'mlflow.db'}"
        self._deadline = time.monotonic() + timeout
        self._canceled = canceled
        self._commands: list[Command] = []

    def start_module(
        self, module: str, *arguments: object, variables: Mapping[str, str] | None = None
    ) -> Command:
        """Start `python -m module arguments`, with `variables` added to its environment."""
        argv = [sys.executable, "-m", module, *map(str, arguments)]
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(REMOVED_VARIABLE_PREFIXES)
        }
        environment |= {
            "CAPSNET_HOME": str(self.directory),
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpu_ids),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": self.tracking_uri,
            "PYTHONUNBUFFERED": "1",
            **(variables or {}),
        }
        stdout_path = self.directory / f"stdout-{len(self._commands)}.txt"
        self.append_log(f"$ {shlex.join(argv)}")
        with stdout_path.open("w") as stdout, self.log_path.open("a") as log:
            process = Popen(
                argv,
                cwd=PROJECT_ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=log,
                start_new_session=True,
            )
        self._commands.append(Command(module, process, stdout_path))
        return self._commands[-1]

    def wait_until(self, condition: Callable[[], bool], command: Command) -> None:
        """Raise CheckError if `command` exits or the deadline passes before `condition` holds."""
        while True:
            exit_code = command.process.poll()
            if condition():
                return
            if exit_code is not None:
                raise CheckError(f"{command.name} exited with code {exit_code}")
            if self._canceled.is_set():
                raise CheckError(f"{command.name} was canceled")
            if time.monotonic() > self._deadline:
                raise CheckError(f"{command.name} exceeded the timeout of {self.timeout:g} s")
            time.sleep(POLL_INTERVAL_SECONDS)

    def read_output(self, command: Command) -> str:
        """Wait for `command` to succeed, and return its stdout."""
        self.wait_until(lambda: command.process.poll() == 0, command)
        return command.stdout_path.read_text()

    def read_json(self, command: Command) -> Any:
        """Wait for `command` to succeed, and parse its stdout as JSON."""
        return json.loads(self.read_output(command))

    def append_log(self, text: str) -> None:
        with self.log_path.open("a") as log:
            print(text, file=log)

    def close(self) -> None:
        """Kill the remaining processes, and log every stdout and each failed trial's traceback."""
        for command in self._commands:
            _kill_command(command)
        for command in self._commands:
            stdout = command.stdout_path.read_text(errors="replace")
            self.append_log(f"--- stdout of {command.name}\n{stdout}")
        for path in self.directory.rglob("traceback.txt"):
            self.append_log(f"--- traceback of a trial\n{path.read_text(errors='replace')}")


def _kill_command(command: Command) -> None:
    """Kill the command, its descendants, and the orphans in its process session."""
    pid = command.process.pid
    processes = []
    if command.process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            processes = [root, *root.children(recursive=True)]
    elif psutil.pid_exists(pid):  # reused, which the kernel allows only once the session is empty
        return
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == pid:
                processes.append(process)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    command.process.wait()
