"""`train.device`, `--device` and CAPSNET_DEVICE, with simulated GPUs."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from harness import TINY_OVERRIDES, load_latest_journal, start_capsnet, write_shapes
from mlflow import pyfunc
from tiny_backbones import save_backbone

import pipeline
from capsnet.serving import devices, predictor
from pipeline.cluster.resources import NodeGroup
from pipeline.commands import placement, pretrained
from pipeline.commands.child_process import open_child_process
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import amend_config, load_config
from pipeline.inference import model_sources
from pipeline.training.features import FeatureExtractor

pytestmark = pytest.mark.usefixtures("in_process")

UNSUPPORTED_GPU_ERROR = RuntimeError(
    "CUDA error: no kernel image is available\nCUDA kernel errors ..."
)
LOW_FREE_BYTES = 100 * 2**20
HIGH_FREE_BYTES = 40 * 2**30
NOISE_PLUGIN = """
import torch
from capsnet import part

@part("augmentation", "jitter")
def jitter(images):
    return images * torch.rand(())
"""


@pytest.fixture
def simulate_gpus(monkeypatch):
    """Return a function that takes each GPU's free bytes, or the error that it raises."""

    def set_gpu_states(*states):
        def measure_free_memory(index):
            if isinstance(states[index], Exception):
                raise states[index]
            return states[index]

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(states))
        monkeypatch.setattr(devices, "measure_free_memory", measure_free_memory)
        monkeypatch.setattr(
            placement, "detect_local_node_groups", lambda: [NodeGroup(2, len(states))]
        )

    return set_gpu_states


def get_placement(config):
    return config.train.device, config.train.gpus_per_worker


@pytest.mark.parametrize(
    ("variable", "settings", "expected"),
    [
        ("", "", ("auto", None)),
        ("cpu", "", ("cpu", 0)),
        ("cpu", "train.device=auto", ("auto", None)),
        ("cpu", "train.device=cuda:1", ("cuda:1", 1)),
        ("", "train.gpus_per_worker=0.25 train.device=cuda", ("cuda", 0.25)),
        ("", "train.gpus_per_worker=0.25 train.device=cpu", ("cpu", 0)),
    ],
)
def test_device_determines_gpus_per_worker(monkeypatch, variable, settings, expected):
    stored = load_config("digits")
    monkeypatch.setenv("CAPSNET_DEVICE", variable)
    assert get_placement(load_config("digits", settings.split())) == expected
    assert get_placement(amend_config(stored, settings.split())) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.device=gpu", "train.device.*auto, cpu, cuda or cuda:N, not 'gpu'"),
        ("train.device=cpu train.gpus_per_worker=1", "contradicts gpus_per_worker=1"),
        ("train.device=cuda train.gpus_per_worker=0", "contradicts gpus_per_worker=0"),
        ("train.device=cuda:1 train.workers=2", "is one GPU"),
        ("sweep.space.train.device={choice:[auto,cuda]}", "cannot vary train.device"),
    ],
)
def test_invalid_device_settings_are_rejected(settings, message):
    with pytest.raises(pipeline.InputError, match=message):
        load_config("digits", settings.split(), sweep=True)


def test_invalid_device_names_are_rejected_before_loading_a_model(monkeypatch):
    assert (
        "not 'gpu'"
        in start_capsnet("evaluate", "missing.ckpt", "--device", "gpu").wait_for_exit(2).err
    )
    monkeypatch.setenv("CAPSNET_DEVICE", "cuda:-1")
    with pytest.raises(pipeline.InputError, match="CAPSNET_DEVICE must be"):
        pipeline.load("missing.ckpt")


@pytest.mark.parametrize(
    ("states", "name", "expected", "warning"),
    [
        ([], "auto", "cpu", None),
        ([HIGH_FREE_BYTES], "cpu", "cpu", None),
        ([HIGH_FREE_BYTES, LOW_FREE_BYTES], "auto", "cuda:0", None),
        ([HIGH_FREE_BYTES, LOW_FREE_BYTES], "cuda:1", "cuda:1", None),
        ([UNSUPPORTED_GPU_ERROR], "auto", "cpu", "no kernel image is available)."),
        (
            [LOW_FREE_BYTES, HIGH_FREE_BYTES],
            "auto",
            "cuda:1",
            "Using cuda:1, because cuda:0 has only 100 MiB free.",
        ),
    ],
)
def test_select_device_skips_unusable_gpus(simulate_gpus, states, name, expected, warning):
    simulate_gpus(*states)
    messages = []
    assert devices.select_device(name, messages.append) == torch.device(expected)
    assert [warning in message for message in messages] == ([True] if warning else [])


