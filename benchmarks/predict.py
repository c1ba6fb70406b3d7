"""Measure the time and the driver's peak memory of `predict --output`, by the number of images.

python -m benchmarks.predict [--counts 10000 100000] [--input table|directory]

With RAY_ADDRESS, the commands run on that cluster. The images are 28×28 PNG files, and the model is
tiny, so that the pipeline dominates the time. The time includes the command's start.
"""

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

from benchmarks.commands import run_capsnet, use_temporary_home
from capsnet.checkpoint import CHECKPOINT_FORMAT_VERSION, FORMAT_KEY
from capsnet.network import CapsNet

TINY_MODEL = {"conv_channels": 8, "primary_types": 2, "primary_stride": 12, "decoder": "none"}
DISTINCT_IMAGE_COUNT = 500


def save_tiny_model(file: Path, seed: int = 0, **entries: Any) -> Path:
    """Save an untrained checkpoint for 28×28 images, with the additional `entries`."""
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(seed)
        settings: dict[str, Any] = dict(TINY_MODEL)
        net = CapsNet((1, 28, 28), 3, False, **settings)
        for parameter in net.parameters():  # the initial weights give scores near zero
            torch.nn.init.normal_(parameter, std=0.2)
    hparams = {"image_shape": (1, 28, 28), "classes": ["a", "b", "c"], "model": settings}
    checkpoint = {
        FORMAT_KEY: CHECKPOINT_FORMAT_VERSION,
        "hyper_parameters": hparams | {"labels_per_image": 1, "objects": 1},
        "state_dict": net.state_dict(),
    }
    torch.save(checkpoint | entries, file)
    return file


def write_inputs(directory: Path, image_count: int) -> None:
    """Write `image_count` files to `directory`, and the table `orders.csv` that lists them."""
    contents = []
    for pixels in np.random.RandomState(0).randint(256, size=(DISTINCT_IMAGE_COUNT, 28, 28)):
        Image.fromarray(pixels.astype(np.uint8)).save(buffer := io.BytesIO(), "PNG")
        contents.append(buffer.getvalue())
    directory.mkdir()
    with (directory / "orders.csv").open("w") as table:
        print("order,path", file=table)
        for index in range(image_count):
            (directory / f"{index}.png").write_bytes(contents[index % len(contents)])
            print(f"{index:08d},{index}.png", file=table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--input", choices=["table", "directory"], default="table")
    arguments = parser.parse_args()
    usages = []
    with use_temporary_home() as home:
        model = save_tiny_model(home / "tiny.ckpt")
        for image_count in arguments.counts:
            directory, output = home / str(image_count), home / f"{image_count}.parquet"
            write_inputs(directory, image_count)
            path = directory / "orders.csv" if arguments.input == "table" else directory
            usages.append(usage := run_capsnet("predict", model, path, "--output", output))
            assert pq.read_metadata(output).num_rows == image_count
            print(
                f"{image_count:,} images: {usage.seconds:.1f} s "
                f"({usage.seconds / usages[0].seconds:.1f}x), {usage.megabytes:.0f} MB "
                f"({usage.megabytes / usages[0].megabytes:.2f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main()
