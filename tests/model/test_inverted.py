"""The ResNet stem, concurrent routing and the recipe `inverted-cifar10`."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn import functional as F

from capsnet import CapsNet
from capsnet.layers.convolutional import ConvCapsuleLayer
from capsnet.sizes import measure_network

RECIPE = Path(__file__).parents[2] / "conf/recipes/inverted-cifar10.yaml"
RECIPE_MODEL = yaml.safe_load(RECIPE.read_text())["model"]
SMALL_MODEL = RECIPE_MODEL | {
    "resnet_widths": [4, 6],
    "resnet_blocks": [1, 2],
    "primary_types": 2,
    "conv_capsules": [{"types": 3, "dim": 16, "stride": 2, "padding": 0}, [4, 16, 3, 1]],
}
IMAGE_SHAPE = 3, 14, 18


def build_network(**settings):
    torch.manual_seed(0)
    net = CapsNet(IMAGE_SHAPE, 5, **SMALL_MODEL | settings)
    for name, weight in net.named_parameters():
        if ".norm." in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return net


def route_once(layer, inputs, previous):
    """One iteration on materialized votes. Poses are [B, rows, columns, types, size]."""
    if isinstance(layer, ConvCapsuleLayer):
        padded = F.pad(inputs, (0, 0, 0, 0, *[layer.padding] * 4))
        size, stride = layer.kernel_size, layer.stride
        windows = padded.unfold(1, size, stride).unfold(2, size, stride)
        windows = windows.permute(0, 1, 2, 5, 6, 3, 4).flatten(3, 5)
    else:
        windows = inputs.flatten(1, 3)[:, None, None]
    pose_rows = windows.unflatten(4, (-1, layer.weight.shape[3]))
    votes = torch.einsum("bhwirq,jipq->bhwjirp", pose_rows, layer.weight).flatten(5)
    logits = torch.zeros_like(votes[..., 0])
    if previous is not None:
        logits = (votes * previous.unsqueeze(4)).sum(5) / votes.shape[5] ** 0.5
    return layer.routing.norm((logits.softmax(3).unsqueeze(5) * votes).sum(4))


def compute_expected_poses(net, images, iterations):
    """The paper's concurrent routing, in which every layer runs every iteration."""
    primary = net.compute_primary_capsules(images)
    poses = [primary.pose.unflatten(1, (*primary.grid, -1))]
    for layer in net.capsule_layers:
        poses.append(route_once(layer, poses[-1], None))
    for _ in range(iterations - 1):
        poses[1:] = list(map(route_once, net.capsule_layers, poses[:-1], poses[1:]))
    return poses[-1][:, 0, 0]


def test_recipe_has_the_parameter_count_of_the_authors_code():
    assert measure_network((3, 32, 32), 10, **RECIPE_MODEL).parameter_count == 1_828_817


def test_default_stem_with_linear_head_is_resnet_20():
    with torch.device("meta"):
        net = CapsNet((3, 32, 32), kind="linear", stem="resnet")
    assert sum(weight.numel() for weight in net.parameters()) == 272_474


def test_resnet_block_adds_its_input_before_the_relu():
    block = build_network().conv[3]
    torch.nn.init.zeros_(block.residual[-1].weight)
    maps = torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(block(maps), maps.relu())


@pytest.mark.parametrize(
    ("iterations", "settings"),
    [
        *((iterations, {}) for iterations in (1, 2, 3, 5)),
        (3, {"matrix_poses": False, "primary_dim": 6, "hidden_capsules": [[7, 4]]}),
    ],
)
def test_concurrent_routing_matches_the_plain_formula(iterations, settings):
    net = build_network(routing_iterations=iterations, **settings)
    reference = deepcopy(net).double()
    images, upstream = torch.rand(2, *IMAGE_SHAPE), torch.randn(2, 5, 16)
    poses = net(images).capsules
    expected = compute_expected_poses(reference, images.double(), iterations)
    torch.testing.assert_close(poses, expected.float(), atol=1e-4, rtol=0)

    for result in poses, expected:
        (result * upstream).sum().backward()
    for (name, weight), other in zip(net.named_parameters(), reference.parameters(), strict=True):
        if ".linear." not in name:  # the score head follows the poses
            assert (weight.grad - other.grad).norm() <= 1e-3 * other.grad.norm(), name


@pytest.mark.parametrize("iterations", [1, 2])
def test_sequential_routing_has_the_same_weights_and_differs_after_one_iteration(iterations):
    conv_capsules = [[2, 16, 3, 2], {"types": 2, "dim": 16, "residual": True}]
    settings = {"routing_iterations": iterations, "conv_capsules": conv_capsules}
    concurrent = build_network(**settings)
    sequential = build_network(layers="dense", routing="inverted", **settings)
    sequential.load_state_dict(concurrent.state_dict())
    images = torch.rand(2, *IMAGE_SHAPE)
    is_close = concurrent(images).capsules.allclose(sequential(images).capsules, atol=1e-4)
    assert is_close == (iterations == 1)


@pytest.mark.parametrize(("iterations", "is_uniform"), [(3, True), (4, False)])
def test_first_layer_routes_only_if_its_update_reaches_the_classes(iterations, is_uniform):
    net = build_network(routing_iterations=iterations)
    couplings = net.compute_couplings(torch.rand(2, *IMAGE_SHAPE))[-1]
    assert bool(couplings.std() < 1e-6) == is_uniform


def test_forward_hooks_disable_the_plain_convolution():
    net, images, calls = build_network(), torch.rand(2, *IMAGE_SHAPE), []
    expected = net(images).capsules
    net.capsule_layers[0].register_forward_hook(lambda *_: calls.append(None))
    torch.testing.assert_close(net(images).capsules, expected, atol=1e-4, rtol=0)
    assert len(calls) == 1


def test_invalid_settings_are_rejected():
    with pytest.raises(ValueError, match=r"needs model\.routing=inverted, not dynamic"):
        build_network(routing="dynamic")
    with pytest.raises(ValueError, match="resnet_widths, resnet_blocks and resnet_strides"):
        build_network(resnet_blocks=[1])


def test_couplings_of_concurrent_routing_cover_every_iteration():
    settings = {"conv_channels": 4, "primary_types": 1, "routing_iterations": 3}
    net = CapsNet(layers="concurrent", routing="inverted", **settings)
    assert len(net.compute_couplings(torch.rand(2, 1, 28, 28))) == 3
