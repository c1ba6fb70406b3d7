"""Accuracy and its variants, from predictions that are already collected."""

import torch

from .labels import Predictions
from .objective import LOSS_NAMES, BatchResult, compute_metric_sums


def compute_label_metrics(predictions: Predictions) -> dict[str, float]:
    """Return `accuracy`, `balanced_accuracy` and, with several labels, `label_accuracy`."""
    scores, truth, guess, several_labels = predictions
    result = BatchResult(torch.zeros(len(LOSS_NAMES), len(scores)), scores, truth, guess)
    sums = compute_metric_sums(result, torch.ones(len(scores), dtype=torch.bool))
    metrics = sums.compute_metrics(several_labels)
    return {name: value for name, value in metrics.items() if name not in LOSS_NAMES}
