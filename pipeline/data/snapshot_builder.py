"""From a listing to a snapshot: learns the preprocessing, and writes the pixels."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import IO

import numpy as np

from capsnet.serving.images import FULL_RANGES, ImageError, Preprocessing, to_pixels
from pipeline.config.schema import Data
from pipeline.console import track_progress
from pipeline.data.copies import find_copies
from pipeline.data.decoding import ImageInfo, inspect_images, read_image, read_size
from pipeline.data.identity import IDENTITY_DTYPE
from pipeline.data.listing import Listing, finalize_groups
from pipeline.data.mapped_arrays import check_disk_space, map_array
from pipeline.data.ranges import estimate_range
from pipeline.data.records import Split
from pipeline.data.snapshot import Snapshot
from pipeline.environment import get_home_directory
from pipeline.errors import InputError

NATIVE_SIDES = range(20, 49)  # images of these sizes are not resized by default
DEFAULT_SIDE = 32  # others are resized to the area of this square
SIZE_SAMPLE_COUNT = 500
CHUNK_BYTES = 2**22
GRAY_TOLERANCE = 2  # of 255: what lossy formats leave between the channels of a grey image
MAX_BLANK_FRACTION = 0.9
MAX_REPORTED_ERRORS = 10


def build_snapshot(
    listing: Listing,
    preprocessing: Preprocessing | None,
    tiff_tags: bool,
    cache_key: str,
    file: IO[bytes],
) -> Snapshot:
    """Decode `listing` into `file`.

    Args:
        preprocessing: A model's, or None to learn one from the images and the data settings.
        tiff_tags: That field of a learned preprocessing.
    """
    source = listing.sources[0]
    if preprocessing:
        infos = _write_pixels(listing, preprocessing, file)
    else:
        preprocessing, infos = _learn_preprocessing(listing, source.data, tiff_tags, file)
    images = map_array(file, (len(infos), *preprocessing.shape), np.uint8)
    listing = finalize_groups(listing, [info.patient_group for info in infos])
    notes = [*listing.notes, *_describe_dicom_windows(infos)]
    if source.strict:
        notes += _check_blank_images(images, listing.ids)
    identities = np.array([info.identity for info in infos], IDENTITY_DTYPE)
    sizes = np.array([info.size for info in infos])
    hashes = b"".join(hashlib.sha256(image).digest()[:16] for image in images)
    band_count = max(info.band_count for info in infos)
    return Snapshot(
        images=images,
        ids=listing.ids,
        labels=listing.labels,
        source_splits=listing.source_splits,
        groups=np.array(listing.groups),
        identities=identities,
        copy_ids=find_copies(identities),
        pixel_hashes=np.frombuffer(hashes, np.uint8).reshape(-1, 16),
        sizes=sizes,
        classes=listing.classes,
        source_shape=[band_count, *np.median(sizes, 0).astype(int).tolist()],
        preprocessing=preprocessing,
        is_official=listing.is_official,
        is_fixed=listing.is_fixed,
        overlay_shift=source.overlay_shift,
        notes=notes,
        cache_key=cache_key,
    )


def _learn_preprocessing(
    listing: Listing, data: Data, tiff_tags: bool, file: IO[bytes]
) -> tuple[Preprocessing, list[ImageInfo]]:
    """Write the pixels with an initial estimate, and again if the images contradict it."""
    size = data.image_size or _choose_image_size(listing)
    ranges = dict.fromkeys(FULL_RANGES, data.pixel_range) if data.pixel_range else FULL_RANGES
    preprocessing = Preprocessing((3, *size), ranges, True, data.extra_band, data.resize, tiff_tags)
    preprocessing = replace(preprocessing, window=data.window, file_window=not data.pixel_range)
    channels = data.channels or _estimate_band_count(listing, preprocessing)
    preprocessing = replace(preprocessing, shape=(channels, *size))
    infos = _write_pixels(listing, preprocessing, file)

    learned_ranges = _learn_ranges(infos, listing.source_splits, data)
    all_bands = any(info.needs_all_bands for info in infos)
    has_dicom = any(info.window_origin for info in infos)
    if data.window and not has_dicom:
        raise InputError("data.window is for DICOM files. For other images, set data.pixel_range.")
    preprocessing = replace(
        preprocessing, ranges=learned_ranges, all_bands=all_bands, has_dicom=has_dicom
    )
    if any(ranges[kind] != learned for kind, learned in learned_ranges.items()):
        _write_pixels(listing, preprocessing, file)
    if not data.channels and channels == 3 and _convert_if_gray(file, (len(infos), 3, *size)):
        preprocessing = replace(preprocessing, shape=(1, *size))
    return replace(preprocessing, extra_band=data.extra_band or "alpha"), infos


def _choose_image_size(listing: Listing) -> tuple[int, int]:
    """Return the median size or, outside NATIVE_SIDES, its aspect ratio at the default area."""
    images = listing.iter_images()
    step = math.ceil(len(listing.ids) / SIZE_SAMPLE_COUNT)
    first = next(images)
    others = () if isinstance(first, np.ndarray) else islice(images, step - 1, None, step)
    sizes = [size for image in (first, *others) if (size := read_size(image))]
    height, width = np.median(sizes or [(1, 1)], 0).astype(int).tolist()
    if height in NATIVE_SIDES and width in NATIVE_SIDES:
        return height, width
    side_ratio = math.sqrt(min(max(width / height, 0.5), 2))
    return round(DEFAULT_SIDE / side_ratio), round(DEFAULT_SIDE * side_ratio)


def _estimate_band_count(listing: Listing, preprocessing: Preprocessing) -> int:
    first = next(listing.iter_images())
    with suppress(Exception):  # `_write_pixels` reports an unreadable image
        band_count = int(read_image(first, preprocessing, 1).values.shape[2])
        # Later files may have colour, but the arrays of one source have one shape.
        if band_count > 1 or (isinstance(first, np.ndarray) and len(listing.sources) == 1):
            return band_count
    return 3


def _learn_ranges(
    infos: Sequence[ImageInfo], splits: np.ndarray, data: Data
) -> dict[str, tuple[float, float]]:
    """Use a given test split only for the kinds of value that no other image has."""
    train_extrema: dict[str, list[tuple[float, float]]] = defaultdict(list)
    test_extrema: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for info, split in zip(infos, splits.tolist(), strict=True):
        extrema = test_extrema if split == Split.TEST else train_extrema
        extrema[info.value_kind].append(info.extrema)
    return {
        kind: data.pixel_range or estimate_range(kind, values)
        for kind, values in (test_extrema | train_extrema).items()
    }


def _write_pixels(
    listing: Listing, preprocessing: Preprocessing, file: IO[bytes]
) -> list[ImageInfo]:
    """Unless the source is strict, an unreadable image becomes zeros, with a zero identity."""
    count = len(listing.ids)
    _, height, width = preprocessing.shape
    file.seek(0)
    file.truncate()
    description = f"{count:,} images of {height}×{width}"
    byte_count = count * math.prod(preprocessing.shape)
    check_disk_space(get_home_directory(), byte_count, description, "data.image_size")
    images = zip(listing.ids, listing.iter_images(), strict=True)
    # A fixed dataset is used as published, so it needs no search for transformed copies.
    results = inspect_images(images, preprocessing, with_detail=not listing.is_fixed)
    zeros = np.zeros((), IDENTITY_DTYPE)
    zero_identity = 0, zeros["sketch"], 0, zeros["detail"]
    zero_info = ImageInfo(zero_identity, (1, 1), "8-bit", (0, 0), 1, False)
    infos, errors = [], []
    for result in track_progress(results, "Decoding images", count):
        if isinstance(result, ImageError):
            errors.append(result)
            result = np.zeros(preprocessing.shape, np.uint8), zero_info
        file.write(result[0].tobytes())
        infos.append(result[1])
    if errors and listing.sources[0].strict:
        has_one_cause = len({error.cause for error in errors}) == 1 and len(errors) > 3
        lines = [str(error) for error in errors[: 3 if has_one_cause else MAX_REPORTED_ERRORS]]
        if len(lines) < len(errors):
            lines.append(f"And {len(errors) - len(lines):,} more.")
        raise InputError("\n".join(lines))
    return infos


def _split_into_chunks(images: np.ndarray) -> list[np.ndarray]:
    return np.array_split(images, min(len(images), math.ceil(images.nbytes / CHUNK_BYTES)))


def _convert_if_gray(file: IO[bytes], shape: tuple[int, int, int, int]) -> bool:
    """Rewrite `file` in place with one channel if no image has colour, and return whether so."""
    chunks = _split_into_chunks(map_array(file, shape, np.uint8))
    if any(np.ptp(chunk, axis=1).max() > GRAY_TOLERANCE for chunk in chunks):
        return False
    file.seek(0)
    for chunk in chunks:
        strip = np.moveaxis(chunk, 1, 3).reshape(-1, shape[3], 3)
        file.write(to_pixels(strip, Preprocessing((1, *strip.shape[:2]))).tobytes())
    file.truncate()
    return True


def _describe_dicom_windows(infos: Sequence[ImageInfo]) -> list[str]:
    counts = Counter(info.window_origin for info in infos if info.window_origin)
    description = ", ".join(f"{count:,} {origin}" for origin, count in counts.most_common())
    return [f"DICOM files: {description}"] if counts else []


def _check_blank_images(images: np.ndarray, ids: Sequence[str]) -> list[str]:
    """Return a note on uniform images. Raise if nearly all are uniform in the same colour."""
    spans = [np.ptp(chunk, axis=(2, 3)).max(1) for chunk in _split_into_chunks(images)]
    rows = np.flatnonzero(np.concatenate(spans) <= GRAY_TOLERANCE)
    if not len(rows):
        return []
    note = (
        f"{len(rows):,} of {len(images):,} images are blank after decoding, such as {ids[rows[0]]}"
    )
    has_one_color = np.ptp(images[rows, :, 0, 0], axis=0).max() <= GRAY_TOLERANCE
    if has_one_color and len(rows) > MAX_BLANK_FRACTION * len(images):
        raise InputError(
            f"{note}. Transparent parts become white, so white on transparent needs a dark "
            "background. If the values are only faint, set data.pixel_range=[BLACK,WHITE]. "
            "For DICOM files, check data.window=[CENTER,WIDTH]."
        )
    return [note]