def test_training_placement_selects_only_usable_gpus(simulate_gpus, monkeypatch):
    def select_gpus(*settings):
        machine, indices = placement.select_local_gpus(load_config("digits", settings).train, True)
        return machine.gpu_count, indices

    simulate_gpus(HIGH_FREE_BYTES, HIGH_FREE_BYTES)
    assert select_gpus() == (2, None)
    assert select_gpus("train.device=cuda:1") == (1, [1])
    with pytest.raises(pipeline.InputError, match=r"cuda:2: PyTorch finds 2 GPU"):
        select_gpus("train.device=cuda:2")
    simulate_gpus(UNSUPPORTED_GPU_ERROR)
    assert select_gpus() == (0, None)
    with pytest.raises(pipeline.InputError, match="no kernel image"):
        select_gpus("train.device=cuda")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    with placement.restrict_visible_gpus([0, 2]):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,7"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,6,7"
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with pytest.raises(pipeline.InputError, match="assigns the GPUs"):
        pipeline.plan("digits", device="cuda:0")


@pytest.mark.slow
def test_commands_default_to_the_cpu_if_the_run_forced_it(store, tmp_path, monkeypatch):
    device_names = []

    def select_device(name, warn):
        device_names.append(name)
        return torch.device("cpu")

    def record_device_names(function, *arguments, **options):
        device_names.clear()
        function(*arguments, **options)
        return set(device_names)

    monkeypatch.setattr(predictor, "select_device", select_device)
    settings = [*TINY_OVERRIDES, "train.epochs=1", f"data.path={write_shapes('shapes', 30)}"]
    assert record_device_names(pipeline.train, "folder", settings) == {"cpu"}
    run_id = load_latest_journal().header.id
    uri = "models:/shapes/1"
    image = "shapes/bar/0.png"
    commands = [
        partial(pipeline.register, name="shapes"),
        partial(pipeline.evaluate, uri),
        partial(pipeline.evaluate_all, run_id),
        partial(pipeline.compare, run_id, metric="test/accuracy"),
        partial(pipeline.predict, run_id, image),
        partial(pipeline.explain, uri, image, cells=2),
    ]
    for command in commands:
        assert record_device_names(command) == {"cpu"}, command
        assert record_device_names(command, device="auto") == {"auto"}, command
    assert record_device_names(pipeline.evaluate, uri, ["train.device=cuda:3"]) == {"cuda:3"}

    directory = model_sources.download_model(uri, str(tmp_path))
    assert pyfunc.load_model(directory).unwrap_python_model().predictor._device_name == "cpu"
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="device cuda:99"):
        patch.setenv("CAPSNET_DEVICE", "cuda:99")
        pyfunc.load_model(directory)
    pipeline.train(resume=True, device="cpu")
    assert get_placement(load_latest_journal().header.config) == ("cpu", 0)

    def raise_out_of_memory_once(module, inputs):
        hook.remove()
        raise torch.OutOfMemoryError

    pixels = np.zeros((1, *pipeline.load(uri).image_shape), np.float32)
    expected = pipeline.load(uri).predict(pixels)["scores"]
    model = pipeline.load(uri, device="auto")
    hook = model.net.register_forward_pre_hook(raise_out_of_memory_once)
    np.testing.assert_array_equal(model.predict(pixels)["scores"], expected)
    model = pipeline.load(uri, device="cuda")
    hook = model.net.register_forward_pre_hook(raise_out_of_memory_once)
    with pytest.raises(devices.DeviceError, match="out of memory"):
        model.predict(pixels)


def test_features_from_the_child_process_equal_those_of_the_driver(
    simulate_gpus, tmp_path, monkeypatch
):
    def compute_features(device):
        settings = [f"data.path={images}", f"model.backbone={backbone}", f"train.device={device}"]
        settings += ["plugins=[jitter.py]", "data.augment.custom=jitter", "train.cached_views=2"]
        config = load_config("photos", [*settings, "train.precision=fp32"])
        plan = make_plan(config, partial(load_new_datasets, ()))
        plan = plan.with_weights(partial(pretrained.fetch_weights, parent_checkpoint=None))
        (dataset,) = pretrained.prepare_features(
            plan.datasets, plan.boundary_configs, plan.weights
        ).values()
        (prepared,) = dataset.pretrained.values()
        return np.stack(prepared.features)

    images = write_shapes("shapes", 30)
    backbone = save_backbone(tmp_path)
    Path("jitter.py").write_text(NOISE_PLUGIN)
    simulate_gpus(HIGH_FREE_BYTES)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so the child falls back to the CPU
    with monkeypatch.context() as patch:
        patch.delattr(FeatureExtractor, "fill_cache_in_child")
        expected = compute_features("cpu")
    monkeypatch.setenv("CAPSNET_HOME", str(tmp_path / "other-home"))
    monkeypatch.delattr(FeatureExtractor, "_build_backbone")
    np.testing.assert_allclose(compute_features("auto"), expected, atol=1e-5)


def test_child_process_exits_and_reports_a_crash():
    with open_child_process() as call:
        child_pid = call(os.getpid)
    assert not psutil.pid_exists(child_pid)
    with open_child_process() as call, pytest.raises(pipeline.PipelineError, match="device=cpu"):
        call(os._exit, 1)


def test_misspelled_routing_backend_is_not_blamed_on_the_model(monkeypatch, in_process):
    monkeypatch.setenv("CAPSNET_ROUTING_BACKEND", "trition")
    with pytest.raises(pipeline.InputError, match=r"BACKEND must be one of .*, not 'trition'\.$"):
        pipeline.plan("digits", search=False)
