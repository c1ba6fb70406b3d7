"""The start and the cleanup of a private Ray."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from harness import Process, wait_until

from pipeline.cluster import session
from pipeline.errors import InputError, MachineError


def test_private_ray_refuses_a_non_loopback_address(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(InputError, match=session.MULTI_NODE_VARIABLE), session.connect_to_ray():
        pass


def test_failed_starts_are_cleaned_up_and_raise_one_machine_error(monkeypatch):
    processes, directories = [], []

    def fail_to_start(*_, _temp_dir, **__):
        directories.append(Path(_temp_dir))
        processes.append(subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"]))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Exception("first line\nsecond line")

    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(ray, "init", fail_to_start)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with (
        pytest.raises(MachineError, match=r"in 3 attempts.* first line$"),
        session.connect_to_ray(),
    ):
        pass
    assert [process.wait() for process in processes] == [-signal.SIGKILL] * 3
    assert not any(directory.exists() for directory in directories)
    assert signal.getsignal(signal.SIGTERM) == sigterm_handler


@pytest.mark.slow
def test_start_is_retried_after_a_node_timeout():
    """The first `ray.init` fails where Ray waits for the raylet, with its processes running."""
    script = """
import psutil, ray
from ray._private import services
from pipeline.cluster import session

get_node, first_processes = services.get_node, []

def fail_once(*arguments):
    node = get_node(*arguments)
    if first_processes:
        return node
    first_processes.extend(psutil.Process().children(recursive=True))
    raise Exception("timed out")

services.get_node = fail_once
with session.connect_to_ray():
    assert first_processes and len(ray.nodes()) == 1
    assert not any(p.is_running() and p.status() != "zombie" for p in first_processes)
"""
    environment = {session.MULTI_NODE_VARIABLE: "0"}
    with Process(sys.executable, "-c", script, env=environment) as driver:
        assert "Traceback" not in driver.wait_for_exit().err
        wait_until(lambda: not driver.list_processes())
