"""Plug-ins, from training to a served model."""

import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    EXAMPLE_PLUGIN,
    TINY_OVERRIDES,
    Process,
    count_completed_epochs,
    load_latest_journal,
    start_capsnet,
    start_python,
    write_digits,
)

import pipeline
from pipeline import InputError

PLUGIN_SOURCE = """
import os
import torch
from helper import WIDTH
from torch import nn
from torchvision.transforms import v2
from capsnet import part, squash

open(os.environ.get("RAN", os.devnull), "a").close()

@part("stem", "small", defaults={"model.primary_kernel": 3})
def small(task, *, dropout: float = 0.0):
    conv = nn.Conv2d(task.image_shape[0], WIDTH, 5, 2)
    return nn.Sequential(nn.Sequential(conv, nn.BatchNorm2d(WIDTH)), nn.ReLU(), nn.Dropout(dropout))

@part("routing", "gated")
class Gated(nn.Module):
    def __init__(self, shape, *, gain: float = 1.0):
        super().__init__()
        self.gate = nn.Parameter(torch.full((shape.outputs, shape.inputs, 1), gain))

    def forward(self, votes):
        return squash((votes.dense() * self.gate).sum(2))

@part("loss", "squares")
def squares(classes, present, task, *, power: int = 2):
    return (classes.scores - present.float()).abs().pow(power).sum(1)

@part("augmentation", "noise")
def noise(images, *, sigma: float = 0.1):
    return v2.GaussianNoise(sigma=sigma)(images)

@part("metric", "top_k")
def top_k(predictions, *, k: int = 2):
    return predictions.truth.gather(1, predictions.scores.topk(k).indices).any(1).float().mean()
"""
PLUGIN_OVERRIDES = [
    "model.stem=small",
    "model.routing=gated",
    "loss.name=squares",
    "data.augment.custom=noise",
]
PLUGIN_OVERRIDES += ["plugins=[helper.py, idea.py]", *TINY_OVERRIDES, "data.limit=200"]
PLUGIN_OPTIONS = ["--plugin", "helper.py", "--plugin", "idea.py"]


@pytest.fixture
def plugin_path():
    Path("helper.py").write_text("WIDTH = 6\n")
    Path("idea.py").write_text(PLUGIN_SOURCE)
    return Path("idea.py")


@pytest.mark.slow
def test_example_plugin_equals_dynamic_routing_at_its_defaults(store):
    assert len(EXAMPLE_PLUGIN.read_text().splitlines()) < 40
    settings = [*TINY_OVERRIDES, "train.epochs=1", "data.limit=200"]
    builtin_run = pipeline.train("digits", [*settings, "model.routing_gradient=all"])
    plugin_run = pipeline.train(
        "digits", [*settings, "model.routing=mine", "pictures=true"], plugins=[EXAMPLE_PLUGIN]
    )
    for key in "val/loss", "val/coupling_entropy":
        assert plugin_run.metrics[key] == pytest.approx(builtin_run.metrics[key], rel=1e-4)
    assert len(store.list_artifacts(plugin_run.run_id, "pictures")) == 10
    pipeline.export(plugin_run.run_id, "mine.onnx")
    assert start_capsnet("evaluate", builtin_run.run_id).wait_for_exit().out  # it needs no plug-in


@pytest.mark.slow
def test_plugin_parts_work_on_two_workers_and_in_a_registered_model(store, plugin_path, tmp_path):
    settings = [
        *PLUGIN_OVERRIDES,
        "train.epochs=2",
        "metric.k=3",
        "sweep.metric=val/top_k",
        "pictures=true",
    ]
    one_worker = pipeline.train("digits", settings)
    two_workers = (
        start_capsnet("train", *settings, "train.workers=2", "--json").wait_for_exit().json
    )
    assert two_workers["metrics"]["val/loss"] == pytest.approx(
        one_worker.metrics["val/loss"], abs=1e-4
    )
    assert one_worker.metrics["val/top_k"] > one_worker.metrics["val/accuracy"]
    run = store.get_run(one_worker.run_id).data
    logged = {"model.gain": "1.0", "loss.power": "2", "data.augment.sigma": "0.1", "metric.k": "3"}
    assert logged.items() <= run.params.items() and "model.routing_iterations" not in run.params
    stored = f"plugins/{run.tags['capsnet.plugin.idea']}/idea.py"
    assert (
        Path(store.download_artifacts(one_worker.run_id, stored, "copy")).read_text()
        == PLUGIN_SOURCE
    )

    marker_environment = {"RAN": str(tmp_path / "ran")}
    images = write_digits(tmp_path / "images", ("0", "1"), images_per_class=1)
    for command in (
        ["predict", one_worker.run_id, images],
        ["register", "--name=m"],
        ["train", "--resume"],
    ):
        assert (
            "--plugin idea.py"
            in start_capsnet(*command, env=marker_environment).wait_for_exit(2).err
        )
    assert (
        start_capsnet("results", "--report", "r.html", env=marker_environment).wait_for_exit().out
    )
    assert not Path("ran").exists()
    assert (
        "top_k"
        in start_capsnet("evaluate", one_worker.run_id, *PLUGIN_OPTIONS, env=marker_environment)
        .wait_for_exit()
        .out
    )
    assert Path("ran").exists()

    uri = pipeline.register(one_worker.run_id, name="m", plugins=["helper.py", "idea.py"]).model_uri
    expected = pipeline.load(uri).predict(np.full((1, 1, 28, 28), 0.5))["scores"]
    plugin_path.unlink()
    Path("helper.py").unlink()
    script = f"""
import sys; sys.modules.update(capsnet=None, pipeline=None)
import mlflow, numpy
model = mlflow.pyfunc.load_model("{uri}")
print(model.predict(numpy.full((1, 1, 28, 28), 0.5))["scores"].tolist())"""
    served = start_python(script, env={"MLFLOW_TRACKING_URI": store.tracking_uri})
    np.testing.assert_allclose(served.wait_for_exit().json, expected, atol=1e-6)
    assert any("torchvision==" in f.read_text() for f in tmp_path.glob("home/**/requirements.txt"))


