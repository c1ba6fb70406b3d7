"""Process-wide settings for the CLI, its helpers and the ranks; never for a caller's process."""

import atexit
import ctypes
import gc
import platform
import signal
from importlib import import_module
from types import ModuleType

from pipeline.environment import set_environment_defaults, silence_libraries

# The parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


def configure_driver_process() -> None:
    """Configure the environment, logging, malloc and the GC, and treat SIGTERM like Ctrl-C."""
    set_environment_defaults()
    silence_libraries()
    disable_malloc_trimming()
    _reduce_gc_frequency()
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def disable_malloc_trimming() -> None:
    """Stop glibc from returning large buffers to the kernel, which page-faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_TOP_PAD, 2**26)  # the size of one heap, which keeps a thread's spare heaps mapped
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the maximum that glibc accepts


def _reduce_gc_frequency() -> None:
    """Avoid rescanning the million long-lived objects that the libraries create on import."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def import_and_freeze_gc(name: str) -> ModuleType:
    """Import the module `name`, and exempt all existing objects from garbage collection.

    A rank uses this instead of a higher threshold, because it must collect earlier trials' models.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
