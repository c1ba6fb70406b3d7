"""Interleaved timing and peak memory measurement of competing implementations."""

import ctypes
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import accumulate

import torch

Step = Callable[[], object]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAN_DISABLE_TRIMMING = DEVICE == "cpu" and platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
MIN_ROUND_SECONDS = 0.3  # for each implementation
WARM_UP_STEPS = 2 if DEVICE == "cpu" else 5  # CUDA graphs are captured in the third step
STEPS_IN_FLIGHT = 1 if DEVICE == "cpu" else 20  # the host runs ahead of a GPU, as in training

_step: Step  # in a worker process, the step that it times


def time_interleaved(builders: Sequence[Callable[[], Step]], round_count: int) -> list[list[float]]:
    """Time steps in interleaved rounds, each in a separate process so that they share no heap.

    Args:
        builders: Picklable functions, each of which returns a step to time.
        round_count: How many times each step is timed for MIN_ROUND_SECONDS.

    Returns:
        The median seconds of each step with the default allocator. If CAN_DISABLE_TRIMMING, a
        second list has the medians when malloc keeps freed memory.
    """
    # Importing the compiler initializes the CUDA driver, which a forked process cannot use.
    context = multiprocessing.get_context("spawn" if DEVICE == "cuda" else "forkserver")
    context.set_forkserver_preload(["torch", "torch._inductor.compile_fx"])
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in builders]
        for worker, build_step in zip(workers, builders, strict=True):
            worker.submit(_initialize_worker, build_step).result()
        results = [_measure_medians(workers, round_count)]
        if CAN_DISABLE_TRIMMING:
            for worker in workers:
                worker.submit(_disable_malloc_trimming).result()
            results.append(_measure_medians(workers, round_count))
    return results


def _measure_medians(workers: Sequence[ProcessPoolExecutor], round_count: int) -> list[float]:
    seconds_by_worker: list[list[float]] = [[] for _ in workers]
    for _ in range(round_count):
        for worker, seconds in zip(workers, seconds_by_worker, strict=True):
            seconds.extend(worker.submit(_time_round).result())
    return [statistics.median(seconds) for seconds in seconds_by_worker]


def _initialize_worker(build_step: Callable[[], Step]) -> None:
    global _step
    _step = build_step()
    for _ in range(WARM_UP_STEPS):
        _step()


def _disable_malloc_trimming() -> None:
    """Avoid page faults once warm, like MALLOC_MMAP_MAX_=0 and a high MALLOC_TRIM_THRESHOLD_."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    _step()


def _time_round() -> list[float]:
    """Return samples of the seconds per step."""
    time.sleep(0.02)  # until the previous worker's OpenMP threads stop spinning
    durations: list[float] = []
    while sum(durations) < MIN_ROUND_SECONDS:
        start_time = time.perf_counter()
        for _ in range(STEPS_IN_FLIGHT):
            _step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return [duration / STEPS_IN_FLIGHT for duration in durations]


def measure_peak_bytes(step: Step) -> int:
    """Run `step` once, and return its peak tensor memory above what was allocated before it."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))
