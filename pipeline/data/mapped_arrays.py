"""Memory-mapped arrays that stay readable after their file is deleted or replaced."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.errors import InputError


def map_array(file: IO[bytes], shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Map the start of `file` read-only. The array keeps `file` open."""
    file.flush()
    memory_map: Any = np.memmap(file, dtype, "r", shape=tuple(shape))
    memory_map.open_file = file
    return np.asarray(memory_map)


class SharedArray:
    """A picklable handle to an array from `map_array`, for other processes on this machine.

    It refers to this process's file descriptor, so it is valid as long as the array is.
    """

    def __init__(self, array: np.ndarray) -> None:
        owner: Any = array
        while not hasattr(owner, "open_file"):
            owner = owner.base
        self.path = Path(f"/proc/{os.getpid()}/fd/{owner.open_file.fileno()}")
        self.shape, self.dtype = array.shape, array.dtype

    def open_array(self) -> np.ndarray:
        return map_array(self.path.open("rb"), self.shape, self.dtype)


def check_disk_space(directory: Path, byte_count: int, description: str, key: str) -> None:
    """Raise if `byte_count` does not fit. `key` is the setting that reduces it."""
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"{description} need {byte_count / 2**30:.1f} GiB, and the disk of {directory} has "
            f"{free_bytes / 2**30:.1f} GiB free. Lower {key}, run `capsnet cache --prune`, or set "
            "CAPSNET_HOME to a larger disk."
        )
