"""A sweep's plan: what can be resolved and validated before anything is trained or recorded."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.cluster.resources import (
    NodeGroup,
    TrialResources,
    compute_trial_resources,
    describe_node_groups,
)
from pipeline.commands import plan_checks, pretrained
from pipeline.config.effects import is_pretrained
from pipeline.config.resolve import (
    iter_boundary_configs,
    needs_fold_count,
    resolve_config,
    resolve_fold_count,
)
from pipeline.config.schema import Config, Data
from pipeline.data import summary
from pipeline.data.dataset import Dataset
from pipeline.data.load import load_dataset, load_snapshot
from pipeline.data.manifest import Manifest
from pipeline.data.splits import count_max_folds
from pipeline.errors import InputError

if TYPE_CHECKING:
    from capsnet.sizes import NetworkSize

DatasetLoader = Callable[[Sequence[Data]], dict[Data, Dataset]]

ACTIVATION_FACTOR = 1.5  # the backward pass adds gradients of the saved activations
MAX_UNWEIGHTED_RATIO = 10  # of the largest class to the smallest, with a pretrained backbone


@dataclass(frozen=True)
class Plan:
    """A validated sweep or run, with the inputs that its trials need.

    Attributes:
        config: The settings, with the defaults that depend on the data and the backbone.
        boundary_configs: The trial configs at the boundaries of the search space.
        datasets: The dataset for each fold and preprocessing.
        weights: The pretrained backbones, once `with_weights` has loaded them.
    """

    config: Config
    boundary_configs: list[Config]
    datasets: dict[Data, Dataset]
    weights: pretrained.BackboneWeights = field(default_factory=dict)

    def with_weights(self, load_weights: Callable[[Config, Dataset], dict[str, Any]]) -> "Plan":
        """Return a copy with `weights`. Calls `load_weights` once per backbone and image shape."""
        configs_by_file_name = {
            pretrained.get_weights_file_name(config, self.get_dataset(config)): config
            for config in filter(is_pretrained, self.boundary_configs)
        }
        weights = {
            file_name: load_weights(config, self.get_dataset(config))
            for file_name, config in configs_by_file_name.items()
        }
        return replace(self, weights=weights)

    @cached_property
    def sizes(self) -> list["NetworkSize"]:
        """The model size of each boundary config. This builds the networks, so it imports torch."""
        sizes_by_key: dict[str, NetworkSize] = {}
        sizes = []
        for config in self.boundary_configs:
            dataset = self.get_dataset(config)
            key = json.dumps([config.model, dataset.image_shape])
            if key not in sizes_by_key:
                sizes_by_key[key] = plan_checks.measure_model(config, dataset, self.weights)
            sizes.append(sizes_by_key[key])
        return sizes

    @property
    def cache_keys(self) -> tuple[str, ...]:
        """The keys of the cached snapshots and features that the trials read."""
        keys = set()
        for dataset in self.datasets.values():
            keys.add(dataset.snapshot.cache_key)
            keys.update(backbone.cache_key for backbone in dataset.pretrained.values())
        return tuple(sorted(keys))

    @cached_property
    def peak_memory_bytes(self) -> float:
        """The estimated memory of one worker of the largest trial."""
        return max(map(self._estimate_memory_bytes, self.boundary_configs, self.sizes))

    def get_dataset(self, config: Config) -> Dataset:
        """Return the dataset of `config`; that of the first fold if there are several."""
        return self.datasets[_list_fold_sources(config)[0]]

    def compute_resources(self, node_groups: Sequence[NodeGroup]) -> TrialResources:
        """Return the resources of the boundary config with the highest concurrency.

        Raises:
            InputError: A trial can never be scheduled on `node_groups`.
        """
        candidates = [
            compute_trial_resources(config, node_groups, self.peak_memory_bytes)
            for config in self.boundary_configs
        ]
        resources = max(candidates, key=lambda candidate: candidate.concurrency)
        if self.config.train.device == "cuda" and not resources.gpus_per_worker:
            raise InputError(
                f"train.device=cuda needs a GPU, but found {describe_node_groups(node_groups)}."
            )
        return resources

    def _estimate_memory_bytes(self, config: Config, size: "NetworkSize") -> float:
        """Estimate the memory of one worker's model, optimizer and batch."""
        train_count = len(self.get_dataset(config).train[: config.data.limit])
        batch_size = min(config.train.batch_size, train_count)
        activation_bytes = math.ceil(batch_size / config.train.workers) * size.activation_bytes
        parameter_bytes = size.parameter_count * plan_checks.BYTES_PER_PARAMETER
        return parameter_bytes + activation_bytes * ACTIVATION_FACTOR


def make_plan(config: Config, load_datasets: DatasetLoader) -> Plan:
    """Load the datasets of `config` with `load_datasets`, and validate the settings against them.

    Raises:
        InputError: The data cannot be loaded, or a setting is incompatible with it.
    """
    config = resolve_config(config, backbone_size=pretrained.get_backbone_size(config))
    if needs_fold_count(config):
        (dataset,) = load_datasets([next(iter_boundary_configs(config)).data.source]).values()
        config = resolve_fold_count(config, len(dataset.val), count_max_folds(dataset))
    sources = [
        source
        for boundary in iter_boundary_configs(config)
        for source in _list_fold_sources(boundary)
    ]
    datasets = load_datasets(list(dict.fromkeys(sources)))
    first_dataset = next(iter(datasets.values()))
    plan_checks.check_sweep_metric(config.sweep.metric, first_dataset)
    # Built-in datasets count as balanced, so that their scores compare with published ones.
    max_ratio = MAX_UNWEIGHTED_RATIO if is_pretrained(config) else summary.MAX_BALANCED_RATIO
    is_imbalanced = not first_dataset.snapshot.is_fixed and bool(
        summary.describe_imbalance(first_dataset, max_ratio)
    )
    config = resolve_config(config, is_imbalanced=is_imbalanced)
    plan = Plan(config, list(iter_boundary_configs(config)), datasets)
    for boundary_config in plan.boundary_configs:
        for source in _list_fold_sources(boundary_config):
            plan_checks.check_threshold_settings(boundary_config.train, datasets[source])
    return plan


def load_new_datasets(history: Sequence[Manifest], sources: Sequence[Data]) -> dict[Data, Dataset]:
    """Load and split each of `sources`. Folds share one snapshot.

    `history` holds the manifests of the `train.init_from` model and its ancestors.
    """
    unsplit_sources = {source.without_splits for source in sources}
    snapshots = {source: load_snapshot(source) for source in unsplit_sources}
    return {
        source: load_dataset(source, history, snapshots[source.without_splits])
        for source in sources
    }


def _list_fold_sources(config: Config) -> list[Data]:
    source = config.data.source
    fold_count = config.sweep.folds
    if fold_count == 1:
        return [source]
    folds = [f"{index + 1}/{fold_count}" for index in range(fold_count)]
    return [source.model_copy(update={"fold": fold}) for fold in folds]
