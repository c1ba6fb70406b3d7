"""The connection to Ray: the cluster at RAY_ADDRESS, or a private one on this machine."""

import json
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from importlib import import_module
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import capsnet
from pipeline.cluster.cleanup import SESSION_VARIABLE, create_session_directory
from pipeline.cluster.resources import detect_local_node_groups
from pipeline.environment import is_debug_enabled, override_environment
from pipeline.errors import InputError, MachineError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
CONNECT_TIMEOUT_SECONDS = 5
MAX_START_ATTEMPTS = 3
MULTI_NODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
PRIVATE_RAY_VARIABLES = {
    MULTI_NODE_VARIABLE: "0",  # listen on loopback only
    # Tune's actors have their own runtime environment, so they cannot use prestarted workers.
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
    "SPT_NOENV": "1",  # setting a process title must not overwrite SESSION_VARIABLE
}

_is_connected = ContextVar("is_connected", default=False)


def get_cluster_address() -> str | None:
    """Return RAY_ADDRESS, or None if a private Ray is to be started."""
    ray_address = os.environ.get("RAY_ADDRESS")
    return ray_address if ray_address and ray_address != "local" else None


@contextmanager
def connect_to_ray(preload_modules: Sequence[str] = ()) -> Iterator[None]:
    """Connect to the cluster at RAY_ADDRESS, or start a private Ray, for the duration of the block.

    A nested block reuses the connection. Stdout is discarded during the block.

    Args:
        preload_modules: The modules that the driver imports while a private Ray starts.

    Raises:
        InputError: The cluster cannot be joined, or a private Ray would not be limited to loopback.
        MachineError: The private Ray did not start in `MAX_START_ATTEMPTS` attempts.
    """
    if _is_connected.get():
        yield
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    options: dict[str, Any] = {"log_to_driver": is_debug_enabled(), "logging_level": logging.ERROR}
    with ExitStack() as stack:
        if not is_debug_enabled():  # Ray prints notices to stdout, which is reserved for results
            null_file = stack.enter_context(Path(os.devnull).open("w"))
            stack.enter_context(redirect_stdout(null_file))
        try:
            if cluster_address := get_cluster_address():
                _join_cluster(cluster_address, options, stack)
            else:
                _start_private_ray(options, stack, preload_modules)
        finally:
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler would exit immediately
        _is_connected.set(True)
        stack.callback(_is_connected.set, False)
        yield


def _start_private_ray(
    options: dict[str, Any], stack: ExitStack, preload_modules: Sequence[str]
) -> None:
    _ensure_token()
    with override_environment(**PRIVATE_RAY_VARIABLES):
        import ray

        # Ray reads the variable on import, so it has no effect if Ray was imported without it.
        if not ip_address(ray.util.get_node_ip_address()).is_loopback:
            raise InputError(
                "Cannot restrict the private Ray to loopback, because ray was already imported. "
                f"Set {MULTI_NODE_VARIABLE}=0 in the environment."
            )
    (machine,) = detect_local_node_groups()
    options = options | {"num_cpus": machine.cpu_count, "num_gpus": machine.gpu_count}
    import_thread = threading.Thread(target=_import_modules, args=[preload_modules])
    import_thread.start()
    for _ in range(MAX_START_ATTEMPTS):
        try:
            stack.enter_context(_run_private_ray(options))
            return
        except Exception as error:  # Ray's fixed start timeout raises a bare Exception
            last_error = error
        finally:
            import_thread.join()  # a retry does not compete with the imports for CPU time
    summary = f"{type(last_error).__name__}: {last_error}".partition("\n")[0]
    raise MachineError(
        f"Ray did not start in {MAX_START_ATTEMPTS} attempts. It allows 30 s for each, which an "
        f"overloaded machine can exceed: reduce the load and try again. Last error: {summary}"
    ) from last_error


@contextmanager
def _run_private_ray(options: dict[str, Any]) -> Iterator[None]:
    """Call `ray.init` with `options`. No process remains on exit, even if the call fails."""
    import ray

    with create_session_directory() as directory:
        variables = PRIVATE_RAY_VARIABLES | {SESSION_VARIABLE: directory}
        try:
            # Workers import from Ray's working directory, and the user's may hold a `pipeline.py`.
            with override_environment(**variables), chdir(PACKAGE_DIRECTORY.parent):
                ray.init("local", include_dashboard=False, _temp_dir=directory, **options)
            yield
        finally:
            ray.shutdown()


def _import_modules(module_names: Sequence[str]) -> None:
    for module_name in module_names:
        with suppress(Exception):  # the code that needs the module imports it again, and raises
            import_module(module_name)


def _ensure_token() -> None:
    """Create Ray's token file. Ray would do that too, but prints a C++ log line to the terminal."""
    token_file = Path.home() / ".ray" / "auth_token"
    if token_file.exists() or {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return
    token_file.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=token_file.parent) as temporary, suppress(OSError):
        print(secrets.token_hex(32), end="", file=temporary, flush=True)
        os.link(temporary.name, token_file)  # atomic, and fails if another process was first


def _build_runtime_env() -> dict[str, Any]:
    """Return the runtime environment of the calling program's job, with our packages added."""
    runtime_env: dict[str, Any] = json.loads(os.environ.get("CAPSNET_RAY_ENV") or "{}")
    job_modules = runtime_env.get("py_modules", ())
    runtime_env["py_modules"] = [*job_modules, *capsnet.__path__, str(PACKAGE_DIRECTORY)]
    runtime_env["excludes"] = ["__pycache__"]
    if backend := os.environ.get("CAPSNET_ROUTING_BACKEND"):
        job_variables = runtime_env.get("env_vars", {})
        runtime_env["env_vars"] = {"CAPSNET_ROUTING_BACKEND": backend} | job_variables
    return runtime_env


def _join_cluster(cluster_address: str, options: dict[str, Any], stack: ExitStack) -> None:
    import ray

    stack.callback(ray.shutdown)
    if "://" in cluster_address:
        raise InputError(
            f"RAY_ADDRESS is {cluster_address}, but the command must run on a node of the cluster. "
            "There, set RAY_ADDRESS=auto or HOST:PORT of the head. From elsewhere, use "
            "`ray job submit`."
        )
    runtime_env = _build_runtime_env()
    try:
        if cluster_address != "auto":  # fail early: Ray would retry for minutes
            head = urlsplit(f"//{cluster_address}")
            socket.create_connection(
                (head.hostname, head.port or 0), CONNECT_TIMEOUT_SECONDS
            ).close()
        with tempfile.TemporaryDirectory() as empty_directory, chdir(empty_directory):
            ray.init(cluster_address, runtime_env=runtime_env, **options)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={cluster_address}: {error}"
        ) from None
