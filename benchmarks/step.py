"""Time a step of CapsNet against the tuned baseline: `python -m benchmarks.step [GROUP ...]`

Runs on CUDA if available, and needs only torch. A first run mostly compiles the baseline.
"""

import argparse
import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnet import CapsNet, dynamic_routing, margin_loss, reconstruction_loss, squash
from capsnet.kernels.cpu import get_buffer_pool
from capsnet.kernels.cuda_graph import CudaGraphStep
from capsnet.settings import COMMON_SETTINGS

from . import baseline
from .timing import CAN_DISABLE_TRIMMING, DEVICE, Step, measure_peak_bytes, time_interleaved


class StepCase(NamedTuple):
    image_shape: tuple[int, int, int] = (1, 28, 28)
    class_count: int = 10
    batch_size: int = 100
    is_training: bool = True

    def __str__(self) -> str:
        task = "train" if self.is_training else "infer"
        shape = "×".join(map(str, self.image_shape))
        return f"{task} {shape}, {self.class_count} classes, batch {self.batch_size}"


CASES = {
    "train": [StepCase()],
    "infer": [StepCase(is_training=False)],
    "shapes": [
        StepCase((3, 32, 32), batch_size=64),
        StepCase((1, 36, 36), batch_size=32),
        StepCase((1, 64, 64), class_count=5, batch_size=32),
        StepCase((3, 29, 41), class_count=2, batch_size=32),
        StepCase(class_count=100, batch_size=32),
    ],
    "batches": [StepCase(batch_size=batch_size) for batch_size in (1, 8, 32, 512)],
}
GROUPS = [*CASES, "memory"]


def use_precision(precision: str) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16")


def compile_forward(
    function: Callable[..., Any], is_baseline: bool, captures_step: bool
) -> Callable[..., Any]:
    """Compile `function`, except for our model on a CPU, which runs eagerly.

    On a GPU the compiler adds CUDA graphs, unless the caller `captures_step` in its own graph.
    """
    if not is_baseline and DEVICE == "cpu":
        return function
    mode = "reduce-overhead" if DEVICE == "cuda" and not captures_step else "default"
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)


def build_step(case: StepCase, precision: str, is_baseline: bool) -> Step:
    """Build a training step (forward, both losses, backward, fused Adam) or an inference step."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    network_class = baseline.BaselineCapsNet if is_baseline else CapsNet
    net = network_class(case.image_shape, case.class_count).to(DEVICE)
    images = torch.rand(case.batch_size, *case.image_shape, device=DEVICE)
    labels = torch.randint(case.class_count, (case.batch_size,), device=DEVICE)
    # A tiny learning rate keeps the initial weights, instead of fitting one batch of noise.
    optimizer = torch.optim.Adam(net.parameters(), 1e-6, fused=True)

    def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
        output = net(images)
        pixel_loss = reconstruction_loss(net.reconstruct(output.capsules, labels), images)
        reconstruction_weight = COMMON_SETTINGS["loss.reconstruction_weight"].default
        return margin_loss(output.lengths, labels) + reconstruction_weight * pixel_loss

    captures_step = not is_baseline and case.is_training and DEVICE == "cuda"
    forward = compile_forward(compute_loss if case.is_training else net, is_baseline, captures_step)

    def run_training_step(batch: Sequence[Tensor]) -> None:
        optimizer.zero_grad()
        with use_precision(precision):
            loss = forward(*batch)
        loss.backward()
        optimizer.step()

    def run_inference_step() -> None:
        with torch.no_grad(), use_precision(precision):
            forward(images)

    if not case.is_training:
        return run_inference_step
    step = CudaGraphStep(run_training_step, optimizer) if captures_step else run_training_step
    return partial(step, (images, labels))


def measure_routing_bytes(precision: str, is_baseline: bool) -> int:
    """Return the peak memory of the paper's routing at batch 100: forward, backward, gradients."""
    inputs = squash(torch.randn(100, 1152, 8, device=DEVICE)).requires_grad_()
    network_class = baseline.BaselineCapsNet if is_baseline else CapsNet
    net = network_class((1, 28, 28), 10).to(DEVICE)
    weight = net.get_parameter("routed.0.weight")
    route: Callable[..., Tensor] = (
        baseline.compute_dynamic_routing if is_baseline else dynamic_routing
    )
    if is_baseline or DEVICE == "cuda":
        route = torch.compile(route)  # without CUDA graphs, whose memory pool would hide the peak

    def run_step() -> None:
        with use_precision(precision):
            capsules = route(inputs, weight)
        torch.autograd.grad(capsules.square().sum(), (inputs, weight))

    run_step()
    get_buffer_pool.cache_clear()  # otherwise our weight gradient would reuse uncounted memory
    return measure_peak_bytes(run_step)


def print_step_times(case: StepCase, precision: str, round_count: int) -> None:
    builders = [partial(build_step, case, precision, is_baseline) for is_baseline in (True, False)]
    cells = []
    for baseline_seconds, our_seconds in time_interleaved(builders, round_count):
        speedup = baseline_seconds / our_seconds
        cells.append(
            f"{baseline_seconds * 1e3:7.1f} / {our_seconds * 1e3:6.1f} ms = {speedup:4.2f}x"
        )
    print(f"{case!s:38} {precision}", *cells, sep="  ", flush=True)


def print_routing_memory(precision: str) -> None:
    baseline_megabytes = measure_routing_bytes(precision, is_baseline=True) / 1e6
    our_megabytes = measure_routing_bytes(precision, is_baseline=False) / 1e6
    print(
        f"{'routing, peak memory':38} {precision}  {baseline_megabytes:7.1f} / "
        f"{our_megabytes:6.1f} MB = {baseline_megabytes / our_megabytes:4.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: both")
    parser.add_argument(
        "--rounds", type=int, default=5, help="interleaved timing rounds (default: 5)"
    )
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown GROUP {', '.join(sorted(unknown))}; choose from {', '.join(GROUPS)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    groups = options.groups or GROUPS
    precisions = [options.precision] if options.precision else ["fp32", "bf16"]

    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else cpu
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    second_column = ", then with freed memory kept" if CAN_DISABLE_TRIMMING else ""
    print(f"Baseline / ours, with the default allocator{second_column}")
    for group in groups:
        for case in CASES.get(group, []):
            for precision in precisions:
                print_step_times(case, precision, options.rounds)
    if "memory" in groups:
        for precision in precisions:
            print_routing_memory(precision)


if __name__ == "__main__":
    main()
