"""Verification, before any training, that each node of a cluster can run a rank."""

from importlib.util import find_spec

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster.storage_check import StorageMarker
from pipeline.errors import InputError, MachineError, PipelineError

WORKER_START_TIMEOUT_SECONDS = 300  # Ray itself restarts a crashing worker process silently
WORKER_PACKAGES = ("torch", "torchvision", "torchmetrics", "pytorch_lightning", "timm", "numba")


def check_nodes(marker: StorageMarker) -> None:
    """Check that each live node with a CPU can start a worker, has the packages and reads `marker`.

    Nodes that join later check `marker` in their ranks.

    Raises:
        InputError: A node lacks a package, or cannot read `marker`.
        MachineError: A node cannot start a worker.
    """
    task = ray.remote(num_cpus=0)(_check_node)
    results = []
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            node_ip = node["NodeManagerAddress"]
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            result = task.options(scheduling_strategy=strategy).remote(marker, node_ip)
            results.append((node_ip, result))
    for node_ip, result in results:
        try:
            ray.get(result, timeout=WORKER_START_TIMEOUT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            raise MachineError(
                f"Node {node_ip} started no Ray worker within {WORKER_START_TIMEOUT_SECONDS} s. "
                "Check its Python environment, and raylet.err in its Ray log directory."
            ) from None
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, PipelineError):
                raise cause from None
            summary = str(cause).strip().rpartition("\n")[2]
            raise MachineError(f"Node {node_ip} cannot run a Ray worker: {summary}") from error


def _check_node(marker: StorageMarker, node_ip: str) -> None:
    if missing_packages := [name for name in WORKER_PACKAGES if not find_spec(name)]:
        raise InputError(
            f"Node {node_ip} lacks {', '.join(missing_packages)}. Install the dependencies in "
            "constraints.txt on every node."
        )
    marker.check_readable(node_ip)
