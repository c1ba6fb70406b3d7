"""Convert SIGINT, SIGTERM and SIGHUP into a flag that the runners poll."""

import signal
import threading
from typing import Any, Self


class Interruption:
    """A context manager in which the first signal sets `requested`, and the second one raises.

    A KeyboardInterrupt at an arbitrary line could leave the journal and MLflow inconsistent.
    Outside the main thread, no handlers are installed.
    """

    def __init__(self) -> None:
        self.requested = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            signal_numbers = [signal.SIGINT, signal.SIGTERM]
            # Under nohup, SIGHUP stays ignored.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                signal_numbers.append(signal.SIGHUP)
            self._previous_handlers = {
                number: signal.signal(number, self._handle_signal) for number in signal_numbers
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle_signal(self, *_: object) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True
