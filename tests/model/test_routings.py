"""The six routings against their reference values and plain formulas, and the layers on them."""

import inspect
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import compute_relative_error

from benchmarks.formulas import METHODS, create_routing_arguments, use_backend
from capsnet import (
    CapsNet,
    CapsuleLayer,
    Capsules,
    ConvCapsuleLayer,
    Votes,
    dynamic_routing,
    spread_loss,
)
from capsnet.kernels import vote_loops
from capsnet.kernels.backends import reference
from capsnet.routing.variational import digamma

REFERENCE = np.load(Path(__file__).with_name("routings.npz"))
parametrize_methods = pytest.mark.parametrize("method", METHODS)
parametrize_backends = pytest.mark.parametrize("backend", ["numba", "reference"])


def compute_results_and_gradients(function, operands, upstream=None):
    results = function(**operands)
    results = results if isinstance(results, tuple) else (results,)
    tensors = {name: value for name, value in operands.items() if isinstance(value, torch.Tensor)}
    if not upstream:
        upstream = [
            torch.arange(result.numel()).cos().view(result.shape).to(result) for result in results
        ]
    gradients = torch.autograd.grad(results, list(tensors.values()), upstream)
    named_results = dict(zip(("poses", "scores"), results, strict=False))
    return named_results | {
        f"grad_{name}": grad for name, grad in zip(tensors, gradients, strict=True)
    }


@parametrize_backends
@pytest.mark.parametrize("case", [0, 1])
@pytest.mark.parametrize("method", list(METHODS)[1:])
def test_routing_matches_stored_reference_values(method, case, backend):
    prefix = f"{method}/{case}/"
    function = METHODS[method][0]
    saved = {
        key.removeprefix(prefix): torch.tensor(REFERENCE[key])
        for key in REFERENCE
        if key.startswith(prefix)
    }
    operands = {
        name: int(saved[name]) if name == "iterations" else saved[name].float().requires_grad_()
        for name in inspect.getfullargspec(function).args
    }
    upstream = [saved[key].float() for key in ("upstream_poses", "upstream_scores") if key in saved]
    with use_backend(backend):
        actual = compute_results_and_gradients(function, operands, upstream)
    assert actual.keys() == {key for key in saved if key.startswith(("grad_", "poses", "scores"))}
    for name, value in actual.items():
        assert compute_relative_error(value, saved[name]) < 1e-4, name


@parametrize_methods
@pytest.mark.parametrize("shape", [(1, 3, 8, 2, 1), (150, 21, 8, 3, 19), (70, 300, 4, 5, 16)])
def test_numba_backend_handles_partial_blocks(method, shape):
    """Shapes that leave a vector, a group of images and a block of rows partly filled."""
    torch.manual_seed(0)
    routing, formula = METHODS[method]
    float64_operands = create_routing_arguments(method, shape, dtype=torch.float64)
    operands = {
        name: value.float() if isinstance(value, torch.Tensor) else value
        for name, value in float64_operands.items()
    }
    with use_backend("numba"):
        actual = compute_results_and_gradients(routing, operands)
    with mock.patch.object(torch.Tensor, "float", lambda tensor: tensor):
        expected = compute_results_and_gradients(formula, float64_operands)
    for name, value in actual.items():
        assert (value - expected[name]).norm() <= 1e-4 * expected[name].norm() + 1e-6, name


@parametrize_methods
def test_sliced_reference_inference_matches_unsliced(method):
    operands = create_routing_arguments(method, (7, 20, 8, 4, 6), dtype=torch.float64)
    expected = METHODS[method][0](**operands)
    with (
        torch.no_grad(),
        mock.patch.object(reference, "MAX_SLICE_PRODUCTS", 3 * operands["weight"].numel()),
    ):
        torch.testing.assert_close(METHODS[method][0](**operands), expected)


@parametrize_methods
def test_reference_inference_by_output_matches_float64(method, monkeypatch):
    float64_operands = create_routing_arguments(method, (7, 20, 8, 4, 6), dtype=torch.float64)
    operands = {
        name: value.float() if isinstance(value, torch.Tensor) else value
        for name, value in float64_operands.items()
    }
    routing = METHODS[method][0]
    expected = routing(**float64_operands)
    monkeypatch.setattr(reference, "MIN_ONEDNN_PRODUCTS", 0)
    monkeypatch.setattr(reference, "MAX_SLICE_INPUT_VALUES", 0)
    monkeypatch.setattr(reference, "MIN_SLICE_SAMPLES", 3)
    monkeypatch.setattr(reference, "matmul", mock.Mock(wraps=reference.matmul))
    with torch.inference_mode(), use_backend("reference"):
        actual = routing(**operands)
    assert reference.matmul.called
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_dtype=False)


