"""The fast paths against the float64 oracle, and their compatibility with PyTorch's features."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.formulas import use_backend
from capsnet import CapsNet, dynamic_routing, squash
from capsnet.kernels import convolution, cpu, tiling
from capsnet.kernels.transform import build_transform

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2}
SMALL_SETTINGS = {"conv_channels": 16, "primary_types": 4, "decoder_hidden": (8,)}

parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
hypothesis_settings = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@contextmanager
def force_fast_paths(
    tile_size=(6, 6), dtype=torch.float32, use_onednn=True, is_compute_bound=cpu.IS_COMPUTE_BOUND
):
    """Use the fast paths at any network size, with `tile_size` and in small slices."""
    tuning = {key: value._replace(slice_channels=12) for key, value in tiling.TUNING.items()}
    with (
        mock.patch.object(convolution, "choose_tile_size", return_value=tile_size),
        mock.patch.dict(tiling.TUNING, tuning),
        mock.patch.object(tiling, "SLICE_POSITIONS", 400),
        mock.patch.multiple(cpu, MIN_ONEDNN_PRODUCTS=0, MIN_POOLED_BYTES=0),
        mock.patch.object(cpu, "HAS_ONEDNN", cpu.HAS_ONEDNN and use_onednn),
        mock.patch.object(convolution, "IS_COMPUTE_BOUND", is_compute_bound),
        make_autocast(dtype),
    ):
        yield


def make_autocast(dtype):
    return torch.autocast("cpu", enabled=dtype == torch.bfloat16)


def create_network_and_images(
    batch_size=4, image_shape=(1, 28, 28), class_count=10, dtype=torch.float32, **sizes
):
    """A network and images for which the first ReLU has the same active set in any precision.

    Rounding a feature across zero switches its gradient on or off, in any implementation of the
    convolution. So pixels and first weights lie on a coarse grid, where sums are exact.
    """
    torch.manual_seed(0)
    net = CapsNet(image_shape, class_count, **sizes)
    with torch.no_grad():
        for weight in net.conv.parameters():
            weight.copy_(torch.randint(-64, 65, weight.shape) / 512)
        net.primary.conv.bias.normal_(std=0.05)
    images = torch.randint(65, (batch_size, *image_shape)) / 64
    storage_dtype = torch.promote_types(dtype, torch.float32)
    return net.to(storage_dtype), images.to(storage_dtype).requires_grad_()


def assert_outputs_and_gradients_match(
    actual, expected, actual_leaves, expected_leaves, dtype, pooled=False
):
    """Compare the outputs, and the leaves' gradients along a random direction.

    With `pooled`, all gradients are compared as one vector.
    """
    direction = torch.randn_like(expected)
    actual_grads = torch.autograd.grad(actual, actual_leaves, direction.to(actual.dtype))
    expected_grads = torch.autograd.grad(expected, expected_leaves, direction)
    if pooled:
        actual_grads = [torch.cat([grad.flatten() for grad in actual_grads])]
        expected_grads = [torch.cat([grad.flatten() for grad in expected_grads])]
    pairs = zip([actual, *actual_grads], [expected, *expected_grads], strict=True)
    errors = [oracle.compute_relative_error(*pair) for pair in pairs]
    assert all(error < TOLERANCE[dtype] for error in errors), errors


def get_leaves(net, images):
    weights = (weight for name, weight in net.named_parameters() if not name.startswith("decoder"))
    return [tensor for tensor in (images, *weights) if tensor.requires_grad]


def assert_matches_oracle(capsules, net, images, dtype=torch.float32, pooled=False):
    net64, images64 = copy.deepcopy(net).double(), images.double()
    expected = oracle.compute_class_capsules(net64, images64)
    assert_outputs_and_gradients_match(
        capsules, expected, get_leaves(net, images), get_leaves(net64, images64), dtype, pooled
    )


@pytest.mark.slow
def test_default_network_uses_the_fused_convolution_and_matches_the_oracle():
    """One test for both dtypes, because the float64 oracle is slow at this size."""
    net, images = create_network_and_images(batch_size=24)  # enough for 6×6 tiles
    net64, images64 = copy.deepcopy(net).double(), images.double()
    capsules = oracle.compute_class_capsules(net64, images64)
    direction = torch.randn_like(capsules)
    expected = capsules, *torch.autograd.grad(capsules, get_leaves(net64, images64), direction)
    for dtype in torch.float32, torch.bfloat16:
        with (
            make_autocast(dtype),
            mock.patch.object(torch.nn.Conv2d, "forward", side_effect=AssertionError),
        ):
            capsules = net(images).capsules
        gradients = torch.autograd.grad(capsules, get_leaves(net, images), direction.to(capsules))
        pairs = zip([capsules, *gradients], expected, strict=True)
        errors = [oracle.compute_relative_error(*pair) for pair in pairs]
        assert all(error < TOLERANCE[dtype] for error in errors), (dtype, errors)


@pytest.mark.slow
@parametrize_dtype
@hypothesis_settings
@given(data=st.data())
def test_random_network_shapes_match_the_oracle(dtype, data):
    def draw_integer(low, high):
        return data.draw(st.integers(low, high))

    sizes = {
        "conv_channels": draw_integer(8, 30),
        "conv_kernel": draw_integer(1, 9),
        "conv_stride": draw_integer(1, 2),
        "primary_types": draw_integer(2, 5),
        "primary_dim": draw_integer(2, 8),
        "primary_kernel": draw_integer(1, 11),
        "primary_stride": draw_integer(1, 3),
        "class_dim": draw_integer(2, 16),
        "routing_iterations": draw_integer(1, 4),
        "decoder_hidden": (),
    }
    min_image_size = sizes["conv_kernel"] + (sizes["primary_kernel"] - 1) * sizes["conv_stride"]
    image_shape = (
        draw_integer(1, 3),
        min_image_size + draw_integer(0, 20),
        min_image_size + draw_integer(0, 20),
    )
    net, images = create_network_and_images(
        draw_integer(1, 7), image_shape, draw_integer(2, 12), dtype, **sizes
    )
    tile_size = tuple(draw_integer(1, tiling.TUNING[dtype].max_tile_size) for _ in range(2))
    with force_fast_paths(tile_size, dtype, data.draw(st.booleans()), data.draw(st.booleans())):
        # A tiny layer's gradient is a few sums that may cancel. In bf16, one exceeds the tolerance
        # in about 2% of these networks, with PyTorch's convolution too, so they are pooled.
        pooled = dtype == torch.bfloat16
        assert_matches_oracle(net(images).capsules, net, images, dtype, pooled)


@pytest.mark.slow
@hypothesis_settings
@given(
    batch_size=st.integers(1, 8),
    input_shape=st.tuples(st.integers(4, 200), st.sampled_from([4, 8])),
    output_shape=st.tuples(st.integers(1, 100), st.integers(2, 17)),
    iterations=st.integers(1, 5),
    gain=st.sampled_from([0.1, 1]),
)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [  # float64 always uses the reference backend
        *(("reference", dtype) for dtype in TOLERANCE),
        ("numba", torch.float32),
        ("numba", torch.bfloat16),
    ],
    ids=str,
)
def test_routing_matches_the_oracle(
    backend, dtype, batch_size, input_shape, output_shape, iterations, gain
):
    torch.manual_seed(0)
    storage_dtype = torch.promote_types(dtype, torch.float32)
    inputs = squash(torch.randn(batch_size, *input_shape, dtype=storage_dtype))
    # At a gain of 1, outputs start about half a unit long, and the couplings are far from uniform.
    std = gain * output_shape[0] / (input_shape[0] * output_shape[1]) ** 0.5
    weight = std * torch.randn(
        output_shape[0], input_shape[0], output_shape[1], input_shape[1], dtype=storage_dtype
    )
    tensors = [inputs.requires_grad_(), weight.requires_grad_()]
    tensors64 = [tensor.double() for tensor in tensors]
    with force_fast_paths(dtype=dtype), use_backend(backend):
        actual = dynamic_routing(*tensors, iterations)
        assert_outputs_and_gradients_match(
            actual,
            oracle.compute_dynamic_routing(*tensors64, iterations),
            tensors,
            tensors64,
            dtype,
        )


@pytest.mark.parametrize(("dtype", "product_count"), [(torch.float32, 361), (torch.bfloat16, 537)])
def test_product_count_of_the_default_primary_convolution(dtype, product_count):
    filter_sizes = [(5, 5), (5, 4), (4, 5), (4, 4)]
    assert (
        sum(len(build_transform((6, 6), size, dtype).filter_matrix) for size in filter_sizes)
        == product_count
    )


@parametrize_dtype
def test_single_image_uses_swapped_operands_and_matches_the_oracle(dtype):
    net, images = create_network_and_images(
        batch_size=1, image_shape=(3, 28, 31), dtype=dtype, conv_channels=32
    )
    function = convolution._convolve_with_swapped_operands
    with (
        make_autocast(dtype),
        mock.patch.object(convolution, function.__name__, wraps=function) as spy,
    ):
        capsules = net(images).capsules
    assert spy.called
    assert_matches_oracle(capsules, net, images, dtype)


def test_bmm_keeps_fp32_accuracy_and_restores_the_precision_flag():
    a, b = torch.randn(8, 100, 256), torch.randn(8, 256, 128)
    original_precision = torch.backends.mkldnn.matmul.fp32_precision
    assert oracle.compute_relative_error(cpu.bmm(a, b), a.double() @ b.double()) < 1e-6
    assert torch.backends.mkldnn.matmul.fp32_precision == original_precision


def test_small_workloads_use_the_pytorch_convolution():
    plan = tiling.ConvolutionPlan((9, 9), (1, 2), (1, 256, 256), torch.bfloat16)
    assert tiling.choose_tile_size(plan, 100, (6, 6), True) == (6, 6)
    assert tiling.choose_tile_size(plan, 1, (6, 6), True) is None
    assert tiling.choose_tile_size(plan._replace(channels=(1, 8, 8)), 8, (6, 6), True) is None


@pytest.mark.parametrize("frozen_layer", ["conv", "primary", "routed"])
def test_frozen_weights_match_the_oracle(frozen_layer):
    net, images = create_network_and_images(**SMALL_SETTINGS)
    net.get_submodule(frozen_layer).requires_grad_(False)
    with force_fast_paths():
        assert_matches_oracle(net(images.detach()).capsules, net, images.detach())


def test_second_derivatives_match_the_oracle():
    net, images = create_network_and_images(dtype=torch.float64, **SMALL_SETTINGS)

    def compute_image_gradient(capsules):
        return torch.autograd.grad(capsules.square().sum(), images, create_graph=True)[0]

    weights = [net.conv.weight, net.primary.conv.weight, net.routed[0].weight]
    with force_fast_paths():
        actual = compute_image_gradient(net(images).capsules)
        assert_outputs_and_gradients_match(
            actual,
            compute_image_gradient(oracle.compute_class_capsules(net, images)),
            weights,
            weights,
            torch.float64,
        )


def test_inference_reflects_weight_updates_and_stores_no_state():
    net, images = create_network_and_images(**SMALL_SETTINGS)
    pickled_bytes = len(pickle.dumps(net))
    build_transform.cache_clear()
    with force_fast_paths():
        for mode in (torch.inference_mode, torch.no_grad):
            net.primary.conv.weight.data.mul_(-2)
            with mode():
                error = oracle.compute_relative_error(
                    net(images).capsules, oracle.compute_class_capsules(net, images)
                )
            assert error < 1e-4
        assert_matches_oracle(net(images).capsules, net, images)
    assert len(pickle.dumps(net)) == pytest.approx(pickled_bytes, abs=100)


def test_empty_batch_gives_empty_output_and_zero_gradient():
    net, images = create_network_and_images(batch_size=0, **SMALL_SETTINGS)
    output = net(images)
    output.lengths.sum().backward()
    assert output.capsules.shape == (0, 10, 16)
    assert not net.conv.weight.grad.any()


def test_zero_images_give_exactly_zero_capsules():
    with force_fast_paths(dtype=torch.bfloat16):
        assert not CapsNet(**SMALL_SETTINGS)(torch.zeros(2, 1, 28, 28)).capsules.any()


@pytest.mark.parametrize("layer", ["conv", "primary", "primary.conv"])
def test_hooks_are_called(layer):
    net, images = create_network_and_images(**SMALL_SETTINGS)
    hook = mock.Mock(return_value=None)
    net.get_submodule(layer).register_forward_hook(hook)
    with force_fast_paths():
        net(images)
    hook.assert_called_once()


def test_concurrent_threads_compute_independent_gradients():
    net, images = create_network_and_images(batch_size=8, **SMALL_SETTINGS)

    def compute_gradient(index):
        with make_autocast(torch.bfloat16 if index % 2 else torch.float32):
            lengths = net(images[index : index + 1]).lengths
        return torch.autograd.grad(lengths.sum(), net.primary.conv.weight)[0]

    with force_fast_paths(), ThreadPoolExecutor(4) as pool:
        expected = [compute_gradient(index).clone() for index in range(8)]
        torch.testing.assert_close(list(pool.map(compute_gradient, range(8))), expected)


def test_pooled_buffer_is_reused_only_after_its_last_view_is_freed():
    weight = torch.empty(cpu.MIN_POOLED_BYTES + 1)
    view = cpu.allocate_pooled_like(weight)[:4].detach()
    other = cpu.allocate_pooled_like(weight)
    address = view.data_ptr()
    assert other.data_ptr() != address
    del view
    assert cpu.allocate_pooled_like(weight).data_ptr() == address


def test_fused_adam_on_permuted_weights_matches_adam_on_contiguous_weights():
    net, images = create_network_and_images(dtype=torch.float64, **SMALL_SETTINGS)
    plain_net = copy.deepcopy(net)
    for weight in plain_net.parameters():
        weight.data = weight.data.contiguous()
    optimizers = [torch.optim.Adam(m.parameters(), fused=m is net) for m in (net, plain_net)]
    for _ in range(3):
        with force_fast_paths():
            net(images).capsules[:, 0].sum().backward()
        oracle.compute_class_capsules(plain_net, images)[:, 0].sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(net.state_dict(), plain_net.state_dict())


@pytest.mark.slow
def test_network_compiles_without_graph_breaks():
    net, images = create_network_and_images(**SMALL_SETTINGS)
    with force_fast_paths():
        capsules = torch.compile(net, fullgraph=True, backend="aot_eager")(images).capsules
    assert_matches_oracle(capsules, net, images)


@pytest.mark.slow
def test_network_exports_with_a_dynamic_batch_size():
    net, images = create_network_and_images(**SMALL_SETTINGS)
    with force_fast_paths():
        dynamic_shapes = [{0: torch.export.Dim("batch")}]
        program = torch.export.export(net, (images.detach(),), dynamic_shapes=dynamic_shapes)
    for batch_size in (1, 3):
        torch.testing.assert_close(program.module()(images[:batch_size]), net(images[:batch_size]))


def test_training_step_needs_no_host_synchronization():
    """The meta device uses CUDA's code path, and raises if a value is read."""
    net = CapsNet(**SMALL_SETTINGS).to("meta")
    output = net(torch.empty(4, 1, 28, 28, device="meta"))
    (output.lengths.sum() + net.reconstruct(output.capsules).sum()).backward()


def test_vmap_matches_the_batched_forward_pass():
    net, images = create_network_and_images(**SMALL_SETTINGS)
    with force_fast_paths():
        mapped = torch.func.vmap(net)(images.unsqueeze(1)).lengths
        torch.testing.assert_close(mapped.squeeze(1), net(images).lengths)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_matches_the_oracle(dtype):
    net, images = (x.cuda() for x in create_network_and_images())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
            capsules = net(images).capsules
        assert_matches_oracle(capsules, net, images, dtype)
