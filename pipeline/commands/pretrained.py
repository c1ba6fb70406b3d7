"""Download backbones and cache their features in the driver, once for all trials."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.cluster.session import connect_to_ray, get_cluster_address
from pipeline.commands.child_process import open_child_process
from pipeline.commands.placement import get_driver_device
from pipeline.config.effects import count_cached_views, is_pretrained
from pipeline.config.resolve import iter_boundary_configs
from pipeline.config.schema import Config, Data
from pipeline.data.dataset import Dataset, PreparedBackbone
from pipeline.errors import InputError
from pipeline.journal.store import Journal
from pipeline.tracking import lookup
from pipeline.training.storage import BACKBONE_PREFIX, TrialFiles

# Each backbone's `architecture` and `state`, by the name of its stored file.
BackboneWeights = dict[str, dict[str, Any]]


def get_backbone_size(config: Config) -> tuple[int, int] | None:
    """Return the input size for the backbones of `config`: `data.image_size`, or the smallest's.

    Returns None if `config` has no backbone, or takes its preprocessing from `train.init_from`.
    """
    backbone_names = {
        boundary.model["backbone"]
        for boundary in iter_boundary_configs(config)
        if is_pretrained(boundary)
    }
    if not backbone_names or config.train.init_from:
        return None
    if config.data.image_size:
        return config.data.image_size
    from capsnet.backbones import get_input_size

    with _convert_backbone_errors():
        return min(map(get_input_size, backbone_names))


def get_weights_file_name(config: Config, dataset: Dataset) -> str:
    """Return the stored file's name for the backbone of `config` at the shape of `dataset`."""
    key = json.dumps([config.model["backbone"], dataset.image_shape]).encode()
    return f"{BACKBONE_PREFIX}{hashlib.sha256(key).hexdigest()[:16]}.pt"


def fetch_weights(
    config: Config, dataset: Dataset, parent_checkpoint: bytes | memoryview | None
) -> dict[str, Any]:
    """Return the `architecture` and `state` of the backbone of `config`.

    They come from `parent_checkpoint` if it is given, and otherwise from the hub or the directory
    that `model.backbone` names.

    Raises:
        InputError: The backbone cannot be found or loaded.
    """
    from capsnet import backbones
    from capsnet.checkpoint import BACKBONE_KEY_PREFIX, deserialize_checkpoint

    if parent_checkpoint:
        checkpoint = deserialize_checkpoint(parent_checkpoint)
        architecture = checkpoint["hyper_parameters"]["model"]["architecture"]
        state = {
            key.removeprefix(BACKBONE_KEY_PREFIX): tensor
            for key, tensor in checkpoint["state_dict"].items()
            if key.startswith(BACKBONE_KEY_PREFIX)
        }
    else:
        with _convert_backbone_errors():
            architecture = backbones.describe_architecture(
                config.model["backbone"], dataset.image_shape
            )
            state = backbones.fetch_backbone_weights(config.model["backbone"], architecture)
    return {"architecture": architecture, "state": state}


def load_stored_weights(journal: Journal, config: Config, dataset: Dataset) -> dict[str, Any]:
    """Return what `fetch_weights` returned when `journal` began, even if its source has changed."""
    from capsnet.checkpoint import deserialize_checkpoint

    return deserialize_checkpoint(
        lookup.read_shared_file(journal, get_weights_file_name(config, dataset))
    )


def store_weights(weights: BackboneWeights, files: TrialFiles) -> None:
    """Write each backbone in `weights` to the sweep's shared `files`."""
    if not weights:
        return  # without importing torch
    from capsnet.checkpoint import serialize_checkpoint

    for file_name, backbone in weights.items():
        files.write(file_name, serialize_checkpoint(backbone))


def prepare_features(
    datasets: Mapping[Data, Dataset], configs: Sequence[Config], weights: BackboneWeights
) -> dict[Data, Dataset]:
    """Return copies of `datasets` with the backbones and cached features that `configs` use.

    Folds share their features, and poolings share one forward pass. A cluster's workers compute
    them, or on a GPU a child process.
    """
    if not weights:
        return dict(datasets)
    with open_child_process() as call_in_child:
        return _compute_features(datasets, configs, weights, call_in_child)


def _compute_features(
    datasets: Mapping[Data, Dataset],
    configs: Sequence[Config],
    weights: BackboneWeights,
    call_in_child: Callable[..., Any],
) -> dict[Data, Dataset]:
    import torch

    from capsnet.stems.pretrained import Pooling
    from pipeline.training import features

    backbones_by_source: dict[Data, dict[str, PreparedBackbone]] = {
        source.without_splits: {} for source in datasets
    }
    extractors: dict[tuple[Data, str], features.FeatureExtractor] = {}
    for config in filter(is_pretrained, configs):
        unsplit_source = config.data.without_splits
        feature_key = features.get_feature_key(config)
        if feature_key in backbones_by_source[unsplit_source]:
            continue
        folds = [
            dataset
            for source, dataset in datasets.items()
            if source.without_splits == unsplit_source
        ]
        file_name = get_weights_file_name(config, folds[0])
        architecture = weights[file_name]["architecture"]
        if (unsplit_source, file_name) not in extractors:
            rows = _collect_used_rows(folds, configs)
            poolings = {
                Pooling(other.model["pool"], other.model["feature_depths"])
                for other in filter(count_cached_views, configs)
            }
            extractors[unsplit_source, file_name] = features.FeatureExtractor(
                architecture,
                weights[file_name]["state"],
                folds[0],
                rows,
                torch.device("cpu"),
                poolings=poolings,
            )
        extractor = extractors[unsplit_source, file_name]
        precision: str = config.train.precision
        device_name = get_driver_device(config.train)
        if count_cached_views(config) and get_cluster_address():
            from pipeline.cluster import batch_inference, nodes

            with connect_to_ray():  # the runner has already asked the autoscaler for GPUs
                has_gpus = any(group.gpu_count for group in nodes.list_node_groups())
            device_name = config.train.device if has_gpus and device_name != "cpu" else "cpu"
            extractor.map_batches = partial(batch_inference.map_batches, device_name)
            if precision == "auto":  # it is part of the cache key
                precision = batch_inference.call_on_worker(
                    device_name, features.get_native_precision
                )
        elif device_name != "cpu" and count_cached_views(config) and torch.cuda.device_count():
            precision = extractor.fill_cache_in_child(call_in_child, config, device_name)
        views = [extractor.get_features(view, precision) for view in features.list_views(config)]
        backbones_by_source[unsplit_source][feature_key] = PreparedBackbone(
            architecture, file_name, tuple(views), extractor.cache_key
        )
    return {
        source: replace(dataset, pretrained=backbones_by_source[source.without_splits])
        for source, dataset in datasets.items()
    }


def _collect_used_rows(folds: Sequence[Dataset], configs: Sequence[Config]) -> np.ndarray:
    """Return the snapshot rows that any of `configs` trains or validates on in any of `folds`."""
    limits = [config.data.limit for config in configs]
    max_limit = None if None in limits else max(limit or 0 for limit in limits)
    row_arrays = [rows for fold in folds for rows in (fold.train[:max_limit], fold.val)]
    return np.unique(np.concatenate(row_arrays))


@contextmanager
def _convert_backbone_errors() -> Iterator[None]:
    from capsnet.backbones import BackboneError

    try:
        yield
    except BackboneError as error:
        raise InputError(str(error)) from None
