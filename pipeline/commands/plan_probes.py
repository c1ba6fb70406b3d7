"""Select the trial configs that `--dry-run` times, and time them where the trials would train."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.cluster import session
from pipeline.cluster.resources import (
    NodeGroup,
    TrialResources,
    compute_trial_resources,
    describe_bundles,
)
from pipeline.commands.child_process import open_child_process
from pipeline.commands.plan import Plan
from pipeline.config.effects import count_cached_views, get_effective_settings
from pipeline.config.schema import Config
from pipeline.data.dataset import Dataset
from pipeline.environment import silence_libraries
from pipeline.errors import PipelineError
from pipeline.process import disable_malloc_trimming

if TYPE_CHECKING:
    from capsnet.sizes import NetworkSize
    from pipeline.training.timing import Probe, Timing

MAX_OPTIONAL_PROBES = 7
# A probe's epoch has at least MIN_STEP_COUNT steps, and more while its forward passes fit these
# limits. A GPU needs more steps, since it captures a graph in the first ones.
MIN_STEP_COUNT = 2
MAX_STEP_COUNTS = {"cpu": 8, "cuda": 32}
MAX_EPOCH_FLOPS = {"cpu": 1e11, "cuda": 1e13}
MAX_SAMPLE_BYTES = 2**28
SCHEDULING_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 120
# These settings change the number of epochs or images, or nothing, but not the cost of an image.
COST_INDEPENDENT_KEYS = ("seed", "train.epochs", "train.patience", "data.limit")


@dataclass(frozen=True)
class Candidate:
    """A distinct config at the boundary of the search space."""

    config: Config
    dataset: Dataset
    size: "NetworkSize"
    resources: TrialResources

    @cached_property
    def train_count(self) -> int:
        return len(self.dataset.get_training_rows(self.config))

    @property
    def batch_size(self) -> int:
        """The batch size of one worker."""
        train = self.config.train
        return math.ceil(min(train.batch_size, self.train_count) / train.workers)

    @cached_property
    def cost_key(self) -> str:
        """Equal for configs with the same cost per image. A float matters only if it is zero."""
        settings = {
            key: bool(value) if isinstance(value, float) else value
            for key, value in get_effective_settings(self.config).items()
            if key not in COST_INDEPENDENT_KEYS
        }
        return json.dumps([settings, self.batch_size], sort_keys=True)

    @cached_property
    def feature_key(self) -> str:
        """Equal for configs whose cached features have one cost and shape; "" without features."""
        if not count_cached_views(self.config):
            return ""
        settings = [self.config.model[key] for key in ("backbone", "pool", "feature_depths")]
        return json.dumps([*settings, self.dataset.snapshot.cache_key])


def list_candidates(plan: Plan, node_groups: Sequence[NodeGroup]) -> list[Candidate]:
    """Return a candidate for each boundary config of `plan` that trains a different model."""
    candidates = {}
    for config, size in zip(plan.boundary_configs, plan.sizes, strict=True):
        resources = compute_trial_resources(config, node_groups, plan.peak_memory_bytes)
        point_key = json.dumps(get_effective_settings(config), sort_keys=True)
        candidates[point_key] = Candidate(config, plan.get_dataset(config), size, resources)
    return list(candidates.values())


def time_candidates(candidates: Sequence[Candidate]) -> list[tuple[Candidate, "Timing"]]:
    """Time the candidate with the median FLOPs for each `feature_key`, and others as time allows.

    Raises:
        PipelineError: The cluster has no free worker, or the worker did not finish in time.
        Exception: Any error of the training code.
    """
    remaining = sorted(
        {candidate.cost_key: candidate for candidate in candidates}.values(),
        key=lambda candidate: candidate.size.flops,
    )
    required = []
    for feature_key in dict.fromkeys(candidate.feature_key for candidate in remaining):
        group = [candidate for candidate in remaining if candidate.feature_key == feature_key]
        required.append(group[len(group) // 2])
    required_keys = {candidate.cost_key for candidate in required}
    remaining = [candidate for candidate in remaining if candidate.cost_key not in required_keys]
    optional = remaining[:: -math.ceil(len(remaining) / MAX_OPTIONAL_PROBES) or -1]
    probes = [_build_probe(candidate, is_optional=False) for candidate in required]
    probes += [_build_probe(candidate, is_optional=True) for candidate in optional]
    timings = _dispatch_probes(probes, required[0].resources)
    pairs = zip([*required, *optional], timings, strict=True)
    return [(candidate, timing) for candidate, timing in pairs if timing]


def _build_probe(candidate: Candidate, is_optional: bool) -> "Probe":
    from pipeline.training.timing import TIMED_EPOCH, Probe

    config, dataset = candidate.config, candidate.dataset
    device_type = "cuda" if candidate.resources.gpus_per_worker else "cpu"
    max_image_count = MAX_SAMPLE_BYTES // math.prod(dataset.image_shape)
    if not candidate.feature_key:  # otherwise the FLOPs are mostly those of the unused backbone
        max_by_flops = int(MAX_EPOCH_FLOPS[device_type] / max(candidate.size.flops, 1))
        max_image_count = min(max_image_count, max_by_flops)
    # BatchNorm needs two images.
    batch_size = min(candidate.batch_size, max(max_image_count // MIN_STEP_COUNT, 2))
    step_count = min(max_image_count // batch_size, MAX_STEP_COUNTS[device_type])
    image_count = batch_size * max(step_count, MIN_STEP_COUNT)
    train_rows = dataset.get_training_rows(config)[:image_count]
    sample = _select_rows(dataset, train_rows, dataset.val[: max(image_count // 2, 2)])
    train_changes = {
        "batch_size": batch_size,
        "epochs": TIMED_EPOCH + 1,  # the last epoch would store no optimizer state
        "workers": 1,
        "init_from": None,
        "refit_epoch": None,
        "sensitivity": None,  # the sample may lack the positive class
    }
    config = config.model_copy(update={"train": config.train.model_copy(update=train_changes)})
    return Probe(config, sample, candidate.resources.cpus_per_worker, is_optional)


def _select_rows(dataset: Dataset, train_rows: np.ndarray, val_rows: np.ndarray) -> Dataset:
    """Return a dataset of only these rows, which is small enough to send to another process."""
    rows = np.concatenate([train_rows, val_rows])
    snapshot = dataset.snapshot
    arrays: dict[str, Any] = {
        field.name: np.array(value[rows])
        for field in fields(snapshot)
        if isinstance(value := getattr(snapshot, field.name), np.ndarray)
    }
    snapshot = replace(snapshot, ids=[snapshot.ids[row] for row in rows], **arrays)
    train, val, test = np.split(np.arange(len(rows)), [len(train_rows), len(rows)])
    return Dataset(snapshot, dataset.data, train, val, test)


def _dispatch_probes(probes: Sequence["Probe"], resources: TrialResources) -> list["Timing | None"]:
    from pipeline.training.timing import run_probes

    device_name = probes[0].config.train.device
    if device_name == "auto":
        device_name = "cuda" if resources.gpus_per_worker else "cpu"
    if session.get_cluster_address():
        with session.connect_to_ray():
            return _run_on_worker(probes, device_name, resources)
    if device_name == "cpu":
        return run_probes(probes, device_name)
    with open_child_process() as call_in_child:
        return list(call_in_child(run_probes, probes, device_name))


def _run_on_worker(
    probes: Sequence["Probe"], device_name: str, resources: TrialResources
) -> list["Timing | None"]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    def run_in_task(probes: Sequence["Probe"]) -> list["Timing | None"]:
        from pipeline.training.timing import run_probes

        silence_libraries()
        disable_malloc_trimming()
        return run_probes(probes, device_name)

    bundle = {"CPU": resources.cpus_per_worker, "GPU": resources.gpus_per_worker}
    # A pending request would make an autoscaler start a node.
    free_resources = ray.available_resources()
    busy_error = PipelineError(f"no worker has {describe_bundles([bundle])} free")
    if any(free_resources.get(name, 0) < amount for name, amount in bundle.items()):
        raise busy_error
    group = ray.util.placement_group([bundle])
    try:
        if not group.wait(SCHEDULING_TIMEOUT_SECONDS):
            raise busy_error
        task = ray.remote(max_calls=1, max_retries=0)(run_in_task).options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle["GPU"],
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
        )
        return list(ray.get(task.remote(probes), timeout=WORKER_TIMEOUT_SECONDS))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    finally:
        ray.util.remove_placement_group(group)
