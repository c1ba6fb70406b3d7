"""Lets several attempts train in one process, each on its own thread and CUDA stream.

Their kernels overlap on the GPU, but only the attempt that holds the host lock runs Python code.
It releases the lock while it waits for its stream or for the driver. Process-global state (random
generators, graph capture, PyTorch's flags) therefore has one user at a time.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from pytorch_lightning import Callback

from pipeline.data.seeding import preserve_random_state

_lock = threading.Lock()
# Held by the next waiter, so that a thread cannot release `_lock` and reacquire it first.
_fairness_lock = threading.Lock()
_thread_state = threading.local()


def _acquire_lock() -> None:
    with _fairness_lock:
        _lock.acquire()


def _get_stream(device: torch.device) -> torch.cuda.Stream:
    """Cached per thread, because PyTorch cycles through 32 streams and may return one in use."""
    streams: dict[torch.device, torch.cuda.Stream] = vars(_thread_state).setdefault("streams", {})
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    return streams[device]


@contextmanager
def hold_host_lock(device: torch.device) -> Iterator[None]:
    """Hold the lock for an attempt, with a separate stream on `device` and random state."""
    _acquire_lock()
    _thread_state.holds_lock = True
    try:
        stream_context = (
            torch.cuda.stream(_get_stream(device)) if device.type == "cuda" else nullcontext()
        )
        with stream_context, preserve_random_state(device):
            yield
    finally:
        _thread_state.holds_lock = False
        _lock.release()


@contextmanager
def release_host_lock(device: torch.device) -> Iterator[None]:
    """Let other attempts run during the block, which must not use `device` or a global RNG."""
    if not getattr(_thread_state, "holds_lock", False):  # the attempt is alone in its process
        yield
        return
    with preserve_random_state(device):
        _lock.release()
        try:
            yield
        finally:
            _acquire_lock()


def _record_event(device: torch.device) -> torch.cuda.Event | None:
    if device.type != "cuda":
        return None
    event = torch.cuda.Event(blocking=True)  # the default busy-waits on a CPU core
    event.record()
    return event


def _wait_for_event(device: torch.device, event: torch.cuda.Event | None) -> None:
    with release_host_lock(device):
        if event is not None:
            event.synchronize()


def wait_for_stream(device: torch.device) -> None:
    """Release the host lock until the work on the current stream of `device` has finished."""
    _wait_for_event(device, _record_event(device))


class StreamThrottle(Callback):
    """After each Lightning step, releases the host lock until the previous step has finished.

    The stream then always has work queued, and a launch never blocks on a full queue.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.last_event: torch.cuda.Event | None = None

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        previous_event = self.last_event
        self.last_event = _record_event(self.device)
        _wait_for_event(self.device, previous_event)

    on_validation_batch_end = on_train_batch_end
