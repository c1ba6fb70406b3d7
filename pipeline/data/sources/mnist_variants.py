"""MultiMNIST, and MNIST on a 40×40 canvas for robustness tests. See also affnist.py."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from pipeline.data.sources import register_source
from pipeline.data.sources.builtin import TorchvisionSource

CANVAS_SIDE = 40
MAX_ROTATION, MAX_SHEAR, MAX_EXPANSION = math.radians(20), 0.2, 0.2


@register_source
class MultiMnistSource(TorchvisionSource):
    download_name = "mnist"
    overlay_shift = 4

    @staticmethod
    def accepts(location: str) -> bool:
        return location == "multimnist"


@register_source
class CanvasMnistSource(TorchvisionSource):
    """Each digit at a random offset; `affine-mnist` first applies a random linear map."""

    download_name = "mnist"

    @staticmethod
    def accepts(location: str) -> bool:
        return location in ("placed-mnist", "affine-mnist")

    def iter_images(self) -> Iterator[np.ndarray]:
        is_affine = self.location == "affine-mnist"
        generator = np.random.RandomState(is_affine)  # its stream is stable across NumPy versions
        for digit in super().iter_images():
            parameters = generator.uniform(-1, 1, 6)
            if not is_affine:
                parameters[:4] = 0
            yield _paste_on_canvas(digit, parameters, is_affine)


def _paste_on_canvas(digit: np.ndarray, parameters: np.ndarray, is_affine: bool) -> np.ndarray:
    """Transform `digit` by six `parameters` in -1..1, without cropping any nonzero pixel."""
    limits = [MAX_ROTATION, MAX_SHEAR, MAX_EXPANSION, MAX_EXPANSION]
    angle, shear, x_expansion, y_expansion = parameters[:4] * limits
    cos, sin = math.cos(angle), math.sin(angle)
    scaling = np.diag([1 + x_expansion, 1 + y_expansion])
    linear = scaling @ [[1, shear], [0, 1]] @ [[cos, -sin], [sin, cos]]
    image = Image.fromarray(digit)
    # Without a linear map the full 28×28 frame stays on the canvas, as in the paper.
    left, top, right, bottom = (is_affine and image.getbbox()) or (0, 0, *image.size)
    corners = linear @ [[left, left, right, right], [top, bottom, top, bottom]]
    low, high = -corners.min(1), CANVAS_SIDE - corners.max(1)
    offset = np.floor(low + (high - low + 1) * (parameters[4:] + 1) / 2)
    inverse = np.linalg.inv(linear)
    matrix = np.column_stack([inverse, -inverse @ offset]).flatten().tolist()
    size = CANVAS_SIDE, CANVAS_SIDE
    canvas = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.asarray(canvas)
