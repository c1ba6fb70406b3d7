"""Time each source's first read, as a ratio to a directory of the same 32×32 images.

python -m benchmarks.sources [SOURCE ...] [--counts 1000 10000] [--rounds 3]

A first read has an empty cache, and includes listing, downloading, unpacking and decoding. The
source `s3` needs SeaweedFS's `weed` on PATH, which then shares the cores with the reader.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.commands import use_temporary_home
from benchmarks.seaweedfs import run_seaweedfs
from benchmarks.source_writers.dicom import write_dicom
from benchmarks.source_writers.directory import write_directory
from benchmarks.source_writers.parquet import write_parquet
from benchmarks.source_writers.s3 import write_s3
from benchmarks.source_writers.zip import write_zip
from pipeline.config.schema import Data
from pipeline.data.load import load_snapshot
from pipeline.environment import override_environment

# A writer takes an empty directory, uint8 images [N, H, W] and labels [N], and returns `data.path`.
WRITERS: dict[str, Callable[[Path, np.ndarray, np.ndarray], str]] = {
    "directory": write_directory,
    "zip": write_zip,
    "parquet": write_parquet,
    "dicom": write_dicom,
    "s3": write_s3,
}
BASELINE = "directory"
CLASS_COUNT = 10


def time_first_read(path: str, image_count: int) -> float:
    with use_temporary_home():
        start_time = time.perf_counter()
        snapshot = load_snapshot(Data(name="folder", path=path))
        seconds = time.perf_counter() - start_time
    if len(snapshot.ids) != image_count:
        raise RuntimeError(f"{path} has {len(snapshot.ids):,} images, not {image_count:,}.")
    return seconds


def compare_sources(names: Sequence[str], image_count: int, round_count: int) -> None:
    blocks = np.random.RandomState(0).randint(256, size=(image_count, 8, 8), dtype=np.uint8)
    images, labels = blocks.repeat(4, 1).repeat(4, 2), np.arange(image_count) % CLASS_COUNT
    with tempfile.TemporaryDirectory() as root:
        paths = {
            name: WRITERS[name](Path(tempfile.mkdtemp(dir=root)), images, labels) for name in names
        }
        time_first_read(paths[BASELINE], image_count)  # imports, and starts the worker processes
        rounds = [
            {name: time_first_read(path, image_count) for name, path in paths.items()}
            for _ in range(round_count)
        ]
    medians = {name: statistics.median(seconds[name] for seconds in rounds) for name in names}
    for name, median in medians.items():
        ratio = median / medians[BASELINE]
        print(f"{image_count:>7,} {name:<10} {median:6.2f} s {ratio:5.2f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help=f"of {', '.join(WRITERS)}; by default all")
    parser.add_argument("--counts", nargs="+", type=int, default=[1_000, 10_000])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = list(dict.fromkeys([BASELINE, *(arguments.sources or WRITERS)]))
    if "s3" in names and not shutil.which("weed"):
        print("Skipping s3, since `weed` is not on PATH.")
        names.remove("s3")
    with ExitStack() as stack:
        if "s3" in names:
            stack.enter_context(override_environment(**stack.enter_context(run_seaweedfs())))
        for image_count in arguments.counts:
            compare_sources(names, image_count, arguments.rounds)


if __name__ == "__main__":
    main()
