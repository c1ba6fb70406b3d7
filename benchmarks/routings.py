"""Each routing, forward and backward in fp32, against its plain formula, eager and compiled.

python -m benchmarks.routings [--shapes paper ...] [--methods em ...]
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.formulas import METHODS, create_routing_arguments
from benchmarks.timing import DEVICE, Step, measure_peak_bytes, time_interleaved

SHAPES = {  # B, I, D, J, O
    "paper": (100, 1152, 8, 10, 16),
    "small": (32, 90, 6, 5, 12),
    "large": (48, 2500, 12, 24, 20),
    "convolutional": (32 * 5 * 5, 3 * 3 * 16, 16, 16, 16),  # a 3×3 window at 5×5 positions
}
VARIANTS = "ours", "plain", "compiled"


def build_step(method: str, shape: str, variant: str) -> Step:
    """One forward and backward pass of `variant` of the routing `method`, at `SHAPES[shape]`."""
    torch.manual_seed(0)
    keywords = create_routing_arguments(method, SHAPES[shape], device=DEVICE)
    routing, formula = METHODS[method]
    function = routing if variant == "ours" else formula
    if variant == "compiled":
        function = torch.compile(function, dynamic=False)
    return partial(compute_gradients, function, keywords)


def compute_gradients(function: Callable[..., Any], keywords: dict[str, Any]) -> tuple[Tensor, ...]:
    """Call the routing `function` with `keywords`, and return the gradient of each tensor."""
    results = function(**keywords)
    results = results if isinstance(results, tuple) else (results,)
    tensors = [value for value in keywords.values() if isinstance(value, Tensor)]
    return torch.autograd.grad([result.sin().sum() for result in results], tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{DEVICE}; ms and MB; in brackets, with freed memory kept")
    for shape in options.shapes:
        speedups = []
        for method in options.methods:
            builders = [partial(build_step, method, shape, variant) for variant in VARIANTS]
            timings = time_interleaved(builders, options.rounds)
            # By variant: with malloc's defaults, and with freed memory retained.
            default_seconds, retained_seconds = timings[0], timings[-1]
            our_mb, plain_mb = (measure_peak_bytes(builder()) / 1e6 for builder in builders[:2])
            default_speedup = default_seconds[2] / default_seconds[0]
            retained_speedup = retained_seconds[2] / retained_seconds[0]
            speedups.append((default_speedup, retained_speedup))
            times = zip(VARIANTS, default_seconds, retained_seconds, strict=True)
            print(
                f"{shape:13} {method:11}",
                *(f"{variant} {a * 1e3:.1f} ({b * 1e3:.1f})," for variant, a, b in times),
                f"{default_speedup:.2f}x ({retained_speedup:.2f}x) compiled;",
                f"memory {our_mb:.0f} of {plain_mb:.0f}",
                flush=True,
            )
        means = map(statistics.geometric_mean, zip(*speedups, strict=True))
        print("{:13} geometric mean {:.2f}x ({:.2f}x)".format(shape, *means), flush=True)


if __name__ == "__main__":
    main()
