"""`train.device` on a real GPU. Checks for the absence of a CUDA context run in a subprocess."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from harness import TINY_OVERRIDES, Process, load_latest_journal, start_capsnet, write_shapes
from tiny_backbones import save_backbone

import pipeline
from capsnet.serving.devices import MIN_FREE_BYTES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = [override for override in TINY_OVERRIDES if "gpus_per_worker" not in override]
SETTINGS.append("train.epochs=1")
ASSERT_NO_CONTEXT = """
import torch
assert not any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
"""


def run_without_cuda_context(code):
    header = "from pipeline.commands.isolation import disable_isolation\ndisable_isolation()\n"
    with Process(sys.executable, "-c", header + code + ASSERT_NO_CONTEXT) as process:
        process.wait_for_exit()


@contextmanager
def fill_gpu_memory():
    """Allocate GPU memory until at most enough for another process's CUDA context is free."""
    tensors = [
        torch.empty(
            max(torch.cuda.mem_get_info(index)[0] - MIN_FREE_BYTES * 3 // 4, 0),
            dtype=torch.uint8,
            device=f"cuda:{index}",
        )
        for index in range(torch.cuda.device_count())
    ]
    try:
        yield
    finally:
        tensors.clear()
        torch.cuda.empty_cache()


def test_cpu_trained_model_uses_no_gpu_unless_requested(store):
    run_id = pipeline.train("digits", SETTINGS, device="cpu").run_id
    run_without_cuda_context("""
import mlflow, numpy, pipeline
from pipeline.environment import get_tracking_uri
uri = pipeline.register(name="digits").model_uri
pipeline.evaluate(uri)
mlflow.set_tracking_uri(get_tracking_uri())
mlflow.pyfunc.load_model(uri).predict(numpy.zeros((1, 1, 28, 28), "float32"))
""")
    cpu_model = pipeline.load(run_id)
    gpu_model = pipeline.load(run_id, device="cuda:0")
    assert (str(cpu_model.device), str(gpu_model.device)) == ("cpu", "cuda:0")
    pixels = np.random.default_rng(0).random((5, *cpu_model.image_shape), np.float32)
    expected = cpu_model.predict(pixels)["scores"]
    np.testing.assert_allclose(gpu_model.predict(pixels)["scores"], expected, atol=1e-2)
    with pytest.raises(pipeline.InputError, match="PyTorch finds"):
        pipeline.load(run_id, device=f"cuda:{torch.cuda.device_count()}")


@pytest.mark.fills_gpu
def test_auto_uses_the_cpu_when_the_gpus_are_full(store):
    with fill_gpu_memory(), start_capsnet("train", "digits", *SETTINGS) as run:
        assert "Using the CPU, because" in run.wait_for_exit().err
    assert load_latest_journal().trials[0].hardware["device"] == "cpu"

    model = pipeline.load(load_latest_journal().header.id)
    assert model.device.type == "cuda"

    def trigger_gpu_out_of_memory(module, inputs):
        if inputs[0].is_cuda:
            inputs[0].new_empty(2**40)

    model.net.register_forward_pre_hook(trigger_gpu_out_of_memory)
    scores = model.predict(np.zeros((3, *model.image_shape), np.float32))["scores"]
    assert model.device.type == "cpu" and np.isfinite(scores).all()


def test_sweep_trains_on_the_requested_gpu(store):
    index = torch.cuda.device_count() - 1
    with start_capsnet(
        "train", "digits", *SETTINGS, "--seeds", 2, "--device", f"cuda:{index}"
    ) as run:
        run.wait_for_exit()
    names = [trial.hardware["device"] for trial in load_latest_journal().trials]
    assert names == [torch.cuda.get_device_name(index)] * 2


def test_driver_has_no_cuda_context_after_computing_features(tmp_path):
    settings = [f"data.path={write_shapes('shapes')}", f"model.backbone={save_backbone(tmp_path)}"]
    run_without_cuda_context(f"""
import os
from functools import partial
import numpy as np
from pipeline.commands import pretrained
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import load_config
from pipeline.training.features import FeatureExtractor

def compute_features(device):
    os.environ["CAPSNET_HOME"] = "home-" + device[:3]
    config = load_config("photos", {settings} + ["train.precision=fp32", "train.device=" + device])
    plan = make_plan(config, partial(load_new_datasets, ()))
    plan = plan.with_weights(partial(pretrained.fetch_weights, parent_checkpoint=None))
    datasets = pretrained.prepare_features(plan.datasets, plan.boundary_configs, plan.weights)
    (dataset,) = datasets.values()
    (backbone,) = dataset.pretrained.values()
    return np.stack(backbone.features)

expected = compute_features("cpu")
del FeatureExtractor._build_backbone
error = np.linalg.norm(compute_features("cuda:0") - expected) / np.linalg.norm(expected)
assert error < 0.01, error
""")
