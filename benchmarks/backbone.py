"""Time a backbone on the CPU at 224 and 168 pixels, in interleaved runs.

python -m benchmarks.backbone [BACKBONE]
"""

import sys
import time

import torch

from capsnet.backbones import describe_architecture
from capsnet.stems.pretrained import Backbone

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
SIDES = 224, 168
BATCH_SIZE = 8
REPEAT_COUNT = 3


def time_forward_pass(backbone: Backbone, side: int) -> float:
    """Return the seconds per image. They depend neither on the weights nor on the pixels."""
    images = torch.rand(BATCH_SIZE, 3, side, side)
    start_time = time.perf_counter()
    with torch.no_grad():
        backbone(images)
    return (time.perf_counter() - start_time) / BATCH_SIZE


def main() -> None:
    name = sys.argv[1] if sys.argv[1:] else DEFAULT_BACKBONE
    backbones = {
        side: Backbone(describe_architecture(name, (3, side, side)), (3, side, side), 2, 4)
        for side in SIDES
    }
    runs = [
        [time_forward_pass(backbone, side) for side, backbone in backbones.items()]
        for _ in range(REPEAT_COUNT)
    ]
    best_times = [min(times) for times in zip(*runs, strict=True)]
    for side, seconds in zip(SIDES, best_times, strict=True):
        print(f"{side}×{side}: {seconds * 1000:.0f} ms an image, {best_times[0] / seconds:.2f}x")


if __name__ == "__main__":
    main()
