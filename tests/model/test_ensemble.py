"""An ensemble's outputs and gradients, against those of its members run one by one."""

import pytest
import torch
from tiny_backbones import save_backbone

from capsnet import CapsNet
from capsnet.checkpoint import ENSEMBLE_FORMAT_VERSION, FORMAT_KEY, upgrade_checkpoint
from capsnet.ensemble import load_ensemble

IMAGE_SHAPE = 3, 24, 24
SMALL_SETTINGS = {"conv_channels": 8, "primary_types": 2}


def build_members(several_labels=False, **settings):
    torch.manual_seed(0)
    return [CapsNet(IMAGE_SHAPE, 3, several_labels, **settings).eval() for _ in range(2)]


def combine_members(members):
    hyperparameters = {
        "image_shape": IMAGE_SHAPE,
        "classes": list("abc"),
        "labels_per_image": None if members[0].task.several_labels else 1,
        "model": members[0].settings,
    }
    records = [{"state_dict": member.state_dict(prefix="net.")} for member in members]
    return load_ensemble({"hyper_parameters": hyperparameters, "members": records})


def assert_equal_to_mean(ensemble, members):
    images = torch.rand(4, *IMAGE_SHAPE, requires_grad=True)
    scores = ensemble(images).lengths
    expected = sum(member(images).lengths for member in members) / len(members)
    torch.testing.assert_close(scores, expected)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(values[:, 0].sum(), images)[0] for values in (scores, expected)
    )
    assert expected_gradient.any()
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-7, rtol=1e-3)


def test_scores_gradients_and_reconstructions_are_means():
    members = build_members(**SMALL_SETTINGS, decoder_hidden=[16])
    ensemble = combine_members(members)
    assert_equal_to_mean(ensemble, members)
    images, labels = torch.rand(2, *IMAGE_SHAPE), torch.tensor([0, 2])
    poses = [member(images).capsules for member in members]
    capsules = ensemble(images).capsules
    torch.testing.assert_close(capsules, torch.cat(poses, 2))
    first, second = map(CapsNet.reconstruct, members, poses, [labels] * 2)
    torch.testing.assert_close(ensemble.reconstruct(capsules, labels), (first + second) / 2)


@pytest.mark.parametrize("several_labels", [False, True])
def test_logits_give_the_mean_probabilities(several_labels):
    ensemble = combine_members(build_members(several_labels, **SMALL_SETTINGS, kind="cnn"))
    classes = ensemble.compute_class_capsules(torch.rand(4, *IMAGE_SHAPE))
    probabilities = classes.logits.sigmoid() if several_labels else classes.logits.softmax(1)
    torch.testing.assert_close(probabilities, classes.scores)


def test_sigmoid_logits_of_a_single_label_task_give_the_mean_scores():
    ensemble = combine_members(build_members(**SMALL_SETTINGS, routing="em"))
    classes = ensemble.compute_class_capsules(torch.rand(4, *IMAGE_SHAPE))
    torch.testing.assert_close(classes.logits.sigmoid(), classes.scores)


@pytest.mark.slow
def test_backbone_is_shared_only_if_its_weights_are_equal(tmp_path):
    members = build_members(stem="pretrained", backbone=str(save_backbone(tmp_path)), pool=2)
    ensemble = combine_members(members)
    calls = []
    ensemble.backbone.register_forward_hook(lambda *_: calls.append(1))
    assert_equal_to_mean(ensemble, members)
    assert len(calls) == 1 and all(member.backbone is None for member in ensemble.members)
    with pytest.raises(ValueError, match=r"shape \[N, 3, 24, 24\]"):
        ensemble(torch.rand(1, 3, 32, 32))

    list(members[1].backbone.parameters())[-1].data += 1
    ensemble = combine_members(members)
    assert ensemble.backbone is None
    assert_equal_to_mean(ensemble, members)


def test_loaders_of_one_network_reject_an_ensemble():
    with pytest.raises(ValueError, match="is an ensemble"):
        upgrade_checkpoint({FORMAT_KEY: ENSEMBLE_FORMAT_VERSION})
