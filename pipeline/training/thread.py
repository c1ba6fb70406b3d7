"""Runs training on a worker thread, while the calling thread forwards its messages.

The calling thread can then handle a signal, or detect a rank that died during a collective.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from queue import Empty, Queue
from threading import Event

from pipeline.training.messages import Epoch, Failure, Message, ReportFunction

# One thread for the process's lifetime, because OpenMP's pool and CUDA graph state are per thread.
TRAINING_EXECUTOR = ThreadPoolExecutor(1, "training")
POLL_INTERVAL_SECONDS = 0.1


class TrainingThread:
    """Runs `train(report)` on `executor`. Iterating yields the messages that it reports.

    An exception becomes a `Failure`, and None is yielded after each poll without a message.
    After an `Epoch`, `report` blocks until the next item is requested or `stop` is called.
    """

    def __init__(
        self, train: Callable[[ReportFunction], None], executor: Executor = TRAINING_EXECUTOR
    ) -> None:
        self._messages: Queue[Message] = Queue()
        self._replies: Queue[bool] = Queue()
        self._stop_event = Event()
        self._future = executor.submit(self._run_training, train)

    def _run_training(self, train: Callable[[ReportFunction], None]) -> None:
        try:
            train(self._report_message)
        except Exception as error:
            self._messages.put(Failure.from_exception(error))

    def _report_message(self, message: Message) -> bool:
        self._messages.put(message)
        return self._replies.get() if isinstance(message, Epoch) else not self._stop_event.is_set()

    def __iter__(self) -> Iterator[Message | None]:
        while not (self._future.done() and self._messages.empty()):
            try:
                message = self._messages.get(timeout=POLL_INTERVAL_SECONDS)
            except Empty:
                message = None
            yield message
            if isinstance(message, Epoch):
                self._replies.put(True)

    def stop(self, timeout: float | None = None) -> None:
        """Stop training at its next report, and wait for that for up to `timeout` seconds."""
        self._stop_event.set()
        self._replies.put(False)
        wait([self._future], timeout)