@pytest.mark.slow
def test_resume_requires_the_same_plugin_source_and_is_exact(store, plugin_path):
    settings = [*PLUGIN_OVERRIDES, "train.epochs=16", "model.dropout=0.3"]
    with start_capsnet("train", *settings) as run:
        run.wait_until(count_completed_epochs)
        run.popen.send_signal(signal.SIGTERM)
        assert "--plugin" in run.wait_for_exit(130).err
    plugin_path.write_text(PLUGIN_SOURCE + "# changed\n")
    assert (
        "other contents" in start_capsnet("train", "--resume", *PLUGIN_OPTIONS).wait_for_exit(2).err
    )
    plugin_path.write_text(PLUGIN_SOURCE)
    weights = []
    for resume in True, False:
        pipeline.train("digits", settings, resume=resume)
        weights.append(
            torch.load(load_latest_journal().get_trial_files(0).get_path("epoch-0016.ckpt"))[
                "state_dict"
            ]
        )
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("from torch import Tensor", "from torch import Tensr", r"line 6.*\n.*import Tensr"),
        ("    return outputs", "    return outputs)", r"line 20\n.*return outputs\)"),
        ("votes.agreement(outputs)", "outputs", r"line 19, in mine\n.*logits \+ outputs|line 18"),
        ("    return outputs", "    return outputs.mT", r"poses \[B, J, O\]"),
        ('"mine"', '"dynamic"', "give yours another name"),
        ("Positive = 1.0", "Positive", "temperature needs a default"),
        ("from torch import Tensor", "from torch import Tensor; import sibling", "List that file"),
    ],
)
def test_plugin_error_shows_the_plugin_source_line(old, new, message):
    Path("sibling.py").touch()
    Path("broken.py").write_text(EXAMPLE_PLUGIN.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        pipeline.plan("digits", ["plugins=[broken.py]", "model.routing=mine"])


def test_plugin_settings_are_validated_and_swept_like_builtin_ones():
    shutil.copy(EXAMPLE_PLUGIN, ".")
    pairs = ["plugins=my_routing", "sweep.search=grid"]
    pairs.append(
        "sweep.space={model.routing: {choice: [dynamic, mine]}, "
        "model.temperature: {choice: [0.5, 2]}}"
    )
    assert "Search:    3 trials" in "".join(pipeline.plan("digits", pairs))
    for pair, message in (
        ("model.temperature=-1", "above 0"),
        ("model.temprature=1", "mean model.temperature"),
    ):
        with pytest.raises(InputError, match=message):
            pipeline.plan("digits", [*pairs, pair])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "pairs", "message"),
    [
        ("capsnet.part('routing', 'cell')(idea)", ["model.routing=cell"], "in this process only"),
        ("capsnet.part('metric', 'cell')(idea)", [], "in this process only"),
        ("capsnet.routing.dynamic.DynamicRouting.forward = idea", [], "has been replaced"),
        ("capsnet.routing.dynamic._route = idea", [], "has been replaced"),
    ],
)
def test_local_parts_and_monkey_patches_are_rejected(code, pairs, message):
    script = f"""
import capsnet.routing.dynamic, pipeline
def idea(votes): ...
{code}
pipeline.sweep("digits", {pairs})"""
    assert (
        message in Process(sys.executable, "-c", script).wait_for_exit(1).err
        and not load_latest_journal()
    )


def test_package_in_a_target_directory_counts_as_installed(tmp_path):
    from pipeline.config.plugins import _is_installed

    module_path = str(tmp_path / "target" / "package" / "module.py")
    assert not _is_installed(module_path)
    (tmp_path / "target" / "package-1.0.dist-info").mkdir(parents=True)
    assert _is_installed(module_path)