def test_results_are_bit_equal_across_thread_counts():
    operands = create_routing_arguments("dynamic", (130, 40, 8, 5, 16))
    original_thread_count = torch.get_num_threads()
    actual = []
    try:
        for thread_count in 1, 2:
            torch.set_num_threads(thread_count)
            with mock.patch.object(vote_loops, "MIN_PARALLEL_PRODUCTS", 0):
                votes = Votes(operands["inputs"], operands["weight"])
                total = votes.weighted_sum(votes.inputs[:, None, :, 0].detach())
                actual.append([total, *torch.autograd.grad(total.sum(), votes.weight)])
            assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(original_thread_count)
    torch.testing.assert_close(*actual, rtol=0, atol=0)


@parametrize_methods
def test_numba_second_derivatives_match_reference(method):
    torch.manual_seed(0)
    operands = create_routing_arguments(method, (3, 20, 8, 4, 6))
    actual = []
    for backend in "numba", "reference":
        with use_backend(backend):
            results = METHODS[method][0](**operands)
        pose = results[0] if isinstance(results, tuple) else results
        (gradient,) = torch.autograd.grad(pose.sin().sum(), operands["inputs"], create_graph=True)
        actual += torch.autograd.grad(gradient.square().sum(), operands["weight"])
    assert compute_relative_error(*actual) < 1e-3


@parametrize_methods
@parametrize_backends
@pytest.mark.parametrize("precision", ["fp32", "autocast", "bf16"])
@pytest.mark.parametrize("case", ["inputs", "activations", "identical", "one active", "random"])
def test_outputs_and_gradients_are_finite(method, backend, precision, case):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    operands = create_routing_arguments(method, (3, 20, 8, 4, 6), dtype=dtype)
    with torch.no_grad():
        if case in operands:
            operands[case].zero_()
        if case == "identical":
            operands["inputs"][:] = operands["inputs"][:, :1].clone()
            operands["weight"][:] = operands["weight"][:, :1].clone()
        if case == "one active" and "activations" in operands:
            operands["activations"][:, 1:] = 0
    with use_backend(backend), torch.autocast("cpu", enabled=precision == "autocast"):
        actual = compute_results_and_gradients(METHODS[method][0], operands)
    assert [name for name, value in actual.items() if not value.isfinite().all()] == []


def test_numba_backend_rejects_incompatible_shapes():
    with use_backend("numba"):
        votes = Votes(torch.ones(2, 20, 8), torch.ones(3, 20, 4, 8))
        with pytest.raises(RuntimeError, match="size"):
            votes.weighted_sum(torch.ones(2, 3, 19))
        with pytest.raises(ValueError, match="do not fit"):
            Votes(torch.ones(2, 19, 8), votes.weight)


def test_routing_scale_multiplies_agreements():
    inputs, weight, _ = create_routing_arguments("dynamic", (3, 20, 8, 4, 6)).values()
    votes = Votes(inputs, weight)
    trace = []
    layer = CapsuleLayer(20, 8, 4, 6, 2, routing_scale=7.0)
    layer.weight.data = weight.data
    torch.testing.assert_close(layer(inputs, trace), dynamic_routing(inputs, weight, 2, scale=7))
    first = dynamic_routing(inputs, weight, 1)
    torch.testing.assert_close(trace[1], (7 * votes.agreement(first)).softmax(1))


def test_exported_digamma_matches_torch():
    x = torch.logspace(0, 5, 200, dtype=torch.float64)
    with mock.patch.object(torch.compiler, "is_exporting", return_value=True):
        assert (digamma(x) - x.digamma()).abs().max() < 1e-7


def test_spread_loss_values():
    scores = torch.tensor([[0.9, 0.5, 0.0], [0.2, 0.4, 0.3]])
    losses = spread_loss(scores, torch.tensor([0, 0]), 0.5, reduce=False)
    assert losses.tolist() == pytest.approx([0.1**2, 0.7**2 + 0.6**2])
    multilabel_loss = spread_loss(scores[:1], torch.tensor([[1, 1, 0]]), 0.7)
    assert multilabel_loss.item() == pytest.approx(0.2**2)


