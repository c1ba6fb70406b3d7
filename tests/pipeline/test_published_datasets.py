"""smallNORB, affNIST and the downloads, on generated files and a loopback HTTP server."""

import gzip
import hashlib
import io
import itertools
import re
import socket
import struct
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from harness import write_idx
from scipy.io import savemat
from torchvision import datasets
from training_runs import SMALL_MODEL_OVERRIDES, make_attempt, run_fit

from pipeline import PipelineError
from pipeline.config.load import parse_data_overrides
from pipeline.config.schema import Data
from pipeline.data import downloads
from pipeline.data.load import load_dataset
from pipeline.data.sources import affnist, smallnorb
from pipeline.evaluation.scoring import evaluate_model
from pipeline.inference.model_loading import load_predictor
from pipeline.training.rank_context import RankContext
from pipeline.training.storage import WEIGHTS_SUFFIX, format_checkpoint_name

NORB_INSTANCES = {"5x46789": (4, 6, 7, 8, 9), "5x01235": (0, 1, 2, 3, 5)}
# Every elevation and every azimuth, without their full product.
NORB_VIEWPOINTS = [(azimuth // 2 % 9, azimuth) for azimuth in range(0, 36, 2)]
NORB_SIDE = 20
ORIGINAL_COUNT, TRANSFORM_COUNT = 20, 3


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path.removeprefix("/files/"))
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if self.server.truncates else content)

    def log_message(self, *_):
        pass


