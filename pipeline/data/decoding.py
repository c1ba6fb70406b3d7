"""Decodes many images in order, on all cores."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from joblib import Parallel, delayed
from PIL import ExifTags, Image

from capsnet.serving.images import (
    DRAFT_MARGIN,
    PILLOW_FORMATS,
    DecodedImage,
    ImageError,
    Preprocessing,
    decode_image_values,
    get_value_kind,
    remove_alpha_band,
    to_pixels,
    wrap_image_errors,
)
from pipeline.data.groups import compute_patient_pseudonym
from pipeline.data.identity import Identity, compute_identity, to_canonical_values
from pipeline.data.ranges import compute_extrema
from pipeline.data.records import RawImage

T = TypeVar("T")
NamedImage = tuple[str, RawImage]

IDENTITY_SIDE = 32  # a JPEG is identified as if decoded for this size, whatever the training size
CHUNK_SIZE = 32
MAX_PREFETCH_BYTES = 2**27
MIN_FILES_FOR_PROCESSES = 2000  # threads start faster, but small images make them GIL-bound
MAX_PICKLED_ARRAY_BYTES = 2**14  # larger arrays are processed one at a time, to bound memory


class ImageInfo(NamedTuple):
    """The properties of an image before it is scaled and resized."""

    identity: Identity
    size: tuple[int, int]
    value_kind: str
    extrema: tuple[float, float]
    band_count: int
    needs_all_bands: bool
    window_origin: str = ""  # of a DICOM file, and empty for other images
    patient_group: str = ""  # the pseudonym of a DICOM file's PatientID


def read_image(image: RawImage, preprocessing: Preprocessing, side: int) -> DecodedImage:
    """Decode `image`. `side` is the target size in pixels, for which a JPEG may be downscaled."""
    if not isinstance(image, np.ndarray):
        return decode_image_values(
            image.read_bytes() if isinstance(image, Path) else image, preprocessing, side
        )
    values = np.atleast_3d(image)
    if values.shape[2] == 4:
        values = remove_alpha_band(values, preprocessing.extra_band)
    return DecodedImage(values, values.shape[:2], needs_all_bands=values.shape[2] not in (1, 3))


def read_size(image: RawImage) -> tuple[int, int] | None:
    """Return the upright height and width, or None if the image is unreadable."""
    if isinstance(image, np.ndarray):
        return image.shape[:2]
    file = image if isinstance(image, Path) else io.BytesIO(image)
    with suppress(Exception), Image.open(file, formats=PILLOW_FORMATS) as opened:
        if opened.format != "TIFF":
            is_transposed = opened.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            return opened.size if is_transposed else (opened.height, opened.width)
    with suppress(Exception):
        return read_image(image, Preprocessing((1, 1, 1), all_bands=True, tiff_tags=True), 1).size
    return None


def decode_images(
    images: Iterable[NamedImage], preprocessing: Preprocessing
) -> Iterator[np.ndarray | ImageError]:
    """Yield each image's uint8 [C, H, W] pixels, or its error."""
    return _map_images(_decode_image, images, preprocessing)


def inspect_images(
    images: Iterable[NamedImage], preprocessing: Preprocessing, with_detail: bool
) -> Iterator[tuple[np.ndarray, ImageInfo] | ImageError]:
    """Yield each image's pixels and properties, or its error."""
    return _map_images(partial(_inspect_image, with_detail=with_detail), images, preprocessing)


def _decode_image(image: RawImage, preprocessing: Preprocessing) -> np.ndarray:
    decoded = read_image(image, preprocessing, max(preprocessing.shape[1:]))
    return to_pixels(decoded.values, preprocessing)


def _inspect_image(
    image: RawImage, preprocessing: Preprocessing, with_detail: bool
) -> tuple[np.ndarray, ImageInfo]:
    side = max(preprocessing.shape[1:])
    decoded = read_image(image, preprocessing, side)
    pixels = to_pixels(decoded.values, preprocessing)
    dicom = decoded.dicom
    is_drafted = decoded.lossy and not dicom
    if is_drafted and _count_halvings(decoded, side) != _count_halvings(decoded, IDENTITY_SIDE):
        decoded = read_image(image, preprocessing, IDENTITY_SIDE)
    canonical = to_canonical_values(dicom.unwindowed if dicom else decoded.values)
    return pixels, ImageInfo(
        compute_identity(canonical, decoded.lossy, with_detail),
        decoded.size,
        get_value_kind(decoded.values),
        compute_extrema(decoded.values),
        canonical.shape[2],
        decoded.needs_all_bands,
        dicom.window_origin if dicom else "",
        compute_patient_pseudonym(dicom.patient_id) if dicom else "",
    )


def _count_halvings(image: DecodedImage, side: int) -> int:
    """Return how often a JPEG is halved while it is decoded for `side`."""
    return min(max(min(image.size) // (side * DRAFT_MARGIN), 1).bit_length() - 1, 3)


def _map_images(
    function: Callable[[RawImage, Preprocessing], T],
    images: Iterable[NamedImage],
    preprocessing: Preprocessing,
) -> Iterator[T | ImageError]:
    remaining = iter(images)
    head = list(islice(remaining, 1))
    process_chunk = partial(_process_chunk, function, preprocessing)
    first = head[0][1] if head else None
    is_large_array = isinstance(first, np.ndarray) and first.nbytes > MAX_PICKLED_ARRAY_BYTES
    if not is_large_array:
        head += _take_images(remaining, MIN_FILES_FOR_PROCESSES - 1)
    backend = "processes" if len(head) == MIN_FILES_FOR_PROCESSES else "threads"
    if isinstance(first, np.ndarray) and backend == "threads":
        for image in chain(head, remaining):
            yield from process_chunk([image])
        return
    remaining = chain(head, remaining)
    chunk_bytes = CHUNK_SIZE * math.prod(preprocessing.shape)
    prefetch_count = min(max(MAX_PREFETCH_BYTES // chunk_bytes, 8), 256)
    with Parallel(-1, prefer=backend, return_as="generator") as parallel:
        # In batches, since joblib would otherwise buffer all results for a slow consumer.
        while batch := _take_images(remaining, prefetch_count * CHUNK_SIZE):
            chunks = (batch[i : i + CHUNK_SIZE] for i in range(0, len(batch), CHUNK_SIZE))
            yield from chain.from_iterable(parallel(map(delayed(process_chunk), chunks)))


def _take_images(images: Iterator[NamedImage], max_count: int) -> list[NamedImage]:
    """Return the next `max_count` images, or fewer if they hold MAX_PREFETCH_BYTES in memory."""
    taken, byte_count = [], 0
    for name, image in islice(images, max_count):
        taken.append((name, image))
        byte_count += len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)
        if byte_count >= MAX_PREFETCH_BYTES:
            break
    return taken


def _process_chunk(
    function: Callable[[RawImage, Preprocessing], T],
    preprocessing: Preprocessing,
    images: list[NamedImage],
) -> list[T | ImageError]:
    results: list[T | ImageError] = []
    for name, image in images:
        try:
            with wrap_image_errors(name):
                results.append(function(image, preprocessing))
        except ImageError as error:
            results.append(error)
    return results
