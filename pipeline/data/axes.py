"""The axis order of an array of images."""

from collections.abc import Sequence

from pipeline.errors import InputError

MAX_INFERRED_BANDS = 16  # a longer axis of a non-square array could as well be an image side
VOLUME_HINT = (
    "For volumes or videos, pass each slice or frame as one image, with an array patient_id that "
    "keeps them in one split"
)
SIGNAL_HINT = "For signals, pass a 2-D representation of each, such as a spectrogram"


def has_bands_first(shape: Sequence[int], axes: str | None, name: object) -> bool:
    """Return whether one image of `shape` is [C, H, W], and not [H, W] or [H, W, C].

    Raises:
        InputError: `axes` (the setting `data.axes`) does not fit `shape`, or is None and
            `shape` is ambiguous. `name` identifies the array in the message.
    """
    description = f"The images in {name} have the shape [N, {', '.join(map(str, shape))}]"
    if axes:
        if len(axes) != len(shape) + 1:
            raise InputError(f"{description}, which does not fit data.axes={axes}.")
        return axes == "NCHW"
    if len(shape) == 2:
        return False
    first, middle, last = shape
    for fits_first, fits_last in (
        (first in (1, 3, 4), last in (1, 3, 4)),
        (middle == last, first == middle),
        (first <= MAX_INFERRED_BANDS < last, last <= MAX_INFERRED_BANDS < first),
    ):
        if fits_first != fits_last:
            return fits_first
    raise InputError(
        f"{description}, so the band axis is ambiguous. Set data.axes=NHWC for {last} bands of "
        f"{first}×{middle}, or data.axes=NCHW for {first} bands of {middle}×{last}. The network "
        "is 2-D: for volumes, pass single slices, or set data.axes to use the slices as bands."
    )