def randomize_weights(layer):
    for weight in layer.parameters():
        weight.data.normal_(std=0.3)
    return layer.eval()


def test_matrix_pose_votes_are_matrix_products():
    layer = CapsuleLayer(5, 9, 2, 9, matrix_poses=True)
    poses = torch.randn(4, 5, 3, 3)
    assert layer.weight.shape == (2, 5, 3, 3)
    expected = (poses[:, None] @ layer.weight.mT).flatten(3)
    torch.testing.assert_close(Votes(poses.flatten(2), layer.weight).dense(), expected)
    with pytest.raises(ValueError, match="square number"):
        CapsuleLayer(5, 8, 2, 16, matrix_poses=True)


def test_layers_reject_invalid_settings_and_shapes():
    with pytest.raises(ValueError, match="pass `types`"):
        CapsuleLayer(12, 8, 4, 6, shared_weights=True)
    with pytest.raises(ValueError, match=r"inputs must be \[B, rows, columns, 4, 8\]"):
        ConvCapsuleLayer(4, 8, 2, 8, 3)(torch.ones(2, 4, 8, 6, 6))
    with pytest.raises(ValueError, match="a layer with I=12 and D=8"):
        CapsuleLayer(12, 8, 4, 6, types=3)(torch.ones(2, 24, 8))
    with pytest.raises(ValueError, match=r"activations must be \[B, I\]"):
        Votes(torch.ones(2, 5, 8), torch.ones(3, 5, 4, 8), torch.ones(2, 5, 1))


@parametrize_methods
def test_shared_weights_are_position_invariant(method):
    layer = randomize_weights(CapsuleLayer(12, 8, 4, 6, types=3, routing=method))
    inputs = torch.randn(2, 4, 3, 8)
    torch.testing.assert_close(layer(inputs.flatten(1, 2)), layer(inputs.flip(1).flatten(1, 2)))
    assert not layer(inputs.flatten(1, 2)).allclose(layer(inputs.flip(2).flatten(1, 2)))
    settings = {"stem": "deep", "routing": method, "shared_weights": True, "decoder": "none"}
    with torch.device("meta"):
        nets = [CapsNet((1, side, side), **settings) for side in (28, 64)]
    assert len({sum(weight.numel() for weight in net.parameters()) for net in nets}) == 1


@parametrize_methods
def test_conv_layer_matches_dense_layer_on_each_window(method):
    conv = randomize_weights(ConvCapsuleLayer(2, 8, 3, 4, 3, stride=2, padding=1, routing=method))
    dense = CapsuleLayer(18, 8, 3, 4, routing=method).eval()
    dense.load_state_dict(conv.state_dict())
    pose, activation = torch.randn(2, 5, 7, 2, 8), torch.rand(2, 5, 7, 2)
    outputs = conv(Capsules(pose.flatten(1, 3), activation.flatten(1), (5, 7)))
    assert outputs.grid == (3, 4) and conv(pose).shape == (2, 3, 4, 3, 4)
    pose_and_activation = torch.cat([pose, activation[..., None]], 4)
    padded = torch.nn.functional.pad(pose_and_activation, (0, 0, 0, 0, 1, 1, 1, 1))
    for row, column in (0, 0), (1, 2), (2, 3):
        window = padded[:, 2 * row : 2 * row + 3, 2 * column : 2 * column + 3].flatten(1, 3)
        expected = dense(Capsules(window[..., :8], window[..., 8]))
        start = 3 * (4 * row + column)
        torch.testing.assert_close(outputs.pose[:, start : start + 3], expected.pose)
        torch.testing.assert_close(outputs.scores[:, start : start + 3], expected.scores)


def test_conv_layer_traces_couplings_on_input_grid():
    conv = randomize_weights(ConvCapsuleLayer(2, 8, 3, 4, 2, stride=2, routing="self"))
    trace = []
    pose = torch.randn(1, 4, 5, 2, 8)
    conv(pose, trace)
    couplings = trace[0].view(3, 4, 5, 2)
    gate, bias = conv.routing.gate[:, 3], conv.routing.gate_bias[:, 3]  # row 0, column 1, type 1
    torch.testing.assert_close(
        couplings[:, 2, 3, 1], (20 * (gate @ pose[0, 2, 3, 1] + bias)).softmax(0)
    )
    assert couplings[:, :, 4].unique().tolist() == pytest.approx([1 / 3])
