"""Running a model over a dataset's rows: in this process, or on the workers of a cluster."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnet.capsules import to_multi_hot
from capsnet.network import CapsNet
from capsnet.objective import Batch, Objective
from capsnet.serving.predictor import Predictor
from pipeline.cluster.scoring_device import get_scoring_device
from pipeline.cluster.session import get_cluster_address
from pipeline.console import track_progress
from pipeline.data.batches import Batches, DeviceData
from pipeline.data.dataset import Dataset
from pipeline.data.labels import match_class_names
from pipeline.evaluation.attacks import attack_images
from pipeline.evaluation.corruptions import corrupt_images
from pipeline.evaluation.perturbations import Corruption, Perturbation
from pipeline.inference.model_loading import load_worker_predictor
from pipeline.training.features import build_head, load_scoring_inputs

BATCHES_PER_TASK = 4

Step = Callable[[CapsNet, Batch], Iterable[Tensor]]
StepBuilder = Callable[[Predictor], Step]
Outputs = list[list[Tensor]]  # for each batch, the step's tensors on the CPU


def build_objective(model: Predictor) -> Objective:
    """Return the losses and metrics that `model` was trained with. The result is a `Step`."""
    settings = model.checkpoint["hyper_parameters"]
    return Objective(
        settings["model"], settings["loss"], settings["metrics"], model.labels_per_image
    )


def predict_batch(class_count: int, net: CapsNet, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the scores of `batch`, and its labels as multi-hot [B, class_count]."""
    return net(batch.images).lengths, to_multi_hot(batch.labels, class_count)


def run_model(
    model: Predictor,
    dataset: Dataset,
    rows: np.ndarray,
    build_step: StepBuilder,
    title: str,
    perturbation: Perturbation | None = None,
) -> Outputs:
    """Apply `build_step(model)` to the network and each batch of `rows`, in order.

    `build_step` must be picklable, and `title` labels the progress bar. `perturbation` changes each
    batch's images first. Without one, a backbone's cached features replace them where possible.
    """
    map_batches = None
    if get_cluster_address():
        from pipeline.cluster import batch_inference

        device_name = get_scoring_device(model.checkpoint)
        map_batches = partial(batch_inference.map_batches, device_name)
    if perturbation:
        inputs = DeviceData(dataset, model.device)
        build_step = partial(_build_perturbed_step, build_step, perturbation, dataset.classes)
        title += f" under {perturbation.name}"
    else:
        inputs = load_scoring_inputs(model.net, dataset, rows, model.device, map_batches)
    feature_shape = None if inputs.has_pixels else inputs.shape
    batches = Batches(inputs, rows, model.batch_size)
    if map_batches is None:
        net = _get_network(model, feature_shape, model.device)
        return _apply_step(build_step(model), net, track_progress(batches, title, len(batches)))

    tasks = torch.arange(len(rows)).split(BATCHES_PER_TASK * model.batch_size)

    def read_batches(task_index: int) -> list[Batch]:
        batch_indices = tasks[task_index].split(model.batch_size)
        return [_move_batch(batches.get_examples(indices), "cpu") for indices in batch_indices]

    load_model = partial(_load_worker_model, model.checkpoint, feature_shape, build_step)
    results = map_batches(load_model, read_batches, len(tasks))
    outputs_by_task = dict(track_progress(results, title, len(tasks)))
    return [output for index in range(len(tasks)) for output in outputs_by_task[index]]


def _build_perturbed_step(
    build_step: StepBuilder,
    perturbation: Perturbation,
    dataset_classes: Sequence[str],
    model: Predictor,
) -> Step:
    """Return the step of `build_step`, preceded by `perturbation`."""
    step = build_step(model)
    model_classes = match_class_names(model.classes, dataset_classes).values()
    # [dataset classes, model classes]: compared models may have other classes than the dataset.
    class_map = torch.tensor([[a == b for b in model_classes] for a in dataset_classes]).float()

    def run_step(net: CapsNet, batch: Batch) -> Iterable[Tensor]:
        if isinstance(perturbation, Corruption):
            images = corrupt_images(batch.images, perturbation)
        else:
            labels = to_multi_hot(batch.labels, len(dataset_classes)).float()
            truth = (labels @ class_map.to(labels.device)).bool()
            images = attack_images(model, batch.images, truth, perturbation)
        return step(net, batch._replace(images=images))

    return run_step


def _load_worker_model(
    checkpoint: Mapping[str, Any],
    feature_shape: Sequence[int] | None,
    build_step: StepBuilder,
    device_name: str,
    warn: Callable[[str], object],
) -> Callable[[list[Batch]], Outputs]:
    model = load_worker_predictor(checkpoint, device_name, warn)
    step = build_step(model)
    get_network = cache(partial(_get_network, model, feature_shape))

    def run_batches(batches: list[Batch]) -> Outputs:
        device_batches = (_move_batch(batch, model.device) for batch in batches)
        return _apply_step(step, get_network(model.device), device_batches)

    return lambda batches: model.call_with_cpu_fallback(partial(run_batches, batches))


def _get_network(
    model: Predictor, feature_shape: Sequence[int] | None, device: torch.device
) -> CapsNet:
    return build_head(model.net, feature_shape).to(device) if feature_shape else model.net


@torch.no_grad()  # an attack could not differentiate through tensors from inference mode
def _apply_step(step: Step, net: CapsNet, batches: Iterable[Batch]) -> Outputs:
    return [[tensor.cpu() for tensor in step(net, batch)] for batch in batches]


def _move_batch(batch: Batch, device: torch.device | str) -> Batch:
    return Batch._make(tensor if tensor is None else tensor.to(device) for tensor in batch)
