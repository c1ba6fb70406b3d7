"""The authors' variants, the deep stem, the CNN and Muon, each against its plain formula."""

import copy
from functools import partial
from itertools import product

import oracle
import pytest
import torch
from torch import nn

from capsnet import CapsNet, CapsNetModule, CapsuleLayer, dynamic_routing
from capsnet.checkpoint import transfer_weights
from capsnet.muon import Muon, orthogonalize_matrices
from capsnet.objective import Batch
from capsnet.sizes import measure_network

SMALL_MODEL = {"conv_channels": 8, "primary_types": 2, "decoder_hidden": (16,)}
AUTHORS = {
    "init": "authors",
    "primary_scale": 1 / 32,
    "routing_bias": True,
    "routing_gradient": "all",
    "routing_leak": True,
}


@pytest.mark.parametrize(
    ("bias", "leak", "all_gradients", "iterations"), list(product(*[[False, True]] * 3, [1, 3]))
)
def test_dynamic_routing_variants_match_oracle(bias, leak, all_gradients, iterations):
    shapes = [(3, 7, 4), (5, 7, 6, 4), (5, 6)][: 2 + bias]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = {"bias": tensors[2] if bias else None, "leak": leak, "all_gradients": all_gradients}
    actual = dynamic_routing(*tensors[:2], iterations, **options)
    expected = oracle.compute_dynamic_routing(*tensors[:2], iterations, **options)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, tensors, upstream),
        torch.autograd.grad(expected, tensors, upstream),
    )


def test_all_gradients_passes_gradcheck():
    shapes = (2, 3, 2), (2, 3, 2, 2)
    tensors = [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(partial(dynamic_routing, all_gradients=True), tensors)
    assert not torch.autograd.gradcheck(dynamic_routing, tensors, raise_exception=False)


@pytest.mark.slow
def test_authors_network_matches_initialization_and_oracle():
    net = CapsNet(**AUTHORS)
    images = torch.rand(20, 1, 28, 28)
    for name, weight in net.named_parameters():
        if name.endswith("bias"):
            assert (weight == 0.1).all(), name
        else:  # a normal truncated at 2σ has a standard deviation of 0.88σ
            std = 0.05 if name == "conv.weight" else 0.1
            assert weight.abs().max() <= 2 * std + 1e-6, name
            assert weight.std().item() == pytest.approx(0.88 * std, rel=0.03), name
    float64_net = copy.deepcopy(net).double()
    actual = net(images).capsules
    expected = oracle.compute_class_capsules(float64_net, images.double())
    assert oracle.compute_relative_error(actual, expected) < 1e-4
    actual.sum().backward()
    expected.sum().backward()
    for name in (
        "primary.conv.weight",
        "primary.conv.bias",
        "routed.0.weight",
        "routed.0.routing.bias",
    ):
        grads = (model.get_parameter(name).grad for model in (net, float64_net))
        assert oracle.compute_relative_error(*grads) < 1e-3, name


def test_deep_stem_layout_and_minimum_image_size():
    net = CapsNet(stem="deep")
    convs = [layer for layer in net.conv if isinstance(layer, nn.Conv2d)]
    layout = [(conv.out_channels, conv.stride[0]) for conv in convs]
    assert layout == [(32, 1), (64, 2), (64, 1), (128, 2), (128, 1)]
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in net.conv) == 5
    assert net.compute_primary_capsules(torch.rand(2, 1, 28, 28)).pose.shape == (2, 200, 8)
    assert CapsNet((1, 9, 9), stem="deep")(torch.rand(2, 1, 9, 9)).lengths.shape == (2, 10)
    with pytest.raises(ValueError, match="at least 9×9"):
        CapsNet((1, 8, 9), stem="deep")
    with pytest.raises(ValueError, match=r"stem must be deep or .*paper"):
        CapsNet(stem="unknown")


@pytest.mark.parametrize(("kind", "stem"), list(product(["capsnet", "cnn"], ["paper", "deep"])))
def test_measured_parameter_count_matches_network(kind, stem):
    shape = 3, 29, 41
    net = CapsNet(shape, 7, kind=kind, stem=stem, routing_bias=True, **SMALL_MODEL)
    assert (
        sum(weight.numel() for weight in net.parameters())
        == measure_network(shape, 7, **net.settings).parameter_count
    )
    assert net(torch.rand(2, *shape)).lengths.shape == (2, 7)


def test_cnn_baseline_matches_formula_and_uses_cross_entropy():
    module = CapsNetModule(model={"kind": "cnn"})
    net = module.net
    images, labels = torch.rand(20, 1, 28, 28), torch.arange(20) % 10
    pooled = nn.functional.max_pool2d(net.primary.conv(net.conv(images)).relu(), 2).flatten(1)
    logits = net.routed.last(net.routed.hidden(pooled).relu())
    losses, *_, guess = module.compute_losses(Batch(images, labels))
    torch.testing.assert_close(losses[0].mean(), nn.functional.cross_entropy(logits, labels))
    torch.testing.assert_close(net(images).lengths, logits.softmax(1))
    assert guess.sum(1).eq(1).all() and not losses[2].any()
    multilabel = CapsNet(several_labels=True, kind="cnn", **SMALL_MODEL)(images)
    torch.testing.assert_close(multilabel.lengths, multilabel.capsules[..., 0].sigmoid())


