"""Exporting a model as one ONNX file with a dynamic batch size."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from capsnet.serving.predictor import Predictor
from pipeline.errors import PipelineError
from pipeline.files import write_file_atomically

TOLERANCE = 1e-4  # the maximum absolute difference from PyTorch's outputs


class _ExportWrapper(nn.Module):
    """The network and its calibration, with a flat tuple of outputs."""

    def __init__(self, model: Predictor) -> None:
        super().__init__()
        self.net = model.net.cpu()
        self.calibration = model.calibration
        self.output_names = ["capsules" if self.net.has_class_capsules else "logits", "scores"]
        if self.calibration:
            self.output_names.append("probabilities")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        output = self.net(images)
        if self.calibration:
            return (*output, self.calibration.compute_probabilities(output.lengths))
        return (*output,)


def export_onnx(model: Predictor, file: Path) -> None:
    """Write `model` to `file`, with its classes and preprocessing as metadata.

    Raises:
        PipelineError: ONNX Runtime and PyTorch disagree at one of two batch sizes other than the
            traced one. `file` is not written.
    """
    import onnxruntime

    wrapper = _ExportWrapper(model).eval()
    images = torch.rand(5, *model.image_shape, generator=torch.Generator().manual_seed(0))
    program = torch.onnx.export(
        wrapper,
        (images[:2],),
        input_names=["images"],
        output_names=wrapper.output_names,
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        verbose=False,
    )
    assert program is not None
    metadata = model.description | {
        "pixel_ranges": model.preprocessing.ranges,
        "resize": model.preprocessing.resize,
        "interpolation": "bilinear",
    }
    for key, value in metadata.items():
        program.model.metadata_props[key] = json.dumps(value)
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in images[:1], images:
        actual = list(map(torch.tensor, session.run(None, {"images": batch.numpy()})))
        with torch.no_grad():
            expected = list(model.net(batch))
        if model.calibration:
            # Calibration can amplify rounding errors, so apply it to the ONNX scores.
            expected.append(model.calibration.compute_probabilities(actual[1]))
        errors = list(map(_compute_max_difference, expected, actual))
        if all(error <= TOLERANCE for error in errors):
            continue
        noise_levels = [*_measure_rounding_noise(model.net, batch), 0.0]
        limits = [TOLERANCE + 10 * noise for noise in noise_levels]
        if not all(error <= limit for error, limit in zip(errors, limits, strict=False)):
            raise PipelineError(
                f"The outputs of ONNX Runtime and PyTorch differ by up to {max(errors):.2g} at "
                f"batch size {len(batch)} (tolerance {TOLERANCE:g}), so {file} was not written."
            )
    write_file_atomically(file, content)


@torch.no_grad()
def _measure_rounding_noise(net: nn.Module, images: Tensor) -> list[float]:
    """Return how much each of the two outputs changes when the pixels change in their last bits.

    EM routing divides by variances that can be as small as the rounding errors.
    """
    baseline, *perturbed = (net(images * (1 + step * 2e-7)) for step in range(5))
    return [
        max(_compute_max_difference(output[index], baseline[index]) for output in perturbed)
        for index in (0, 1)
    ]


def _compute_max_difference(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().max().item()
