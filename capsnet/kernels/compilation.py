"""A clock that stops while kernels compile, and a switch that restricts compilation.

Both are process-wide: autograd may compile on its own thread, and other threads wait for it.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

KernelMode = Literal["compile", "cached", "off"]

_kernel_mode: KernelMode = "compile"


class KernelNotCachedError(RuntimeError):
    """A Numba kernel needs compiling, but the kernel mode is `cached`."""


class TrainingClock:
    """Monotonic time without the intervals in which the clock is paused. Pauses may overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pause_count = 0
        self._pause_start_time = 0.0
        self._excluded_seconds = 0.0

    def read_seconds(self) -> float:
        """Return the current time. As with `time.perf_counter`, only differences are meaningful."""
        with self._lock:
            now = self._pause_start_time if self._pause_count else time.perf_counter()
            return now - self._excluded_seconds

    def exclude_seconds(self, seconds: float) -> None:
        """Exclude the `seconds` that have just passed, unless a pause covers them."""
        with self._lock:
            if not self._pause_count:
                self._excluded_seconds += seconds

    @contextmanager
    def exclude_block(self) -> Iterator[None]:
        """Pause the clock during the block."""
        self._start_pause()
        try:
            yield
        finally:
            self._end_pause()

    def exclude_torch_compile(self) -> None:
        """Pause during each compilation of `torch.compile`, until `torch.compiler.reset()`."""
        torch._dynamo.on_compile_start(self._start_pause)
        torch._dynamo.on_compile_end(self._end_pause)

    def _start_pause(self, *_: object) -> None:
        with self._lock:
            if not self._pause_count:
                self._pause_start_time = time.perf_counter()
            self._pause_count += 1

    def _end_pause(self, *_: object) -> None:
        with self._lock:
            self._pause_count -= 1
            if not self._pause_count:
                self._excluded_seconds += time.perf_counter() - self._pause_start_time


training_clock = TrainingClock()


def get_kernel_mode() -> KernelMode:
    """Return the mode of `use_kernel_mode`, by default `compile`."""
    # A registered model's renamed copy of the package must import neither Numba nor Triton.
    return _kernel_mode if __package__ == "capsnet.kernels" else "off"


@contextmanager
def use_kernel_mode(mode: KernelMode) -> Iterator[None]:
    """Set how the block uses compiled kernels.

    With `cached`, a Numba kernel that is not in the disk cache raises `KernelNotCachedError`.
    With `off`, PyTorch's operations replace the Numba and Triton kernels.
    """
    global _kernel_mode
    previous_mode, _kernel_mode = _kernel_mode, mode
    try:
        yield
    finally:
        _kernel_mode = previous_mode
