"""The Triton backend against the float64 oracle.

These tests run on a GPU. Without one, `test_backends.py` runs those that can under Triton's
interpreter, which needs a process that starts with TRITON_INTERPRET=1.
"""

import copy
import os
from unittest import mock

import oracle
import pytest
import torch

from benchmarks.formulas import METHODS, create_routing_arguments, use_backend
from benchmarks.routings import compute_gradients
from capsnet import CapsNet, CapsuleLayer, ConvCapsuleLayer, Votes
from capsnet.kernels.backends import selection

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = torch.cuda.is_available() and not IS_INTERPRETED
DEVICE = "cuda" if HAS_GPU else "cpu"

pytestmark = pytest.mark.skipif(not (HAS_GPU or IS_INTERPRETED), reason="needs a GPU")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

SMALL_SHAPES = {  # of the inputs [B, I, D] and of the weight [J, T, P, Q]
    "odd": ((3, 3, 6), (3, 3, 9, 6)),
    "shared 4x4": ((3, 21, 16), (1, 7, 4, 4)),
    "5x5": ((1, 1, 25), (1, 1, 5, 5)),
}
GPU_SHAPES = {  # the interpreter is too slow for more
    "one value": ((1, 1, 1), (1, 1, 1, 1)),
    "paper": ((100, 1152, 8), (10, 1152, 16, 8)),
    "convolutional 4x4": ((301, 288, 16), (32, 288, 4, 4)),
    "shared odd": ((67, 1001, 12), (13, 77, 20, 12)),
    "largest": ((7, 19, 64), (3, 19, 128, 64)),
}
ROUTING_SHAPE = (37, 150, 16, 5, 16) if HAS_GPU else (2, 4, 4, 2, 4)


@pytest.fixture(autouse=True)
def select_triton():
    torch.manual_seed(0)
    with use_backend("triton"):
        yield


def create_operands(input_shape, weight_shape):
    """The arguments of `oracle.compute_vote_sums`."""
    batch_size, input_count, dim = input_shape
    output_count, _, height, width = weight_shape
    pose_shape = batch_size, output_count, dim // width * height
    shapes = input_shape, weight_shape, (*pose_shape[:2], input_count), pose_shape, pose_shape
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def compute_sums(inputs, weight, couplings, outputs, center):
    votes = Votes(inputs, weight)
    sums_over_inputs = votes.weighted_sum(couplings), votes.weighted_squares(couplings, center)
    return *sums_over_inputs, votes.agreement(outputs), votes.distance(center, outputs)


def run_with_gradients(function, operands, **options):
    """The results, and then the gradients along a fixed direction."""
    results = function(*operands)
    directions = [torch.arange(r.numel()).cos().view(r.shape).to(r) for r in results]
    leaves = [operand for operand in operands if operand.requires_grad]
    return *results, *torch.autograd.grad(results, leaves, directions, **options)


