"""Test utilities that run real commands and servers, and write datasets."""

import csv
import json
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import forks
import numpy as np
import psutil
from PIL import Image

ROOT = Path(__file__).parents[2]
EXAMPLE_PLUGIN = ROOT / "docs/examples/my_routing.py"
BIN = Path(sys.executable).parent
CLI_SCRIPT = "from pipeline.cli import main; main()"
# The environment that enables fault injection in a subprocess.
FAULT_INJECTION_ENV = {
    "PYTHONPATH": f"{ROOT}/tests/pipeline/faults:{ROOT}",
    "MY_API_KEY": "s3cr3t-value",
}
# Only ends a test that hangs, so it is far above any wait on a slow, busy machine.
TIMEOUT_SECONDS = 900
TINY_OVERRIDES = [
    "model.conv_channels=8",
    "model.primary_types=2",
    "model.decoder_hidden=[16]",
    "train.precision=fp32",
    "train.cpus_per_worker=1",
    "train.gpus_per_worker=0",
    "pictures=false",
]


def wait_until(condition):
    """Poll `condition` until it returns a true value, and return that. Fail after the timeout.

    Sleeps 20 times the CPU time of each poll, within 0.02 to 0.2 s, to leave the cores to the test.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        start_cpu_seconds = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"the condition is false after {TIMEOUT_SECONDS} s"
        poll_cpu_seconds = time.thread_time() - start_cpu_seconds
        time.sleep(min(max(20 * poll_cpu_seconds, 0.02), 0.2))


class Process:
    """A subprocess with captured output, in a new session that identifies its descendants."""

    def __init__(self, *command, env=None, cwd=None, popen=subprocess.Popen):
        self._stdout_file = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._stderr_file = tempfile.TemporaryFile("a+")  # noqa: SIM115
        search_path = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        self.popen = popen(
            list(map(str, command)),
            env=os.environ | search_path | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._stdout_file,
            stderr=self._stderr_file,
            start_new_session=True,
        )

    @property
    def out(self):
        return os.pread(self._stdout_file.fileno(), 10**8, 0).decode()

    @property
    def err(self):
        return os.pread(self._stderr_file.fileno(), 10**8, 0).decode()

    @property
    def json(self):
        return json.loads(self.out)

    def wait_for_exit(self, expected_code=0):
        """Wait for the process, assert that it exited with `expected_code`, and return it."""
        try:
            assert self.popen.wait(TIMEOUT_SECONDS) == expected_code, self.out + self.err
        except BaseException:
            self.kill_processes()
            raise
        return self

    def wait_until(self, condition):
        """Poll `condition` until it is true. Fail at once if the process exits first."""

        def check_condition():
            result = condition()
            assert result or self.popen.poll() is None, self.out + self.err
            return result

        return wait_until(check_condition)

    def list_processes(self):
        """Return the live processes in this session."""
        processes = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.popen.pid and process.status() != "zombie":
                    processes.append(process)
        return processes

    def get_listening_addresses(self):
        """Return the IP addresses on which the session's processes accept TCP connections."""
        pids = {process.pid for process in self.list_processes()}
        return {
            connection.laddr.ip
            for connection in psutil.net_connections("tcp")
            if connection.status == "LISTEN" and connection.pid in pids
        }

    def kill_processes(self):
        """Kill every process in this session."""
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_processes()


def start_python(code, *arguments, **options):
    """Start `python -c code arguments` as a fork, in which the libraries are already imported."""
    return Process("-c", code, *arguments, **options, popen=forks.Fork)


def start_capsnet(*arguments, **options):
    """Start the CLI as a fork. Use `Process("capsnet", ...)` to include the library imports."""
    return start_python(CLI_SCRIPT, *arguments, **options)


def start_mlflow(*arguments, **options):
    """Start MLflow's CLI as a fork."""
    return start_python("from mlflow.cli import cli; cli()", *arguments, **options)


