"""Time decoding, duplicate detection and splitting for 10,000 and 100,000 images in groups of ten.

python -m benchmarks.splits [PATH ...]

With paths, it instead counts the duplicates in each dataset.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.commands import use_temporary_home
from pipeline.config.schema import Data
from pipeline.data.copies import find_copies
from pipeline.data.load import load_snapshot
from pipeline.data.splits import assign_splits


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def count_copies(path: str) -> None:
    snapshot = load_snapshot(Data(name="folder", path=path))
    image_count = len(snapshot.ids)
    unique_count = len(np.unique(snapshot.digests))
    exact_count = image_count - unique_count
    inexact_count = unique_count - len(np.unique(snapshot.copy_ids))
    print(f"{path}: {image_count:,} images, {exact_count} exact and {inexact_count} other copies")


def time_splits(image_count: int) -> None:
    generator = np.random.RandomState(0)
    with use_temporary_home() as directory:
        patient_ids = generator.randint(image_count // 10, size=image_count)
        blocks = generator.randint(256, size=(image_count, 6, 6), dtype=np.uint8)
        images = blocks.repeat(4, 1).repeat(4, 2)
        images[: image_count // 100] = images[-(image_count // 100) :, ::-1]  # 1% are mirror images
        labels = (patient_ids + (generator.rand(image_count) < 0.2)) % 5
        np.savez(directory / "data.npz", images=images, labels=labels, patient_id=patient_ids)
        data = Data(name="folder", path=str(directory / "data.npz"))
        timings = {"first read": measure_seconds(partial(load_snapshot, data))}
        timings["cached read"] = measure_seconds(partial(load_snapshot, data))
        snapshot = load_snapshot(data)
        timings["copies"] = measure_seconds(partial(find_copies, snapshot.identities))
        jpeg_identities = snapshot.identities.copy()
        jpeg_identities["form"] = 0
        timings["copies among JPEG files"] = measure_seconds(partial(find_copies, jpeg_identities))
        timings["split"] = measure_seconds(partial(assign_splits, replace(snapshot), data))
        fold = data.model_copy(update={"fold": "5/5"})
        timings["fold"] = measure_seconds(partial(assign_splits, snapshot, fold))
    recall = (image_count - len(np.unique(snapshot.copy_ids))) / (image_count // 100)
    columns = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in timings.items())
    print(f"{image_count:,}: {columns}; {recall:.1%} of the mirror images found")


def main() -> None:
    if paths := sys.argv[1:]:
        for path in paths:
            count_copies(path)
    else:
        for image_count in 1_000, 10_000, 100_000:  # the first is a warm-up that loads libraries
            time_splits(image_count)


if __name__ == "__main__":
    main()
