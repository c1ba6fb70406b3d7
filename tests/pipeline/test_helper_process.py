"""The guarantees of the process that runs the Python API's commands and the driver's GPU work."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from harness import Process, wait_until

from pipeline import InputError, PipelineError
from pipeline.commands.child_process import open_child_process

# Has no main guard. The call writes the helper's process id to a file, and blocks.
BLOCKING_SCRIPT = """
from pipeline.commands.child_process import open_child_process
code = "import os, signal; os.symlink(str(os.getpid()), 'pid'); signal.pause()"
with open_child_process() as call_in_child:
    call_in_child(exec, code, {})
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_output_is_forwarded_to_sys_stderr(capsys):
    with open_child_process() as call_in_child:
        call_in_child(os.write, 1, "größe\n".encode())
    assert capsys.readouterr() == ("", "größe\n")


def test_exceptions_keep_their_documented_types():
    with open_child_process() as call_in_child:
        with pytest.raises(InputError, match=r"^invalid$"):
            call_in_child(exec, "import pipeline; raise pipeline.InputError('invalid')", {})
        with pytest.raises(FileNotFoundError):
            call_in_child(os.stat, "missing")
        with pytest.raises(PipelineError, match=r"(?s)Traceback.*ZeroDivisionError"):
            call_in_child(divmod, 1, 0)


def test_helper_is_reused_and_replaced_after_an_exit_between_calls():
    with open_child_process() as call_in_child:
        pid = call_in_child(os.getpid)
        assert call_in_child(os.getpid) == pid
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        assert call_in_child(os.getpid) != pid


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_running_call_ends_with_its_parent(signal_number):
    Path("script.py").write_text(BLOCKING_SCRIPT)
    with Process(sys.executable, "script.py") as parent:
        parent.wait_until(Path("pid").is_symlink)
        parent.popen.send_signal(signal_number)
        parent.wait_for_exit(-signal_number)
        wait_until(lambda: not is_running(int(Path("pid").readlink().name)))
