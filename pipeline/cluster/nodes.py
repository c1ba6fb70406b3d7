"""The cluster's live nodes, and requests to its autoscaler.

Open-source Ray does not publish an autoscaler's node types. So we request one trial's resources,
and check whether the autoscaler launches a node for them.
"""

import time
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster.ray_internals import read_autoscaler_status
from pipeline.cluster.resources import (
    NodeGroup,
    compute_trial_resources,
    count_rank_slots,
    describe_bundles,
    describe_node_groups,
    get_gpu_memory,
)
from pipeline.config.schema import Config
from pipeline.console import print_message
from pipeline.errors import InputError

LAUNCH_TIMEOUT_SECONDS = 20  # an autoscaler checks the pending requests every 5 s
POLL_INTERVAL_SECONDS = 0.5
PENDING_WARNING_SECONDS = 30  # warn when all work has been waiting for resources for this long
MAX_CPUS_PER_INFERENCE_WORKER = 4


def list_node_groups(include_gpu_memory: bool = False) -> list[NodeGroup]:
    """Return the live nodes that have a CPU, grouped by their resources.

    `include_gpu_memory` also queries the memory of the GPUs, with one task for each new GPU node.
    """
    node_counts: Counter[NodeGroup] = Counter()
    for node in ray.nodes():
        resources = node["Resources"]
        if not node["Alive"] or resources.get("CPU", 0) < 1:
            continue
        gpu_count = int(resources.get("GPU", 0))
        memory_bytes = resources.get("memory", 0) + resources.get("object_store_memory", 0)
        rounded_bytes = round(memory_bytes, -9) or 1e9  # so that similar nodes form one group
        gpu_bytes = _query_gpu_memory(node["NodeID"]) if include_gpu_memory and gpu_count else 0
        node_counts[NodeGroup(int(resources["CPU"]), gpu_count, 1, rounded_bytes, gpu_bytes)] += 1
    return [replace(group, node_count=node_count) for group, node_count in node_counts.items()]


@cache
def _query_gpu_memory(node_id: str) -> float:
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=True)
    task = ray.remote(get_gpu_memory).options(num_cpus=0, scheduling_strategy=strategy)
    return float(ray.get(task.remote()))


def get_autoscaler_status() -> tuple[bool, bool]:
    """Return whether the cluster has an autoscaler, and whether it is launching a node now."""
    # Before the first report, assume an autoscaler if there are no CPUs: only then is that useful.
    return read_autoscaler_status() or (not list_node_groups(), False)


def can_schedule_trial(config: Config, node_groups: list[NodeGroup]) -> bool:
    """Return whether one trial of `config` fits on `node_groups`."""
    try:
        compute_trial_resources(config, node_groups)
    except InputError:
        return False
    return True


def scale_up_for_trial(config: Config, rejected_requests: list[Any]) -> None:
    """Wait for the autoscaler to make one trial of `config` fit, on GPUs if it can launch any.

    Args:
        config: The trial's config.
        rejected_requests: The lists of bundles that the autoscaler did not satisfy. They are not
            requested again, and new ones are appended.
    """
    train = config.train
    node_groups = list_node_groups()
    is_automatic = train.has_automatic_gpus
    has_gpus = any(group.gpu_count for group in node_groups)
    if can_schedule_trial(config, node_groups) and (has_gpus or not is_automatic):
        return
    gpu_counts: list[Any] = [train.gpus_per_worker]
    if is_automatic:
        gpu_counts = [1] if has_gpus else [1, 0]
    for gpu_count in gpu_counts:
        if not gpu_count and can_schedule_trial(config, list_node_groups()):
            return
        bundles = [{"CPU": train.cpus_per_worker or 1, "GPU": gpu_count}] * train.workers
        if bundles not in rejected_requests and _request_bundles(bundles):
            return
        rejected_requests.append(bundles)


def select_inference_bundle(device_name: str) -> tuple[dict[str, int], int]:
    """Return the resources of one inference worker, and how many such workers fit on the nodes.

    If no live node suits `device_name`, this waits for an autoscaler to launch one.

    Raises:
        InputError: No node suits `device_name`.
    """
    for gpu_count in {"auto": (1, 0), "cuda": (1,), "cpu": (0,)}[device_name]:
        bundle = {"CPU": 1, "GPU": gpu_count}
        has_node = any(group.gpu_count >= gpu_count for group in list_node_groups())
        if not has_node and not (get_autoscaler_status()[0] and _request_bundles([bundle])):
            continue
        groups = list_node_groups()
        if not gpu_count:
            bundle["CPU"] = min([MAX_CPUS_PER_INFERENCE_WORKER, *(g.cpu_count for g in groups)])
        return bundle, max(count_rank_slots(groups, bundle["CPU"], gpu_count, memory_bytes=1), 1)
    raise InputError(
        f"No node of the cluster at RAY_ADDRESS can run a model on the device {device_name}: it "
        f"has {describe_node_groups(list_node_groups()) or 'only a head without CPUs'}. "
        "Set another device, or unset RAY_ADDRESS to use this machine."
    )


def _request_bundles(bundles: list[dict[str, Any]]) -> bool:
    """Return whether `bundles` became schedulable. Any scaling activity restarts the timeout."""
    print_message(f"Waiting for the autoscaler: {describe_bundles(bundles)}")
    placement_group = ray.util.placement_group(bundles)
    deadline = time.monotonic() + LAUNCH_TIMEOUT_SECONDS
    try:
        previous_groups = list_node_groups()
        while not placement_group.wait(POLL_INTERVAL_SECONDS):
            _, is_launching = get_autoscaler_status()
            node_groups = list_node_groups()
            if is_launching or node_groups != previous_groups:
                deadline = time.monotonic() + LAUNCH_TIMEOUT_SECONDS
            previous_groups = node_groups
            if time.monotonic() > deadline:
                print_message(
                    f"The autoscaler launched no matching node within {LAUNCH_TIMEOUT_SECONDS} s."
                )
                return False
        return True
    finally:
        ray.util.remove_placement_group(placement_group)
