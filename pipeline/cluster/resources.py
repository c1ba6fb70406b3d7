"""The resources that each rank reserves, and how many trials can run concurrently."""

import math
import os
import resource
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeline.config.schema import Config, Train
from pipeline.errors import InputError

MAX_CPUS_PER_GPU_WORKER = 4
MAX_TRIALS_PER_GPU = 4
TRIAL_BASE_GPU_BYTES = 5e9  # for a CUDA context and up to 4 GiB of images or features
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
WORKER_BASE_BYTES = 0.8e9  # the memory of a process that has imported its libraries
# The mount point and the limit's file name, by controller. cgroup v2 has an empty controller name.
CGROUP_LIMIT_FILES = {
    "": ("/sys/fs/cgroup", "memory.max"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


@dataclass(frozen=True)
class NodeGroup:
    """A group of identical nodes. The resources are those of one node."""

    cpu_count: int
    gpu_count: int
    node_count: int = 1
    memory_bytes: float = math.inf
    gpu_memory_bytes: float = 0  # of one GPU; 0 if unknown


@dataclass(frozen=True)
class TrialResources:
    """The resources of one trial, and how many such trials run concurrently."""

    worker_count: int
    cpus_per_worker: int
    gpus_per_worker: float
    concurrency: int


def is_gpu_fraction(bundle: Mapping[str, float]) -> bool:
    """Return whether the placement group's `bundle` reserves only a fraction of a GPU."""
    return 0 < bundle.get("GPU", 0) < 1


def may_share_gpus(train: Train, has_autoscaler: bool) -> bool:
    """Return whether to query a cluster's GPU memory, without which trials share no GPU.

    Trials that share a GPU cause no scaling, so with an autoscaler they share only on request.
    """
    return train.gpus_per_worker == "auto" if has_autoscaler else train.has_automatic_gpus


def detect_local_node_groups() -> list[NodeGroup]:
    """Return this machine as a cluster of one node, with the resources that the process may use."""
    import joblib

    gpu_count = 0
    if any(Path(file).exists() for file in GPU_DEVICE_FILES):  # torch is slow to import
        import torch

        gpu_count = torch.cuda.device_count()
        if visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES"):  # torch caches its count
            gpu_count = min(gpu_count, len(visible_ids.split(",")))
    cpu_count = joblib.cpu_count(only_physical_cores=True)
    gpu_bytes = get_gpu_memory() if gpu_count else 0
    return [NodeGroup(cpu_count, gpu_count, 1, _get_memory_limit(), gpu_bytes)]


def get_gpu_memory() -> float:
    """Return the bytes of this machine's smallest GPU, or 0 if unknown. CUDA is not initialized."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        sizes = [pynvml.nvmlDeviceGetMemoryInfo(handle).total for handle in handles]
    except pynvml.NVMLError:
        return 0
    return float(min(sizes, default=0))


def _get_memory_limit() -> float:
    """Return the minimum of the machine's memory and this process's rlimits and cgroup limits."""
    limits = [psutil.virtual_memory().total]
    for rlimit in resource.RLIMIT_AS, resource.RLIMIT_DATA:
        limits.append(resource.getrlimit(rlimit)[0])
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, cgroup = line.split(":", 2)
            if controller not in CGROUP_LIMIT_FILES:
                continue
            mount_point, file_name = CGROUP_LIMIT_FILES[controller]
            for directory in Path(cgroup), *Path(cgroup).parents:
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(Path(f"{mount_point}{directory}", file_name).read_text()))
    return min(limit for limit in limits if limit > 0)


def describe_node_groups(node_groups: Sequence[NodeGroup]) -> str:
    """Format `node_groups` as "2 nodes with 8 CPUs and 1 GPUs"."""
    node_counts: Counter[tuple[int, int]] = Counter()
    for group in node_groups:
        node_counts[group.cpu_count, group.gpu_count] += group.node_count
    return " and ".join(
        f"{count} {'node' if count == 1 else 'nodes'} with {cpu_count} CPUs and {gpu_count} GPUs"
        for (cpu_count, gpu_count), count in node_counts.items()
    )


def describe_bundles(bundles: Sequence[Mapping[str, float]]) -> str:
    """Format the identical `bundles` of a placement group as "2 × (4 CPU, 1 GPU)"."""
    return f"{len(bundles)} × ({bundles[0]['CPU']} CPU, {bundles[0]['GPU']:g} GPU)"


def _resolve_gpus_per_worker(
    config: Config, node_groups: Sequence[NodeGroup], worker_memory_bytes: float
) -> float:
    """By default, single-worker trials that outnumber the GPUs share them, within the limits."""
    train, sweep = config.train, config.sweep
    if train.gpus_per_worker is not None and train.gpus_per_worker != "auto":
        return train.gpus_per_worker
    gpu_groups = [group for group in node_groups if group.gpu_count]
    if not gpu_groups:
        return 0
    max_concurrency = min(sweep.concurrency or sweep.trial_count, sweep.trial_count)
    total_gpu_count = sum(group.gpu_count * group.node_count for group in gpu_groups)
    trial_bytes = TRIAL_BASE_GPU_BYTES + worker_memory_bytes
    trials_per_gpu = min(
        math.ceil(max_concurrency / total_gpu_count),
        *(int(group.gpu_memory_bytes / trial_bytes) for group in gpu_groups),
        *(
            group.cpu_count // group.gpu_count // (train.cpus_per_worker or 1)
            for group in gpu_groups
        ),
        MAX_TRIALS_PER_GPU if train.workers == 1 else 1,
    )
    return math.floor(1000 / max(trials_per_gpu, 1)) / 1000


def count_rank_slots(
    node_groups: Sequence[NodeGroup], cpu_count: int, gpu_count: float, memory_bytes: float
) -> int:
    """Return how many ranks with these resources fit on `node_groups` concurrently."""
    slot_count = 0
    for group in node_groups:
        limits = [group.cpu_count // cpu_count, group.memory_bytes / memory_bytes]
        if gpu_count:
            ranks_per_gpu = math.floor(1 / gpu_count + 1e-6)
            limits.append(group.gpu_count * ranks_per_gpu)
        slot_count += group.node_count * int(min(limits))
    return slot_count


def compute_trial_resources(
    config: Config, node_groups: Sequence[NodeGroup], worker_memory_bytes: float = 0
) -> TrialResources:
    """Maximize the number of concurrent trials, then divide the spare CPUs among their ranks.

    Args:
        config: The trial's config.
        node_groups: The cluster's nodes.
        worker_memory_bytes: The memory of one worker's model and batch.

    Raises:
        InputError: The nodes have too few CPUs or GPUs, or too little memory, for one trial.
    """
    train, sweep = config.train, config.sweep
    gpu_count = _resolve_gpus_per_worker(config, node_groups, worker_memory_bytes)
    cpu_count = train.cpus_per_worker or 1
    host_bytes = WORKER_BASE_BYTES + (0 if gpu_count else worker_memory_bytes)
    if count_rank_slots(node_groups, cpu_count, gpu_count, memory_bytes=1) < train.workers:
        raise InputError(
            f"A trial needs {train.workers} × ({cpu_count} CPU, {gpu_count:g} GPU), but there is "
            f"at most {describe_node_groups(node_groups) or 'a head without CPUs'}. "
            "Lower train.workers, train.cpus_per_worker or train.gpus_per_worker."
        )
    slot_count = count_rank_slots(node_groups, cpu_count, gpu_count, host_bytes)
    if slot_count < train.workers:
        max_node_bytes = max(group.memory_bytes for group in node_groups)
        raise InputError(
            f"A trial needs about {train.workers} × {host_bytes / 1e9:.1f} GB of memory, and a "
            f"machine has {max_node_bytes / 1e9:.1f} GB at most. "
            "Lower data.image_size, train.batch_size or the model's sizes."
        )
    concurrency = min(
        slot_count // train.workers, sweep.concurrency or sweep.trial_count, sweep.trial_count
    )
    if train.cpus_per_worker is None:
        max_node_cpus = max(group.cpu_count for group in node_groups)
        max_cpu_count = MAX_CPUS_PER_GPU_WORKER if gpu_count else max_node_cpus
        rank_count = concurrency * train.workers
        cpu_count = max(
            candidate
            for candidate in range(1, max_cpu_count + 1)
            if count_rank_slots(node_groups, candidate, gpu_count, host_bytes) >= rank_count
        )
    return TrialResources(train.workers, cpu_count, gpu_count, concurrency)
