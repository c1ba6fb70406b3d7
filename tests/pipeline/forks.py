"""Start Python processes quickly, by forking a server that has imported the libraries.

Each fork is a real process with its own arguments, environment, streams and signals, and imports
the project itself. It only skips the ten seconds of importing torch, Lightning, MLflow and Ray.
"""

import atexit
import gc
import importlib.metadata
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partialmethod
from pathlib import Path
from types import SimpleNamespace

PRELOADED_MODULES = (
    "pytorch_lightning",
    "torch._dynamo",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "sklearn.datasets",
    "sklearn.model_selection",
    "optuna",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
    "numba",
    "torchvision",
    "pyarrow.parquet",
    "jinja2",
    "omegaconf",
    "typer",
    "aiohttp.web",
)
PRELOADED_RAY_MODULES = ("ray.tune", "ray.dashboard.utils")
WITHOUT_RAY_OPTION = "--without-ray"
# The socket path at which a launcher gets the server for a test cluster's processes.
SERVER_VARIABLE = "TEST_FORK_SERVER"
LAUNCHER = Path(__file__).with_name("fork_launcher.py")
MAX_DESCRIPTORS = 16  # in one request

server_socket = None


class Fork:
    """The subset of `subprocess.Popen` that the project and the tests use, for `python -c CODE`."""

    def __init__(self, command, env, stdout, stderr=2, cwd=None, pass_fds=(), **options):
        owned_descriptor = None
        if stdout == subprocess.DEVNULL:
            stdout = owned_descriptor = os.open(os.devnull, os.O_WRONLY)
        elif stdout == subprocess.PIPE:
            read_descriptor, owned_descriptor = os.pipe()
            stdout = owned_descriptor
            self.stdout = os.fdopen(read_descriptor, "rb")
        if stderr == subprocess.STDOUT:
            stderr = stdout
        descriptors = [_get_descriptor(stdout), _get_descriptor(stderr), *pass_fds]
        code, *arguments = map(str, command[command.index("-c") + 1 :])
        request = {
            "code": code,
            "arguments": arguments,
            "environment": env,
            "working_directory": str(cwd or Path.cwd()),
            "target_descriptors": [1, 2, *pass_fds],
            "starts_session": "start_new_session" in options,
        }
        connection, server_connection = socket.socketpair()
        with connection, server_connection:
            socket.send_fds(connect_to_server(), [b"."], [server_connection.fileno(), *descriptors])
            connection.sendall(json.dumps(request).encode() + b"\n")
            responses = connection.makefile()
        if owned_descriptor is not None:
            os.close(owned_descriptor)
        self.pid = int(responses.readline())
        self._return_code = Future()

        def receive_return_code():
            with responses:
                self._return_code.set_result(int(responses.readline() or -signal.SIGKILL))

        threading.Thread(target=receive_return_code, daemon=True).start()

    def poll(self):
        return self.wait() if self._return_code.done() else None

    def wait(self, timeout=None):
        return self._return_code.result(timeout)

    def communicate(self):
        with self.stdout:
            self.stdout.read()

    def send_signal(self, signal_number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


FORKING_SUBPROCESS = SimpleNamespace(**vars(subprocess) | {"Popen": Fork})  # replaces `subprocess`


def connect_to_server():
    """Return the socket to this process's fork server, which exits when the socket closes."""
    global server_socket
    if server_socket is None:
        server_socket = start_server()
    return server_socket


def start_server(*options):
    """Start a fork server with the command-line `options`, and return the socket to it."""
    client_socket, request_socket = socket.socketpair()
    with request_socket:
        command = [sys.executable, "-P", __file__, *options]
        subprocess.Popen(command, stdin=request_socket, start_new_session=True)
    return client_socket


def share_server(client_socket, address):
    """Send `client_socket` to each launcher that connects to the Unix socket `address`."""
    listener = socket.create_server(address, family=socket.AF_UNIX)

    def send_client_socket():
        while True:
            with listener.accept()[0] as connection, suppress(OSError):
                socket.send_fds(connection, [b"."], [client_socket.fileno()])

    threading.Thread(target=send_client_socket, daemon=True).start()


def get_session_address():
    """Return the abstract socket address at which this session's leader sends `server_socket`."""
    return f"\0capsnet-test-forks-{os.getsid(0)}"


def _get_descriptor(stream):
    return stream if isinstance(stream, int) else stream.fileno()


def _serve_requests(request_socket):
    """Fork for each request. Returns only in a requested process, with the code to execute."""
    global server_socket
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while descriptors := socket.recv_fds(request_socket, 1, MAX_DESCRIPTORS)[1]:
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)
    else:
        os._exit(0)
    request_socket.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    client_descriptor, *descriptors = descriptors
    with socket.socket(fileno=client_descriptor) as connection, connection.makefile("rw") as client:
        request = json.loads(client.readline())
        if pid := os.fork():  # the intermediate process reports the return code
            for descriptor in descriptors:
                os.close(descriptor)
            with suppress(OSError):
                _, wait_status = os.waitpid(pid, 0)
                print(os.waitstatus_to_exitcode(wait_status), file=client, flush=True)
            os._exit(0)
        if request["starts_session"]:
            os.setsid()
        else:
            os.setpgid(0, 0)
        print(os.getpid(), file=client)
    for descriptor, target in zip(descriptors, request["target_descriptors"], strict=True):
        if descriptor != target:
            os.dup2(descriptor, target)
            os.close(descriptor)
    if request["starts_session"]:  # start a nested server, whose forks are in this session too
        server_socket, request_socket = socket.socketpair()
        if not os.fork():
            server_socket.close()
            for descriptor in request["target_descriptors"][2:]:
                os.close(descriptor)
            return _serve_requests(request_socket)
        request_socket.close()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(request["environment"])
    if request["starts_session"]:
        _fork_ray_processes()
    os.chdir(request["working_directory"])
    sys.argv = ["-c", *request["arguments"]]
    tempfile.tempdir = None
    return request["code"]