def extract_code_blocks(page, language):
    """Return the code blocks in `language` of the Markdown file `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_reachable(url):
    """Return True if a GET request to `url` succeeds."""
    with suppress(OSError), urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS):
        return True


def make_mlflow_server_arguments(directory, port):
    """Return the arguments for an MLflow server that stores everything in `directory`."""
    return [
        *("server", "--workers", "1"),
        *("--backend-store-uri", f"sqlite:///{directory}/mlflow.db", "--port", port),
        *("--artifacts-destination", directory / "artifacts"),
    ]


@contextmanager
def set_environment_variables(**variables):
    """Set the environment `variables`, converted to strings, during the block."""
    from pipeline.environment import override_environment

    with override_environment(**{name: str(value) for name, value in variables.items()}):
        yield


def load_latest_journal():
    """Return the latest journal, or None."""
    from pipeline.journal.store import Journal, find_journal_directory

    return (directory := find_journal_directory()) and Journal.open(directory)


def count_completed_epochs():
    """Return the number of epochs in the latest journal, summed over its trials."""
    latest = load_latest_journal()
    return sum(len(trial.epochs) for trial in latest.trials) if latest else 0


def connect_to_mlflow():
    from pipeline.tracking import store

    return store.create_client()


def list_trial_runs(store, parent_id):
    """Return the MLflow runs of a sweep's trials, in the order of their numbers."""
    experiment_id = store.get_run(parent_id).info.experiment_id
    runs = store.search_runs([experiment_id], f"tags.mlflow.parentRunId = '{parent_id}'")
    return sorted(runs, key=lambda run: int(run.data.tags["capsnet.trial"]))


def get_metric_steps(store, run_id, key="val/accuracy"):
    """Return the sorted steps at which the run logged the metric `key`."""
    return sorted(point.step for point in store.get_metric_history(run_id, key))


def get_image_steps(store, run_id):
    """Return the sorted steps at which the run logged an image."""
    paths = [file.path for file in store.list_artifacts(run_id, "images")]
    return sorted(int(path.split("+")[2]) for path in paths if path.endswith(".png"))


@cache
def load_digit_images():
    """Return scikit-learn's digits as uint8 `[N, 28, 28]`, and their labels."""
    from sklearn.datasets import load_digits

    dataset = load_digits()
    images = (dataset.images * 255 / 16).astype(np.uint8)
    return np.stack([Image.fromarray(image).resize((28, 28)) for image in images]), dataset.target


def write_digits(root, names=("a", "b", "c"), images_per_class=12, offset=0):
    """Write a class directory in `root` for each of `names`, with images of one digit.

    Each gets `images_per_class` images, after the digit's first `offset`. Returns `root`.
    """
    images, labels = load_digit_images()
    for digit, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for index, image in enumerate(images[labels == digit][offset : offset + images_per_class]):
            Image.fromarray(image).save(root / name / f"{index}.png")
    return root


SHAPES = ("bar", "box", "post")


def draw_shapes(count, seed=0):
    """Return noisy uint8 images `[count, 24, 24]` that cycle through SHAPES, and their labels."""
    generator = np.random.RandomState(seed)
    labels = np.arange(count) % 3
    images = generator.randint(50, size=(count, 24, 24)).astype(np.uint8)
    for image, label in zip(images, labels, strict=True):
        top, left = generator.randint(2, 8, 2)
        height, width = [(3, 14), (9, 9), (14, 3)][label]
        image[top : top + height, left : left + width] = 255
    return images, labels


def save_image(image, file, **options):
    """Save the array `image` to `file` with Pillow's `options`, creating its directories."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(file, **options)


def write_shapes(root, count=90, seed=0, extension="png", start_index=0):
    """Write class directories of shapes, numbered from `start_index`. Return `root`."""
    for index, (image, label) in enumerate(
        zip(*draw_shapes(count, seed), strict=True), start_index
    ):
        save_image(image, Path(root, SHAPES[label], f"{index}.{extension}"))
    return Path(root).absolute()


def draw_texture(seed):
    """Return a smooth random uint8 image [32, 32], which resembles no other seed's."""
    noise = np.random.RandomState(seed).randint(200, size=(8, 8), dtype=np.uint8)
    return np.array(Image.fromarray(noise).resize((32, 32), Image.Resampling.BICUBIC))


def write_textures(root, count, start=0, classes="ab", marked=False):
    """Write class directories of textures. If `marked`, a bright bar shows the class."""
    for index in range(start, start + count):
        image = draw_texture(index)
        label = index % len(classes)
        if marked:
            image[8 * label : 8 * label + 4] = 255
        save_image(image, Path(root, classes[label], f"{index}.png"))
    return Path(root).absolute()


def write_table(file, header, rows):
    """Write `header` and `rows` as the CSV `file`, and return its absolute path."""
    with Path(file).open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    return Path(file).absolute()


def write_idx(directory, train_count=300, test_count=100):
    """Write the digits to `directory` as the four IDX files of an MNIST-style dataset."""
    directory.mkdir(parents=True)
    splits = {"train": slice(train_count), "t10k": slice(train_count, train_count + test_count)}
    for prefix, rows in splits.items():
        for name, array in zip(("images-idx3", "labels-idx1"), load_digit_images(), strict=True):
            array = array[rows].astype(np.uint8)
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (directory / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
