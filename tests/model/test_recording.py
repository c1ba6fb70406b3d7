"""The losses and metrics that routings report, and the couplings of each layer."""

import copy
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from capsnet import (
    CapsNet,
    CapsNetModule,
    CapsuleLayer,
    ConvCapsuleLayer,
    RoutingRecorder,
    Votes,
    margin_loss,
    part,
    squash,
)
from capsnet.module import ReplayedModule
from capsnet.parts import USER_PARTS
from capsnet.recording import get_active_recorder

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SMALL_MODEL = {"conv_channels": 4, "primary_types": 2, "decoder": "none"}
CUSTOM_MODEL = SMALL_MODEL | {"primary": "pooled", "layers": "recurrent", "routing": "sparse"}


def route_with_reports(votes):
    for factor, variant in (1, votes.exact()), (3, votes.detach()):
        variant.add_loss("input_loss", factor * votes.inputs.sum((1, 2)))
        variant.log_metric("input_sum", factor * votes.inputs.sum((1, 2)))
    return squash(votes.weighted_sum(votes.zeros().softmax(1)))


@pytest.fixture(autouse=True)
def _register_parts():
    previous_parts = dict(USER_PARTS)
    for name in "my_regularizer.py", "my_network.py":
        runpy.run_path(str(EXAMPLES / name))
    part("routing", "reporting")(route_with_reports)
    torch.manual_seed(0)
    yield
    USER_PARTS.clear()
    USER_PARTS.update(previous_parts)


def make_votes(row_count=2):
    return Votes(torch.ones(row_count, 3, 4), torch.ones(5, 3, 6, 4))


def test_losses_are_summed_and_metrics_averaged_over_calls():
    inputs = torch.randn(2, 3, 4, requires_grad=True)
    layer = CapsuleLayer(3, 4, 5, 6, routing="reporting")
    with RoutingRecorder(2) as recorder:
        layer(inputs)
        layer(2 * inputs)
    layer(inputs)  # not recorded
    losses, metrics = recorder.losses["input_loss"], recorder.metrics["input_sum"]
    torch.testing.assert_close(losses, 12 * inputs.sum((1, 2)))
    torch.testing.assert_close(metrics, 3 * inputs.sum((1, 2)))
    assert losses.requires_grad and not metrics.requires_grad


def test_windows_are_averaged_for_each_image():
    inputs = torch.randn(3, 4, 6, 2, 4)
    with RoutingRecorder(3) as recorder:
        ConvCapsuleLayer(2, 4, 3, 4, 2, stride=2, routing="reporting")(inputs)
    torch.testing.assert_close(recorder.losses["input_loss"], 4 * inputs.flatten(1).sum(1) / 6)


def test_values_are_recorded_in_at_least_fp32():
    with RoutingRecorder(1) as recorder:
        make_votes().log_metric("is_active", torch.tensor([True, False]))
        make_votes().add_loss("penalty", torch.tensor([256, 1], dtype=torch.bfloat16))
    assert recorder.metrics["is_active"].item() == 0.5
    assert recorder.losses["penalty"].item() == 128.5


@pytest.mark.parametrize("method", ["add_loss", "log_metric"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", torch.ones(()), r"'x' must be a tensor \[B\], here \[2\], not \[\]"),
        ("x", torch.ones(2, 1), r"here \[2\], not \[2, 1\]"),
        ("x", torch.ones(4), r"here \[2\], not \[4\]"),
        ("x", 0.5, "not float"),
        ("val/x", torch.ones(2), "must be an identifier"),
        *((name, torch.ones(2), "is reserved") for name in ["loss", "auc", "top_k", "best_epoch"]),
    ],
)
def test_invalid_names_and_values_are_refused(method, name, value, message):
    part("metric", "top_k")(lambda predictions: 1)
    with pytest.raises(ValueError, match=message), RoutingRecorder(2):
        getattr(make_votes(), method)(name, value)
    assert not make_votes().is_recording


def test_shared_name_and_wrong_batch_size_are_refused():
    with RoutingRecorder(2):
        make_votes().add_loss("x", torch.ones(2))
        with pytest.raises(ValueError, match="cannot share the name 'x'"):
            make_votes().log_metric("x", torch.ones(2))
        with pytest.raises(ValueError, match=r"3 rows, .* batch_size=2"):
            make_votes(3).add_loss("y", torch.ones(3))


def test_threads_record_separately():
    barrier = threading.Barrier(2, timeout=60)

    def record_value(value):
        with RoutingRecorder(2) as recorder:
            barrier.wait()
            make_votes().add_loss("x", torch.full([2], value))
            barrier.wait()
        return recorder.losses["x"].tolist()

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(record_value, [1.0, 2.0])) == [[1, 1], [2, 2]]


