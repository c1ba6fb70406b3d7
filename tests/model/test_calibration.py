"""Calibration, thresholds and occlusion maps, on synthetic data with a known ground truth."""

import pytest
import torch
from torch.nn import functional as F

from capsnet import CapsNet
from capsnet.builtin_parts import BUILTIN_PARTS
from capsnet.calibration import (
    compute_calibration_error,
    compute_reliability_bins,
    compute_threshold,
    fit_calibration,
)
from capsnet.labels import Predictions, predict_labels
from capsnet.metrics.auc import build_rankings
from capsnet.occlusion import compute_occlusion_map

SCORE_FUNCTIONS = {
    "lengths": lambda logits: 0.1 + 0.6 * (logits / 4).sigmoid(),
    "overconfident softmax": lambda logits: (3 * logits).softmax(1),
}


def make_predictions(scores, truth, several_labels=False):
    return Predictions(
        scores, truth, predict_labels(scores, None if several_labels else 1), several_labels
    )


@pytest.mark.parametrize("kind", SCORE_FUNCTIONS)
@pytest.mark.parametrize("priors", [[0.0] * 5, [0.0, -3.0]])
def test_calibration_recovers_true_probabilities_on_held_out_images(kind, priors):
    """The scores are independent of the class priors, as after training with class weights."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, len(priors))
    expected = (logits + torch.tensor(priors)).softmax(1)
    truth = F.one_hot(expected.multinomial(1)[:, 0]).bool()
    scores = SCORE_FUNCTIONS[kind](logits)
    probabilities = fit_calibration(
        make_predictions(scores[:1000], truth[:1000])
    ).compute_probabilities(scores[1000:])
    assert (probabilities - expected[1000:]).abs().mean() < 0.025 < (scores - expected).abs().mean()
    held_out = make_predictions(scores[1000:], truth[1000:])
    assert compute_calibration_error(compute_reliability_bins(probabilities, held_out, None)) < 0.04


def test_multilabel_calibration_recovers_per_class_probabilities():
    torch.manual_seed(0)
    logits = 2 * torch.randn(2000, 3)
    expected = (logits + torch.tensor([1, 0, -3])).sigmoid()
    scores = SCORE_FUNCTIONS["lengths"](logits)
    calibration = fit_calibration(make_predictions(scores, expected.bernoulli().bool(), True))
    assert (calibration.compute_probabilities(scores) - expected).abs().mean() < 0.02


@pytest.mark.parametrize("true_class_score", [0.9, 1.0, 0.0])
def test_small_sample_probabilities_are_smoothed(true_class_score):
    truth = torch.eye(2).repeat(5, 1).bool()
    scores = truth * true_class_score
    probabilities = fit_calibration(make_predictions(scores, truth)).compute_probabilities(scores)
    expected = 11 / 12 if true_class_score else 0.5
    assert probabilities[truth].tolist() == pytest.approx([expected] * 10, abs=0.02)


def test_threshold_reaches_target_sensitivity_on_held_out_images():
    torch.manual_seed(0)
    truth = torch.arange(100) < 24
    positive_distribution = torch.distributions.Normal(1, 1)
    values = (torch.randn(500, 100) + truth).sigmoid()
    thresholds = torch.tensor([compute_threshold(0.9, sample, truth) for sample in values])
    assert 0.9 <= (1 - positive_distribution.cdf(thresholds.logit())).mean() < 0.94


@pytest.mark.parametrize("routing", [name for slot, name in BUILTIN_PARTS if slot == "routing"])
def test_occlusion_map_is_zero_outside_the_receptive_field(routing):
    torch.manual_seed(0)
    net = CapsNet((1, 30, 40), 3, conv_channels=8, primary_types=2, routing=routing).eval()
    for weight in net.parameters():  # self-routing's gates start at zero, so they ignore the input
        weight.data += 0.01 * torch.randn_like(weight)
    visible = torch.zeros(30, 40)
    visible[18:24, 4:8] = 1
    net.conv.register_forward_pre_hook(lambda _, images: images[0] * visible * 50)
    image = torch.rand(1, 30, 40) + visible
    heat = torch.stack(
        [compute_occlusion_map(net, image, label, 10, 50) for label in range(3)]
    ).amax(0)
    assert heat[6:8, 1].max() == 1
    heat[5:9, :3] = 0
    assert heat.max() < 0.01
    assert not compute_occlusion_map(net, torch.ones(1, 30, 40), 0, 10, 50).any()


@pytest.mark.parametrize(("class_count", "labels_per_image"), [(2, 1), (5, 1), (5, 2), (5, None)])
def test_shared_bias_preserves_predicted_labels(class_count, labels_per_image):
    """The scores are those of a weak model, which favors some classes."""
    torch.manual_seed(0)
    truth = predict_labels(torch.rand(200, class_count), labels_per_image)
    scores = 0.3 + 0.05 * truth + 0.2 * torch.rand(200, class_count) + 0.2 * torch.rand(class_count)
    labels = predict_labels(scores, labels_per_image)
    predictions = Predictions(scores, truth, labels, labels_per_image != 1)
    for class_biases in False, True:
        probabilities = fit_calibration(
            predictions, class_biases, labels_per_image
        ).compute_probabilities(scores)
        assert predict_labels(probabilities, labels_per_image).equal(labels) != class_biases


def test_binary_calibration_preserves_auc_ranking():
    torch.manual_seed(0)
    truth = torch.eye(2).repeat(100, 1).bool()
    predictions = make_predictions(0.2 * truth + 0.8 * torch.rand(200, 2), truth)
    ((score_differences, _),) = build_rankings(predictions)
    probabilities = fit_calibration(predictions).compute_probabilities(predictions.scores)[:, 1]
    assert (probabilities[score_differences.argsort()].diff() >= -1e-6).all()
