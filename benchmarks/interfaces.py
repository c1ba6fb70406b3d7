"""Time every command, the Python API, `mlflow run` and a served model on mixed-format images.

python -m benchmarks.interfaces [COUNT ...]
"""

import base64
import io
import json
import socket
import subprocess
import sys
import time
import timeit
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import pipeline
from benchmarks.commands import open_latest_journal, run_capsnet, use_temporary_home
from pipeline.config.schema import Data
from pipeline.data.load import load_snapshot
from pipeline.environment import get_tracking_uri, override_environment

MODEL_URI = "models:/mixed@champion"
MODES_AND_SUFFIXES = [
    ("L", "png"),
    ("RGB", "JPG"),
    ("RGBA", "PNG"),
    ("P", "gif"),
    ("CMYK", "tif"),
    ("L", "jpeg"),
]
IMAGE_SIDES = [32, 32, 32, 40, 64]
PROJECT_ROOT = Path(__file__).parents[1]


def write_images(root: Path, image_count: int) -> list[Path]:
    """Write warped MNIST digits in mixed sizes, modes and formats, plus two non-image files."""
    snapshot = load_snapshot(Data(name="affine-mnist"))
    images = snapshot.images[:, 0]
    files = []
    for index in range(image_count):
        mode, suffix = MODES_AND_SUFFIXES[index % len(MODES_AND_SUFFIXES)]
        side = IMAGE_SIDES[index % len(IMAGE_SIDES)]
        class_directory = root / snapshot.classes[snapshot.labels[index]]
        class_directory.mkdir(parents=True, exist_ok=True)
        file = class_directory / f"Bild №{index}.{suffix}"
        Image.fromarray(images[index]).resize((side, side)).convert(mode).save(file)
        files.append(file)
    for name in ".DS_Store", "Thumbs.db":
        (class_directory / name).write_text("junk")
    return files


@contextmanager
def run_server(step: str, command: list[str], health_path: str) -> Iterator[str]:
    """Run `python -m command` as a server, and yield its URL once `health_path` responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", *command, "--port", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with time_block(step):
            while True:
                if server.poll() is not None:
                    sys.exit(f"{step}: the server exited with code {server.returncode}")
                with suppress(OSError), urllib.request.urlopen(url + health_path):
                    break
                time.sleep(0.1)
        yield url
    finally:
        server.terminate()
        server.wait()


def print_timing(step: str, seconds: float, details: str = "") -> None:
    print(f"  {step:36}{seconds:8.3f} s {details}", flush=True)


@contextmanager
def time_block(step: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    print_timing(step, time.perf_counter() - start_time)


def time_commands(home: Path, files: list[Path], settings: list[str]) -> None:
    commands = {
        "sweep --dry-run, which decodes": ["sweep", "folder", *settings, "--dry-run"],
        "the same from the cache": ["sweep", "folder", *settings, "--dry-run"],
        "train": ["train", "folder", *settings],
        "sweep": ["sweep", "folder", *settings, "sweep.trials=2"],
        "results": ["results"],
        "register": ["register", "--name", "mixed"],
        "evaluate": ["evaluate", MODEL_URI],
        "predict one file": ["predict", MODEL_URI, str(files[0])],
        "predict all": ["predict", MODEL_URI, str(home / "images"), "--csv"],
        "explain one file": ["explain", MODEL_URI, str(files[0]), "-o", str(home / "heat")],
        "explore": ["explore", MODEL_URI, "-o", str(home / "explorer.html")],
        "export": ["export", MODEL_URI, str(home / "model.onnx")],
    }
    for step, arguments in commands.items():
        usage = run_capsnet(*arguments)
        print_timing(step, usage.seconds, f"{usage.megabytes:6.0f} MB")
        if step in ("train", "sweep"):
            epochs = (epoch for trial in open_latest_journal().trials for epoch in trial.epochs)
            print_timing(
                "  of which training", max(epoch.metrics["train/seconds"] for epoch in epochs)
            )
    with run_server("ui, until it responds", ["pipeline", "ui"], "/health"):
        pass


def time_mlflow_interfaces(files: list[Path], settings: list[str]) -> None:
    environment_options = ["--env-manager", "local"]
    with time_block("mlflow run, train"):
        params = ["-P", "recipe=folder", "-P", f"overrides={' '.join(settings)}"]
        command = ["mlflow", "run", str(PROJECT_ROOT), "-e", "train"]
        command += ["--experiment-name", "capsnet"]
        subprocess.run([*command, *params, *environment_options], check=True, capture_output=True)
    command = ["mlflow", "models", "serve", "-m", MODEL_URI, *environment_options]
    with run_server("serve, until it responds", command, "/ping") as url:
        for image_count in 1, len(files) // 20:
            inputs = [base64.b64encode(file.read_bytes()).decode() for file in files[:image_count]]
            body = json.dumps({"inputs": inputs})
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{url}/invocations", body.encode(), headers)
            seconds = timeit.repeat(partial(urllib.request.urlopen, request), number=1, repeat=5)
            print_timing(f"a request with {image_count} image(s)", float(np.median(seconds)))


def time_python_api(home: Path, settings: list[str]) -> None:
    """The first call starts the child process, and `predict` imports torch in this process."""
    for step in "the first pipeline.train", "pipeline.train":
        with time_block(step), redirect_stderr(io.StringIO()):
            pipeline.train("folder", settings)
    with time_block("pipeline.register"):
        pipeline.register(name="again")
    with time_block("pipeline.evaluate"):
        pipeline.evaluate(MODEL_URI)
    with time_block("pipeline.predict"):
        list(pipeline.predict(MODEL_URI, home / "images"))


def main() -> None:
    for image_count in map(int, sys.argv[1:] or ["2000", "20000"]):
        with (
            use_temporary_home() as home,
            override_environment(MLFLOW_TRACKING_URI=get_tracking_uri()),
        ):
            files = write_images(home / "images", image_count)
            settings = [f"data.path={home / 'images'}", "train.epochs=1"]
            print(f"{image_count:,} images")
            time_commands(home, files, settings)
            time_mlflow_interfaces(files, settings)
            time_python_api(home, settings)


if __name__ == "__main__":
    main()
