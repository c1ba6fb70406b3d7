"""The routing backends on a GPU, forward and backward in fp32, against the compiled plain formula.

python -m benchmarks.backends [--shapes matrix ...] [--methods em ...] [--output FILE.json]

One process per core compiles a subset of the cases. They are then timed one at a time.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from multiprocessing import cpu_count, get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import routings
from benchmarks.formulas import METHODS, create_routing_arguments, use_backend
from benchmarks.timing import measure_peak_bytes
from capsnet.kernels.backends.base import expand_weight

SHAPES: dict[str, dict[str, Any]] = {
    # The first convolutional capsule layer of Hinton et al. (2018), at batch 64.
    "matrix": {"shape": (64 * 7 * 7, 3 * 3 * 32, 16, 32, 16), "matrix_poses": True},
    # Their class layer: 32 types share their weights over 5×5 positions.
    "shared": {"shape": (64, 5 * 5 * 32, 16, 10, 16), "types": 32, "matrix_poses": True},
} | {name: {"shape": shape} for name, shape in routings.SHAPES.items()}
VARIANTS = "plain compiled", "reference", "triton", "triton compiled"
REPEAT_COUNT = 15

Step = Callable[[], tuple[Tensor, ...]]
_steps: dict[tuple[str, str], dict[str, Step]] = {}  # in a worker: by case, then by variant


def prepare_steps(shape: str, method: str) -> None:
    """In a worker: build and compile every variant of one case, and store them in `_steps`."""
    torch._dynamo.config.recompile_limit = len(SHAPES) * len(METHODS)
    torch.manual_seed(0)
    steps = _steps[shape, method] = {}
    keywords = create_routing_arguments(method, **SHAPES[shape], device="cuda")
    routing, formula = METHODS[method]

    def run_formula(weight: Tensor, **others: Any) -> Any:
        return formula(weight=expand_weight(weight, others["inputs"]), **others)

    def run_step(function: Callable[..., Any], backend: str) -> tuple[Tensor, ...]:
        with use_backend(backend):
            return routings.compute_gradients(function, keywords)

    for variant in VARIANTS:
        function = run_formula if variant == "plain compiled" else routing
        if variant.endswith("compiled"):
            options: dict[str, Any] = {"compile_threads": 1}
            function = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        backend = "triton" if variant.startswith("triton") else "reference"
        steps[variant] = partial(run_step, function, backend)
        if variant != "reference":  # needs no compilation; concurrent runs may exhaust GPU memory
            steps[variant]()
            torch.cuda.empty_cache()
    torch.cuda.synchronize()


def measure_milliseconds(step: Callable[[], object]) -> float:
    """The median time of `step`, with the host free to run ahead of the GPU as in training."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEAT_COUNT + 1)]
    for event in events:
        step()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events[:-1], events[1:]))


def measure_steps(shape: str, method: str) -> dict[str, dict[str, float]]:
    """By variant: the times, the peak memory, and the gradients' error relative to `reference`."""
    steps = _steps[shape, method]
    expected = steps["reference"]()
    results = {}
    for variant, step in steps.items():
        gradients = zip(step(), expected, strict=True)
        result = {"error": max(((a - b).norm() / b.norm()).item() for a, b in gradients)}
        result["megabytes"] = measure_peak_bytes(step) / 1e6
        result["launched_ms"] = measure_milliseconds(step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        results[variant] = result | {"replayed_ms": measure_milliseconds(graph.replay)}
        del graph
        torch.cuda.empty_cache()
    return results


def format_case(results: dict[str, dict[str, float]]) -> str:
    cell = "{replayed_ms:7.3f} ({launched_ms:6.2f}) {megabytes:6.0f}"
    cells = " | ".join(cell.format(**results[variant]) for variant in VARIANTS)
    return f"{cells} | {max(results[variant]['error'] for variant in VARIANTS[2:]):.0e}"


def format_speedups(cases: list[dict[str, dict[str, float]]]) -> str:
    def compute_mean(variant: str, key: str) -> float:
        ratios = (case["plain compiled"][key] / case[variant][key] for case in cases)
        return statistics.geometric_mean(ratios)

    return ", ".join(
        f"{name} {compute_mean(name, 'replayed_ms'):.2f}x "
        f"({compute_mean(name, 'launched_ms'):.2f}x)"
        for name in VARIANTS[1:]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--output", type=Path, help="a file for all measurements, as JSON")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU; benchmarks.routings measures a CPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("ms as a CUDA graph (ms without), peak MB, for:", " | ".join(VARIANTS), "| error")

    cases = [(shape, method) for shape in options.shapes for method in options.methods]
    results: dict[str, dict[str, Any]] = {shape: {} for shape in options.shapes}
    context = get_context("spawn")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in cases[: cpu_count()]]
        workers = dict(zip(cases, cycle(pools)))
        preparations = {case: workers[case].submit(prepare_steps, *case) for case in cases}
        wait(preparations.values())
        for shape, method in cases:
            preparations[shape, method].result()
            measurement = workers[shape, method].submit(measure_steps, shape, method)
            results[shape][method] = measurement.result()
            print(f"{shape:13} {method:11} {format_case(results[shape][method])}", flush=True)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1))
    groups = {shape: list(by_method.values()) for shape, by_method in results.items()}
    groups["all"] = [case for group in groups.values() for case in group]
    for name, group in groups.items():
        print(f"{name:13} geometric mean: {format_speedups(group)}")


if __name__ == "__main__":
    main()
