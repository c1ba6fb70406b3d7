"""What `ray_internals` assumes about Ray, checked without starting it.

The tests of PBT, of a frozen rank and of the autoscaler run the same functions on a live cluster.
"""

from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import ray
from ray._private import ray_constants, services
from ray.autoscaler._private.autoscaler import AutoscalerSummary
from ray.autoscaler.v2.schema import ClusterStatus, NodeInfo
from ray.tune.execution.tune_controller import TrialRunnerWrapper, TuneController
from ray.tune.experiment import Trial
from ray.tune.utils.object_cache import _ObjectCache

from pipeline.cluster import ray_internals


def get_field_names(data_class):
    return {field.name for field in fields(data_class)}


def test_reserved_actors_stay_in_the_actor_cache():
    assert {"_actor_cache", "_ObjectCache"} <= set(TuneController.__init__.__code__.co_names)
    cache = _ObjectCache()
    controller = TrialRunnerWrapper(SimpleNamespace(_actor_cache=cache), trial_executor=None)
    trial = SimpleNamespace(placement_group_factory="resources")
    for actor in "first", "second":
        ray_internals.reserve_cached_actor(controller, trial)
        assert cache.cache_object("resources", actor)
    assert not list(cache.flush_cached_objects())


def test_trial_exposes_its_actor_and_error_file(monkeypatch):
    killed_actors = []
    monkeypatch.setattr(ray, "kill", killed_actors.append)
    trial = Trial("trainable", stub=True)
    assert "ray_actor" in Trial.set_ray_actor.__code__.co_names
    assert trial.temporary_state.ray_actor is None
    trial.temporary_state.ray_actor = "actor"
    ray_internals.kill_trial_actor(trial)
    assert killed_actors == ["actor"]
    assert isinstance(Trial.error_file, property)


def test_raylet_contains_the_out_of_memory_phrase():
    raylet = Path(services.RAYLET_EXECUTABLE).read_bytes()
    assert raylet.count(ray_internals.OUT_OF_MEMORY_PHRASE.encode())


def test_autoscaler_status_has_the_expected_fields():
    assert ray_constants.DEBUG_AUTOSCALING_STATUS.encode() == ray_internals.AUTOSCALER_STATUS_KEY
    common_names = {"active_nodes", "pending_nodes", "pending_launches"}
    assert common_names <= get_field_names(AutoscalerSummary)
    assert common_names | {"idle_nodes"} <= get_field_names(ClusterStatus)
    assert {"instance_id", "ray_node_type_name"} <= get_field_names(NodeInfo)
