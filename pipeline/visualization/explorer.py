"""`explorer.html`: example images, their capsules and couplings, and a decoder in JavaScript."""

import copy
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from capsnet.capsules import mask
from capsnet.decoders.dense import Decoder
from capsnet.network import CapsNet
from pipeline.training import tiles
from pipeline.visualization import html
from pipeline.visualization.capsules import (
    compute_coupling_maps,
    select_top_outputs,
    trace_first_layer,
)
from pipeline.visualization.samples import ModelSamples

MIN_EXAMPLES, MAX_EXAMPLES = 12, 100  # one for each class, within these bounds
MAX_MISTAKES = 6
MAX_SLIDER_OFFSET = 0.5  # in either direction
PIXEL_TOLERANCE = 1 / 255
PROBES_PER_EXAMPLE = 8


def can_explore(net: CapsNet) -> bool:
    """Return whether `net` has the dense decoder, the only one that the page can run."""
    return type(net.decoder) is Decoder


def render_explorer(samples: ModelSamples) -> bytes:
    """Render the self-contained page for `samples`, whose network must satisfy `can_explore`."""
    model = samples.model
    example_count = min(max(len(model.classes), MIN_EXAMPLES), MAX_EXAMPLES)
    indices = samples.select_examples(example_count)
    mistakes = [index for index in samples.rank_mistakes()[:MAX_MISTAKES] if index not in indices]
    indices = torch.tensor([*indices, *mistakes])
    examples = [_serialize_example(samples, index) for index in indices]
    trace = trace_first_layer(samples, samples.load_images(indices[:1]))
    if trace is not None:
        for example, maps in zip(examples, compute_coupling_maps(samples, indices), strict=True):
            example |= _serialize_couplings(maps)
    assert model.net.decoder is not None
    data = {
        "classes": model.classes,
        "shape": model.image_shape,
        "grid": trace and trace.inputs.grid,
        "hasHiddenLayers": trace and not trace.outputs_classes,
        "maxOffset": MAX_SLIDER_OFFSET,
        "examples": examples,
        "decoder": _quantize_decoder(model.net.decoder, samples.capsules[indices]),
    }
    return html.render_template("explorer.html", data=data)


def _serialize_example(samples: ModelSamples, index: Tensor) -> dict[str, Any]:
    image = Image.fromarray(tiles.make_image_grid(samples.load_images(index), 1))
    return {
        "image": html.encode_base64(tiles.encode_png(image)),
        "truth": samples.truth[index].nonzero().flatten().tolist(),
        "predicted": samples.predicted[index].nonzero().flatten().tolist(),
        "isCorrect": bool(samples.is_correct[index]),
        "capsules": _encode_tensor(samples.capsules[index]),
        "scores": samples.lengths[index].tolist(),
    }


def _serialize_couplings(maps: Tensor) -> dict[str, Any]:
    """Quantize `maps` `[T, J, rows, columns]` to int8 deviations from the uniform coupling."""
    output_indices = select_top_outputs(maps)
    uniform = maps[0].mean().item()  # less than 1 / J with leaky routing
    deviations = maps[:, output_indices] - uniform
    max_deviation = max(deviations.abs().max().item(), 0.01 * abs(uniform), 1e-9)
    return {
        "outputIndices": output_indices.tolist(),
        "uniform": uniform,
        "maxDeviation": max_deviation,
        "couplings": _encode_tensor((deviations / max_deviation * 127).round().to(torch.int8)),
    }


@torch.no_grad()
def _quantize_decoder(decoder: nn.Module, capsules: Tensor) -> list[dict[str, Any]]:
    """Serialize each linear layer as int8 if the pixels stay within PIXEL_TOLERANCE, else int16.

    The error is measured on `capsules` `[N, J, O]`, as they are and at random slider extremes.
    """
    generator = torch.Generator().manual_seed(0)
    labels = capsules.norm(dim=2).argmax(1).repeat(PROBES_PER_EXAMPLE)
    capsules = capsules.repeat(PROBES_PER_EXAMPLE, 1, 1)
    offsets = (torch.rand(capsules.shape, generator=generator) * 2 - 1).sign() * MAX_SLIDER_OFFSET
    probes = torch.cat([mask(capsules, labels), mask(capsules + offsets, labels)])
    expected = decoder(probes)
    quantized_decoder = copy.deepcopy(decoder)
    layers = []
    for layer in quantized_decoder.children():
        if not isinstance(layer, nn.Linear):
            continue
        weight = layer.weight.clone()
        for dtype in torch.int8, torch.int16:
            scales = weight.abs().amax(1, keepdim=True).clamp_min(1e-30) / torch.iinfo(dtype).max
            integers = (weight / scales).round().to(dtype)
            layer.weight.copy_(integers * scales)
            if (quantized_decoder(probes) - expected).abs().max() <= PIXEL_TOLERANCE:
                break
        layers.append(
            {
                "bytesPerWeight": dtype.itemsize,
                "weights": _encode_tensor(integers),
                "scales": _encode_tensor(scales),
                "biases": _encode_tensor(layer.bias),
            }
        )
    return layers


def _encode_tensor(values: Tensor) -> str:
    return html.encode_base64(values.detach().numpy().tobytes())
