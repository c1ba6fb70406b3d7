"""Runs `SCRIPT ARGUMENTS` or `-c CODE ARGUMENTS` like `python`, but in a fork (see `forks.py`).

It launches Ray's workers and agents, and commands on the nodes of a test cluster. The fork gets
this process's namespaces, environment and output streams, and lives exactly as long as it does.
"""

import ctypes
import json
import os
import runpy
import socket
import sys
import threading
from pathlib import Path

import forks

CONTEXT_OPTION = "--serialized-runtime-env-context"
RAY_LAUNCHER_OPTIONS = (CONTEXT_OPTION, "--language", "-S", "-s")
RAY_AGENT_SCRIPTS = ("/dashboard/agent.py", "/runtime_env/agent/main.py")
FORK_CODE = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from fork_launcher import run_program
sys.path.pop()
run_program()
"""
CLONE_FS = 0x200  # from Linux's sched.h


def main():
    options = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    variables = json.loads(options.get(CONTEXT_OPTION, "{}")).get("env_vars", {})
    arguments = [
        item for item in sys.argv[1:] if item.partition("=")[0] not in RAY_LAUNCHER_OPTIONS
    ]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ.get(forks.SERVER_VARIABLE) or forks.get_session_address())
        (server_descriptor,) = socket.recv_fds(connection, 1, 1)[1]
    forks.server_socket = socket.socket(fileno=server_descriptor)
    read_descriptor, _ = os.pipe()
    command = ["-c", FORK_CODE, read_descriptor, os.getpid(), Path.cwd(), *arguments]
    fork = forks.Fork(command, os.environ | variables, 1, cwd="/", pass_fds=[read_descriptor])
    sys.exit(fork.wait())


def run_program():
    """The fork's entry point. `sys.argv` is the command that `main` has built."""
    _, descriptor, launcher_pid, working_directory, *sys.argv = sys.argv
    enter_namespaces(launcher_pid)
    os.chdir(working_directory)
    threading.Thread(target=exit_with_launcher, args=[int(descriptor)], daemon=True).start()
    if forks.SERVER_VARIABLE in os.environ:  # a node imports the code that the driver has uploaded
        sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    if sys.argv[0] == "-c":
        exec(sys.argv.pop(1), {"__name__": "__main__"})
        return
    if sys.argv[0].endswith(RAY_AGENT_SCRIPTS):
        configure_ray_agent()
    runpy.run_path(sys.argv[0], run_name="__main__")


def enter_namespaces(pid):
    """Enter the network and mount namespaces of the process `pid`, where they differ."""
    libc = ctypes.CDLL(None, use_errno=True)
    for name in "net", "mnt":
        path = Path(f"/proc/{pid}/ns/{name}")
        if path.readlink() != Path(f"/proc/self/ns/{name}").readlink():
            with path.open("rb") as namespace:
                if libc.unshare(CLONE_FS) or libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the namespace {path}")


def exit_with_launcher(descriptor):
    os.read(descriptor, 1)
    os._exit(1)


def configure_ray_agent():
    """Omit the dashboard's modules, and the check of the pipe that only the launcher has."""
    from ray._private import process_watcher
    from ray.dashboard import utils

    process_watcher.create_check_raylet_task = lambda _, __, ___, loop: loop.create_future()
    utils.get_all_modules = lambda _: []


if __name__ == "__main__":
    main()
