"""Decodes one DICOM slice with pydicom, the extra `dicom`. No message quotes a tag's value."""

import io
import logging
import math
import re
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

SLICES_HINT = (
    "The network is 2-D: save each slice or frame as one PNG, TIFF or DICOM file, and keep a "
    "patient's slices in one split with data.group"
)
# A file without a preamble starts with a low tag of group 0008, in little-endian byte order.
FIRST_TAGS = tuple(bytes([8, 0, element, 0]) for element in (0x00, 0x01, 0x05, 0x08, 0x16))
PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
FUNCTIONAL_GROUP_KEYWORDS = ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")
CACHED_KEYWORDS = {
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PhotometricInterpretation"),
    *("BitsAllocated", "BitsStored", "PixelRepresentation", "LossyImageCompression"),
    *("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "VOILUTFunction"),
}
# These values are large, or their parsing depends on other tags.
UNCACHED_KEYWORDS = {
    *PIXEL_KEYWORDS,
    *FUNCTIONAL_GROUP_KEYWORDS,
    *("ModalityLUTSequence", "VOILUTSequence", "PatientID"),
}
_WARNING_FILTER = ("ignore", None, Warning, re.compile("pydicom"), 0)


class DicomError(ValueError):
    """A DICOM file cannot be used. Unlike pydicom's exceptions, it quotes no tag."""


class DicomImage(NamedTuple):
    """A decoded slice. In both arrays, higher values are brighter."""

    values: np.ndarray  # [H, W, C]: uint8, or float32 if no window applies to more than 8 bits
    unwindowed: np.ndarray  # independent of every setting, so it defines the image's identity
    window_origin: str  # for the notes, as in "with data.window"
    is_lossy: bool
    patient_id: str


def is_dicom(content: bytes) -> bool:
    """Return whether `content`, or its first 132 bytes, is a DICOM file."""
    return content[128:132] == b"DICM" or content.startswith(FIRST_TAGS)


def decode_dicom(content: bytes, window: Sequence[float] | None, file_window: bool) -> DicomImage:
    """Apply the modality rescale, a window and the polarity to the file `content`.

    Args:
        window: The center and the width, in rescaled units.
        file_window: Whether the file's VOI LUT or first window applies if `window` is None.

    Raises:
        DicomError: pydicom is missing, or the file is not one decodable image.
    """
    try:
        from pydicom import dcmread
    except ImportError:
        raise DicomError("DICOM needs the extra `dicom`: pip install '.[dicom]'") from None
    _silence_pydicom()
    try:
        return _decode_dataset(dcmread(io.BytesIO(content), force=True), window, file_window)
    except DicomError:
        raise
    except Exception as error:  # the message may quote any part of the file
        raise DicomError(
            f"it is a corrupt or truncated DICOM file ({type(error).__name__})"
        ) from None


def _silence_pydicom() -> None:
    """Drop pydicom's warnings and log records, which quote invalid values."""
    logging.getLogger("pydicom").setLevel(logging.CRITICAL)
    # `catch_warnings` is not thread-safe, and neither is reinserting a filter that is in effect.
    if warnings.filters[:1] != [_WARNING_FILTER]:
        warnings.filterwarnings("ignore", module="pydicom")


def _decode_dataset(dataset: Any, window: Sequence[float] | None, file_window: bool) -> DicomImage:
    tags = _read_tags(dataset)
    stored = _read_stored_values(dataset, tags)
    photometric = tags["PhotometricInterpretation"]
    if photometric in ("MONOCHROME1", "MONOCHROME2"):
        rescale_tags = _find_frame_tags(tags, "PixelValueTransformationSequence")
        unwindowed = _rescale_values(stored, rescale_tags)
        levels, origin = None, "without a window"
        if window:
            levels, origin = _apply_window(unwindowed, *window), "with data.window"
        elif file_window:
            levels = _apply_file_window(unwindowed, _find_frame_tags(tags, "FrameVOILUTSequence"))
            origin = origin if levels is None else "with their own window"
        if photometric == "MONOCHROME1":
            bounds = np.array([0, 0])
            if stored.dtype.kind != "f":
                bounds = np.array([0, 2 ** tags["BitsStored"] - 1])
                bounds -= 2 ** (tags["BitsStored"] - 1) * tags["PixelRepresentation"]
            inverted = _rescale_values(bounds, rescale_tags).sum() - unwindowed
            unwindowed = inverted.astype(unwindowed.dtype)
            levels = None if levels is None else 1 - levels
        values = unwindowed if levels is None else _quantize_levels(levels)
    else:
        values = unwindowed = _convert_to_rgb(stored, dataset)
        origin = "in color"
    is_lossy = tags.get("LossyImageCompression") == "01"
    patient_id = str(tags.get("PatientID") or "")
    return DicomImage(
        np.atleast_3d(values), np.atleast_3d(unwindowed), origin, is_lossy, patient_id
    )


def _read_tags(dataset: Any) -> dict[str, Any]:
    """Return the values of CACHED_KEYWORDS and UNCACHED_KEYWORDS. No other tag is parsed."""
    tags = {}
    for tag, element in list(dataset.items()):
        keyword = _get_keyword(int(tag))
        if keyword in CACHED_KEYWORDS and element.is_raw:
            tags[keyword] = _parse_element(element._replace(value_tell=0))
        elif keyword in CACHED_KEYWORDS or keyword in UNCACHED_KEYWORDS:
            tags[keyword] = dataset[tag].value
    return tags


@lru_cache(maxsize=4096)
def _get_keyword(tag: int) -> str:
    from pydicom.datadict import keyword_for_tag

    return keyword_for_tag(tag)


@lru_cache(maxsize=4096)
def _parse_element(raw_element: Any) -> Any:
    """Cached, since most values repeat between files and parsing takes longer than the pixels."""
    from pydicom.dataelem import convert_raw_data_element

    return convert_raw_data_element(raw_element).value


def _read_stored_values(dataset: Any, tags: dict[str, Any]) -> np.ndarray:
    """Return [H, W] or [H, W, 3]. pydicom converts YCbCr to RGB."""
    from pydicom import pixels, uid

    if not any(keyword in tags for keyword in PIXEL_KEYWORDS):
        raise DicomError("it is a DICOM object without pixel data, such as a report, or truncated")
    if (frame_count := int(tags.get("NumberOfFrames") or 1)) > 1:
        raise DicomError(f"it is a DICOM file of {frame_count:,} frames. {SLICES_HINT}")
    shape = tags["Rows"], tags["Columns"]
    if Image.MAX_IMAGE_PIXELS and math.prod(shape) > 2 * Image.MAX_IMAGE_PIXELS:
        raise DicomError("its pixel count exceeds the limit of 2 × PIL.Image.MAX_IMAGE_PIXELS")
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if not syntax:
        syntax = dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    is_plain = syntax in (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
    if is_plain and tags["SamplesPerPixel"] == 1 and tags["BitsAllocated"] in (8, 16):
        # Equal to `pixel_array`, whose overhead is large for a small file.
        dtype = f"<{'ui'[tags['PixelRepresentation']]}{tags['BitsAllocated'] // 8}"
        words = np.frombuffer(tags["PixelData"], dtype, math.prod(shape)).reshape(shape)
        unused_bit_count = tags["BitsAllocated"] - tags["BitsStored"]
        return words << unused_bit_count >> unused_bit_count
    try:
        return pixels.pixel_array(dataset, index=0)
    except RuntimeError:  # no decoder is installed for `syntax`, or all of them failed
        name = syntax.name if syntax.keyword else "a private transfer syntax"
        raise DicomError(
            f"no installed decoder reads its DICOM pixel data ({name}). Unless the file is "
            "corrupt, run: pip install 'pylibjpeg[all]'"
        ) from None


def _find_frame_tags(tags: dict[str, Any], keyword: str) -> Any:
    """Return the functional group `keyword` of an enhanced DICOM file, or else `tags`."""
    for group_keyword in FUNCTIONAL_GROUP_KEYWORDS:
        if (groups := tags.get(group_keyword)) and (items := groups[0].get(keyword)):
            return items[0]
    return tags


def _rescale_values(stored: np.ndarray, tags: Any) -> np.ndarray:
    """Return modality values, such as Hounsfield units: float32, or uint8 if they are unchanged."""
    if luts := tags.get("ModalityLUTSequence"):
        return _apply_lut(stored, luts[0])
    slope, intercept = (
        float(tags.get("RescaleSlope") or 1),
        float(tags.get("RescaleIntercept") or 0),
    )
    if stored.dtype == np.uint8 and (slope, intercept) == (1, 0):
        return stored
    return (stored * slope + intercept).astype(np.float32)


def _apply_lut(values: np.ndarray, lut: Any) -> np.ndarray:
    """Look up `values`. pydicom's `apply_voi` overflows for 8-bit tables of over 256 entries."""
    entry_count, first_value, _ = lut.LUTDescriptor
    table = lut.LUTData
    if isinstance(table, bytes):
        word_dtype = ">u2" if lut.original_encoding[1] is False else "<u2"
        table = np.frombuffer(
            table, word_dtype if len(table) >= 2 * (entry_count or 2**16) else "u1"
        )
    indices = np.rint(values).astype(np.int64) - first_value
    return np.asarray(table, np.float32).take(indices, mode="clip")


def _apply_file_window(values: np.ndarray, tags: Any) -> np.ndarray | None:
    """Return levels in 0..1 by the first VOI LUT or else the first window, or None without one."""
    if (luts := tags.get("VOILUTSequence")) and luts[0].get("LUTData"):
        return _apply_lut(values, luts[0]) / (2 ** luts[0].LUTDescriptor[2] - 1)
    windows = [tags.get("WindowCenter"), tags.get("WindowWidth")]
    if None in windows or "" in windows:
        return None
    center, width = (float(item[0] if isinstance(item, Sequence) else item) for item in windows)
    if width <= 0:
        return None
    function = tags.get("VOILUTFunction")
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - center) / width)
    if function != "LINEAR_EXACT" and width > 1:  # LINEAR, the default, is defined on integers
        center, width = center - 0.5, width - 1
    return _apply_window(values, center, width)


def _apply_window(values: np.ndarray, center: float, width: float) -> np.ndarray:
    return (values - float(center)) / width + 0.5


def _quantize_levels(levels: np.ndarray) -> np.ndarray:
    if np.isnan(levels).any():
        raise DicomError("it has values that are NaN")
    return np.rint(levels.clip(0, 1) * 255).astype(np.uint8)


def _convert_to_rgb(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """Return uint8 [H, W, 3] for a palette or color image, to which no window applies."""
    from pydicom.pixels import apply_color_lut

    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = apply_color_lut(stored, dataset)[..., :3]
        return _quantize_levels(colors / np.iinfo(colors.dtype).max)
    return _quantize_levels(stored / (2**dataset.BitsStored - 1))
