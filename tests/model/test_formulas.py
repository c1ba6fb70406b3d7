"""The paper's network and losses, against Keras reference values and closed-form values."""

from pathlib import Path

import numpy as np
import oracle
import pytest
import torch

from capsnet import (
    CapsNet,
    PrimaryCapsules,
    dynamic_routing,
    length,
    margin_loss,
    mask,
    reconstruction_loss,
    squash,
)
from capsnet.sizes import measure_network

SMALL_MODEL = {"conv_channels": 16, "primary_types": 4, "decoder_hidden": (32,)}


@pytest.mark.parametrize("case", range(3))
@pytest.mark.parametrize("route", [dynamic_routing, oracle.compute_dynamic_routing])
def test_outputs_and_gradients_match_keras(case, route):
    """The file holds the outputs of the Keras port's layers for random inputs, on Keras 2.1.6."""
    stored = np.load(Path(__file__).with_name("keras_routing.npz"))
    prefix = f"{case}/"
    keras = {
        key.removeprefix(prefix): torch.from_numpy(array)
        for key, array in stored.items()
        if key.startswith(prefix)
    }
    inputs, weight = keras["inputs"].requires_grad_(), keras["weight"].requires_grad_()
    capsules = route(inputs, weight, int(keras["iterations"]))
    loss = margin_loss(length(capsules), keras["labels"])
    loss.backward()
    actual = {
        "capsules": capsules,
        "lengths": length(capsules),
        "masked": mask(capsules),
        "margin_loss": loss,
        "grad_inputs": inputs.grad,
        "grad_weight": weight.grad,
    }
    for name, value in actual.items():
        assert oracle.compute_relative_error(value, keras[name]) < 1e-5, name


def test_default_parameter_count_and_initialization():
    net = CapsNet()
    assert sum(weight.numel() for weight in net.parameters()) == 8_215_568
    assert net.routed[0].weight.shape == (10, 1152, 16, 8)
    assert net.routed[0].weight.abs().max().item() == pytest.approx(0.00466, abs=1e-5)


def test_measured_size_counts_every_parameter():
    net = CapsNet((3, 31, 40), 7, hidden_capsules=((6, 5),), conv_stride=2, **SMALL_MODEL)
    expected = sum(weight.numel() for weight in net.parameters())
    assert measure_network((3, 31, 40), 7, **net.settings).parameter_count == expected


def test_squash_and_length_at_zero():
    zero = torch.zeros(2, 4, requires_grad=True)
    (length(squash(zero)).sum() + length(zero).sum()).backward()
    assert not squash(zero).any() and not length(zero).any()
    assert zero.grad.isfinite().all()
    assert length(squash(torch.tensor([3.0, 4.0]))).item() == pytest.approx(25 / 26)


def test_all_zero_batch_has_finite_gradients():
    net = CapsNet(**SMALL_MODEL)
    images, labels = torch.zeros(3, 1, 28, 28), torch.arange(3)
    output = net(images)
    pixel_loss = reconstruction_loss(net.reconstruct(output.capsules, labels), images)
    (margin_loss(output.lengths, labels) + pixel_loss).backward()
    assert not output.lengths.any()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


def test_first_iteration_has_uniform_couplings():
    inputs, weight = torch.randn(2, 5, 3), torch.randn(10, 5, 4, 3)
    expected = squash(0.1 * torch.einsum("jiod,bid->bjo", weight, inputs))
    torch.testing.assert_close(dynamic_routing(inputs, weight, 1), expected)


def test_primary_capsule_groups_channels_of_one_position():
    layer = PrimaryCapsules(channels=1, kernel=1, stride=1)
    features = torch.zeros(1, 1, 6, 6)
    features[0, 0, 2, 3] = 1
    active = length(layer(features))[0].nonzero().flatten().tolist()
    assert active == list(range((2 * 6 + 3) * 32, (2 * 6 + 4) * 32))


def test_loss_values():
    lengths = torch.full((1, 10), 0.5)
    assert margin_loss(lengths, torch.tensor([3])).item() == pytest.approx(0.88)
    two_hot = torch.zeros(1, 10).index_fill(1, torch.tensor([3, 7]), 1)
    assert margin_loss(lengths, two_hot).item() == pytest.approx(2 * 0.16 + 8 * 0.08)
    pixel_loss = reconstruction_loss(torch.ones(2, 1, 28, 28), torch.zeros(2, 1, 28, 28))
    assert 0.0005 * pixel_loss.item() == pytest.approx(0.392)


def test_mask_keeps_labeled_or_longest_capsule():
    capsules = torch.tensor([[[1.0, 0.0], [0.0, 2.0]]])
    assert mask(capsules).tolist() == [[0, 0, 0, 2]]
    assert mask(capsules, torch.tensor([0])).tolist() == [[1, 0, 0, 0]]


def test_minimum_image_size():
    with pytest.raises(ValueError, match="at least 17×17"):
        CapsNet((1, 16, 16))
    assert CapsNet((1, 17, 17), **SMALL_MODEL)(torch.rand(2, 1, 17, 17)).lengths.shape == (2, 10)


def test_non_square_rgb_images():
    net = CapsNet((3, 28, 40), conv_channels=8)
    assert net.routed[0].weight.shape[1] == 2304
    assert net.reconstruct(net(torch.rand(2, 3, 28, 40)).capsules).shape == (2, 3, 28, 40)
    with pytest.raises(ValueError, match=r"\[N, 3, 28, 40\]"):
        net(torch.rand(2, 3, 40, 28))


def test_large_network_is_measured_without_allocation():
    size = measure_network((3, 227, 227), 196)
    assert size.parameter_count > 9e9 and size.activation_bytes > 256 * 219**2 * 4


def test_default_network_flop_count():
    convolutions = 2 * 81 * 256 * (20 * 20 + 256 * 6 * 6)
    assert measure_network((1, 28, 28), 10).flops == convolutions + 5 * 2 * 10 * 1152 * 16 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {**SMALL_MODEL, "hidden_capsules": ((16, 8),)},
        {**SMALL_MODEL, "hidden_capsules": ((16, 8), (12, 8))},
        {**SMALL_MODEL, "hidden_capsules": ((16, 8), (12, 8)), "init": "authors"},
        {**SMALL_MODEL, "hidden_capsules": ((16, 8),), "init": "authors", "primary_scale": 1 / 32},
    ],
    ids=["default", "stacked", "stacked twice", "authors' init", "authors' init and scale"],
)
def test_overfits_32_images(settings):
    torch.manual_seed(0)
    net = CapsNet(**settings)
    images = torch.nn.functional.interpolate(torch.rand(32, 1, 7, 7), 28).gt(0.7).float()
    labels = torch.arange(32) % 10
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    for _ in range(150):
        lengths = net(images).lengths
        if lengths.argmax(1).equal(labels):
            break
        optimizer.zero_grad()
        margin_loss(lengths, labels).backward()
        optimizer.step()
    assert lengths.argmax(1).equal(labels)