def _fork_ray_processes():
    """Make a Ray that this process starts fork its workers and agents.

    It omits the processes that only monitor: the autoscaler's, the log's and the dashboard's.
    """
    from ray._private import services, utils
    from ray._private.parameter import RayParams

    RayParams.__init__ = partialmethod(
        RayParams.__init__,
        setup_worker_path=str(LAUNCHER),
        no_monitor=True,
        include_log_monitor=False,
    )
    services.start_api_server = lambda *_, **__: ("", None)
    agent_command = [sys.executable, "-S", str(LAUNCHER)]
    services._build_python_executable_command_memory_profileable = lambda *_: agent_command
    utils.get_dashboard_dependency_error = ImportError  # selects the agent without metrics
    share_server(server_socket, get_session_address())


def _execute_and_exit(code):
    """Execute `code`, then exit without freeing the modules, which would copy the server's heap."""
    try:
        exec(code, {"__name__": "__main__"})
        exit_code = 0
    except SystemExit as error:
        if not isinstance(error.code, int):
            raise
        exit_code = error.code
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(exit_code)


def main():
    gc.disable()
    # Ray reads this on import. A test cluster needs another value, so its server omits Ray.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_modules = () if WITHOUT_RAY_OPTION in sys.argv else PRELOADED_RAY_MODULES
    for name in *PRELOADED_MODULES, *ray_modules:
        importlib.import_module(name)
    importlib.import_module("sqlalchemy.orm").configure_mappers()
    # MLflow reads every installed package's list of files before it saves a model.
    importlib.metadata.packages_distributions = cache(importlib.metadata.packages_distributions)
    importlib.metadata.packages_distributions()
    gc.freeze()
    gc.enable()
    request_socket = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    code = _serve_requests(request_socket)
    for directory in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if (path := Path(directory, "sitecustomize.py")).exists():
            runpy.run_path(str(path))
    sys.path.insert(0, str(Path(__file__).parents[2]))
    _execute_and_exit(code)


if __name__ == "__main__":
    main()
