"""Compilation is excluded from the training clock, and Numba's cache follows shared sources."""

import importlib.util
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from numba.core import event

import capsnet.kernels
from capsnet.kernels import compilation, loops
from capsnet.kernels.compilation import KernelNotCachedError, training_clock, use_kernel_mode

KERNEL_SOURCE = "def write_count(job, first_task, end_task):\n    job[0] = end_task\n"


@pytest.fixture
def fake_time(monkeypatch):
    """Replace the clock's time source by one that advances only if `now` is changed."""
    source = SimpleNamespace(now=0.0)
    source.perf_counter = lambda: source.now
    monkeypatch.setattr(compilation, "time", source)
    monkeypatch.setattr(training_clock, "_excluded_seconds", 0.0)
    return source


def import_file(name, path, monkeypatch):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


def create_kernel(loops_module, directory, monkeypatch):
    """Return a new dispatcher, which shares only the disk cache with earlier ones."""
    path = directory / "kernel.py"
    path.write_text(KERNEL_SOURCE)
    return loops_module.jit()(import_file("kernel", path, monkeypatch).write_count)


def run_kernel(kernel):
    job = torch.zeros(1, dtype=torch.int64).numpy()
    loops.run_tasks(kernel, None, job, 7, 1)
    return job[0]


def test_clock_excludes_numba_compilation(fake_time, tmp_path, monkeypatch):
    class SlowCompiler(event.RecordingListener):
        def on_start(self, _):
            fake_time.now += 30

    kernel = create_kernel(loops, tmp_path, monkeypatch)
    with use_kernel_mode("cached"), pytest.raises(KernelNotCachedError):
        run_kernel(kernel)
    with event.install_listener("numba:compile", SlowCompiler()):
        assert run_kernel(kernel) == 7
    assert fake_time.now >= 30 and training_clock.read_seconds() == 0
    fake_time.now += 2
    assert training_clock.read_seconds() == 2
    with use_kernel_mode("cached"):
        assert run_kernel(create_kernel(loops, tmp_path, monkeypatch)) == 7


def test_clock_excludes_torch_compile(fake_time):
    def compile_slowly(graph, _):
        fake_time.now += 30
        training_clock.exclude_seconds(10)  # as Triton does inside torch.compile
        return graph.forward

    training_clock.exclude_torch_compile()
    try:
        torch.compile(lambda values: values + 1, backend=compile_slowly)(torch.ones(2))
    finally:
        torch.compiler.reset()
    assert fake_time.now == 30 and training_clock.read_seconds() == 0


def test_clock_excludes_the_time_that_triton_reports(fake_time):
    knobs = pytest.importorskip("triton").knobs
    importlib.import_module("capsnet.kernels.backends.triton_launch")
    fake_time.now = 5
    times = knobs.CompileTimes(1_000_000, [("ptx", 2_000_000)], 0)
    knobs.compilation.listener(src=None, times=times, cache_hit=False)
    assert training_clock.read_seconds() == 2


@pytest.mark.parametrize("filename", ["lanes.py", "loops.py"])
def test_editing_a_shared_source_invalidates_cached_kernels(filename, tmp_path, monkeypatch):
    for name in "lanes.py", "loops.py":
        shutil.copy(Path(loops.__file__).with_name(name), tmp_path)
    monkeypatch.setattr(capsnet.kernels.lanes, "__file__", str(tmp_path / "lanes.py"))

    def count_cache_hits():
        loops_copy = import_file("capsnet.kernels.loops_copy", tmp_path / "loops.py", monkeypatch)
        kernel = create_kernel(loops_copy, tmp_path, monkeypatch)
        run_kernel(kernel)
        return kernel.stats.cache_hits.total()

    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    with (tmp_path / filename).open("a") as file:
        file.write("# edited\n")
    assert count_cache_hits() == 0
