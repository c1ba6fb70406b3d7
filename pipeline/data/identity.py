"""What identifies an image, independent of its name, its file format and the preprocessing."""

import hashlib

import numpy as np

from capsnet.serving.images import Preprocessing, get_value_kind, to_pixels

SKETCH_SIDE, SKETCH_LENGTH, SKETCH_STEP = 16, 32, 48
SKETCH_INPUTS = 3 * SKETCH_SIDE**2
DETAIL_SIDE, DETAIL_PATTERNS, ORIENTATION_COUNT = 32, 8, 8
DETAIL_WINDOW = 5  # pixels, of the box filter whose output is subtracted
DETAIL_SATURATION = 0.3  # times the RMS detail; beyond it, only the sign counts
DETAIL_NORM = 250  # of the int8 vector

# digest: a hash of the pixels.
# sketch: random projections of a thumbnail, which give the distance between two images.
# form: 0 for a lossy file, and otherwise a hash of the size.
# detail: random projections of the local contrast, which brightness changes barely affect.
# Manifests store these, so their definitions are part of the checkpoint format. The projections
# are too few to reconstruct an image.
IDENTITY_DTYPE = np.dtype(
    [
        ("digest", "<u8"),
        ("sketch", "i1", SKETCH_LENGTH),
        ("form", "u1"),
        ("detail", "i1", DETAIL_PATTERNS * ORIENTATION_COUNT),
    ]
)
Identity = tuple[int, np.ndarray, int, np.ndarray]


def _list_orientations(array: np.ndarray) -> list[np.ndarray]:
    """Return the four rotations of the last two axes, and those of the mirror image."""
    mirrors = array, array[..., ::-1]
    return [np.rot90(mirror, turns, (-2, -1)) for mirror in mirrors for turns in range(4)]


def _compute_orientation_permutations() -> np.ndarray:
    corners = _list_orientations(np.arange(4).reshape(2, 2))
    indices = {array.tobytes(): index for index, array in enumerate(corners)}
    table = np.array([[indices[b.tobytes()] for b in _list_orientations(a)] for a in corners]).T
    offsets = ORIENTATION_COUNT * np.arange(DETAIL_PATTERNS)
    return (offsets[:, None] + table[:, None]).reshape(ORIENTATION_COUNT, -1)


def _draw_signs(seed: int, *shape: int) -> np.ndarray:
    """Return random ±1. The stream of RandomState is stable across NumPy versions."""
    return np.random.RandomState(seed).choice([-1, 1], shape).astype(np.float32)


_SKETCH_PROJECTION = _draw_signs(0, SKETCH_LENGTH, SKETCH_INPUTS)
_DETAIL_PROJECTION = np.stack(
    _list_orientations(_draw_signs(1, DETAIL_PATTERNS, DETAIL_SIDE, DETAIL_SIDE)), 1
).reshape(-1, DETAIL_SIDE**2)
_IN_WINDOW = abs(np.subtract.outer(*[np.arange(DETAIL_SIDE)] * 2)) <= DETAIL_WINDOW // 2
_BOX_FILTER = (_IN_WINDOW / _IN_WINDOW.sum(1, keepdims=True)).astype(np.float32)
# Each pattern is projected in all orientations, so rotating or mirroring an image only permutes
# its `detail`. This has one permutation per row.
ORIENTATION_PERMUTATIONS = _compute_orientation_permutations()


def compute_digest(pixels: np.ndarray) -> int:
    """Return the first 64 bits of the SHA-256 of `pixels`."""
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8], "little")


def compute_identity(values: np.ndarray, is_lossy: bool, with_detail: bool) -> Identity:
    """Return one row of IDENTITY_DTYPE for `values` [H, W, C] from `to_canonical_values`."""
    height, width, band_count = values.shape
    ranges = {}
    if values.dtype != np.uint8:  # stretched as an export to 8 bits would be
        low, high = float(values.min()), float(values.max())
        ranges[get_value_kind(values)] = low, high if high > low else low + 1
    visible_bands = values[..., : 3 if band_count >= 3 else 1]
    thumbnail = to_pixels(visible_bands, Preprocessing((3, SKETCH_SIDE, SKETCH_SIDE), ranges))
    projections = _SKETCH_PROJECTION @ (thumbnail.ravel() - np.float32(128))
    sketch = np.rint(projections / SKETCH_STEP).clip(-127, 127).astype(np.int8)
    form = 0 if is_lossy else 1 + (height * 31 + width) % 251
    detail = np.zeros(len(_DETAIL_PROJECTION), np.int8)
    if with_detail:
        thumbnail = to_pixels(values, Preprocessing((band_count, DETAIL_SIDE, DETAIL_SIDE), ranges))
        detail = _project_detail(thumbnail.mean(0, dtype=np.float32))
    return compute_digest(values.transpose(2, 0, 1)), sketch, form, detail


def _project_detail(thumbnail: np.ndarray) -> np.ndarray:
    """Return zeros for a uniform image."""
    contrast = thumbnail - _BOX_FILTER @ thumbnail @ _BOX_FILTER.T
    rms = np.linalg.norm(contrast) / DETAIL_SIDE
    if rms < 0.1:
        return np.zeros(len(_DETAIL_PROJECTION), np.int8)
    projections = _DETAIL_PROJECTION @ np.tanh(contrast.ravel() / (DETAIL_SATURATION * rms))
    projections *= DETAIL_NORM / np.linalg.norm(projections)
    return np.rint(projections).clip(-127, 127).astype(np.int8)


def to_canonical_values(values: np.ndarray) -> np.ndarray:
    """Convert [H, W, C] to 8 bits and to one band, where that is lossless."""
    if values.dtype != np.uint8:
        values = values.astype(np.float32)
        high = values.max()
        if high <= 1:
            scale = 255.0
        elif high <= 255:
            scale = 1.0
        else:
            scale = 1 / 257
        levels = values * np.float32(scale)
        rounded = np.rint(levels)
        if values.min() >= 0 and high <= 65535 and np.abs(levels - rounded).max() < 1e-3:
            values = rounded.astype(np.uint8)
    # Every 16th row is checked first, which rejects most colour images early.
    if values.shape[2] == 3 and all((v == v[..., :1]).all() for v in (values[::16], values)):
        return values[..., :1]
    return values
