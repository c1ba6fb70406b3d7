"""DeepCaps: its size, and its layers against plain float64 formulas."""

import copy
from itertools import product

import pytest
import torch
from torch.nn import functional as F

from capsnet import CapsNet
from capsnet.checkpoint import transfer_weights
from capsnet.layers.residual import ResidualPrimary
from capsnet.layers.routing_3d import Routing3d
from capsnet.objective import Batch, Objective
from pipeline.config.load import load_config

PARTS = {"stem": "normalized", "primary": "residual", "decoder": "class_independent"}
SMALL_MODEL = PARTS | {
    "conv_channels": 8,
    "primary_blocks": ((2, 4), (3, 4)),
    "class_dim": 5,
    "decoder_channels": (4, 4, 4),
}


def compute_reference_squash(values, axes):
    norm = values.square().sum(axes, keepdim=True).sqrt()
    return values * norm / (1 + norm**2)


def convolve_plainly(maps, layer):
    outputs = F.conv2d(maps, layer.weight, None, layer.stride, 1)
    return compute_reference_squash(outputs.unflatten(1, (-1, layer.dim)), 2).flatten(1, 2)


def route_plainly(maps, layer):
    """Route with a 3-D convolution, whose depth axis holds the input types and their values."""
    types, dim, _ = layer.bias.shape
    volume = maps.permute(0, 2, 3, 1).reshape(maps.shape) if layer.is_authors_variant else maps
    votes = F.conv3d(volume[:, None], layer.conv.weight[:, None], None, (dim, 1, 1), (0, 1, 1))
    votes = votes.unflatten(1, (types, dim))  # [B, J, O, T, rows, columns]
    logits = torch.zeros_like(votes[:, :, 0])
    for _ in range(layer.iterations):
        couplings = logits.exp() / logits.exp().sum((1, 3, 4), keepdim=True)
        total_input = torch.einsum("bjtyx,bjotyx->bjoyx", couplings, votes) + layer.bias[..., None]
        outputs = compute_reference_squash(
            total_input, (2, 3, 4) if layer.is_authors_variant else 2
        )
        logits = logits + torch.einsum("bjoyx,bjotyx->bjtyx", outputs, votes)
    return outputs.flatten(1, 2)


def assert_matches_formula(layer, formula, maps):
    """Compare the output and all gradients of `layer` with those of `formula` in float64."""
    exact_layer, exact_maps = copy.deepcopy(layer).double(), maps.double().requires_grad_()
    outputs, expected = layer(maps.requires_grad_()), formula(exact_maps, exact_layer)
    grad = torch.randn_like(outputs)
    actual_grads = torch.autograd.grad(outputs, [maps, *layer.parameters()], grad)
    exact_grads = torch.autograd.grad(expected, [exact_maps, *exact_layer.parameters()], grad)
    for actual, exact in zip([outputs, *actual_grads], [expected, *exact_grads], strict=True):
        assert (actual - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize(
    ("image_shape", "overrides", "expected_count"),
    [
        ((3, 64, 64), [], 13_426_995),
        ((1, 28, 28), ["model.decoder_channels=[64,32,16]"], 8_500_337),
    ],
)
def test_recipe_has_the_authors_parameter_count(image_shape, overrides, expected_count):
    with torch.device("meta"):
        net = CapsNet(image_shape, 10, **load_config("deepcaps", overrides).model)
    assert sum(weight.numel() for weight in net.parameters()) == expected_count


@pytest.mark.parametrize("is_authors_variant", [True, False])
def test_3d_routing_matches_the_formula(is_authors_variant):
    torch.manual_seed(0)
    layer = Routing3d(3, 4, 3, is_authors_variant)
    assert_matches_formula(layer, route_plainly, 3 * torch.randn(2, 12, 3, 5))


def test_residual_block_matches_the_formula():
    def compute_block_plainly(maps, block):
        maps = convolve_plainly(maps, block.downsample)
        branch = convolve_plainly(convolve_plainly(maps, block.branch[0]), block.branch[1])
        return branch + convolve_plainly(maps, block.skip)

    torch.manual_seed(0)
    primary = ResidualPrimary(
        4,
        primary_blocks=((16, 8),),
        primary_outputs=1,
        primary_routing="none",
        primary_iterations=1,
    )
    # Large enough for the Winograd path.
    assert_matches_formula(primary.blocks[0], compute_block_plainly, torch.randn(4, 4, 28, 27))


def test_primary_capsules_keep_their_grid_position():
    net = CapsNet((1, 10, 14), 3, **SMALL_MODEL)
    images = torch.rand(1, 1, 10, 14)
    fine_maps = net.primary.blocks[0](net.conv(images))  # 5×7, so the 3×4 grid needs padding
    coarse_maps = net.primary.blocks[1](fine_maps)
    assert net.grid == (3, 4)
    cells = net.compute_primary_capsules(images).pose.view(3, 4, -1)
    padded_maps = F.pad(fine_maps, (0, 1, 0, 1))
    for row, column in product(range(3), range(4)):
        window = padded_maps[0, :, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
        expected = torch.cat([coarse_maps[0, :, row, column], window.permute(1, 2, 0).flatten()])
        torch.testing.assert_close(cells[row, column], expected)


@pytest.mark.parametrize("image_shape", [(1, 28, 28), (3, 9, 22)])
def test_decoder_ignores_the_class_index_and_sums_several_labels(image_shape):
    net = CapsNet(image_shape, 3, **SMALL_MODEL).eval()
    capsules = 50 * torch.randn(1, 3, 5)
    images = net.reconstruct(capsules, torch.tensor([0]))
    assert images.shape == (1, *image_shape) and (images.min(), images.max()) == (0, 1)
    torch.testing.assert_close(net.reconstruct(capsules.flip(1), torch.tensor([2])), images)
    summed = (capsules[:, :1] + capsules[:, 2:]).expand(1, 3, 5)
    torch.testing.assert_close(
        net.reconstruct(capsules, torch.tensor([[1, 0, 1]])), net.reconstruct(summed)
    )


def test_fine_tuning_on_other_classes_keeps_the_decoder():
    old_net, new_net = (CapsNet((1, 12, 12), count, **SMALL_MODEL) for count in (3, 2))
    checkpoint = {"hyper_parameters": {"classes": list("abc")}, "state_dict": old_net.state_dict()}
    transfer_weights(checkpoint, new_net, ["x", "y"])
    torch.testing.assert_close(new_net.decoder.state_dict(), old_net.decoder.state_dict())


@pytest.mark.parametrize("variant", ["authors", "per_capsule"])
def test_multi_label_step_under_bf16_reaches_every_parameter(variant):
    torch.manual_seed(0)
    net = CapsNet((1, 12, 12), 3, True, **SMALL_MODEL, primary_routing=variant)
    batch = Batch(torch.rand(3, 1, 12, 12), torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]]))
    with torch.autocast("cpu", torch.bfloat16):
        result = Objective(net.settings, None, {}, None)(net, batch)
    result.losses[0].sum().backward()
    for name, weight in net.named_parameters():
        assert weight.grad.isfinite().all() and weight.grad.any(), name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "4 blocks of model.primary_blocks need feature maps larger than 16×16, not 16×16"),
        ({"primary_blocks": []}, "end in primary_outputs blocks of one dim"),
        ({"primary_blocks": [[2, 4], [2, 8]]}, "end in primary_outputs blocks of one dim"),
    ],
)
def test_invalid_blocks_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message), torch.device("meta"):
        CapsNet((1, 16, 16), 3, **PARTS, **settings)
