"""The recipe `matrix-capsules`, coordinate addition, and mappings in `model.conv_capsules`."""

import io
from itertools import product
from unittest import mock

import pytest
import torch
from oracle import compute_relative_error
from torch.nn import functional as F

from benchmarks.formulas import METHODS, use_backend
from capsnet import CapsNet, CapsuleLayer, Capsules, ConvCapsuleLayer, Votes, em_routing
from capsnet.kernels.backends.base import Backend
from pipeline.config.load import amend_config, load_config
from pipeline.config.points import iter_distinct_points
from pipeline.config.resolve import apply_params

SMALL_MODEL = {"conv_channels": 4, "primary_types": 2, "primary_stride": 3, "decoder": "none"}


def build_offsets(rows, columns, type_count, dim):
    offsets = torch.zeros(rows, columns, type_count, dim, dtype=torch.float64)
    for row, column in product(range(rows), range(columns)):
        offsets[row, column, :, 0] = (row + 0.5) / rows - 0.5
        offsets[row, column, :, 1] = (column + 0.5) / columns - 0.5
    return offsets.flatten(0, 2)


def route_with_plain_em(layer, poses, activations, settings, offsets=0):
    """Route `poses` [B, I, 4, 4] with `activations` [B, I], with all the votes built."""
    weight = layer.weight.repeat(1, poses.shape[1] // layer.weight.shape[1], 1, 1)
    votes = (poses[:, None] @ weight.mT).flatten(3) + offsets
    couplings = torch.ones_like(votes[..., 0])
    for iteration in range(1, settings["routing_iterations"] + 1):
        r = (couplings * activations[:, None])[..., None]
        mean = (r * votes).sum(2, True) / r.sum(2, True)
        std = ((r * (votes - mean) ** 2).sum(2, True) / r.sum(2, True)).sqrt()
        cost = (r.sum(2) * (layer.routing.beta_u[:, None] + std[:, :, 0].log())).sum(2)
        inverse_temperature = settings["inverse_temperature"] * (1 - 0.95**iteration)
        scores = (inverse_temperature * (layer.routing.beta_a - cost)).sigmoid()
        log_density = torch.distributions.Normal(mean, std).log_prob(votes).sum(3)
        couplings = (scores.log()[..., None] + log_density).softmax(1)
    return mean[:, :, 0], scores


def compute_plain_scores(net, images):
    features = F.conv2d(images, net.conv.weight, net.conv.bias, stride=2).relu()
    maps = F.conv2d(features, net.primary.conv.weight, net.primary.conv.bias)
    capsules = maps.permute(0, 2, 3, 1).unflatten(3, (-1, 17))  # 16 pose values, 1 activation
    capsules = torch.cat([capsules[..., :16], capsules[..., 16:].sigmoid()], 4)
    for layer, stride in zip(net.routed[:2], (2, 1), strict=True):
        windows = capsules.unfold(1, 3, stride).unfold(2, 3, stride).permute(0, 1, 2, 5, 6, 3, 4)
        inputs = windows.flatten(3, 5).flatten(0, 2)
        poses, scores = route_with_plain_em(
            layer, inputs[..., :16].unflatten(2, (4, 4)), inputs[..., 16], net.settings
        )
        capsules = torch.cat([poses, scores[..., None]], 2).unflatten(0, windows.shape[:3])
    offsets = build_offsets(*capsules.shape[1:4], 16)
    inputs = capsules.flatten(1, 3)
    poses = inputs[..., :16].unflatten(2, (4, 4))
    return route_with_plain_em(net.routed[2], poses, inputs[..., 16], net.settings, offsets)[1]


def test_recipe_has_the_parameter_count_of_the_paper():
    net = CapsNet((1, 32, 32), 5, **load_config("matrix-capsules", []).model)
    stem, primary = 26 * 32, 33 * 32 * 17
    conv_capsules, class_capsules = 9 * 32 * 32 * 16 + 2 * 32, 32 * 5 * 16 + 2 * 5
    parameter_count = sum(weight.numel() for weight in net.parameters())
    assert parameter_count == stem + primary + 2 * conv_capsules + class_capsules == 316_394


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_recipe_matches_plain_formula_in_float64(backend):
    torch.manual_seed(0)
    settings = load_config("matrix-capsules", ["model.primary_types=3"]).model
    conv_capsules = [entry | {"types": 4} for entry in settings["conv_capsules"]]
    net = CapsNet((1, 28, 32), 5, **settings | {"conv_capsules": conv_capsules})
    for layer in net.routed:
        torch.nn.init.normal_(layer.routing.beta_u)
        torch.nn.init.normal_(layer.routing.beta_a)
    images, upstream = torch.rand(2, 1, 28, 32), torch.randn(2, 5)
    with use_backend(backend):
        scores = net(images).lengths
        gradients = torch.autograd.grad(scores, list(net.parameters()), upstream)
    expected = compute_plain_scores(net.double(), images.double())
    expected_gradients = torch.autograd.grad(expected, list(net.parameters()), upstream.double())
    assert compute_relative_error(scores, expected) < 1e-4
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert compute_relative_error(gradient, expected_gradient) < 2e-3


@pytest.mark.parametrize("method", METHODS)
def test_coordinate_addition_matches_built_votes_with_offsets(method):
    torch.manual_seed(0)
    settings = {"routing": method, "vote_gain": 0.5}
    if method == "dynamic":
        settings["routing_gradient"] = "all"
    layer = CapsuleLayer(12, 5, 3, 4, types=2, coordinate_addition=True, **settings).eval()
    for weight in layer.parameters():
        weight.data += torch.randn_like(weight) / 20
    pose, upstream = torch.randn(2, 12, 5, requires_grad=True), torch.randn(2, 3, 4)
    with use_backend("numba"), mock.patch.object(Backend, "build_votes") as build_votes:
        outputs = layer(Capsules(pose, grid=(2, 3))).pose
        gradients = torch.autograd.grad(outputs, [pose, layer.weight], upstream)
    build_votes.assert_not_called()

    layer.double()
    votes = Votes(pose.double(), layer.weight).exact()
    # The reference backend takes every sum over its cached votes, if it has any.
    votes._backend._votes = votes.dense() + build_offsets(2, 3, 2, 4)
    with mock.patch.object(Votes, "exact", lambda self: self):
        expected = layer.routing(votes)
    expected = getattr(expected, "pose", expected)
    expected_gradients = torch.autograd.grad(expected, [pose, layer.weight], upstream.double())
    for actual, reference in zip(
        [outputs, *gradients], [expected, *expected_gradients], strict=True
    ):
        assert compute_relative_error(actual, reference) < 1e-4


def test_votes_with_offsets_keep_their_inputs_and_weight():
    inputs, offsets = torch.randn(2, 6, 4), torch.randn(6, 4)
    weight = torch.randn(3, 2, 2, 2, requires_grad=True)
    plain, votes = Votes(inputs, weight), Votes(inputs, weight, offsets=offsets).detach()
    torch.testing.assert_close(votes.dense(), plain.dense() + offsets)
    assert not votes.dense().requires_grad
    for name in "inputs", "weight", "activations", "output_dim":
        torch.testing.assert_close(getattr(votes, name), getattr(plain, name))


def test_coordinate_addition_applies_to_the_first_dense_layer():
    net = CapsNet(
        **SMALL_MODEL,
        conv_capsules=[[2, 8, 3, 1]],
        hidden_capsules=[[3, 4]],
        coordinate_addition=True,
    )
    assert [layer.coordinate_addition for layer in net.capsule_layers] == [False, True, False]
    with pytest.raises(ValueError, match=r"Capsules with grid=\(rows, columns\)"):
        net.routed[1](torch.ones(1, 32, 8))
    with pytest.raises(ValueError, match="size 2 or more, not 1"):
        CapsNet(**SMALL_MODEL, coordinate_addition=True, class_dim=1)


def test_inverse_temperature_scales_the_logits():
    arguments = torch.randn(2, 6, 4), torch.rand(2, 6), torch.randn(3, 6, 4, 4), *torch.randn(2, 3)
    _, default_scores = em_routing(*arguments, 1)
    _, scores = em_routing(*arguments, 1, inverse_temperature=0.1)
    torch.testing.assert_close(scores.logit(), 10 * default_scores.logit())


def test_residual_adds_the_input_poses():
    layer = ConvCapsuleLayer(2, 4, 2, 4, 3, padding=1, routing="em", residual=True)
    plain = ConvCapsuleLayer(2, 4, 2, 4, 3, padding=1, routing="em")
    plain.load_state_dict(layer.state_dict())
    inputs = Capsules(torch.randn(2, 24, 4), torch.rand(2, 24), (3, 4))
    assert layer(inputs).pose.equal(plain(inputs).pose + inputs.pose)
    assert layer(inputs).scores.equal(plain(inputs).scores)


def test_lists_and_mappings_build_the_same_layers_from_stored_settings():
    entries = [[2, 8, 3, 1], {"types": 2, "dim": 8, "residual": True}, {"types": 3, "dim": 4}]
    entries.append({"types": 3, "dim": 4, "kernel": 2, "stride": 2, "padding": 0})
    buffer = io.BytesIO()
    torch.save(CapsNet(**SMALL_MODEL, conv_capsules=entries).settings, buffer)
    buffer.seek(0)
    net = CapsNet(**torch.load(buffer, weights_only=True))
    assert net.settings["conv_capsules"][0] == (2, 8, 3, 1)
    assert [
        (layer.kernel_size, layer.stride, layer.padding, layer.residual) for layer in net.routed[:4]
    ] == [(3, 1, 1, False), (3, 1, 1, True), (3, 1, 1, False), (2, 2, 0, False)]
    assert net.routed[4].shape.inputs == 2 * 2 * 3


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"types": 2}, "mappings with types, dim and optionally"),
        ({"types": 2, "dim": 8, "strides": 2}, "mappings with types, dim and optionally"),
        ({"types": 2, "dim": 8, "kernel": 0}, "each at least 1"),
        ({"types": 2, "dim": 8, "padding": 3}, r"padding \(below kernel\)"),
        ({"types": 2, "dim": 8, "kernel": 5, "padding": 0}, r"\[0\]: .* at least 5×5, not 4×4"),
        ({"types": 3, "dim": 8, "residual": True}, r"\[0\]: residual needs the input's 2 types"),
        ({"types": 2, "dim": 8, "padding": 0, "residual": True}, "residual needs .* padding=0"),
    ],
)
def test_invalid_conv_capsule_mapping_is_rejected(entry, message):
    with pytest.raises(ValueError, match=f"model.conv_capsules.*{message}"):
        CapsNet(**SMALL_MODEL, conv_capsules=[entry])


def test_mappings_work_in_overrides_and_sweep_choices():
    text = "[[4,8,3,2],{types:4,dim:8,kernel:5}]"
    mapping = {"types": 4, "dim": 8, "kernel": 5, "stride": 1, "padding": 2, "residual": False}
    config = load_config("digits", [f"model.conv_capsules={text}"])
    assert config.to_nested_dict()["model"]["conv_capsules"] == [[4, 8, 3, 2], mapping]
    assert amend_config(config, []) == config

    space = f"sweep.space.model.conv_capsules={{choice:[[],{text}]}}"
    sweep_config = load_config("digits", [space, "sweep.search=grid"], sweep=True)
    points = [apply_params(sweep_config, params) for params in iter_distinct_points(sweep_config)]
    assert [point.model["conv_capsules"] for point in points] == [(), config.model["conv_capsules"]]