def test_module_optimizes_added_losses_as_a_plain_loop_does():
    module = CapsNetModule(model=CUSTOM_MODEL | {"entropy_weight": 1.0})
    net = copy.deepcopy(module.net)
    images, labels = torch.rand(3, 1, 28, 28), torch.arange(3)
    with RoutingRecorder(3) as recorder:
        class_loss = margin_loss(net(images).lengths, labels)
    expected = class_loss + recorder.losses["entropy_loss"].mean()
    loss = module.training_step((images, labels))
    torch.testing.assert_close(loss, expected)
    assert module.train_scores.compute()["loss"] == pytest.approx(class_loss.item())
    (class_gradient,) = torch.autograd.grad(class_loss, net.conv.weight, retain_graph=True)
    (gradient,) = torch.autograd.grad(loss, module.net.conv.weight)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, net.conv.weight)[0])
    assert not gradient.allclose(class_gradient)


@pytest.mark.parametrize("module_class", [CapsNetModule, ReplayedModule])
def test_epoch_means_exclude_padding_and_earlier_epochs(module_class):
    module = module_class(model=SMALL_MODEL | {"routing": "reporting"}, optim={"lr": 0.01})
    images, labels = torch.rand(6, 1, 28, 28), torch.arange(6)
    weights = torch.tensor([1, 1, 1, 1, 1, 0]) / 5
    batches = list(zip(images.split(4), labels.split(4), weights.split(4), strict=True))
    loader = DataLoader(batches, batch_size=None)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=2, accelerator="cpu", enable_model_summary=False, **options)
    trainer.fit(module, loader, loader)
    expected = module.net.compute_primary_capsules(images[:5]).pose.sum().item() / 5
    assert module.scores["val/input_sum"] == pytest.approx(2 * expected, rel=1e-4)
    assert module.scores["val/input_loss"] == pytest.approx(4 * expected, rel=1e-4)
    assert {"train/input_sum", "train/input_loss"} <= trainer.callback_metrics.keys()


@pytest.mark.slow
def test_recording_compiles_to_one_graph():
    model = SMALL_MODEL | {"routing": "sparse", "routing_iterations": 2}
    module = CapsNetModule(model=model | {"conv_capsules": [[2, 4, 3, 3]]})
    eager = copy.deepcopy(module)
    graphs = []
    module.compile_training(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for _ in range(2):
        batch = torch.rand(2, 1, 28, 28), torch.arange(2)
        torch.testing.assert_close(module.training_step(batch), eager.training_step(batch))
    assert len(graphs) == 1 and get_active_recorder() is None
    scores = module.train_scores.compute()
    assert scores == pytest.approx(eager.train_scores.compute(), rel=1e-4)
    assert {"entropy_loss", "max_coupling"} <= scores.keys()


def test_recording_reads_no_tensor_values():
    """On the meta device, any operation that would synchronize with a GPU raises."""
    module = CapsNetModule(model=SMALL_MODEL | {"routing": "sparse"}).to("meta")
    module.training_step((torch.rand(2, 1, 28, 28, device="meta"), torch.arange(2, device="meta")))
    assert module.train_scores.recorded_means.totals.keys() == {"entropy_loss", "max_coupling"}


def test_couplings_of_each_layer_reproduce_its_last_call():
    net = CapsNet(**CUSTOM_MODEL)
    images = torch.rand(2, 1, 28, 28)
    layers = net.routed
    primary = net.compute_primary_capsules(images)
    hidden = layers.hidden(layers.first(primary))
    for index, inputs in enumerate([primary, hidden, layers.hidden(hidden)]):
        layer, couplings = net.capsule_layers[index], net.compute_couplings(images, index)
        total_input = torch.einsum("bji,jiod,bid->bjo", couplings[-1], layer.weight, inputs.pose)
        torch.testing.assert_close(squash(total_input), layer(inputs).pose)
        assert len(couplings) == 3
        assert net.trace_routing(images, index).outputs_classes == (index == 2)
    with pytest.raises(IndexError, match="layer_index=3 is out of range for 3 capsule layers"):
        net.compute_couplings(images, 3)


def test_couplings_of_later_convolutional_layer_cover_its_input_grid():
    net = CapsNet(**SMALL_MODEL, conv_capsules=[[3, 4, 3, 2], [5, 4, 3, 2]])
    trace = net.trace_routing(torch.rand(2, 1, 28, 28), 1)
    assert trace.inputs.grid == (3, 3) and trace.couplings.shape == (3, 2, 5, 3 * 3 * 3)