def redirect_downloads(monkeypatch, url):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(smallnorb, "MIRRORS", (f"{url}moved/", url))
    monkeypatch.setattr(affnist, "BASE_URL", url)
    monkeypatch.setattr(datasets.MNIST, "mirrors", [url])
    monkeypatch.setattr(datasets.CIFAR100, "url", f"{url}cifar-100-python.tar.gz")
    filenames = {split: f"{split}_32x32.mat" for split in ("train", "test")}
    split_list = {split: [url + name, name, ""] for split, name in filenames.items()}
    monkeypatch.setattr(datasets.SVHN, "split_list", split_list)


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """The host of all downloads. It serves `files`, which maps file names to contents."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.files, server.truncates = {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        redirect_downloads(monkeypatch, f"http://127.0.0.1:{server.server_port}/files/")
        yield server
        server.shutdown()


def encode_matrix(array):
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    header = [magic, array.ndim, *array.shape, *[1] * (3 - array.ndim)]
    return struct.pack(f"<{len(header)}i", *header) + array.tobytes()


@pytest.fixture
def norb_files(server, monkeypatch):
    """Serve a small smallNORB, whose images begin with their metadata; see `decode_metadata`."""
    for (objects, instances), split in zip(
        NORB_INSTANCES.items(), ("training", "testing"), strict=True
    ):
        combinations = itertools.product(instances, NORB_VIEWPOINTS, range(5))
        rows = np.array([(c, i, *viewpoint, 0) for i, viewpoint, c in combinations], "<i4")
        shape = len(rows), 2, NORB_SIDE, NORB_SIDE
        images = np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8)
        images[:, :, 0, :4] = rows[:, None, :4]
        for kind, array in ("dat", images), ("cat", rows[:, 0]), ("info", rows[:, 1:]):
            matrix = encode_matrix(array)
            archive = gzip.compress(matrix, 1)
            server.files[f"smallnorb-{objects}x9x18x6x2x96x96-{split}-{kind}.mat.gz"] = archive
            checksums = hashlib.md5(archive).hexdigest(), hashlib.md5(matrix).hexdigest()
            monkeypatch.setitem(smallnorb.CHECKSUMS, f"{split}-{kind}", checksums)
    return server.files


def decode_metadata(dataset, rows):
    """Return the category, instance, elevation and azimuth of `rows`, from their pixels."""
    return dataset.snapshot.images[rows, 0, 0, :4].T


def list_objects(dataset, rows):
    return set(zip(*decode_metadata(dataset, rows)[:2].tolist(), strict=True))


def generate_affnist(transform_count=TRANSFORM_COUNT):
    """Return the content of a test.mat, with its images and labels."""
    original_indices = np.tile(np.arange(ORIGINAL_COUNT), transform_count)
    labels = (original_indices % 10).astype(np.uint8)
    images = np.random.RandomState(0).randint(256, size=(len(labels), 40, 40), dtype=np.uint8)
    fields = {
        "image": images.reshape(-1, 1600).T,
        "index": np.arange(len(labels)) + 1,
        "label_int": labels,
        "original": original_indices + 1.0,
    }
    file = io.BytesIO()
    savemat(file, {"affNISTdata": fields})
    return file.getvalue(), images, labels


@pytest.fixture
def affnist_files(server, tmp_path, monkeypatch):
    monkeypatch.setattr(affnist, "ORIGINAL_COUNT", ORIGINAL_COUNT)
    monkeypatch.setattr(affnist, "TRANSFORMS_PER_ORIGINAL", TRANSFORM_COUNT)
    write_idx(tmp_path / "downloads/MNIST/raw")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("test.mat", generate_affnist()[0])
    server.files["test.mat.zip"] = file.getvalue()
    return server.files


def test_smallnorb_validation_and_folds_hold_out_one_instance_per_class(norb_files, capsys):
    dataset = load_dataset(Data(name="smallnorb"))
    assert "100%" in capsys.readouterr().err  # the progress bar
    assert list(map(len, dataset.splits.values())) == [720, 180, 900]
    assert np.array_equal(decode_metadata(dataset, slice(None))[0], dataset.snapshot.labels)
    assert list_objects(dataset, dataset.test) == set(itertools.product(range(5), (0, 1, 2, 3, 5)))
    assert "Grouped by the object instance: each of the 50 groups" in dataset.snapshot.notes[0]

    folds = [load_dataset(Data(name="smallnorb", fold=f"{number}/5")) for number in range(1, 6)]
    for candidate in dataset, load_dataset(Data(name="smallnorb", split_seed=1)), *folds:
        held_out = list_objects(candidate, candidate.val)
        assert sorted(category for category, _ in held_out) == list(range(5))
        assert not held_out & list_objects(candidate, candidate.train)
    assert len(set().union(*(list_objects(fold, fold.val) for fold in folds))) == 25
    with pytest.raises(PipelineError, match="fewer than 6 groups"):
        load_dataset(Data(name="smallnorb", fold="1/6"))
    ungrouped = load_dataset(Data(name="smallnorb", group="none"))
    assert len(ungrouped.val) == 90 and len(list_objects(ungrouped, ungrouped.train)) == 25


def test_smallnorb_tests_on_the_novel_viewpoints_of_the_test_instances(norb_files):
    for viewpoints, column, familiar, novel in (
        ("elevation", 2, {0, 1, 2}, set(range(3, 9))),
        ("azimuth", 3, {30, 32, 34, 0, 2, 4}, set(range(6, 30, 2))),
    ):
        dataset = load_dataset(Data(name="smallnorb", viewpoints=viewpoints))
        values = [set(decode_metadata(dataset, rows)[column]) for rows in dataset.splits.values()]
        assert values == [familiar, familiar, novel]
        assert set(decode_metadata(dataset, dataset.test)[1]) == {0, 1, 2, 3, 5}
        assert list(map(len, dataset.splits.values())) == [240, 60, 600]
    with pytest.raises(ValueError, match=r"viewpoints needs data\.name=smallnorb, not mnist"):
        Data(name="mnist", viewpoints="azimuth")


def test_smallnorb_verifies_local_archives_and_extracted_files(norb_files, tmp_path):
    directory = tmp_path / "downloads/smallNORB"
    directory.mkdir(parents=True)
    for name, archive in norb_files.items():
        if "training" in name:
            (directory / name).write_bytes(archive)
        else:
            (directory / name.removesuffix(".gz")).write_bytes(gzip.decompress(archive))
    norb_files.clear()
    for path in directory.glob("*-dat.*"):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(PipelineError, match=f"{path.name} is corrupt: its MD5 is"):
            load_dataset(Data(name="smallnorb"))
        path.write_bytes(content)
    assert len(load_dataset(Data(name="smallnorb")).test) == 900


def test_affnist_combines_placed_mnist_with_the_grouped_test_set(affnist_files):
    dataset, placed = (load_dataset(Data(name=name)) for name in ("affnist", "placed-mnist"))
    for split in "train", "val":
        assert dataset.fingerprints[split] == placed.fingerprints[split]
    _, images, labels = generate_affnist()
    rows = np.sort(dataset.test)
    assert np.array_equal(dataset.snapshot.images[rows, 0], images)
    assert np.array_equal(dataset.snapshot.labels[rows], labels)
    units = dataset.snapshot.unit_ids[rows].reshape(TRANSFORM_COUNT, ORIGINAL_COUNT)
    assert (units == units[0]).all() and len(set(units[0])) == ORIGINAL_COUNT


def test_affnist_validates_an_extracted_file(affnist_files, tmp_path):
    affnist_files.clear()
    path = tmp_path / "downloads/affNIST/test.mat"
    path.parent.mkdir()
    content = generate_affnist()[0]
    for invalid_content, message in (
        (b"", "is corrupt"),
        (b"<html>Not found</html>" * 10, "is corrupt"),
        (content[:-100], "is corrupt"),
        (generate_affnist(transform_count=1)[0], r"is not the transformed.*\[1600, 20\]"),
    ):
        path.write_bytes(invalid_content)
        with pytest.raises(PipelineError, match=f"test.mat {message}"):
            load_dataset(Data(name="affnist"))
    path.write_bytes(content)
    assert len(load_dataset(Data(name="affnist")).test) == 60


def train_model(directory, *settings):
    attempt = make_attempt(directory, [*SMALL_MODEL_OVERRIDES, "train.epochs=1", *settings])
    run_fit(attempt, RankContext(1))
    checkpoint = attempt.files.read(format_checkpoint_name(1) + WEIGHTS_SUFFIX)
    return load_predictor(checkpoint, "model", "cpu")


def count_scored_images(model, *overrides):
    return evaluate_model(model, parse_data_overrides(overrides)).metrics["test/images"]


@pytest.mark.slow
def test_evaluate_scores_the_requested_test_set(norb_files, affnist_files, tmp_path):
    settings = "data.name=smallnorb", "data.viewpoints=azimuth", "model.center_crop=18"
    model = train_model(tmp_path / "smallnorb", *settings)
    assert count_scored_images(model) == 600
    assert count_scored_images(model, "data.name=smallnorb") == 900
    model = train_model(tmp_path / "placed", "data.name=placed-mnist", "data.limit=20")
    assert count_scored_images(model, "data.name=affnist") == 60


@pytest.mark.parametrize("name", ["smallnorb", "affnist"])
def test_truncated_download_leaves_no_file(server, norb_files, affnist_files, tmp_path, name):
    server.truncates = True
    with pytest.raises(PipelineError, match="is corrupt"):
        load_dataset(Data(name=name))
    assert not list(tmp_path.glob("downloads/[as]*/*"))
    server.truncates = False
    assert len(load_dataset(Data(name=name)).test)


def test_truncated_torchvision_download_is_repeated(server, tmp_path, monkeypatch):
    write_idx(tmp_path / "idx")
    for path in (tmp_path / "idx").iterdir():
        server.files[f"{path.name}.gz"] = gzip.compress(path.read_bytes())
    resources = [(name, hashlib.md5(file).hexdigest()) for name, file in server.files.items()]
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    server.truncates = True
    with pytest.raises(PipelineError, match="Could not download or read mnist"):
        load_dataset(Data(name="mnist"))
    server.truncates = False
    assert len(load_dataset(Data(name="mnist")).test) == 100

    path = tmp_path / "downloads/MNIST/raw/t10k-labels-idx1-ubyte"
    path.write_bytes(path.read_bytes()[:-1])  # as after an interrupted extraction
    with pytest.raises(PipelineError, match="delete any corrupt file"):
        load_dataset(Data(name="mnist"))


@pytest.mark.parametrize(
    ("name", "filename", "directory"),
    [
        ("mnist", "t10k-labels-idx1-ubyte.gz", "downloads/MNIST/raw"),
        ("cifar100", "cifar-100-python.tar.gz", "downloads"),
        ("svhn", "test_32x32.mat", "downloads"),
        ("smallnorb", "testing-info.mat.gz", "downloads/smallNORB"),
        ("affnist", "test.mat.zip", "downloads/affNIST"),
    ],
)
def test_timeout_error_names_the_urls_and_directory(
    tmp_path, monkeypatch, name, filename, directory
):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.05)
    if name == "affnist":
        write_idx(tmp_path / "downloads/MNIST/raw")
    with socket.create_server(("127.0.0.1", 0)) as listener:  # never responds
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        redirect_downloads(monkeypatch, url)
        destination = re.escape(str(tmp_path / directory))
        with pytest.raises(PipelineError, match=rf"{url}\S*{filename}\nPut .* {destination} and"):
            load_dataset(Data(name=name))
    assert socket.getdefaulttimeout() is None
