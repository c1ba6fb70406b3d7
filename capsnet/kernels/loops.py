"""Shared by `vote_loops.py` and `tile_loops.py`: compilation, dispatch and a small matrix product.

A *job* is an integer array of sizes and addresses, so that one compiled signature serves all calls.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock
from llvmlite.binding import get_host_cpu_features
from numba.core import event

from . import lanes
from .compilation import KernelNotCachedError, get_kernel_mode, training_clock
from .lanes import LANE_COUNT, allocate_registers, make_zero_vector

# The rows and columns of the block of a product that is accumulated in registers.
BLOCK_SIZE = 4 if get_host_cpu_features().get("avx512f") else 2

_THREAD_POOL_LOCK = threading.Lock()  # not all of Numba's threading layers allow concurrent callers
# Numba invalidates a cached kernel only if its own file changes, but kernels inline these files.
_SHARED_SOURCE_DIGEST = hashlib.sha256(
    Path(lanes.__file__).read_bytes() + Path(__file__).read_bytes()
).hexdigest()[:8]


def run_tasks(
    serial_kernel: Any, parallel_kernel: Any, job: Any, task_count: int, thread_count: int
) -> None:
    """Run a job's tasks, and compile the kernel on its first use.

    Args:
        serial_kernel: Called as `(job, 0, task_count)` if `thread_count` is 1.
        parallel_kernel: Called as `(job, task_count, worker_count)` otherwise.
        job: The kernel's sizes and addresses.
        task_count: The number of independent tasks in the job.
        thread_count: 1, or `torch.get_num_threads()`.
    """
    kernel = parallel_kernel if thread_count > 1 else serial_kernel
    with nullcontext() if kernel.signatures else _guard_first_call(kernel):
        if thread_count == 1:
            serial_kernel(job, 0, task_count)
            return
        with _THREAD_POOL_LOCK:
            pool_size = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
            worker_count = min(thread_count, pool_size)
            numba.set_num_threads(worker_count)
            parallel_kernel(job, task_count, worker_count)
    if torch.get_num_threads() != thread_count:  # starting Numba's pool resets OpenMP's count
        torch.set_num_threads(thread_count)


@contextmanager
def _guard_first_call(kernel: Any) -> Iterator[None]:
    """Wrap the call that compiles `kernel` or loads it from the disk cache."""
    with training_clock.exclude_block(), ExitStack() as stack:
        # Two processes that write to Numba's cache concurrently can corrupt its index.
        if cache_directory := kernel.stats.cache_path:
            stack.enter_context(FileLock(Path(cache_directory, "numba.lock")))
        if get_kernel_mode() == "cached":
            stack.enter_context(event.install_listener("numba:compile", _CacheMissListener()))
        yield


class _CacheMissListener(event.Listener):
    def on_start(self, compile_event: event.Event) -> None:
        raise KernelNotCachedError(f"{compile_event.data['dispatcher']} is not in Numba's cache")

    def on_end(self, compile_event: event.Event) -> None:
        pass


def jit(**options: Any) -> Callable[[Any], Any]:
    """`numba.njit(**options)` that releases the GIL and caches the machine code on disk."""

    def decorator(function: Any) -> Any:
        function.__qualname__ += f"_{_SHARED_SOURCE_DIGEST}"  # names the cache's files
        compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with suppress(RuntimeError):  # no cache directory is writable
            compiled.enable_caching()
        return compiled

    return decorator


@jit(forceinline=True)
def get_aligned_address(array: Any) -> Any:
    """The first address in the float32 `array` that is a multiple of a vector's size."""
    return -(-np.intp(array.ctypes.data) // (4 * LANE_COUNT)) * 4 * LANE_COUNT


@jit(forceinline=True)
def multiply_matrices(out: Any, a: Any, b: Any, sizes: Any, strides: Any, accumulate: bool) -> None:
    """`out[m,n] = Σₖ a[m,k] b[k,n]` for matrices whose elements are vectors.

    Args:
        out: `[M, N]`, with a stride of 1 along n.
        a: `[M, K]`.
        b: `[K, N]`.
        sizes: M, N and K. All buffers must allow for M and N rounded up to `BLOCK_SIZE`.
        strides: In vectors: of `out` along m, of `a` along m and k, and of `b` along k and n.
        accumulate: Whether to add to `out` instead of overwriting it.
    """
    row_count, column_count, inner_count = sizes
    out_m, a_m, a_k, b_k, b_n = strides
    sums = allocate_registers()
    for m in range(0, row_count, BLOCK_SIZE):
        for n in range(0, column_count, BLOCK_SIZE):
            for s in range(BLOCK_SIZE * BLOCK_SIZE):
                if accumulate:
                    sums[s] = out[(m + s // BLOCK_SIZE) * out_m + n + s % BLOCK_SIZE]
                else:
                    sums[s] = make_zero_vector()
            for k in range(inner_count):
                for s in range(BLOCK_SIZE * BLOCK_SIZE):
                    a_offset = (m + s // BLOCK_SIZE) * a_m
                    b_offset = (n + s % BLOCK_SIZE) * b_n
                    sums[s] += a[a_offset + k * a_k] * b[b_offset + k * b_k]
            for s in range(BLOCK_SIZE * BLOCK_SIZE):
                out[(m + s // BLOCK_SIZE) * out_m + n + s % BLOCK_SIZE] = sums[s]
