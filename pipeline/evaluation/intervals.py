"""95% confidence intervals. Correlated images of one group reduce the effective sample size."""

from statistics import NormalDist

import numpy as np

from capsnet.labels import Predictions
from capsnet.metrics.auc import build_rankings, compute_placement_values

Z_95 = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the Wilson score interval of a `proportion` of `sample_size` independent trials."""
    prior = Z_95**2 / sample_size
    margin = Z_95 * (proportion * (1 - proportion) / sample_size + prior / (4 * sample_size)) ** 0.5
    center = proportion + prior / 2
    return max(0, (center - margin) / (1 + prior)), min(1, (center + margin) / (1 + prior))


def compute_accuracy_interval(is_correct: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return the Wilson interval at the effective sample size that the group variance implies.

    Args:
        is_correct: [N] booleans.
        groups: [N] group ids, equal for images that are not independent.
    """
    accuracy = float(is_correct.mean())
    image_count = len(is_correct)
    group_count = len(np.unique(groups))
    if group_count == image_count:
        return compute_wilson_interval(accuracy, image_count)
    influence = (is_correct - accuracy) / image_count
    sample_size = _estimate_sample_size(accuracy, influence, groups) or group_count
    return compute_wilson_interval(accuracy, min(sample_size, image_count))


def compute_auc_interval(
    predictions: Predictions, auc: float, groups: np.ndarray
) -> tuple[float, float]:
    """Return an interval for `auc` from DeLong's variance, clustered by the [N] ids in `groups`.

    The variance is converted to a Wilson interval, which stays within 0..1.
    """
    class_rankings = build_rankings(predictions)
    influence = np.zeros(len(groups))
    min_group_count = len(groups)
    for scores, is_positive in class_rankings:
        for mask, sign in (is_positive, 1), (~is_positive, -1):
            placements = sign * compute_placement_values(scores[mask], scores[~mask]).numpy()
            rows = mask.numpy()
            deviations = placements - placements.mean()
            influence[rows] += deviations / len(placements) / len(class_rankings)
            min_group_count = min(min_group_count, len(np.unique(groups[rows])))
    sample_size = _estimate_sample_size(auc, influence, groups)
    # A perfect ranking has zero variance, so the smallest class determines the sample size.
    return compute_wilson_interval(auc, sample_size or min_group_count * len(class_rankings))


def _estimate_sample_size(proportion: float, influence: np.ndarray, groups: np.ndarray) -> float:
    """Return the effective sample size from each image's `influence`, or 0 for zero variance."""
    group_sums = np.bincount(np.unique(groups, return_inverse=True)[1], influence)
    variance = np.square(group_sums).sum() * len(group_sums) / max(len(group_sums) - 1, 1)
    return float(proportion * (1 - proportion) / variance) if variance > 1e-15 else 0
