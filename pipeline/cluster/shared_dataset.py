"""Transfer of datasets to the workers, once for a sweep instead of with each attempt."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import ray

from pipeline.cluster.session import get_cluster_address
from pipeline.cluster.stored_arrays import StoredArray, store_array
from pipeline.config.schema import Data
from pipeline.data.dataset import Dataset, PreparedBackbone
from pipeline.data.mapped_arrays import SharedArray
from pipeline.data.snapshot import Snapshot
from pipeline.signals import Interruption
from pipeline.training.storage import ARRAYS_DIRECTORY, TrialFiles

MAX_COPIED_BYTES = 2**28  # a private Ray's workers memory-map larger arrays from the cache
MAX_OBJECT_STORE_FRACTION = 0.5  # on a cluster, more data than this goes through the storage


@dataclass(frozen=True)
class SharedDataset:
    """A `Dataset` with handles for arrays: object references, `SharedArray`s or `StoredArray`s."""

    snapshot: Any  # an object reference to the `Snapshot` without its images
    images: Any
    pretrained: dict[str, PreparedBackbone]
    split_fields: dict[str, Any]  # the other fields of `Dataset`

    def load_dataset(self) -> Dataset:
        """Resolve the handles, in a worker."""
        snapshot = replace(ray.get(self.snapshot), images=_load_array(self.images))
        pretrained = {
            key: entry._replace(features=tuple(map(_load_array, entry.features)))
            for key, entry in self.pretrained.items()
        }
        return Dataset(snapshot, pretrained=pretrained, **self.split_fields)


def _load_array(handle: Any) -> Any:
    return handle.open_array() if isinstance(handle, SharedArray | StoredArray) else ray.get(handle)


def _create_handle(value: Any) -> Any:
    if isinstance(value, Snapshot):
        return ray.put(replace(value, images=value.images[:0]))
    # A cluster's nodes may have no access to the cache.
    if value.nbytes > MAX_COPIED_BYTES and not get_cluster_address():
        return SharedArray(value)
    return ray.put(value)


def _get_smallest_store_bytes() -> float:
    """Return the smallest object store among the driver's node and the nodes that can train."""
    driver_node_id = ray.get_runtime_context().get_node_id()
    return min(
        float(node["Resources"].get("object_store_memory", 0))
        for node in ray.nodes()
        if node["Alive"] and (node["Resources"].get("CPU") or node["NodeID"] == driver_node_id)
    )


def _store_large_arrays(
    datasets: Mapping[Data, Dataset], sweep_files: TrialFiles, interruption: Interruption
) -> dict[int, StoredArray]:
    """Store the largest arrays until the rest fit in the object store. Return handles by `id`."""
    arrays: dict[int, np.ndarray] = {}
    for dataset in datasets.values():
        views = [view for entry in dataset.pretrained.values() for view in entry.features]
        arrays |= {id(array): array for array in (dataset.snapshot.images, *views)}
    excess_bytes = sum(array.nbytes for array in arrays.values())
    excess_bytes -= int(MAX_OBJECT_STORE_FRACTION * _get_smallest_store_bytes())
    files = replace(sweep_files, directory=f"{sweep_files.directory}/{ARRAYS_DIRECTORY}")
    handles = {}
    for array in sorted(arrays.values(), key=lambda array: -array.nbytes):
        if excess_bytes > 0:
            handles[id(array)] = store_array(array, files, interruption)
            excess_bytes -= array.nbytes
    used_names = {name for handle in handles.values() for name in handle.shard_names}
    for name in set(files.list_names()) - used_names:  # of a killed write, or of earlier data
        files.delete(name)
    return handles


def share_datasets(
    datasets: Mapping[Data, Dataset], sweep_files: TrialFiles, interruption: Interruption
) -> dict[Data, SharedDataset]:
    """Replace the arrays of `datasets` with handles. Folds that share an array share its handle.

    On a cluster, arrays that exceed the object store are written under `sweep_files`. The handles
    are unusable if `interruption` has been requested.
    """
    handles: dict[int, Any] = {}
    if get_cluster_address():
        handles |= _store_large_arrays(datasets, sweep_files, interruption)

    def get_handle(value: Any) -> Any:
        if id(value) not in handles:
            handles[id(value)] = _create_handle(value)
        return handles[id(value)]

    field_names = {field.name for field in fields(Dataset)} - {"snapshot", "pretrained"}
    shared_datasets = {}
    for source, dataset in datasets.items():
        pretrained = {
            key: entry._replace(features=tuple(map(get_handle, entry.features)))
            for key, entry in dataset.pretrained.items()
        }
        shared_datasets[source] = SharedDataset(
            snapshot=get_handle(dataset.snapshot),
            images=get_handle(dataset.snapshot.images),
            pretrained=pretrained,
            split_fields={name: getattr(dataset, name) for name in field_names},
        )
    return shared_datasets
