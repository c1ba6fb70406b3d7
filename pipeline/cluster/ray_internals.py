"""Every use of Ray that has no public API. `test_ray_internals.py` fails if Ray changes one."""

import json
from pathlib import Path
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get

AUTOSCALER_STATUS_KEY = b"__autoscaling_status"
OUT_OF_MEMORY_PHRASE = "low on memory"


def reserve_cached_actor(tune_controller: Any, trial: Any) -> None:
    """Let Tune keep one more idle actor with the resources of `trial`.

    `tune_controller` is the object that Tune passes to a scheduler's hooks.
    """
    tune_controller._tune_controller._actor_cache.increase_max(trial.placement_group_factory)


def kill_trial_actor(trial: Any) -> None:
    """Kill the actor of the running Tune `trial`. Tune itself would wait for it to stop."""
    ray.kill(trial.temporary_state.ray_actor)


def read_trial_error(trial: Any) -> tuple[str, bool]:
    """Return the traceback of a failed Tune `trial`, and whether Ray's memory monitor killed it.

    Tune keeps only the text of an actor's error, so its type is not available.
    """
    traceback = Path(trial.error_file).read_text() if trial.error_file else ""
    return traceback, OUT_OF_MEMORY_PHRASE in traceback


def read_autoscaler_status() -> tuple[bool, bool] | None:
    """Return whether an autoscaler manages the nodes, and whether it is launching one.

    The result is None if version 1 of the autoscaler has not published a report.
    """
    if is_autoscaler_v2(fetch_from_server=True):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        nodes = [*status.active_nodes, *status.idle_nodes]
        is_managed = any(
            node.instance_id or _is_configured_type(node.ray_node_type_name) for node in nodes
        )
        return is_managed, bool(status.pending_launches or status.pending_nodes)
    report = json.loads(_internal_kv_get(AUTOSCALER_STATUS_KEY) or "{}").get("autoscaler_report")
    if not report:
        return None
    is_managed = any(map(_is_configured_type, report["active_nodes"]))
    return is_managed, bool(report["pending_nodes"] or any(report["pending_launches"].values()))


def _is_configured_type(node_type: str | None) -> bool:
    """Without an autoscaler, Ray generates a type for each node: `node_` and the node's id."""
    if not node_type:
        return False
    return not (node_type.startswith("node_") and len(node_type) > 50)
