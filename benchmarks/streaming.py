"""Measure time and memory for 5,000 and 50,000 224×224 JPEG files under a memory limit (Linux).

python -m benchmarks.streaming [COUNT ...] [key=value ...]
python -m benchmarks.streaming cluster [key=value ...]

The limit is on each process's private memory (RLIMIT_DATA), so copying the decoded images fails.
The network is tiny, so data loading dominates the time. The larger set needs 8 GB of disk.

`cluster` instead trains on a one-node Ray cluster: from an object store that holds the images, and
from a directory and from S3 (moto) with an object store of a tenth of their size.
"""

import logging
import math
import os
import resource
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

from benchmarks.commands import open_latest_journal, run_capsnet, use_temporary_home
from pipeline.environment import override_environment, set_environment_defaults

DEFAULT_IMAGE_COUNTS = [5000, 50_000]
IMAGE_SIDE = 224
CLASS_COUNT = 10
MEMORY_LIMIT_BYTES = 3 * 10**9
SMALL_STORE_BYTES = 80 * 10**6  # about Ray's minimum
LARGE_STORE_BYTES = 2 * 10**9
CLUSTER_SETTINGS = ["train.epochs=4", "train.cpus_per_worker=1", "train.gpus_per_worker=0"]
TINY_MODEL = [
    "model.stem=paper",
    "model.conv_channels=8",
    "model.conv_kernel=8",
    "model.conv_stride=8",
    "model.pool=4",
    "model.primary_kernel=1",
    "model.primary_types=2",
    "model.decoder=none",
]
RUN_SETTINGS = [
    f"data.image_size={IMAGE_SIDE}",
    "data.augment=none",
    "train.epochs=1",
    "pictures=false",
]


def write_images(directory: Path, image_count: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(image_count):
        file = directory / str(index % CLASS_COUNT) / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        blocks = Image.fromarray(generator.integers(256, size=(7, 7, 3), dtype=np.uint8))
        blocks.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.NEAREST).save(file)


@contextmanager
def serve_s3() -> Iterator[str]:
    """Yield the URI of a bucket in a local S3 server, with the variables that select it."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").disabled = True
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with override_environment(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    ):
        boto3.client("s3").create_bucket(Bucket="runs")
        yield "s3://runs/streaming"
    server.stop()


def train_on_cluster(store_bytes: int, arguments: Sequence[str]) -> tuple[float, list[float], str]:
    """Return the median time of the later epochs, each epoch's loss, and the memory as text."""
    import ray

    peak_bytes = 0

    def sample_workers(_: psutil.Popen) -> None:
        nonlocal peak_bytes
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.name().startswith("ray::"):
                    memory = process.memory_info()
                    peak_bytes = max(peak_bytes, memory.rss - memory.shared)
        time.sleep(0.5)

    ray.init("local", object_store_memory=store_bytes, include_dashboard=False)
    try:
        with override_environment(RAY_ADDRESS=ray.get_runtime_context().gcs_address):
            usage = run_capsnet("train", *arguments, on_poll=sample_workers)
    finally:
        ray.shutdown()
    metrics = [epoch.metrics for epoch in open_latest_journal().trials[0].epochs]
    return (
        median(epoch["train/seconds"] for epoch in metrics[1:]),
        [epoch["train/loss"] for epoch in metrics],
        f"driver {usage.megabytes:.0f} MB, largest worker {peak_bytes / 1e6:.0f} MB",
    )


def compare_on_cluster(overrides: Sequence[str]) -> None:
    set_environment_defaults()
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with use_temporary_home() as home, serve_s3() as s3_uri:
        write_images(home / "images", math.ceil(10 * SMALL_STORE_BYTES / (3 * IMAGE_SIDE**2)))
        arguments = ["folder", f"data.path={home / 'images'}", *TINY_MODEL, *RUN_SETTINGS]
        arguments += [*CLUSTER_SETTINGS, *overrides]
        run_capsnet("data", *arguments)
        cases = {
            "object store": (LARGE_STORE_BYTES, arguments),
            "directory": (SMALL_STORE_BYTES, arguments),
            "S3": (SMALL_STORE_BYTES, [*arguments, f"storage={s3_uri}"]),
        }
        results = []
        for name, case in cases.items():
            results.append(train_on_cluster(*case))
            seconds, losses, memory = results[-1]
            baseline_seconds, baseline_losses, _ = results[0]
            print(
                f"{name}: an epoch {seconds:.1f} s, {seconds / baseline_seconds:.2f}x; {memory}; "
                f"losses {'equal' if losses == baseline_losses else 'DIFFERENT'}",
                flush=True,
            )


def main() -> None:
    if sys.argv[1:2] == ["cluster"]:
        compare_on_cluster(sys.argv[2:])
        return
    image_counts = [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
    overrides = [argument for argument in sys.argv[1:] if not argument.isdigit()]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for image_count in image_counts or DEFAULT_IMAGE_COUNTS:
        with use_temporary_home() as home:
            write_images(home / "images", image_count)
            arguments = ["folder", f"data.path={home / 'images'}"]
            arguments += [*TINY_MODEL, *RUN_SETTINGS, *overrides]
            decoding = run_capsnet("data", *arguments)
            training = run_capsnet("train", *arguments)
            epoch_seconds = open_latest_journal().trials[0].epochs[0].metrics["train/seconds"]
        print(
            f"{image_count:,} images, {image_count * 3 * IMAGE_SIDE**2 / 1e9:.1f} GB decoded: "
            f"decoding {decoding.seconds:.1f} s in {decoding.megabytes:.0f} MB; "
            f"an epoch {epoch_seconds:.1f} s, of a run of {training.seconds:.0f} s "
            f"in {training.megabytes:.0f} MB"
        )


if __name__ == "__main__":
    main()
