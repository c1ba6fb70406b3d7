"""Estimates the pixel values that map to black and white. Scans rarely span all 16 bits."""

from collections.abc import Sequence

import numpy as np

PIXELS_PER_OUTLIER = 10_000  # one value in this many, at either end, may be a sensor defect
STANDARD_MAXIMA = {"8-bit": (255,), "integer": (1, 255, 65535), "float": (1, 255, 65535)}
MIN_FILL_FRACTION = 0.25  # of a standard range, for that range to be kept


def compute_extrema(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of one image's `values`, ignoring outliers."""
    outlier_count = 0 if values.dtype == np.uint8 else values.size // PIXELS_PER_OUTLIER
    if not outlier_count:
        return float(values.min()), float(values.max())
    indices = [outlier_count, -1 - outlier_count]
    low, high = np.partition(values, indices, None)[indices]
    return float(low), float(high)


def estimate_range(value_kind: str, extrema: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return the values that map to black and white. A few outlying images may be clipped.

    Args:
        value_kind: A key of STANDARD_MAXIMA.
        extrema: The result of `compute_extrema` for each image.
    """
    lows, highs = np.array(extrema).T
    low, high = float(lows.min()), float(highs.max())
    typical_low, typical_high = float(np.quantile(lows, 0.05)), float(np.quantile(highs, 0.95))
    span = (typical_high - typical_low) or (high - low)
    for maximum in STANDARD_MAXIMA[value_kind]:
        if low >= 0 and high <= maximum and (span > MIN_FILL_FRACTION * maximum or not span):
            return 0, maximum
    low, high = max(low, typical_low - span), min(high, typical_high + span)
    black = 0 if 0 <= low < high / 2 else low
    white = high if span else low + 1
    return black, white
