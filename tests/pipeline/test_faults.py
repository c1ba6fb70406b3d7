"""Fault classification, the compile fallback, memory limits and process isolation."""

import errno
import gc
import sys

import numpy as np
import pytest
import torch
from harness import TINY_OVERRIDES, Process, draw_shapes

import pipeline
from capsnet import CapsNetModule
from pipeline.data.batches import DeviceData
from pipeline.training import hardware
from pipeline.training.messages import Failure

SMALL_MODEL = {"conv_channels": 8, "primary_types": 2, "decoder_hidden": (16,)}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.distributed.DistNetworkError("peer"), True),
        (torch.distributed.DistBackendError("NCCL error"), True),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error"), True),
        (torch.OutOfMemoryError("CUDA out of memory"), True),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), True),
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (FileNotFoundError(errno.ENOENT, "No such file", "weights.pt"), False),
        (ValueError("invalid shape"), False),
    ],
)
def test_failure_classifies_machine_faults(error, expected):
    assert Failure.from_exception(error).is_retryable is expected


def test_compiling_requires_enough_steps_and_a_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    assert hardware.should_compile(80_000)
    assert not hardware.should_compile(8_000)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert not hardware.should_compile(80_000)


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [True, False])
def test_training_step_compiles_once_and_falls_back_to_eager(compiles):
    graphs = []

    def compile_graph(graph, _):
        graphs.append(graph)
        assert compiles
        return graph

    torch.compiler.reset()
    module = CapsNetModule(model=SMALL_MODEL)
    module.compile_training(backend=compile_graph)
    batches = [(torch.ones(size, 1, 28, 28), torch.zeros(size)) for size in (4, 3, 4)]
    losses = [module.training_step(batch) for batch in batches]
    assert len(graphs) == 1
    assert losses[1].item() == pytest.approx(losses[2].item())


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu_count",
    [
        0,
        pytest.param(
            1, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)
def test_bf16_run_converges_and_releases_its_device_data(store, in_process, gpu_count):
    settings = ["train.precision=bf16", f"train.gpus_per_worker={gpu_count}", "optim.lr=0.01"]
    run = pipeline.train("digits", [*TINY_OVERRIDES, *settings, "train.epochs=4"])
    tags = store.get_run(run.run_id).data.tags
    assert run.metrics["val/accuracy"] > 0.6 and tags["capsnet.precision"] == "bf16"
    assert (tags["capsnet.device"] == "cpu") == (gpu_count == 0)
    gc.collect()
    assert not any(type(instance) is DeviceData for instance in gc.get_objects())


@pytest.mark.slow
def test_memory_limit_rejects_a_large_model_and_streams_a_large_archive(store):
    """The model and the uncompressed archive each exceed their `ulimit`."""
    images, labels = draw_shapes(3000)
    large_images = np.lib.stride_tricks.as_strided(
        images / 255, (3000, 24, 10, 24, 10), (4608, 192, 0, 8, 0)
    )
    np.savez_compressed(
        "d.npz", images=large_images[:1500].reshape(-1, 240, 240), labels=labels[:1500]
    )
    script = """
        (ulimit -d 4000000; capsnet train digits data.image_size=220)
        ulimit -d 600000; capsnet data data.path=d.npz"""
    with Process("bash", "-c", script) as run:
        assert "shrunk from 240×240" in run.wait_for_exit().out and "GB of memory" in run.err


@pytest.mark.slow
def test_python_api_preserves_the_state_of_the_calling_process(store):
    script = f"""
import logging, os, signal, sys, threading, time, warnings
import torch
def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), os.getcwd(), sys.stdout, logging.root.manager.disable, handlers, (
        torch.get_num_threads(), torch.initial_seed(), torch.get_rng_state().tolist())
initial_state = get_process_state()
changes = []
def poll_state():
    while True:
        if get_process_state() != initial_state:
            changes.append(get_process_state())
        print("tick", flush=True)
        time.sleep(0.1)
threading.Thread(target=poll_state, daemon=True).start()
import pipeline
settings = {[*TINY_OVERRIDES, "train.epochs=1", "data.limit=50"]}
print("started", flush=True)
pipeline.sweep("digits", [*settings, "sweep.trials=1"], register="m")
print("finished", flush=True)
pipeline.evaluate(pipeline.train("digits", settings).run_id)
assert not changes and not {{"ray", "mlflow"}} & set(sys.modules)
pipeline.load("models:/m/1")
assert get_process_state() == initial_state
os._exit(0)"""
    with Process(sys.executable, "-c", script) as run:
        output = run.wait_for_exit().out
    output_during_sweep = output.partition("started")[2].partition("finished")[0]
    assert "tick" in output_during_sweep and "Registered m version 1" in run.err
