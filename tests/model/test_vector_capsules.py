"""Homogeneous vector capsules against their formula, in other shapes and precisions."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

from capsnet import CapsNet
from capsnet.sizes import measure_network

PARTS = {"stem": "unpadded", "primary": "features", "layers": "homogeneous"}
SMALL = PARTS | {"unpadded_channels": [4], "branch_channels": [[], [6]]}


def compute_plain_logits(net, images):
    """The network's formula in training mode, with the votes materialized."""

    def normalize_batch(values, layer):  # the channels are the last axis
        variance, mean = torch.var_mean(values.flatten(0, -2), 0, correction=0)
        return (values - mean) / (variance + 1e-3).sqrt() + layer.bias

    def convolve_maps(maps, layers):
        for conv, norm in zip(layers[::3], layers[1::3], strict=True):
            maps = (
                normalize_batch(F.conv2d(maps, conv.weight).movedim(1, 3), norm)
                .relu()
                .movedim(3, 1)
            )
        return maps

    maps = convolve_maps(2 * images - 1, net.conv[1:])
    lengths = []
    for block, branch in zip(net.routed.blocks, net.routed.branches, strict=True):
        maps = convolve_maps(maps, block)
        votes = maps.flatten(2).mT.unsqueeze(1) * branch.weight
        lengths.append(normalize_batch(votes.sum(2), branch.norm).relu().norm(dim=2))
    return normalize_batch(
        torch.stack(lengths, 2) * net.routed.branch_weights, net.routed.norm
    ).sum(2)


def test_parameter_count_equals_that_of_the_authors_code():
    assert measure_network((1, 28, 28), 10, **PARTS).parameter_count == 1_513_686


def test_logits_and_gradients_match_the_float64_formula():
    torch.manual_seed(0)
    net = CapsNet(
        (3, 14, 17), 5, **PARTS, unpadded_channels=[8], branch_channels=[[], [8, 12], [6]]
    )
    for name, weight in net.named_parameters():
        if name.endswith(("bias", "branch_weights")):
            weight.data += 0.3 * torch.randn_like(weight)
    oracle = deepcopy(net).double()
    images, output_gradient = torch.rand(6, 3, 14, 17), torch.randn(6, 5)
    logits = net.compute_class_capsules(images).logits
    expected = compute_plain_logits(oracle, images.double())
    torch.testing.assert_close(logits, expected.float(), rtol=0, atol=1e-4)
    logits.backward(output_gradient)
    expected.backward(output_gradient.double())
    for weight, plain in zip(net.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, plain.grad.float(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"stem": "deep", "primary": "capsules"}])
def test_one_multilabel_image_trains_under_bf16(settings):
    net = CapsNet((1, 28, 28), 4, several_labels=True, **SMALL | settings)
    with torch.autocast("cpu", torch.bfloat16):
        classes = net.compute_class_capsules(torch.rand(1, 1, 28, 28))
    assert classes.pose.shape == (1, 4, 6) and net.has_class_capsules
    assert classes.logits.dtype == torch.float32
    assert classes.scores.equal(classes.logits.sigmoid())
    classes.scores[0, 0].backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


def test_small_images_and_empty_branch_list_are_rejected():
    assert CapsNet((1, 19, 19), **PARTS).routed.branches[2].weight.shape == (10, 1, 160)
    with pytest.raises(ValueError, match="at least 13×13 primary capsules, not 12×22"):
        CapsNet((1, 18, 28), **PARTS)
    with pytest.raises(ValueError, match=r"model\.branch_channels"):
        CapsNet(**PARTS, branch_channels=[])
