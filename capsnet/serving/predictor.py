"""Predicts class names for arrays or image files, from a checkpoint."""

import base64
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..calibration import Calibration
from ..checkpoint import MEMBERS_KEY, load_network
from ..ensemble import load_ensemble
from ..labels import SCORE_THRESHOLD, predict_labels, reconstruct_objects
from .devices import DEVICE_KEY, DeviceError, get_requested_device, select_device
from .images import FULL_RANGES, Preprocessing, decode_to_pixels, get_value_kind, to_8_bits

T = TypeVar("T")

MAX_BATCH_IMAGES = 100
MAX_BATCH_PIXELS = MAX_BATCH_IMAGES * 48 * 48


def get_inference_batch_size(image_shape: Sequence[int]) -> int:
    """Return the batch size for inference on `image_shape` [C, H, W]: lower for larger images."""
    pixel_count = image_shape[1] * image_shape[2]
    return max(min(MAX_BATCH_IMAGES, MAX_BATCH_PIXELS // pixel_count), 1)


class Predictor:
    """A trained network or ensemble with its preprocessing, calibration and class names.

    Args:
        checkpoint: In the current format, with all its weights.
        device: Defaults to CAPSNET_DEVICE, then to `cpu` if the run forced it, then to `auto`.
        warn: Gets a message when `auto` skips a GPU or falls back to the CPU.

    Raises:
        DeviceError: The device is invalid or cannot be used.
    """

    def __init__(
        self,
        checkpoint: Mapping[str, Any],
        device: str | None = None,
        warn: Callable[[str], object] = warnings.warn,
    ) -> None:
        self.checkpoint = checkpoint
        self._warn = warn
        self._device_name = get_requested_device(device) or checkpoint.get(DEVICE_KEY, "auto")
        self.device = select_device(self._device_name, warn)
        # Empty unless the model is an ensemble.
        self.member_run_ids = [member["run_id"] for member in checkpoint.get(MEMBERS_KEY, ())]
        self.net = load_ensemble(checkpoint) if self.member_run_ids else load_network(checkpoint)
        self.call_with_cpu_fallback(lambda: self.net.to(self.device))
        hparams = checkpoint["hyper_parameters"]
        self.image_shape = self.net.image_shape
        self.classes: list[str] = hparams["classes"]
        self.labels_per_image: int | None = hparams["labels_per_image"]
        self.object_count: int = hparams["objects"]
        preprocessing = checkpoint.get("preprocessing", {})
        self.preprocessing = Preprocessing(**preprocessing | {"shape": self.image_shape})
        self.batch_size = get_inference_batch_size(self.image_shape)
        calibration = checkpoint.get("calibration")
        self.calibration = Calibration(**calibration) if calibration else None
        self.threshold = self.calibration.threshold if self.calibration else None
        is_binary = len(self.classes) == 2 and self.labels_per_image == 1
        self.positive_index: int | None = checkpoint.get("positive", 1) if is_binary else None

    def call_with_cpu_fallback(self, function: Callable[[], T]) -> T:
        """With the device `auto`, move to the CPU and call again if GPU memory runs out."""
        try:
            return function()
        except torch.OutOfMemoryError:
            if self._device_name != "auto":
                raise DeviceError(
                    f"{self.device} is out of memory. Set the device to cpu or auto."
                ) from None
        self._warn(f"Using the CPU, because {self.device} is out of memory.")
        self.device = torch.device("cpu")
        with torch.inference_mode(False):
            self.net.cpu()
        torch.cuda.empty_cache()
        return function()

    @property
    def overrides_probabilities(self) -> bool:
        """Whether a label can differ from the most probable class."""
        return bool(self.calibration and self.calibration.has_class_biases)

    @property
    def decision_rule(self) -> str:
        """A description of how the labels are derived from the scores."""
        if self.threshold is not None and self.positive_index is not None:
            return (
                f"{self.classes[self.positive_index]!r} from a probability of {self.threshold:.4g}"
            )
        if self.calibration and not self.overrides_probabilities:
            noun = "class" if self.labels_per_image == 1 else "classes"
            return f"the most probable {noun}"
        rules = {1: "the highest score", None: f"each score above {SCORE_THRESHOLD}"}
        rule = rules.get(self.labels_per_image, f"the {self.labels_per_image} highest scores")
        return f"{rule}, with class weights" if self.checkpoint.get("class_weights") else rule

    @property
    def description(self) -> dict[str, Any]:
        """The metadata that is needed to interpret the scores and probabilities."""
        metadata: dict[str, Any] = {
            "class_names": self.classes,
            "decision_rule": self.decision_rule,
        }
        if self.threshold is not None and self.positive_index is not None:
            metadata |= {
                "threshold": self.threshold,
                "positive_class": self.classes[self.positive_index],
            }
        if self.preprocessing.window:
            metadata["dicom_window"] = list(self.preprocessing.window)
        return metadata

    def decide_labels(self, scores: Tensor) -> Tensor:
        """Return bool labels [B, J] for `scores` [B, J], by the threshold if there is one."""
        if self.calibration is None or self.threshold is None or self.positive_index is None:
            return predict_labels(scores, self.labels_per_image)
        return self.calibration.apply_threshold(scores, self.positive_index)

    def predict(
        self, images: Any, capsules: bool = False, reconstructions: bool = False
    ) -> dict[str, np.ndarray]:
        """Classify N images.

        Args:
            images: Image files as bytes or base64 text, or an array [N, C, H, W]: in 0..1, as
                uint8, or in the value range of the training data.
            capsules: Also return `capsules` [N, J, O].
            reconstructions: Also return `reconstructions` [N, C, H, W].

        Returns:
            `label` [N], `scores` [N, J] and, if the model is calibrated, `probabilities` [N, J].
            For a multi-label model, each `label` is a list. If a label can differ from the most
            probable class, `decision_rule` [N] names the rule.

        Raises:
            ValueError: An image cannot be decoded, or has the wrong shape or value range.
        """
        return self.predict_batches(self._iter_batches(images), capsules, reconstructions)

    @torch.inference_mode()
    def predict_batches(
        self, batches: Iterable[np.ndarray], capsules: bool = False, reconstructions: bool = False
    ) -> dict[str, np.ndarray]:
        """Return the result of `predict` for preprocessed `batches` [B, C, H, W]."""

        def run_batch(pixels: np.ndarray) -> dict[str, np.ndarray]:
            batch = torch.tensor(pixels, device=self.device)
            output = self.net(batch / 255 if batch.dtype == torch.uint8 else batch)
            labels = self.decide_labels(output.lengths)
            tensors = {"label": labels, "scores": output.lengths}
            if self.calibration:
                tensors["probabilities"] = self.calibration.compute_probabilities(output.lengths)
            if capsules:
                tensors["capsules"] = output.capsules
            if reconstructions:
                objects = reconstruct_objects(self.net, output.capsules, labels, self.object_count)
                tensors["reconstructions"] = objects.sum(1).clamp(max=1)
            return {key: value.cpu().numpy() for key, value in tensors.items()}

        batch_results = [
            self.call_with_cpu_fallback(partial(run_batch, pixels)) for pixels in batches
        ]
        result = {
            key: np.concatenate([arrays[key] for arrays in batch_results])
            for key in batch_results[0]
        }
        if self.overrides_probabilities:
            result["decision_rule"] = np.full(len(result["label"]), self.decision_rule, object)
        names = np.array(self.classes, object)
        if self.labels_per_image == 1:
            return result | {"label": names[result["label"].argmax(1)]}
        label_lists = (names[row].tolist() for row in result["label"])
        return result | {"label": np.fromiter(label_lists, object)}

    def _iter_batches(self, images: Any) -> Iterator[np.ndarray]:
        """Yield at least one batch. Decoding is lazy, so memory does not grow with `images`."""
        if isinstance(images, str | bytes) or getattr(images, "ndim", None) == 0:
            raise ValueError("Expected a list or an array of images, not one image.")
        for start in range(0, max(len(images), 1), self.batch_size):
            items = images[start : start + self.batch_size]
            if all(isinstance(item, str | bytes) for item in items):
                decoded = [
                    self._decode_file(item, f"Input {index}")
                    for index, item in enumerate(items, start)
                ]
                yield np.array(decoded, np.uint8).reshape(-1, *self.image_shape)
            else:
                yield self._scale_array(np.asarray(items), len(images))

    def _scale_array(self, array: np.ndarray, image_count: int) -> np.ndarray:
        """Validate one batch of `image_count` inputs, and return it as uint8 or floats in 0..1."""
        if array.shape[1:] != self.image_shape:
            actual_shape = [image_count, *array.shape[1:]]
            raise ValueError(
                f"Expected an array of shape [N, {', '.join(map(str, self.image_shape))}] or a "
                f"list of base64-encoded image files, not an array of shape {actual_shape}."
            )
        if array.dtype == object:  # from JSON
            array = np.array(array.tolist())
        if array.dtype.kind not in "buif":
            raise ValueError("Pixels must be numbers, but the array has strings or nulls.")
        kind = get_value_kind(array)
        ranges = self.preprocessing.ranges
        black, white = ranges.get(kind, FULL_RANGES[kind])
        # Resampling overshoots a little.
        in_unit_range = kind != "8-bit" and ((array >= -0.01) & (array <= 1.01)).all()
        has_fitted_range = kind in ranges and (black, white) != FULL_RANGES[kind]
        uses_fitted_range = has_fitted_range and (white <= 1 or not in_unit_range)
        if array.dtype in (np.uint8, np.uint16) or uses_fitted_range:
            return np.ascontiguousarray(to_8_bits(array, ranges))
        if not in_unit_range:
            raise ValueError(
                f"Pixels must lie in 0..1, but go from {array.min():g} to {array.max():g}."
            )
        return np.ascontiguousarray(array, np.float32)

    def _decode_file(self, item: str | bytes, name: str) -> np.ndarray:
        if isinstance(item, str):
            try:
                item = base64.b64decode(item.rpartition("base64,")[2])  # also accepts a data: URL
            except ValueError:
                raise ValueError(f"{name} is not an image file in base64.") from None
        return decode_to_pixels(item, self.preprocessing, name)