def assert_all_close(actual, expected, tolerance=1e-5):
    errors = [oracle.compute_relative_error(a, b) for a, b in zip(actual, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


def assert_matches_oracle(function, operands):
    expected = run_with_gradients(oracle.compute_vote_sums, [t.double() for t in operands])
    from capsnet.kernels.backends import triton_launch

    compute = triton_launch.compute_weight_derivative
    with mock.patch.object(triton_launch, "compute_weight_derivative", wraps=compute) as spy:
        assert_all_close(run_with_gradients(function, operands), expected)
    spy.assert_called_once()  # for all four sums


@pytest.mark.parametrize(
    "name", [*SMALL_SHAPES, *(pytest.param(name, marks=needs_gpu) for name in GPU_SHAPES)]
)
def test_sums_and_gradients_match_the_oracle(name):
    operands = create_operands(*(SMALL_SHAPES | GPU_SHAPES)[name])
    assert_matches_oracle(compute_sums, operands)


def test_broadcast_strided_and_frozen_operands_match_the_oracle():
    inputs, weight, couplings, outputs, center = create_operands((2, 4, 4), (2, 4, 4, 4))
    strided = inputs.detach().mT.contiguous().mT
    operands = strided, weight, couplings[:, :, :1], outputs[:1], center.detach()
    assert_matches_oracle(compute_sums, operands)


@pytest.mark.parametrize("method", METHODS)
def test_routing_matches_its_formula_under_autocast(method):
    routing, _ = METHODS[method]
    routing_arguments = create_routing_arguments(method, ROUTING_SHAPE, device=DEVICE)
    if "iterations" in routing_arguments and not HAS_GPU:
        routing_arguments["iterations"] = 2
    float64_copy = {
        name: value.double() if isinstance(value, torch.Tensor) else value
        for name, value in routing_arguments.items()
    }
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = compute_gradients(routing, routing_arguments)
    expected = compute_gradients(routing, float64_copy)  # float64 uses the reference backend
    assert_all_close(actual, expected, 1e-3)


def test_gradients_are_correct_with_more_sums_than_slots_and_a_retained_graph():
    inputs, weight, _, outputs, _ = create_operands((1, 2, 4), (1, 2, 4, 4))
    votes = Votes(inputs, weight)
    first, *others = (votes.agreement(outputs.detach()).sum() for _ in range(8))
    first_gradient = torch.autograd.grad(first, weight, retain_graph=True)[0]
    assert_all_close(torch.autograd.grad([first, *others], weight), [8 * first_gradient])


def test_second_derivatives_match_the_oracle():
    def compute_second_derivatives(function, operands):
        gradients = run_with_gradients(function, operands, create_graph=True)[4:]
        return torch.autograd.grad([gradient.sin().sum() for gradient in gradients], operands)

    operands = create_operands((2, 2, 9), (2, 1, 3, 3))
    expected = compute_second_derivatives(oracle.compute_vote_sums, [t.double() for t in operands])
    assert_all_close(compute_second_derivatives(compute_sums, operands), expected, 1e-3)


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_compiled_sums_match_the_oracle(has_graph_break):
    def run_with_graph_break(inputs, weight, couplings, outputs, center):
        votes = Votes(inputs, weight)
        total, agreement = votes.weighted_sum(couplings), votes.agreement(outputs)
        torch._dynamo.graph_break()  # autograd then gives unused slots a gradient of zero
        squares = votes.weighted_squares(couplings, center)
        return total, squares, agreement, votes.distance(center, outputs)

    compiled = torch.compile(
        run_with_graph_break if has_graph_break else compute_sums,
        fullgraph=not has_graph_break,
        backend="inductor" if HAS_GPU else "aot_eager",
    )
    assert_matches_oracle(compiled, create_operands((2, 2, 3), (2, 2, 3, 3)))


def test_shared_weight_is_saved_without_expansion():
    layer = CapsuleLayer(8, 16, 2, 16, 1, types=2, matrix_poses=True, routing="em").to(DEVICE)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
        layer(torch.randn(1, 8, 16, device=DEVICE))
    assert layer.weight.numel() in sizes and max(sizes) < 4 * layer.weight.numel()


@needs_gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_cuda_graph_replay_is_bit_exact(is_compiled):
    routing_arguments = create_routing_arguments("em", ROUTING_SHAPE, device=DEVICE)
    function = METHODS["em"][0]
    if is_compiled:
        function = torch.compile(function, fullgraph=True)
    compute_gradients(function, routing_arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = compute_gradients(function, routing_arguments)
    for _ in range(5):
        routing_arguments["inputs"].detach().normal_()
        graph.replay()
        torch.testing.assert_close(
            replayed, compute_gradients(function, routing_arguments), rtol=0, atol=0
        )


@needs_gpu
def test_convolutional_em_never_builds_the_votes():
    layer = ConvCapsuleLayer(32, 16, 32, 16, 3, routing="em", matrix_poses=True).cuda()
    poses = torch.randn(8, 9, 9, 32, 16, device="cuda")
    float64_copy = copy.deepcopy(layer).double()
    vote_bytes = 4 * (8 * 7 * 7) * 32 * (3 * 3 * 32) * 16
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    layer(poses).sin().sum().backward()
    assert torch.cuda.max_memory_allocated() - initial_bytes < vote_bytes
    float64_copy(poses.double()).sin().sum().backward()
    assert_all_close([layer.weight.grad], [float64_copy.weight.grad], 1e-3)


@needs_gpu
def test_a_compiled_network_matches_the_reference_backend():
    settings = {"conv_channels": 16, "primary_types": 4, "primary_dim": 16, "matrix_poses": True}
    net = CapsNet(**settings, routing="em", shared_weights=True).cuda()
    images = torch.rand(64, 1, 28, 28, device="cuda")
    weight = net.routed[0].weight

    def compute_weight_gradient(function, backend):
        with use_backend(backend), torch.autocast("cuda", torch.bfloat16):
            return torch.autograd.grad(function(images).capsules.sin().sum(), weight)

    expected = compute_weight_gradient(net, "reference")
    for backend in "triton", "auto":
        actual = compute_weight_gradient(torch.compile(net, fullgraph=True), backend)
        assert_all_close(actual, expected, 5e-2)


@needs_gpu
@pytest.mark.parametrize(("batch_size", "is_large"), [(100, False), (800, True)])
def test_auto_selects_triton_for_large_layers_on_measured_gpus(batch_size, is_large):
    inputs = torch.rand(batch_size, 1152, 8, device="cuda")
    weight = torch.rand(10, 1152, 16, 8, device="cuda")
    with use_backend("auto"):
        backend = selection.create_backend(inputs, weight)
    is_measured = torch.cuda.get_device_capability() == (9, 0)
    assert (type(backend).__name__ == "TritonBackend") == (is_large and is_measured)
