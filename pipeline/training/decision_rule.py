"""Fits an epoch's calibration and decision threshold, and scores the resulting labels."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from capsnet.calibration import compute_threshold, fit_calibration
from capsnet.label_metrics import compute_label_metrics
from capsnet.labels import Predictions
from pipeline.config.schema import Train


def fit_decision_rule(
    predictions: Predictions,
    train_config: Train,
    positive_index: int,
    labels_per_image: int | None,
    compute_metrics: Callable[[Predictions], dict[str, float]],
) -> tuple[dict[str, Any], dict[str, float]]:
    """Return checkpoint entries, and the `val/` metrics that a threshold changes.

    Args:
        predictions: The predictions on the validation images.
        positive_index: The index of the class that `train.sensitivity` refers to.
        labels_per_image: None if images differ in their number of labels.
        compute_metrics: Computes the metrics of the `metric` parts.
    """
    sensitivity = train_config.sensitivity
    is_weighted = train_config.class_weights == "balanced"
    calibration = fit_calibration(predictions, is_weighted or bool(sensitivity), labels_per_image)
    metrics = {}
    if sensitivity:
        probabilities = calibration.compute_probabilities(predictions.scores)[:, positive_index]
        threshold = compute_threshold(
            sensitivity, probabilities, predictions.truth[:, positive_index]
        )
        calibration = replace(calibration, threshold=threshold)
        thresholded = predictions._replace(
            guess=calibration.apply_threshold(predictions.scores, positive_index)
        )
        metrics = compute_label_metrics(thresholded) | compute_metrics(thresholded)
    entries = {"calibration": asdict(calibration), "class_weights": is_weighted}
    return entries, {f"val/{name}": value for name, value in metrics.items()}
