"""Attacks and corruptions, and the commands that score under them."""

import csv
import json
from dataclasses import replace

import pytest
import torch
from harness import EXAMPLE_PLUGIN, TINY_OVERRIDES, write_shapes
from tiny_backbones import save_backbone

import pipeline
from capsnet import CapsNet, Votes, squash
from capsnet.calibration import Calibration
from capsnet.capsules import Capsules
from capsnet.checkpoint import CHECKPOINT_FORMAT_VERSION, FORMAT_KEY
from capsnet.routing.dynamic import route_votes
from capsnet.serving.predictor import Predictor
from pipeline.cli import app
from pipeline.commands import launch, runners
from pipeline.evaluation import attacks
from pipeline.evaluation.attacks import FullGradientMode, attack_images, compute_attack_losses
from pipeline.evaluation.corruptions import corrupt_images
from pipeline.evaluation.perturbations import CORRUPTION_LEVELS, parse_perturbations

TINY_MODEL = {"conv_channels": 4, "conv_kernel": 3, "primary_types": 2, "primary_kernel": 3}
IMAGE_SHAPE = 1, 9, 9

REGULARIZER_PLUGIN = EXAMPLE_PLUGIN.with_name("my_regularizer.py")


def create_predictor(labels_per_image=1, class_count=3):
    torch.manual_seed(0)
    settings = TINY_MODEL | {"decoder": "none"}
    net = CapsNet(IMAGE_SHAPE, class_count, labels_per_image != 1, **settings)
    for parameter in net.parameters():  # the initial weights give scores near zero
        torch.nn.init.normal_(parameter, std=0.25)
    hparams = {"image_shape": IMAGE_SHAPE, "classes": list("abc")[:class_count], "model": settings}
    checkpoint = {
        FORMAT_KEY: CHECKPOINT_FORMAT_VERSION,
        "hyper_parameters": hparams | {"labels_per_image": labels_per_image, "objects": 1},
        "state_dict": net.state_dict(),
    }
    return Predictor(checkpoint, "cpu")


@torch.no_grad()
def predict_labels(model, images):
    return model.decide_labels(model.net(images).lengths)


def route_with_detached_votes(votes):
    return route_votes(votes, 3, None, False, False, 1)


def route_without_grad_mode(votes):
    logits = votes.zeros()
    with torch.no_grad():
        for _ in range(2):
            logits = logits + votes.agreement(squash(votes.weighted_sum(logits.softmax(1))))
    assert logits.detach().numpy().any()
    return squash(votes.weighted_sum(logits.softmax(1)))


def route_with_detached_tensors(votes):
    logits = votes.agreement(squash(votes.weighted_sum(votes.zeros().softmax(1))).data)
    outputs = squash(votes.weighted_sum(torch.detach(logits).softmax(1)))
    return squash(votes.weighted_sum((logits + votes.agreement(outputs)).detach().softmax(1)))


@pytest.mark.parametrize(
    "route", [route_with_detached_votes, route_without_grad_mode, route_with_detached_tensors]
)
def test_full_gradient_mode_restores_the_true_gradient(route):
    torch.manual_seed(0)
    inputs = torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(3, 5, 4, 3, dtype=torch.float64)

    def route_with_full_gradient(inputs):
        with FullGradientMode():
            return route(Votes(inputs, weight))

    assert torch.autograd.gradcheck(route_with_full_gradient, inputs, fast_mode=True)
    assert torch.equal(route_with_full_gradient(inputs), route(Votes(inputs, weight)))
    assert not torch.autograd.gradcheck(
        lambda inputs: route(Votes(inputs, weight)), inputs, fast_mode=True, raise_exception=False
    )


def test_attack_loss_has_a_gradient_on_saturated_scores():
    truth = torch.tensor([[True, False, False]])
    logits = torch.tensor([[500.0, -400, -500]], requires_grad=True)
    scores = torch.tensor([[1.0, 1e-9, 0]], requires_grad=True)
    pose = torch.zeros(1, 3, 1)
    for leaf, classes in [
        (logits, Capsules(pose, logits.softmax(1), logits=logits)),
        (scores, Capsules(pose, scores)),
    ]:
        (gradient,) = torch.autograd.grad(compute_attack_losses(classes, truth, 1).sum(), leaf)
        assert gradient.isfinite().all() and gradient.sign().tolist() == [[-1, 1, 0]]


def test_attack_loss_is_the_margin_of_the_weakest_label():
    logits = torch.tensor([[3.0, 1, -2], [-1, -4, -2]])
    classes = Capsules(torch.zeros(2, 3, 1), logits.sigmoid(), logits=logits)
    truth = torch.tensor([[True, True, False], [False, False, False]])
    assert compute_attack_losses(classes, truth, None).tolist() == [-1, -1]
    assert compute_attack_losses(classes, truth, 2)[0] == -3


