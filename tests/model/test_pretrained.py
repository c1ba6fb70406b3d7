"""The pretrained stem, on tiny timm models with random weights, and networks for large images."""

import pytest
import timm
import torch
from tiny_backbones import save_backbone
from torch.nn import functional as F

from capsnet import CapsNet, CapsNetModule
from capsnet.backbones import BackboneError
from capsnet.checkpoint import CHECKPOINT_FORMAT_VERSION, FORMAT_KEY, load_network
from capsnet.objective import Batch
from capsnet.stems.pretrained import FEATURES_ARCHITECTURE

KINDS = ["resnet", "vit", "swin"]


def make_settings(directory, **settings):
    return {"stem": "pretrained", "backbone": str(directory), "pool": 2} | settings


@pytest.mark.parametrize("kind", KINDS)
def test_features_match_timm_after_network_initialization(tmp_path, kind):
    directory = save_backbone(tmp_path, kind)
    net = CapsNet((3, 32, 32), 3, **make_settings(directory, pool=1, init="authors")).train()
    original = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    images = torch.rand(2, 3, 32, 32)
    features = original.forward_features((images - 0.4) / 0.2)
    expected = {
        "resnet": lambda: features.mean((2, 3)),
        "vit": lambda: torch.cat([features[:, 1:].mean(1), features[:, 0]], 1),
        "swin": lambda: features.mean((1, 2)),
    }[kind]()
    torch.testing.assert_close(net.backbone(images).flatten(1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("band_count, depths", [(1, 1), (5, 2)])
def test_checkpoint_loads_without_backbone_source(tmp_path, kind, band_count, depths):
    directory = save_backbone(tmp_path, kind)
    module = CapsNetModule(
        (band_count, 32, 64), 3, make_settings(directory, feature_depths=depths)
    ).eval()
    directory.rename(tmp_path / "moved")
    checkpoint = {"hyper_parameters": module.hparams, "state_dict": module.state_dict()}
    images = torch.rand(2, band_count, 32, 64, requires_grad=True)
    scores = load_network(checkpoint | {FORMAT_KEY: CHECKPOINT_FORMAT_VERSION})(images).lengths
    assert torch.equal(scores, module(images).lengths)
    assert torch.autograd.grad(scores.sum(), images)[0].abs().sum((0, 2, 3)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_trained_stages_select_the_weights_with_gradients(tmp_path, kind):
    directory = save_backbone(tmp_path, kind)
    counts = []
    for stages in 0, 1, "all":
        net = CapsNet((3, 32, 32), 3, **make_settings(directory, trained_stages=stages))
        net(torch.rand(2, 3, 32, 32)).lengths.sum().backward()
        assert all(weight.requires_grad == (weight.grad is not None) for weight in net.parameters())
        counts.append(sum(weight.requires_grad for weight in net.backbone.parameters()))
    assert 0 == counts[0] < counts[1] < counts[2]


def test_training_accepts_one_image_with_one_position(tmp_path):
    net = CapsNet((3, 32, 32), 3, **make_settings(save_backbone(tmp_path), pool=1))
    assert net(torch.rand(1, 3, 32, 32)).lengths.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("routing", ["em", "inverted"])
def test_softmax_head_learns_with_non_length_routings(routing):
    torch.manual_seed(0)
    model = make_settings(
        "", architecture=FEATURES_ARCHITECTURE, routing=routing, class_scores="softmax"
    )
    net = CapsNet((8, 2, 2), 4, **model)
    labels = torch.arange(16) % 4
    features = torch.randn(4, 8, 2, 2)[labels] + torch.randn(16, 8, 2, 2) / 4
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(100):
        loss = F.cross_entropy(net.compute_class_capsules(features).log_odds, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.2


@pytest.mark.parametrize("name, message", [("resnet18.a1_in1", "mean resnet18"), (".", "config")])
def test_invalid_backbone_error_gives_remedy(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BackboneError, match=message):
        CapsNet(stem="pretrained", backbone=name)


def test_parameter_count_and_reconstruction_loss_ignore_image_size():
    model = {"conv_channels": 4, "primary_types": 2, "pool": 12, "decoder": "conv"}
    parameter_counts, losses = [], []
    for side in 28, 90:
        module = CapsNetModule((3, side, side + 7), 3, model)
        batch = Batch(torch.zeros(2, 3, side, side + 7), torch.tensor([0, 1]))
        parameter_counts.append(sum(weight.numel() for weight in module.parameters()))
        losses.append(module.compute_losses(batch).losses[2].mean().item())
    assert parameter_counts[0] == parameter_counts[1]
    assert losses == pytest.approx([0.0005 * 784 / 4] * 2, rel=0.01)


@pytest.mark.parametrize("several_labels", [False, True])
def test_softmax_scores_match_cross_entropy_probabilities(several_labels):
    images = torch.rand(4, 1, 28, 28)
    settings = {"conv_channels": 4, "primary_types": 2, "vote_gain": 1}
    scores = {}
    for head in "routing", "softmax":
        torch.manual_seed(0)
        scores[head] = CapsNet((1, 28, 28), 3, several_labels, class_scores=head, **settings)(
            images
        ).lengths
    odds = scores["routing"] / (1 - scores["routing"])
    expected = scores["routing"] if several_labels else odds / odds.sum(1, keepdim=True)
    torch.testing.assert_close(scores["softmax"], expected)
