"""Scoring several models on the same images, which none of them was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from capsnet.label_metrics import compute_label_metrics
from capsnet.labels import Predictions
from capsnet.metrics.auc import compute_auc
from capsnet.metrics.f1 import compute_f1
from capsnet.serving.predictor import Predictor
from pipeline.data.dataset import Dataset
from pipeline.data.exclusion import SEEN_SPLITS, TRAINED_SPLITS, find_seen_images
from pipeline.data.labels import match_class_names
from pipeline.data.load import load_readable_images
from pipeline.data.records import Split
from pipeline.data.splits import group_by_stratum
from pipeline.errors import InputError
from pipeline.evaluation.model_data import get_manifests
from pipeline.evaluation.model_inputs import get_preprocessing
from pipeline.evaluation.perturbations import Perturbation
from pipeline.evaluation.scoring import predict_rows

BOOTSTRAP_COUNT = 2000


class PairedPredictions(NamedTuple):
    """The predictions of several models for the same N images."""

    predictions: list[Predictions]  # one per model, over the union of all classes
    unit_ids: np.ndarray  # [N], equal for images that are not independent


def select_unseen_rows(models: Sequence[Predictor], dataset: Dataset, split: Split) -> np.ndarray:
    """Return the rows of `split` that no model trained on or, for the test split, validated on."""
    rows = dataset.val if split == Split.VAL else dataset.test
    seen_splits = TRAINED_SPLITS if split == Split.VAL else SEEN_SPLITS
    for model in models:
        decoded, decoded_rows = _decode_rows(model, dataset, rows)
        manifests = get_manifests(model, dataset.data)
        is_seen = find_seen_images(decoded.snapshot, manifests, seen_splits)[1]
        rows = rows[~is_seen[decoded_rows]]
    return rows


def predict_paired(
    models: Sequence[Predictor],
    dataset: Dataset,
    rows: np.ndarray,
    perturbation: Perturbation | None = None,
) -> PairedPredictions:
    """Run each of `models` on `rows` of `dataset`, with the model's own preprocessing.

    A model gives the score 0 to a class that it lacks, and never predicts it.

    Raises:
        InputError: A model's preprocessing cannot decode one of the images.
    """
    classes_by_model = [
        list(match_class_names(model.classes, dataset.classes).values()) for model in models
    ]
    all_classes = list(dict.fromkeys(chain(dataset.classes, *classes_by_model)))
    is_multilabel = dataset.labels_per_image != 1
    predictions = []
    for model, model_classes in zip(models, classes_by_model, strict=True):
        scores, targets = predict_rows(model, *_decode_rows(model, dataset, rows), perturbation)
        to_union = torch.eye(len(all_classes))[[all_classes.index(name) for name in model_classes]]
        is_predicted = (model.decide_labels(scores).float() @ to_union).bool()
        targets = torch.nn.functional.pad(targets, (0, len(all_classes) - len(dataset.classes)))
        predictions.append(Predictions(scores @ to_union, targets, is_predicted, is_multilabel))
    snapshot = dataset.snapshot
    return PairedPredictions(predictions, snapshot.unit_ids[rows] if snapshot.has_groups else rows)


def compute_metric(name: str, predictions: Predictions) -> float | None:
    """Return the metric `name`, one of FIXED_METRICS without its prefix, or None if undefined."""
    if name == "auc":
        return compute_auc(predictions)
    if name == "f1":
        return compute_f1(predictions)
    return compute_label_metrics(predictions)[name]


def compute_p_value(
    name: str, baseline: Predictions, candidate: Predictions, unit_ids: np.ndarray
) -> float:
    """Return the two-sided p-value for a difference in the metric `name`.

    The accuracy of independent images uses McNemar's exact test. Everything else uses a bootstrap
    that resamples the units in `unit_ids` [N].
    """
    from scipy.stats import binomtest

    unit_rows = group_by_stratum(np.arange(len(unit_ids)), unit_ids)
    if name == "accuracy" and len(unit_rows) == len(unit_ids):
        is_baseline_correct = (baseline.guess == baseline.truth).all(1)
        is_candidate_correct = (candidate.guess == candidate.truth).all(1)
        discordant = is_baseline_correct[is_baseline_correct != is_candidate_correct]
        if not len(discordant):
            return 1
        return float(binomtest(int(discordant.sum()), len(discordant)).pvalue)
    generator = np.random.RandomState(0)
    signs = []
    for _ in range(BOOTSTRAP_COUNT):
        sample = generator.randint(len(unit_rows), size=len(unit_rows))
        rows = torch.from_numpy(np.concatenate([unit_rows[index] for index in sample]))
        baseline_score = compute_metric(name, _select_rows(baseline, rows))
        candidate_score = compute_metric(name, _select_rows(candidate, rows))
        if baseline_score is None or candidate_score is None:
            signs.append(0)
        else:
            signs.append(np.sign(candidate_score - baseline_score))
    minority_count = min(np.less_equal(signs, 0).sum(), np.greater_equal(signs, 0).sum())
    p_value = 2 * (minority_count + 1) / (BOOTSTRAP_COUNT + 1)
    # The lower bound for n units is the sign test's p-value when all of them agree.
    return float(min(max(p_value, 2.0 ** (1 - len(unit_rows))), 1))


def _select_rows(predictions: Predictions, rows: torch.Tensor) -> Predictions:
    scores, targets, is_predicted, is_multilabel = predictions
    return Predictions(scores[rows], targets[rows], is_predicted[rows], is_multilabel)


def _decode_rows(
    model: Predictor, dataset: Dataset, rows: np.ndarray
) -> tuple[Dataset, np.ndarray]:
    """Return `dataset` with the model's preprocessing, and the indices of `rows` in it."""
    source = dataset.snapshot
    preprocessing = replace(model.preprocessing, shape=source.preprocessing.shape)
    if preprocessing == source.preprocessing and model.image_shape == dataset.image_shape:
        return dataset, rows
    snapshot = load_readable_images(dataset.data, get_preprocessing(model, dataset.data))
    indices = {image_id: row for row, image_id in enumerate(snapshot.ids) if snapshot.digests[row]}
    if unreadable := [source.ids[row] for row in rows if source.ids[row] not in indices]:
        raise InputError(f"The preprocessing of one model cannot read {unreadable[0]}.")
    new_rows = np.array([indices[source.ids[row]] for row in rows], np.int64)
    snapshot = snapshot.with_labels(new_rows, source.labels[rows], source.classes)
    return Dataset(snapshot, dataset.data, new_rows[:0], new_rows[:0], new_rows), new_rows
