"""Scoring one model on a test set."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from capsnet.calibration import compute_calibration_error, compute_reliability_bins
from capsnet.checkpoint import DEFAULT_METRICS
from capsnet.labels import Predictions
from capsnet.objective import BatchResult, compute_metric_sums
from capsnet.serving.predictor import Predictor
from pipeline.config.schema import Data
from pipeline.console import print_notice_once
from pipeline.data.dataset import Dataset
from pipeline.data.labels import decode_labels
from pipeline.data.listing import open_sources
from pipeline.data.mirrors.store import create_name_restorer
from pipeline.data.records import Split
from pipeline.data.summary import describe_resizing
from pipeline.errors import InputError
from pipeline.evaluation.forward_pass import build_objective, predict_batch, run_model
from pipeline.evaluation.intervals import compute_accuracy_interval, compute_auc_interval
from pipeline.evaluation.model_data import load_own_dataset, load_unseen_dataset
from pipeline.evaluation.perturbations import Perturbation, describe_perturbations
from pipeline.evaluation.results import ClassScores, Evaluation, ScoredImage
from pipeline.inference.inputs import restore_typed_prefix
from pipeline.inference.model_loading import add_cpu_fallback


def evaluate_model(
    model: Predictor,
    data: Data | None = None,
    own_test_set: bool = False,
    typed_path: str | None = None,
    perturbations: Sequence[Perturbation] = (),
) -> Evaluation:
    """Score `model` on its own test set or, given `data`, on the images there that it has not seen.

    With `own_test_set`, `data` only gives the current location of the model's own test images.
    `typed_path` is `data.path` as the user typed it. The images are scored once more under each of
    `perturbations`.

    Raises:
        InputError: The images cannot be found, do not match the model, or were all seen by it.
    """
    if data and not own_test_set:
        dataset = load_unseen_dataset(model, data)
        if resizing := describe_resizing(dataset.snapshot, dataset.test):
            print_notice_once(f"{resizing}, the model's input size.")
    else:
        dataset = load_own_dataset(model, data)
        if not len(dataset.test):
            raise InputError(f"None of the model's test images is in {dataset.data.path}.")
    evaluation = evaluate_dataset(model, dataset)
    path_cells = _read_path_cells(dataset.data)
    location = dataset.data.path or ""
    images = []
    for image in evaluation.images:
        name = restore_typed_prefix(image.path, location, typed_path or location)
        images.append(replace(image, typed_path=path_cells.get(image.path, name)))
    metrics = dict(evaluation.metrics)
    perturbed_images = {}
    for perturbation in perturbations:
        perturbed = evaluate_dataset(model, dataset, perturbation)
        metrics |= perturbed.metrics
        perturbed_images[perturbation.name] = perturbed.images
    return replace(
        evaluation,
        metrics=metrics,
        images=images,
        perturbations=describe_perturbations(perturbations),
        perturbed_images=perturbed_images,
    )


def _read_path_cells(data: Data) -> dict[str, str]:
    """Return, for each file that a table of `data` lists, the first cell that names it."""
    path_cells: dict[str, str] = {}
    restore_names = create_name_restorer()
    for source in open_sources(data, strict=False).values() if data.path else ():
        for row in source.iter_inputs():
            if row.cells is None or isinstance(row.image, bytes | np.ndarray):
                break  # not a table of paths
            if isinstance(row.image, Path):
                path_cells.setdefault(restore_names(str(row.image)), row.name)
    return path_cells


@add_cpu_fallback
def predict_rows(
    model: Predictor, dataset: Dataset, rows: np.ndarray, perturbation: Perturbation | None = None
) -> tuple[Tensor, Tensor]:
    """Return the scores [N, model classes] and multi-hot labels [N, dataset classes] of `rows`."""
    step = partial(predict_batch, len(dataset.classes))
    outputs = run_model(model, dataset, rows, lambda _: step, "Scoring the images", perturbation)
    scores, labels = zip(*outputs, strict=True)
    return torch.cat(scores), torch.cat(labels)


@add_cpu_fallback
def evaluate_dataset(
    model: Predictor, dataset: Dataset, perturbation: Perturbation | None = None
) -> Evaluation:
    """Score `model` on the test split of `dataset`, whose labels index the model's classes.

    The metrics' prefix is `test` only for clean images, and otherwise the name of `perturbation`.
    """
    for note in dataset.notes:
        print_notice_once(f"{note}.")
    image_count = len(dataset.test)
    missing_count = dataset.count_missing_images(Split.TEST)
    if missing_count:
        print_notice_once(
            f"{missing_count:,} of the model's {missing_count + image_count:,} test images "
            f"are no longer in {dataset.data.path or dataset.data.name}; scoring the rest."
        )
        dataset = replace(dataset, stored_manifest=None)  # fingerprint only the remaining images

    settings = model.checkpoint["hyper_parameters"]
    objective = build_objective(model)
    result = _run_test_split(model, dataset, perturbation)
    is_multilabel = model.labels_per_image != 1
    metric_sums = compute_metric_sums(result, torch.ones(image_count, dtype=torch.bool))
    predictions = Predictions(result.scores, result.truth, result.guess, is_multilabel)
    metrics = metric_sums.compute_metrics(is_multilabel) | objective.compute_metrics(predictions)

    snapshot = dataset.snapshot
    groups = snapshot.unit_ids[dataset.test] if snapshot.has_groups else np.arange(image_count)
    is_correct = (result.truth == result.guess).all(1).numpy()
    metrics["accuracy_low"], metrics["accuracy_high"] = compute_accuracy_interval(
        is_correct, groups
    )
    if "auc" in metrics:
        metrics["auc_low"], metrics["auc_high"] = compute_auc_interval(
            predictions, metrics["auc"], groups
        )

    class_scores = {
        name: _compute_class_scores(image_count, *counts)
        for name, counts in zip(model.classes, metric_sums.class_counts.T.tolist(), strict=True)
    }
    positive_class = None if model.positive_index is None else model.classes[model.positive_index]
    metrics |= _compute_sensitivity_and_specificity(class_scores, positive_class)
    if model.positive_index is not None:
        is_positive = result.truth[:, model.positive_index].numpy()
        for name, mask in ("sensitivity", is_positive), ("specificity", ~is_positive):
            if mask.any():
                interval = compute_accuracy_interval(is_correct[mask], groups[mask])
                metrics[f"{name}_low"], metrics[f"{name}_high"] = interval
    if model.threshold is not None:
        metrics["threshold"] = model.threshold

    probabilities = [None] * image_count
    if model.calibration:
        calibrated = model.calibration.compute_probabilities(result.scores)
        bins = compute_reliability_bins(calibrated, predictions, model.positive_index)
        metrics["calibration_error"] = compute_calibration_error(bins)
        probabilities = calibrated.tolist()
    metrics |= {"images": image_count, "left_out": dataset.excluded_count, "missing": missing_count}

    paths = [snapshot.ids[row] for row in dataset.test]
    true_labels, predicted_labels = (
        decode_labels((mask if is_multilabel else mask.byte().argmax(1)).numpy(), model.classes)
        for mask in (result.truth, result.guess)
    )
    scores = result.scores.tolist()
    prefix = perturbation.name if perturbation else "test"
    return Evaluation(
        {f"{prefix}/{name}": value for name, value in metrics.items()},
        class_scores,
        list(map(ScoredImage, paths, true_labels, predicted_labels, scores, probabilities)),
        positive_class,
        dataset.fingerprints["test"],
        [name for name in settings["metrics"] if name not in DEFAULT_METRICS],
        model.decision_rule,
        model.net.image_shape,
    )


def _run_test_split(
    model: Predictor, dataset: Dataset, perturbation: Perturbation | None
) -> BatchResult:
    """Return the outputs for all test images, on the CPU, labeled by the model's decision rule."""
    outputs = run_model(
        model, dataset, dataset.test, build_objective, "Scoring the test set", perturbation
    )
    losses, batch_scores, targets, _ = zip(*outputs, strict=True)
    scores = torch.cat(batch_scores)
    return BatchResult(
        torch.cat(losses, 1), scores, torch.cat(targets), model.decide_labels(scores)
    )


def _compute_class_scores(
    image_count: int, positive_count: int, predicted_count: int, true_positive_count: int
) -> ClassScores:
    negative_count = image_count - positive_count
    true_negative_count = negative_count - predicted_count + true_positive_count
    return ClassScores(
        images=positive_count,
        recall=_divide_or_none(true_positive_count, positive_count),
        precision=_divide_or_none(true_positive_count, predicted_count),
        specificity=_divide_or_none(true_negative_count, negative_count),
    )


def _compute_sensitivity_and_specificity(
    class_scores: dict[str, ClassScores], positive_class: str | None
) -> dict[str, float]:
    """Return the values of `positive_class`, or else the means over the classes that occur."""
    if positive_class:
        selected = [class_scores[positive_class]]
    else:
        selected = [scores for scores in class_scores.values() if scores.images]
    defined_values = {
        "sensitivity": [scores.recall for scores in selected if scores.recall is not None],
        "specificity": [
            scores.specificity for scores in selected if scores.specificity is not None
        ],
    }
    return {name: fmean(values) for name, values in defined_values.items() if values}


def _divide_or_none(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
