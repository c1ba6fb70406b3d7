"""Arrays that reach the workers through the checkpoint storage instead of Ray's object store.

A worker memory-maps a file in a shared directory. An S3 object cannot be mapped, and a request for
each shuffled image would be slow, so each node copies the array once to an anonymous local file.
"""

import hashlib
import math
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.data.mapped_arrays import SharedArray, map_array
from pipeline.errors import MachineError
from pipeline.signals import Interruption
from pipeline.training.storage import TrialFiles, translate_storage_errors

SHARD_BYTES = 2**25  # of one S3 object, which is in memory during its transfer

_node_caches: list[Any] = []  # Ray stops an actor when its last handle is dropped


@dataclass(frozen=True)
class StoredArray:
    """A picklable handle to an array whose bytes are the concatenation of `shard_names`."""

    files: TrialFiles
    shard_names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    def open_array(self) -> np.ndarray:
        """Map the array read-only, in a worker. Raise MachineError if the storage fails."""
        with translate_storage_errors():
            if self.files.is_remote:
                return _open_node_copy(self)
            path = Path(self.files.get_path(*self.shard_names))
            return map_array(path.open("rb"), self.shape, self.dtype)


def store_array(array: np.ndarray, files: TrialFiles, interruption: Interruption) -> StoredArray:
    """Write the shards of the contiguous `array` that `files` lacks, named by its content.

    The array is incomplete if `interruption` has been requested.
    """
    content = array.data.cast("B")
    digest = hashlib.sha256(content).hexdigest()[:32]
    shard_bytes = SHARD_BYTES if files.is_remote else len(content)
    names = tuple(f"{digest}-{index}" for index in range(math.ceil(len(content) / shard_bytes)))
    stored_sizes = files.list_sizes()
    for index, name in enumerate(names):
        shard = content[index * shard_bytes : (index + 1) * shard_bytes]
        if stored_sizes.get(name) != len(shard) and not interruption.requested:
            files.write(name, shard)
    return StoredArray(files, names, array.shape, array.dtype)


class _NodeCache:
    """The actor that downloads each array once for all workers of its node."""

    def __init__(self) -> None:
        self.arrays: dict[StoredArray, np.ndarray] = {}

    def download_array(self, stored: StoredArray) -> SharedArray:
        if stored not in self.arrays:
            file = tempfile.TemporaryFile()  # noqa: SIM115 - the array owns it
            for name in stored.shard_names:
                file.write(stored.files.read(name))
            self.arrays[stored] = map_array(file, stored.shape, stored.dtype)
        return SharedArray(self.arrays[stored])


@cache
def _open_node_copy(stored: StoredArray) -> np.ndarray:
    """The copy is deleted when the last process that maps it exits, even by SIGKILL."""
    node_id = ray.get_runtime_context().get_node_id()
    actor_class = ray.remote(_NodeCache).options(
        name=f"array-cache-{node_id}",
        get_if_exists=True,
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
    )
    _node_caches.append(actor_class.remote())
    try:
        shared: SharedArray = ray.get(_node_caches[-1].download_array.remote(stored))
    except ray.exceptions.RayError as error:
        raise MachineError(
            f"Node {ray.util.get_node_ip_address()} cannot copy the dataset from "
            f"{stored.files.root} to {tempfile.gettempdir()}: {getattr(error, 'cause', error)}"
        ) from error
    return shared.open_array()
