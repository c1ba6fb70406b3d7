"""Parts, their settings, and the metrics against scikit-learn's."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from capsnet import CapsNet, CapsNetModule, CapsuleLayer, Votes, part, squash
from capsnet.builtin_parts import BUILTIN_PARTS
from capsnet.labels import Predictions, predict_labels
from capsnet.metrics.auc import compute_auc
from capsnet.metrics.f1 import compute_f1
from capsnet.objective import Batch
from capsnet.parts import USER_PARTS
from capsnet.plugins import Plugin, activate_plugins
from capsnet.settings import PartSelection

ROOT = Path(__file__).parents[2]
SMALL_MODEL = {"conv_channels": 8, "primary_types": 2, "decoder_hidden": (16,)}


@pytest.fixture(autouse=True)
def restore_user_parts():
    previous_parts = dict(USER_PARTS)
    yield
    USER_PARTS.clear()
    USER_PARTS.update(previous_parts)


@pytest.mark.parametrize("key", BUILTIN_PARTS, ids="/".join)
def test_implementation_takes_the_declared_settings_without_defaults(key):
    parameters = inspect.signature(BUILTIN_PARTS[key].load_implementation()).parameters.values()
    keywords = {item.name: item.default for item in parameters if item.kind is item.KEYWORD_ONLY}
    assert keywords == dict.fromkeys(BUILTIN_PARTS[key].settings, inspect.Parameter.empty)


@pytest.mark.slow
def test_model_package_imports_no_pipeline_library():
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "pipeline", "omegaconf"]))
from capsnet.settings import PartSelection
assert PartSelection({}).values["model.conv_channels"] == 256 and "torch" not in sys.modules
from capsnet import CapsNetModule
CapsNetModule(model={"stem": "deep"})"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_defaults_depend_on_the_selected_parts_unless_set():
    selection = PartSelection(
        {"model.kind": "cnn", "model.stem": "deep", "model.primary_types": 32}
    )
    values = selection.values
    assert (values["loss.name"], values["model.primary_kernel"]) == ("cross_entropy", 3)
    assert values["model.primary_types"] == 32 and "model.routing" not in values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": {"iterations": 2}}, r"no part has the setting model\.iterations"),
        ({"model": {"class_dim": 0}}, r"model\.class_dim must be at least 1, not 0"),
        ({"model": {"class_dim": 2.5}}, r"model\.class_dim cannot be 2\.5"),
        ({"loss": {"present_margin": 0.05}}, "present_margin above"),
        ({"optim": {"lr": -1}}, r"optim\.lr must be a finite number above 0, not -1"),
        ({"image_shape": 28}, r"image_shape must be \(channels, height, width\).*not 28"),
    ],
)
def test_module_rejects_invalid_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        CapsNetModule(**arguments)


def test_numpy_scalars_and_lists_are_converted():
    net = CapsNet(conv_channels=np.int64(8), primary_types=2, decoder_hidden=[16])
    assert type(net.settings["conv_channels"]) is int and net.settings["decoder_hidden"] == (16,)


def test_vote_sums_equal_those_of_dense_votes():
    votes = Votes(torch.randn(2, 7, 3), torch.randn(5, 7, 4, 3))
    couplings, outputs, dense = torch.rand(2, 5, 7), torch.randn(2, 5, 4), votes.dense()
    torch.testing.assert_close(votes.weighted_sum(couplings), (couplings[..., None] * dense).sum(2))
    torch.testing.assert_close(votes.agreement(outputs), (outputs[:, :, None] * dense).sum(3))


def test_user_routing_works_in_a_network_and_in_a_layer():
    @part("routing", "mean", defaults={"loss.name": "cross_entropy"})
    def route_by_mean(votes, *, gain=2.0):
        return squash(gain * votes.dense().mean(2))

    module = CapsNetModule(model=SMALL_MODEL | {"routing": "mean", "gain": 5.0})
    assert module.hparams["loss"]["name"] == "cross_entropy"
    assert "routing_iterations" not in module.hparams["model"]
    module.compute_losses(Batch(torch.rand(2, 1, 28, 28), torch.arange(2))).losses[
        0
    ].sum().backward()
    assert module.net.conv.weight.grad.any()
    layer, inputs = CapsuleLayer(6, 3, 4, 5, routing="mean"), torch.randn(2, 6, 3)
    torch.testing.assert_close(layer(inputs), route_by_mean(Votes(inputs, layer.weight)))
    with pytest.raises(ValueError, match="give yours another name"):
        part("routing", "dynamic")(route_by_mean)


def test_plugin_replaces_a_builtin_part_only_while_it_is_active():
    source = "import capsnet, torch\n"
    source += "capsnet.part('stem', 'resnet')(lambda task: torch.nn.Conv2d(1, 2, 3))"
    activate_plugins([Plugin("old", source)])
    assert type(CapsNet(stem="resnet", primary_types=1).conv) is torch.nn.Conv2d
    activate_plugins([])
    assert type(CapsNet(stem="resnet", primary_types=1).conv) is torch.nn.Sequential


def test_two_versions_of_a_plugin_do_not_mix():
    source = (
        "from capsnet import part\n@part('routing', 'r')\ndef r(v): return v.dense().sum(2) * N"
    )
    plugins = [Plugin("idea", source.replace("N", n)) for n in "12"]
    layers = []
    for plugin in *plugins, plugins[0]:
        activate_plugins([plugin])
        torch.manual_seed(0)
        layers.append(CapsuleLayer(2, 2, 2, 2, routing="r"))
    first, second, reloaded = (layer(torch.ones(1, 2, 2)) for layer in layers)
    assert second.equal(2 * first) and reloaded.equal(first)


@pytest.mark.parametrize(
    ("classes", "is_multilabel"), [(2, False), (5, False), (2, True), (4, True)]
)
def test_auc_and_f1_equal_scikit_learns(classes, is_multilabel):
    generator = np.random.RandomState(classes)
    truth = (
        generator.rand(200, classes) < 0.3
        if is_multilabel
        else np.eye(classes, dtype=bool)[generator.randint(classes, size=200)]
    )
    scores = torch.tensor((0.7 * generator.rand(200, classes) + 0.25 * truth).round(2)).float()
    predicted_labels = predict_labels(scores, None if is_multilabel else 1)
    predictions = Predictions(scores, torch.tensor(truth), predicted_labels, is_multilabel)
    expected = roc_auc_score(truth, scores)
    if classes == 2 and not is_multilabel:
        expected = roc_auc_score(truth[:, 1], scores.double().diff().flatten())
        assert expected > roc_auc_score(truth[:, 1], scores[:, 1]) + 0.02
    assert compute_auc(predictions) == pytest.approx(expected, abs=1e-6)
    assert compute_f1(predictions) == pytest.approx(
        f1_score(truth, predicted_labels, average="macro"), abs=1e-6
    )


def test_absent_class_is_excluded_from_auc_and_f1():
    truth, scores = (
        torch.eye(3).bool()[[0, 0, 1]],
        torch.tensor([[0.9, 0.1, 0], [0.4, 0.3, 0], [0.5, 0.8, 0]]),
    )
    assert compute_auc(Predictions(scores, truth, predict_labels(scores), False)) == 0.75
    assert compute_f1(Predictions(scores, truth, predict_labels(scores), False)) == 1
    assert compute_auc(Predictions(scores[:2], truth[:2], truth[:2], False)) is None
