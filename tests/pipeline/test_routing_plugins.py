"""Plug-ins that add losses, log metrics or replace the layers, from the plan to the plots."""

import textwrap
from pathlib import Path

import pytest
import torch
from harness import ROOT, TINY_OVERRIDES, extract_code_blocks, load_latest_journal

import pipeline
from capsnet import CapsNetModule
from capsnet.parts import get_catalog
from capsnet.plugins import Plugin, activate_plugins
from capsnet.recording import RESERVED_NAMES
from capsnet.serving.predictor import Predictor
from pipeline import InputError
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import load_config
from pipeline.data.load import load_dataset
from pipeline.training.diagnostics import compute_coupling_entropy
from pipeline.visualization import capsules
from pipeline.visualization.publish import list_artifact_renderers
from pipeline.visualization.samples import collect_samples

REGULARIZER = ROOT / "docs/examples/my_regularizer.py"
NETWORK = ROOT / "docs/examples/my_network.py"
LAYERS_SOURCE = """
from torch import nn
from capsnet import CapsuleLayer, Capsules, ConvCapsuleLayer, part

@part("layers", "custom", uses=("routing",))
class CustomLayers(nn.Module):
    def __init__(self, primary, task, routing, *, variant: str = "tensor"):
        super().__init__()
        self.variant = variant
        self.layer = CapsuleLayer(72, 8, 10, 4, **routing)
        if variant == "cropped":
            self.layer = ConvCapsuleLayer(2, 8, 10, 4, 3, **routing)

    def forward(self, primary):
        pose = primary.pose
        if self.variant == "cropped":
            outputs = self.layer(pose.unflatten(1, (6, 6, 2))[:, :4, :5])
            return Capsules(outputs.mean((1, 2)))
        if self.variant == "unrouted":
            return Capsules(pose[:, :10])
        return Capsules(self.layer(inputs=pose.flip(1) if self.variant == "reordered" else pose))
"""


def test_manual_quotes_the_examples():
    blocks = extract_code_blocks(ROOT / "docs/plugins.md", "python")
    assert sum(block in NETWORK.read_text() for block in blocks) == 2
    assert any(textwrap.indent(block, "    ") in REGULARIZER.read_text() for block in blocks)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_example_losses_and_metrics_reach_journal_and_mlflow(store):
    model = ["model.routing=sparse", "model.primary=pooled", "model.layers=recurrent"]
    settings = ["data.limit=100", "train.epochs=2", "sweep.metric=val/max_coupling"]
    run = pipeline.train(
        "digits", [*TINY_OVERRIDES, *model, *settings], plugins=[REGULARIZER, NETWORK]
    )
    epochs = load_latest_journal().trials[0].epochs
    for key in "train/entropy_loss", "val/entropy_loss", "train/max_coupling", "val/max_coupling":
        logged = [metric.value for metric in store.get_metric_history(run.run_id, key)]
        assert logged == [epoch.metrics[key] for epoch in epochs] and min(logged) > 0
    assert store.get_run(run.run_id).data.metrics["val/best_max_coupling"] == max(logged)
    names = {key.partition("/")[2] for key in epochs[0].metrics}
    metric_parts = {name for slot, name in get_catalog() if slot == "metric"}
    assert names - {*RESERVED_NAMES, *metric_parts} == {"entropy_loss", "max_coupling"}


@pytest.mark.parametrize(
    ("loss_name", "override", "message"),
    [
        ("entropy_loss", "sweep.metric=val/max_couplin", "cannot be .*val/max_coupling"),
        (
            "entropy_loss",
            "sweep.space.model.routing={choice: [sparse, dynamic]}",
            "With model.routing=dynamic, sweep.metric cannot be 'val/max_coupling'",
        ),
        ("entropy", "sweep.metric=val/entropy", "would be maximized, but it is a loss"),
        ("accuracy", "seed=0", r"(?s)idea\.py.*'accuracy' is reserved"),
    ],
)
def test_plan_refuses_unusable_names(loss_name, override, message):
    Path("idea.py").write_text(REGULARIZER.read_text().replace("entropy_loss", loss_name))
    settings = ["plugins=[idea.py]", "model.routing=sparse", "sweep.metric=val/max_coupling"]
    config = load_config(
        "digits", [*TINY_OVERRIDES, *settings, override], sweep="space" in override
    )
    plan = make_plan(config, lambda sources: load_new_datasets((), sources))
    with pytest.raises(InputError, match=message):
        _ = plan.sizes


@pytest.mark.parametrize(
    ("variant", "grid", "title"),
    [
        ("tensor", (6, 6), "0"),
        ("cropped", (4, 5), "hidden 0"),
        ("reordered", None, None),
        ("unrouted", None, None),
    ],
)
def test_coupling_plots_follow_the_layer_inputs(variant, grid, title):
    activate_plugins([Plugin("custom_layers", LAYERS_SOURCE)])
    model = {"conv_channels": 4, "primary_types": 2, "decoder": "none", "routing_iterations": 1}
    module = CapsNetModule(model=model | {"layers": "custom", "variant": variant})
    checkpoint = {"hyper_parameters": module.hparams, "state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    samples = collect_samples(Predictor(checkpoint), load_dataset(load_config("digits", []).data))
    assert ("pictures/couplings.png" in list_artifact_renderers(samples)) == bool(grid)
    if grid:
        assert capsules.compute_coupling_maps(samples, torch.arange(2)).shape == (2, 1, 10, *grid)
        assert capsules.plot_couplings(samples).axes[1].get_title() == title
    entropy = compute_coupling_entropy(module.net, torch.rand(3, 1, 28, 28), 2)
    uniform_entropy = {"val/coupling_entropy": pytest.approx(2.302585)}
    assert entropy == ({} if variant == "unrouted" else uniform_entropy)
