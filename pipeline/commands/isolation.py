"""Run the Python API's commands in a helper process, so that the caller's state is unchanged.

Ray, MLflow and Lightning are configured through the environment, the working directory, logging,
signal handlers and global seeds. A helper is reused by the next call, which then imports nothing.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from pipeline.commands.helper_process import CallOutcome, HelperProcess
from pipeline.config import plugins
from pipeline.environment import get_database_path
from pipeline.errors import InputError
from pipeline.process import configure_driver_process

P = ParamSpec("P")
T = TypeVar("T")

# Prefixes of the environment variables that a process reads only once, at startup.
STARTUP_VARIABLE_PREFIXES = ("CUDA_", "OMP_", "PYTHON", "RAY_", "TMPDIR", "CAPSNET_DEBUG")

_idle_helpers: list["_ReusableHelper"] = []
_runs_in_process = False


def disable_isolation() -> None:
    """Configure this process as a driver, and run all commands in it. The CLI calls this."""
    global _runs_in_process
    _runs_in_process = True
    configure_driver_process()


def run_in_helper_process(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a command to run in a helper process, unless this process is the CLI or a helper.

    Its arguments and its result must be picklable. Ctrl-C is forwarded to it.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if _runs_in_process:
            return function(*args, **kwargs)
        plugins.reject_patched_code()
        result: T = _call_in_helper(partial(_run_command, partial(wrapper, *args, **kwargs)))
        return result

    return wrapper


class _ReusableHelper(HelperProcess):
    """A helper, with the state that decides whether it can run another command."""

    def __init__(self, environment: dict[str, str]) -> None:
        super().__init__(environment)
        self.startup_variables = _get_startup_variables(environment)
        self.database_inodes: dict[Path | None, int | None] = {}

    def record_database(self) -> None:
        path = get_database_path()
        self.database_inodes[path] = _get_inode(path)

    def is_reusable(self, environment: dict[str, str]) -> bool:
        path = get_database_path()
        return (
            self.parent_pid == os.getpid()
            and self.startup_variables == _get_startup_variables(environment)
            # MLflow keeps a database open, and would go on using a file that has been replaced.
            and self.database_inodes.get(path) in (None, _get_inode(path))
        )


def _call_in_helper(function: Callable[[], Any]) -> Any:
    environment = os.environ | _get_ray_session_variables()
    helper = _acquire_helper(environment)
    while not helper.submit_call(function, environment):
        helper = _acquire_helper(environment)
    outcome: CallOutcome | None = None
    while outcome is None:
        try:
            outcome = helper.wait_for_outcome()
        except KeyboardInterrupt:
            helper.interrupt_call()
    helper.record_database()
    _idle_helpers.append(helper)
    return outcome.get_result()


def _run_command(command: Callable[[], T]) -> T:
    """Run in the helper, where neither `command` nor those that it calls need another helper."""
    global _runs_in_process
    _runs_in_process = True
    return command()


def _acquire_helper(environment: dict[str, str]) -> _ReusableHelper:
    with suppress(IndexError):  # testing for emptiness first would race with other threads
        while True:
            helper = _idle_helpers.pop()
            if helper.is_reusable(environment):
                return helper
            helper.close()
    return _ReusableHelper(environment)


def _get_ray_session_variables() -> dict[str, str]:
    """Return the variables that make training join the caller's Ray session, if there is one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return {}
    if ray.util.client.ray.is_connected():
        raise InputError("Training cannot run through Ray Client. Use `ray job submit`.")
    context = ray.get_runtime_context()
    return {"RAY_ADDRESS": context.gcs_address, "CAPSNET_RAY_ENV": context.get_runtime_env_string()}


def _get_startup_variables(environment: dict[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(STARTUP_VARIABLE_PREFIXES)
    }


def _get_inode(path: Path | None) -> int | None:
    return path.stat().st_ino if path and path.exists() else None