@pytest.mark.parametrize("settings", [{"kind": "cnn"}, {"routing_bias": True, "stem": "deep"}])
def test_transfer_preserves_weights_of_known_classes(settings):
    old = CapsNetModule(classes=["a", "b"], model=SMALL_MODEL | settings | {"init": "authors"})
    new = CapsNet((1, 28, 28), 3, **SMALL_MODEL | settings)
    checkpoint = {"hyper_parameters": old.hparams, "state_dict": old.state_dict()}
    transfer_weights(checkpoint, new, ["x", "b", "a"])
    class_keys = [key for key, value in new.state_dict().items() if value.shape[:1] == (3,)]
    assert len(class_keys) == 2
    for key in class_keys:
        assert torch.equal(new.state_dict()[key][1:], old.net.state_dict()[key].flip(0))


@pytest.mark.parametrize("shape", [(16, 200), (200, 9)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(shape):
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = u * torch.logspace(0, -2, min(shape)) @ vh
    small, zeros, ones = orthogonalize_matrices(
        [1e-6 * matrix, torch.zeros(shape), torch.ones(shape)]
    )
    inner = u.T @ small @ vh.T
    assert inner.diag().min() > 0.6 and inner.diag().max() < 1.25
    assert (inner - inner.diag().diag()).abs().max() < 0.01
    assert not zeros.any() and ones.norm() < 1.25


def test_stacked_orthogonalization_matches_unstacked():
    matrices = [torch.randn(3, 40), 1e4 * torch.randn(30, 90), 1e-5 * torch.randn(50, 9)]
    matrices.append(torch.zeros(12, 20))
    torch.testing.assert_close(
        orthogonalize_matrices(matrices, max_stacked_rows=12), orthogonalize_matrices(matrices)
    )


def test_muon_matches_torch_muon_for_filters_and_adamw_for_biases():
    conv = nn.Conv2d(4, 6, 3)
    matrix = nn.Parameter(conv.weight.flatten(1).detach().clone())
    bias = nn.Parameter(conv.bias.detach().clone())
    initial_matrix = matrix.detach().clone()
    options = {"lr": 0.01, "weight_decay": 0.01}
    optimizers = [
        Muon(conv, 0.01),
        torch.optim.Muon([matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([bias], **options),
    ]
    for _ in range(3):
        matrix.grad, bias.grad = torch.randn(6, 36), torch.randn(6)
        conv.weight.grad, conv.bias.grad = matrix.grad.view(6, 4, 3, 3).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # The tolerance covers torch.optim.Muon's bf16 iterations.
    assert (
        oracle.compute_relative_error(
            conv.weight.flatten(1) - initial_matrix, matrix - initial_matrix
        )
        < 0.05
    )
    torch.testing.assert_close(conv.bias, bias)


def test_muon_updates_capsule_layer_as_one_matrix():
    def as_matrix(weight):
        return weight.detach().transpose(1, 2).reshape(3 * 4, 7 * 5).clone()

    layer = CapsuleLayer(7, 5, 3, 4)
    matrix = nn.Parameter(as_matrix(layer.weight))
    initial_matrix = matrix.detach().clone()
    optimizers = [
        Muon(layer, 0.01, routing=True),
        torch.optim.Muon([matrix], 0.01, 0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        layer.weight.grad = torch.randn(3, 7, 4, 5)
        matrix.grad = as_matrix(layer.weight.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert (
        oracle.compute_relative_error(
            as_matrix(layer.weight) - initial_matrix, matrix - initial_matrix
        )
        < 0.05
    )


@pytest.mark.parametrize("routing", [False, True])
def test_muon_routing_changes_only_the_group_of_routing_weights(routing):
    """A stored optimizer state identifies its weights by their group and their index in it."""
    module = CapsNetModule(model=SMALL_MODEL, optim={"name": "muon", "muon_routing": routing})
    names = {weight: name for name, weight in module.net.named_parameters()}
    muon_names, adam_names = (
        [names[weight] for weight in group["params"]]
        for group in module.configure_optimizers().param_groups
    )
    assert muon_names == ["conv.weight", "primary.conv.weight"] + ["routed.0.weight"] * routing
    assert adam_names == [name for name in names.values() if name not in muon_names]


@pytest.mark.slow
def test_muon_learning_rate_does_not_saturate_decoder():
    """Mostly black images push all outputs toward 0, where the sigmoid's gradient vanishes."""
    torch.manual_seed(0)
    settings = {"stem": "deep", "conv_channels": 8, "primary_types": 2}
    module = CapsNetModule((1, 12, 12), 4, settings, optim={"name": "muon"})
    images, labels = torch.zeros(4, 1, 12, 12), torch.arange(4)
    images[labels, 0, 3 * labels] = 1
    optimizer = module.configure_optimizers()
    for _ in range(60):
        optimizer.zero_grad()
        losses = module.compute_losses(Batch(images, labels)).losses.mean(1)
        losses[0].backward()
        optimizer.step()
    assert losses[2] < 0.0005 * 12 / 10  # a tenth of the loss of all-black outputs
    assert len(optimizer.state_dict()["param_groups"]) == 2  # as in stored checkpoints