def test_fgsm_follows_the_sign_of_the_gradient_through_the_couplings():
    model = create_predictor()
    images = torch.rand(8, *IMAGE_SHAPE)
    truth = predict_labels(model, images)
    reference = CapsNet(IMAGE_SHAPE, 3, **TINY_MODEL, decoder="none", routing_gradient="all")
    reference.load_state_dict(model.net.state_dict())
    inputs = images.clone().requires_grad_()
    first, second = reference(inputs).lengths.logit().topk(2).values.T
    (gradient,) = torch.autograd.grad((second - first).sum(), inputs)
    (attack,) = parse_perturbations("fgsm", 0.001)
    expected = (images + 0.001 * gradient.sign()).clamp(0, 1)
    torch.testing.assert_close(attack_images(model, images, truth, attack), expected)


@pytest.mark.parametrize("labels_per_image", [1, 2, None])
def test_pgd_is_bounded_and_independent_of_the_batch(labels_per_image):
    model = create_predictor(labels_per_image)
    images = torch.rand(12, *IMAGE_SHAPE)
    truth = predict_labels(model, images)
    (attack,) = parse_perturbations("pgd", "51/255", 5)
    examples = attack_images(model, images, truth, attack)
    assert (examples - images).abs().max() <= 0.2 + 1e-6
    assert examples.min() >= 0 and examples.max() <= 1
    assert (predict_labels(model, examples) != truth).any(1).sum() >= 6
    torch.manual_seed(1)
    indices = [7, 2]
    subset_examples = attack_images(model, images[indices], truth[indices], attack)
    torch.testing.assert_close(subset_examples, examples[indices])


def test_attack_never_corrects_a_prediction_of_a_threshold():
    model = create_predictor(class_count=2)
    images = torch.rand(40, *IMAGE_SHAPE)
    calibration = Calibration([1, 1, 1], [0, 0], False, uses_leads=True)
    model.threshold = calibration.compute_probabilities(model.net(images).lengths)[:, 1].median()
    model.calibration = replace(calibration, threshold=model.threshold.item())
    truth = ~predict_labels(model, images)
    (attack,) = parse_perturbations("pgd", 0.3, 1)
    examples = attack_images(model, images, truth, attack)
    assert (predict_labels(model, examples) != truth).all()


def test_attack_reports_a_zero_gradient(monkeypatch):
    notices = []
    monkeypatch.setattr(attacks, "print_notice_once", notices.append)
    model = create_predictor()
    images = torch.rand(2, *IMAGE_SHAPE)
    (attack,) = parse_perturbations("fgsm", 0.01)
    attack_images(model, images, predict_labels(model, images), attack)
    assert not notices
    model.net.conv.register_forward_pre_hook(lambda _, inputs: inputs[0].round())
    attack_images(model, images, predict_labels(model, images), attack)
    assert "overstate" in notices[0]


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("name", CORRUPTION_LEVELS)
def test_corruption_grows_with_severity_and_is_independent_of_the_batch(name, channel_count):
    torch.manual_seed(0)
    coarse_images = torch.rand(3, channel_count, 5, 6)
    images = torch.nn.functional.interpolate(coarse_images, (28, 36), mode="bilinear")
    distances = []
    for severity in 1, 3, 5:
        (corruption,) = parse_perturbations(corruption=name, severity=severity)
        outputs = corrupt_images(images, corruption)
        assert outputs.shape == images.shape and outputs.min() >= 0 and outputs.max() <= 1
        assert torch.equal(corrupt_images(images[2:], corruption), outputs[2:])
        distances.append((outputs - images).abs().mean())
    assert 0 < distances[0] < distances[1] < distances[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attack": "pdg", "epsilon": 0.1}, "Did you mean pgd"),
        ({"attack": "pgd"}, "needs --epsilon"),
        ({"attack": "pgd", "epsilon": 8}, "8/255"),
        ({"attack": "pgd", "epsilon": "8/0"}, "not 8/0"),
        ({"attack": "pgd", "epsilon": "nan"}, "not nan"),
        ({"attack": "pgd", "epsilon": 0.1, "steps": 0}, "positive integer"),
        ({"attack": "fgsm", "epsilon": 0.1, "steps": 5}, "needs --attack pgd"),
        ({"epsilon": 0.1}, "needs --attack"),
        ({"corruption": "gausian_noise"}, "Did you mean gaussian_noise"),
        ({"corruption": "jpeg", "severity": 0}, "from 1 to 5"),
        ({"severity": 2}, "needs --corruption"),
    ],
)
def test_invalid_arguments_fail_before_the_model_is_read(in_process, arguments, message):
    for command in pipeline.evaluate, pipeline.evaluate_all, pipeline.compare:
        with pytest.raises(pipeline.InputError, match=message):
            command("missing", **arguments)


