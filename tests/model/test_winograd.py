"""The Winograd convolution against PyTorch's convolution in float64."""

import copy
from contextlib import contextmanager
from unittest import mock

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from capsnet import CapsNet
from capsnet.kernels import winograd
from capsnet.layers.convolution import Conv, init_glorot

THRESHOLDS = (
    "MIN_CHANNELS",
    "MIN_TILE_COUNT",
    "MIN_PRODUCT_RATIO",
    "MIN_TRAINING_PRODUCTS",
    "MIN_INFERENCE_PRODUCTS",
)


@contextmanager
def force_winograd():
    """Use the Winograd convolution at any size, in small slices. Yields a spy on it."""
    with (
        mock.patch.multiple(winograd, SLICE_TILE_COUNT=5, **dict.fromkeys(THRESHOLDS, 0)),
        patch_winograd_with_spy() as spy,
    ):
        yield spy


def patch_winograd_with_spy():
    function = winograd._WinogradConvolution
    return mock.patch.object(function, "apply", wraps=function.apply)


def compute_output_and_gradients(conv, maps, second_order=False):
    output = conv(maps)
    leaves = [tensor for tensor in (maps, *conv.parameters()) if tensor.requires_grad]
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(output.shape, generator=generator).to(output.dtype)
    gradients = torch.autograd.grad(output, leaves, direction, create_graph=second_order)
    if second_order:
        gradients = torch.autograd.grad(gradients[0].square().sum(), leaves[1])
    return [output, *gradients]


def assert_matches_pytorch(conv, maps, **options):
    expected = compute_output_and_gradients(copy.deepcopy(conv).double(), maps.double(), **options)
    with force_winograd() as spy:
        actual = compute_output_and_gradients(conv, maps, **options)
    assert spy.called
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]
    assert max(map(oracle.compute_relative_error, actual, expected)) < 1e-4


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    batch_size=st.integers(1, 7),
    channels=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    kernel_size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    extra_size=st.tuples(st.integers(0, 25), st.integers(0, 25)),
    bias=st.booleans(),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_random_shapes_match_pytorch(
    batch_size, channels, kernel_size, padding, extra_size, bias, layout
):
    torch.manual_seed(0)
    conv = Conv(*channels, kernel_size, padding=padding, bias=bias).to(memory_format=layout)
    height, width = kernel_size[0] + extra_size[0], kernel_size[1] + extra_size[1]
    maps = torch.randn(batch_size, channels[0], height, width).relu()
    assert_matches_pytorch(conv, maps.to(memory_format=layout).requires_grad_())


def test_frozen_weights_or_inputs_match_pytorch():
    maps = torch.randn(4, 6, 9, 9)
    assert_matches_pytorch(Conv(6, 5, 3), maps)
    assert_matches_pytorch(Conv(6, 5, 3).requires_grad_(False), maps.requires_grad_())


def test_second_derivatives_match_pytorch():
    maps = torch.randn(4, 6, 9, 9, requires_grad=True)
    assert_matches_pytorch(Conv(6, 5, 3, padding=1), maps, second_order=True)


@pytest.mark.slow
@pytest.mark.parametrize(("stem", "layer_count"), [("deep", 3), ("efficient", 2)])
def test_stems_use_winograd_for_large_fp32_batches_and_match_float64(stem, layer_count):
    # In training mode, PyTorch's BatchNorm alone has a relative error of 1e-4.
    net = CapsNet(stem=stem).eval()
    images = torch.rand(64, 1, 28, 28)
    with patch_winograd_with_spy() as spy:
        lengths = net(images).lengths
        with torch.autocast("cpu"):
            net(images[:16])
        with torch.no_grad():
            net(images[:2])
    assert spy.call_count == layer_count
    assert oracle.compute_relative_error(lengths, net.double()(images.double()).lengths) < 1e-4


@pytest.mark.parametrize("shape", [(4, 7, 9, 9), (4, 6, 2, 9)])
def test_incompatible_maps_raise_the_pytorch_error(shape):
    with force_winograd(), pytest.raises(RuntimeError, match=r"channels|Kernel size"):
        Conv(6, 5, 3)(torch.rand(shape))


def test_strided_pointwise_convolution_trains_on_few_channels():
    layer = init_glorot(Conv(4, 8, 1, 2))
    maps = torch.rand(50, 4, 28, 27).to(memory_format=torch.channels_last).requires_grad_()
    results = []
    for outputs in layer(maps), torch.conv2d(maps.double(), layer.weight.double(), None, 2).float():
        results.append(
            [outputs, *torch.autograd.grad(outputs.square().mean(), [maps, layer.weight])]
        )
    torch.testing.assert_close(*results)
