"""A Python subprocess that runs function calls for its parent, one at a time.

A process pool executor does not give these guarantees:

- The helper starts without importing the parent's `__main__`, so scripts need no main guard.
  `concurrent.futures` needs one, or else forks the parent's state.
- It has its own session, so that the parent decides what Ctrl-C does to a running call. The
  workers of `concurrent.futures` and loky receive the terminal's signals directly.
- It terminates a running call when the parent dies. Their workers keep running it.
- Its output, that of C libraries included, goes through the parent's `sys.stderr`, which is the
  cell in a notebook. Their workers inherit the file descriptors.
- It keeps its imports between calls. Loky replaces a worker that has grown by 300 MB.
"""

import codecs
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from pipeline.config import plugins
from pipeline.console import console, print_notice_once
from pipeline.environment import is_debug_enabled, redact_secrets, set_environment_defaults
from pipeline.errors import InputError, PipelineError
from pipeline.process import configure_driver_process

IDLE_TIMEOUT_SECONDS = 300  # an idle helper then exits, which frees its memory and its GPU
OUTPUT_CHUNK_BYTES = 1 << 16


class HelperExitError(PipelineError):
    """The helper process exited before it returned a result."""

    def __init__(self, return_code: int) -> None:
        super().__init__(return_code)
        self.return_code = return_code

    def __str__(self) -> str:
        return (
            f"The helper process exited with code {self.return_code}; -9 usually means that it "
            "ran out of memory. A run that had started can be resumed."
        )


class CallOutcome(NamedTuple):
    """The return value or the exception of one call."""

    value: Any = None
    error: BaseException | None = None

    def get_result(self) -> Any:
        """Return `value`, or raise `error` if the call failed."""
        if self.error is not None:
            raise self.error
        return self.value


class HelperProcess:
    """The parent's handle to a helper, which starts with the variables in `environment`."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.parent_pid = os.getpid()
        self._has_accepted_call = False
        self._connection, child_connection = Pipe()
        root = str(Path(__file__).parents[2])
        code = f"import sys; sys.path.append({root!r}); import {__name__} as m; m.serve_calls()"
        environment = {**environment, "PYTHONIOENCODING": "utf-8"}
        if console.is_interactive and not console.is_jupyter:
            # Rich in the helper writes to a pipe, but its output reaches this terminal.
            environment["TTY_COMPATIBLE"] = environment["TTY_INTERACTIVE"] = "1"
            environment["COLUMNS"] = str(console.width)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code, str(child_connection.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[child_connection.fileno()],
            start_new_session=True,
        )
        child_connection.close()
        assert self._process.stdout is not None
        self._output = self._process.stdout
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def submit_call(self, function: Callable[[], Any], environment: Mapping[str, str]) -> bool:
        """Start the picklable `function` with `environment`, and our directory and plug-ins.

        Returns:
            False if the helper has exited since its last call, as it does after the idle timeout.

        Raises:
            HelperExitError: The helper exited before it accepted its first call.
        """
        # `Connection.send` would move tensors to shared memory, which only `multiprocessing`'s
        # own children can open.
        request = pickle.dumps(
            (function, dict(environment), Path.cwd(), plugins.get_plugin_state())
        )
        try:
            self._connection.send_bytes(request)
            self._connection.recv_bytes()  # the acknowledgement
        except (EOFError, ConnectionError):
            if not self._has_accepted_call:
                raise self._make_exit_error() from None
            self.close()
            return False
        except KeyboardInterrupt:
            self.close()
            raise
        self._has_accepted_call = True
        return True

    def wait_for_outcome(self) -> CallOutcome:
        """Forward the helper's output until the call ends. Can be repeated after Ctrl-C.

        Raises:
            HelperExitError: The helper exited during the call.
        """
        try:
            while True:
                ready = wait([self._connection, self._output.fileno()])
                has_output = self._output.fileno() in ready and self._forward_output()
                if self._connection in ready and not has_output:
                    break
            response = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise self._make_exit_error() from None
        outcome: CallOutcome
        outcome, plugin_digests = pickle.loads(response)
        plugins.trust_plugins(plugin_digests)
        return outcome

    def interrupt_call(self) -> None:
        """Send SIGINT to the helper."""
        self._process.send_signal(signal.SIGINT)

    def close(self) -> None:
        """Let the helper exit, without waiting for it."""
        if self._connection.closed:
            return
        self._connection.close()
        if self.parent_pid == os.getpid():
            threading.Thread(target=self._process.communicate, daemon=True).start()

    def kill(self) -> None:
        """Kill the helper, and wait until it has exited."""
        self._process.kill()
        self._process.wait()
        self.close()

    def _forward_output(self) -> bool:
        """Copy one chunk of output to stderr. Return False at the end of the stream."""
        chunk = os.read(self._output.fileno(), OUTPUT_CHUNK_BYTES)
        print(self._decoder.decode(chunk), end="", file=sys.stderr, flush=True)
        return bool(chunk)

    def _make_exit_error(self) -> HelperExitError:
        while wait([self._output.fileno()], 0.1) and self._forward_output():
            pass
        return HelperExitError(self._process.wait())


def serve_calls() -> None:
    """Run the helper's main loop. The last argument is the connection's file descriptor."""
    configure_driver_process()
    connection = Connection(int(sys.argv.pop()))
    os.set_inheritable(connection.fileno(), False)
    requests: SimpleQueue[bytes] = SimpleQueue()

    def receive_requests() -> None:
        with suppress(EOFError, OSError):
            while True:
                requests.put(connection.recv_bytes())
        # The parent has closed the connection or died. SIGTERM ends a sweep as interrupted.
        requests.put(b"")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=receive_requests, daemon=True).start()
    with suppress(Empty, KeyboardInterrupt, OSError):
        while request := requests.get(timeout=IDLE_TIMEOUT_SECONDS):
            connection.send_bytes(b"accepted")
            outcome = _execute_request(request)
            connection.send_bytes(
                pickle.dumps((outcome, plugins.get_plugin_state().trusted_digests))
            )


def _execute_request(request: bytes) -> CallOutcome:
    try:
        function, environment, working_directory, plugin_state = pickle.loads(request)
        os.environ.clear()
        os.environ.update(environment)
        set_environment_defaults()
        os.chdir(working_directory)
        plugins.trust_plugins(*plugin_state)
        print_notice_once.cache_clear()
        return CallOutcome(value=function())
    except (KeyboardInterrupt, Exception) as error:
        return CallOutcome(error=_convert_error(error))


def _convert_error(error: BaseException) -> BaseException:
    """Return an equivalent of `error` that the parent can unpickle without importing a library."""
    if isinstance(error, KeyboardInterrupt | OSError):
        return (
            error if type(error).__module__ == "builtins" else OSError(redact_secrets(str(error)))
        )
    if isinstance(error, PipelineError) and not is_debug_enabled():
        error_type = InputError if isinstance(error, InputError) else PipelineError
        return error_type(redact_secrets(str(error)))
    return PipelineError(redact_secrets("".join(traceback.format_exception(error))))