@pytest.mark.slow
def test_commands_report_clean_and_perturbed_scores(store, in_process, monkeypatch, capsys):
    def run_command(*arguments):
        capsys.readouterr()
        app([*arguments, "--plugin", str(REGULARIZER_PLUGIN)], standalone_mode=False)
        return capsys.readouterr().out

    monkeypatch.setattr(  # train the seeds in this process, without Ray
        launch, "open_runner", lambda _, *arguments: runners.open_runner("train", *arguments)
    )
    settings = [*TINY_OVERRIDES, f"data.path={write_shapes('shapes')}", "data.augment=none"]
    settings += ["train.epochs=2", "train.batch_size=10", "optim.lr=0.01"]
    for override in "model.routing=sparse", "model.kind=cnn":
        run_command("train", "folder", *settings, override, "--seeds", "2")
    cnn_id, plugin_id = (run.id for run in pipeline.list_runs())
    options = ["--attack", "pgd", "--epsilon", "64/255", "--steps", "3"]

    def read_logged_metrics():
        runs = store.search_runs([item.experiment_id for item in store.search_experiments()])
        return {run.info.run_id: run.data.metrics for run in runs}

    logged_metrics = read_logged_metrics()
    (clean_point,) = pipeline.evaluate_all(cnn_id, plugins=[REGULARIZER_PLUGIN])
    (point,) = json.loads(run_command("evaluate", cnn_id, "--all", *options, "--json"))["points"]
    assert point["metrics"].items() >= clean_point.metrics.items()
    assert point["perturbations"] == {"pgd": "PGD at L∞ radius ε = 64/255, 3 steps"}
    attacked_scores = point["metrics"]["pgd/accuracy"]
    assert sum(attacked_scores) < sum(point["metrics"]["test/accuracy"])

    table = run_command("compare", plugin_id, cnn_id, *options, "--latex")
    assert r"Test accuracy (\%) & PGD accuracy (\%)" in table and "over 2 runs" in table
    assert "folder & routing=sparse & " in table and "folder & kind=cnn & " in table
    assert f"{50 * sum(attacked_scores):.2f}" in table.partition("kind=cnn")[2]
    assert "margin + entropy loss + reconstruction in row 1; cross entropy in row 2" in table
    for command in ("compare", plugin_id, cnn_id), ("evaluate", plugin_id, "--all"):
        columns = "--columns", "val/max_coupling,pgd/accuracy", "--latex"
        assert "Validation max coupling & PGD" in run_command(*command, *options, *columns)

    run_id = point["run_ids"][0]
    output = run_command("evaluate", run_id, *options, "--corruption", "contrast", "--csv")
    rows = list(csv.DictReader(output.splitlines()))
    correct_count = sum(row["pgd/prediction"] == row["truth"] for row in rows)
    assert correct_count / len(rows) == attacked_scores[0] and "contrast/prediction" in rows[0]
    assert f"3 steps: accuracy {attacked_scores[0]:.4f}" in run_command(
        "evaluate", run_id, *options
    )
    with pytest.raises(pipeline.InputError, match=r"no column 'pgd/acuracy'.*pgd/accuracy"):
        run_command("evaluate", cnn_id, "--all", *options, "--columns", "pgd/acuracy")
    assert "pgd/accuracy" in capsys.readouterr().out

    files = [store.download_artifacts(item, "checkpoints/best.ckpt") for item in point["run_ids"]]
    results = pipeline.compare(
        *files, attack="pgd", epsilon=64 / 255, steps=3, plugins=[REGULARIZER_PLUGIN]
    )
    assert [result.mean for result in results] == pytest.approx(attacked_scores)
    assert list(results[1].metrics) == ["test/accuracy", results[1].metric]
    assert read_logged_metrics() == logged_metrics


@pytest.mark.slow
def test_attack_reaches_the_pixels_through_a_frozen_backbone(store, in_process, home, tmp_path):
    settings = [f"data.path={write_shapes('shapes')}", f"model.backbone={save_backbone(tmp_path)}"]
    settings += ["train.epochs=3", "train.batch_size=10", "data.augment=none", "pictures=false"]
    run_id = pipeline.train("photos", [*settings, "train.gpus_per_worker=0"]).run_id
    clean_metrics = pipeline.evaluate(run_id).metrics
    cached_files = set(home.glob("cache/**/*"))
    metrics = pipeline.evaluate(run_id, attack="pgd", epsilon=0.3, steps=5).metrics
    assert metrics["pgd/accuracy"] < metrics["test/accuracy"]
    assert metrics.items() >= clean_metrics.items() and set(home.glob("cache/**/*")) == cached_files
