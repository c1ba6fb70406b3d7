"""Registering a model that was trained on an image directory, and the commands that load it."""

import base64
import csv
import io
import json
import os
import re
import shutil
import sys
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest
import torch
from harness import (
    TINY_OVERRIDES,
    Process,
    connect_to_mlflow,
    find_free_port,
    is_reachable,
    set_environment_variables,
    start_capsnet,
    write_digits,
    write_table,
)
from PIL import Image

import pipeline
from pipeline import InputError
from pipeline.config.schema import Data
from pipeline.data.load import load_dataset
from pipeline.evaluation.intervals import compute_wilson_interval

CLASS_NAMES = ("=1+1", "[red]é", "two")
MODEL_URI = "models:/mine@champion"
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("models")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, empty_store):
    directory = tmp_path_factory.mktemp("trained")
    shutil.copy(empty_store, directory)
    images = write_digits(directory / "images", CLASS_NAMES, images_per_class=80)
    settings = [*TINY_OVERRIDES, f"data.path={images}", "optim.lr=0.01", "train.batch_size=16"]
    with set_environment_variables(CAPSNET_HOME=directory):
        run = pipeline.train("folder", [*settings, "train.epochs=6"])
        registered = pipeline.register(name="mine")
    return SimpleNamespace(
        home=directory, images=images, settings=settings, run=run, registered=registered
    )


@pytest.fixture(autouse=True)
def use_trained_home(trained, home, monkeypatch):
    monkeypatch.setenv("CAPSNET_HOME", str(trained.home))


@pytest.fixture
def isolated_environment(tmp_path):
    """An environment in which the project and its heavy dependencies cannot be imported."""
    blocked = ["capsnet", "pipeline", "pytorch_lightning", "torchmetrics", "torchvision", "ray"]
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({blocked}))"
    )
    return {
        "PYTHONPATH": str(tmp_path / "site"),
        "MLFLOW_TRACKING_URI": connect_to_mlflow().tracking_uri,
    }


def test_champion_alias_moves_only_to_better_model(trained):
    def train_and_register(*overrides, force=False):
        if overrides:
            pipeline.train("folder", [*trained.settings, "train.epochs=1", *overrides])
        registration = pipeline.register(name="classifier", force=force)
        champion = int(connect_to_mlflow().get_registered_model("classifier").aliases["champion"])
        return registration.version, registration.promoted, champion

    assert train_and_register("optim.lr=1e-9", "model.primary_types=1") == (1, True, 1)
    better = pipeline.register(trained.run.run_id, name="classifier")
    assert (better.version, better.promoted) == (2, True)
    assert train_and_register("optim.lr=1e-9") == (3, False, 2)
    assert train_and_register() == (3, False, 2)
    assert train_and_register(force=True) == (3, True, 3)
    assert train_and_register("train.epochs=6", "data.split_seed=1") == (4, False, 3)
    assert len(connect_to_mlflow().get_metric_history(trained.run.run_id, "test/accuracy")) == 1


def test_evaluate_imports_only_the_libraries_that_it_needs():
    command = "-X", "importtime", "-m", "pipeline", "evaluate", MODEL_URI, "--json"
    process = Process(sys.executable, *command).wait_for_exit()
    imported = set(re.findall(r"\| +([\w.]+)$", process.err, re.MULTILINE))
    unneeded = {"mlflow", "pytorch_lightning", "torchmetrics", "torchvision", "torch._dynamo"}
    unneeded |= {"matplotlib", "pandas", "ray", "scipy.stats", "sklearn"}
    assert "torch" in imported and not imported & unneeded
    assert process.json["metrics"]["test/accuracy"] > 0.9


def test_version_has_description_tags_and_minimal_requirements(trained):
    version = connect_to_mlflow().get_model_version_by_alias("mine", "champion")
    assert version.run_id == trained.run.run_id and "3 classes" in version.description
    assert float(version.tags["test/accuracy"]) == trained.registered.metrics["test/accuracy"] > 0.9
    files = list(trained.home.glob(f"artifacts/models/{trained.run.model_uri[8:]}/**/*.*"))
    assert not [file for file in files if file.suffix == ".pkl"]
    (requirements,) = (
        file.read_text().split() for file in files if file.name == "requirements.txt"
    )
    assert sorted(line.split("==")[0] for line in requirements) == [
        "mlflow",
        "numpy",
        "pillow",
        "pydantic",
        "torch",
    ]


def test_served_model_matches_predict_and_validates_inputs(trained, isolated_environment, tmp_path):
    snapshot = load_dataset(Data(name="folder", path=str(trained.images))).snapshot
    files = sorted(trained.images.glob("*/*"))
    photo = Image.open(files[0]).convert("RGB").resize((900, 500))
    photo.save(tmp_path / "photo.jpg")
    files = [*files[:5], tmp_path / "photo.jpg"]
    predicted = list(pipeline.predict(MODEL_URI, *files))
    expected = np.array([list(prediction.scores.values()) for prediction in predicted])
    port = find_free_port()

    def post_request(inputs, **params):
        body = json.dumps({"inputs": inputs, "params": params}).encode()
        request = urllib.request.Request(
            f"{url}/invocations", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)["predictions"]

    url = f"http://127.0.0.1:{port}"
    command = ["mlflow", "models", "serve", "-m", MODEL_URI, "-p", port]
    with Process(*command, "--env-manager", "local", env=isolated_environment) as server:
        server.wait_until(lambda: is_reachable(f"{url}/ping"))
        encoded = post_request([base64.b64encode(file.read_bytes()).decode() for file in files])
        assert encoded["label"] == [prediction.label for prediction in predicted]
        assert encoded.keys() == {"label", "scores", "probabilities"}
        np.testing.assert_allclose(encoded["scores"], expected, atol=1e-5)
        arrays = post_request(
            (snapshot.images[:5] / 255).tolist(), capsules=True, reconstructions=True
        )
        np.testing.assert_allclose(arrays["scores"], expected[:5], atol=1e-5)
        assert np.shape(arrays["capsules"]) == (5, 3, 16)
        assert np.shape(arrays["reconstructions"]) == (5, 1, 28, 28)
        for invalid_input, message in (
            (snapshot.images[:1].tolist(), b"0..1"),
            (["AAAA"], b"not an image"),
            ([[0]], b"28"),
            ([[0]] * 300, b"not an array of shape [300, 1]"),
        ):
            with pytest.raises(urllib.error.HTTPError) as exc_info:
                post_request(invalid_input)
            assert exc_info.value.code == 400 and message in exc_info.value.read()


def test_pyfunc_loads_without_the_project_for_any_batch_size(isolated_environment):
    script = f"""
import json, mlflow, numpy as np
model = mlflow.pyfunc.load_model("{MODEL_URI}")
sizes = [len(model.predict(np.zeros((n, 1, 28, 28), np.float32))["label"]) for n in (0, 1, 7, 250)]
print(json.dumps([sizes, model.metadata.metadata["class_names"]]))"""
    process = Process(sys.executable, "-c", script, env=isolated_environment).wait_for_exit()
    assert process.json == [[0, 1, 7, 250], list(CLASS_NAMES)]


def test_predict_outputs_csv_json_and_table(trained, tmp_path):
    new_images = write_digits(tmp_path / "new", CLASS_NAMES, images_per_class=2, offset=100)
    rows = list(
        csv.reader(
            io.StringIO(
                start_capsnet("predict", MODEL_URI, new_images, "--csv").wait_for_exit().out
            )
        )
    )
    assert [row[1] for row in rows] == ["label", "'=1+1", "'=1+1", "[red]é", "[red]é", "two", "two"]
    (new_images / "broken.png").write_text("?")
    run = start_capsnet("predict", trained.run.run_id, new_images, "--json").wait_for_exit(2)
    assert "broken.png" in run.err and len(run.json) == 7
    assert list(run.json[0]) == ["path", "label", "scores", "probabilities", "error"]
    assert [row["label"] for row in run.json[:2]] == [None, "=1+1"]
    (checkpoint,) = trained.home.glob(f"artifacts/{trained.run.run_id}/**/best.ckpt")
    assert (
        "[red]é "
        in start_capsnet("predict", checkpoint, new_images / CLASS_NAMES[1]).wait_for_exit().out
    )


def test_evaluate_matches_classes_by_name(trained, tmp_path):
    metrics = start_capsnet("evaluate", MODEL_URI, "--json").wait_for_exit().json["metrics"]
    assert metrics["test/accuracy"] == trained.registered.metrics["test/accuracy"]
    counts = pipeline.describe_data("folder", trained.settings).counts["test"]
    assert metrics["test/accuracy_low"] < metrics["test/accuracy"]
    assert metrics["test/images/two"] == counts["two"]
    moved = shutil.copytree(trained.images, tmp_path / "moved")
    assert pipeline.evaluate(MODEL_URI, {"data.path": moved}).metrics["test/images"] == sum(
        counts.values()
    )

    unseen_images = write_digits(tmp_path / "other", CLASS_NAMES, images_per_class=10, offset=100)
    shutil.rmtree(unseen_images / CLASS_NAMES[0])
    evaluation = pipeline.evaluate(MODEL_URI, {"data.path": unseen_images})
    assert evaluation.metrics["test/images"] == 20 and evaluation.metrics["test/accuracy"] > 0.7
    assert evaluation.classes[CLASS_NAMES[0]].recall is None
    (unseen_images / "two").rename(unseen_images / "Two")
    with pytest.raises(InputError, match=r"no class 'Two'. Did you mean two"):
        pipeline.evaluate(MODEL_URI, {"data.path": unseen_images})
    assert compute_wilson_interval(0.8, 100) == pytest.approx((0.7112, 0.8666), abs=1e-4)


def test_evaluate_csv_has_the_paths_as_typed(tmp_path):
    write_digits(tmp_path / "new", CLASS_NAMES, images_per_class=2, offset=100)
    rows = [(f"./new/{name}/{index}.png", name) for name in CLASS_NAMES for index in range(2)]
    write_table("labels.csv", ["path", "label"], rows)
    for location in "labels.csv", "./new":
        run = start_capsnet("evaluate", MODEL_URI, f"data.path={location}", "--csv").wait_for_exit()
        paths = [row["path"] for row in csv.DictReader(io.StringIO(run.out))]
        assert paths == [path for path, _ in rows]


def test_onnx_has_dynamic_batch_size_and_preprocessing_metadata(tmp_path):
    pipeline.export(MODEL_URI, "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    images = np.random.rand(9, 1, 28, 28)
    (scores,) = session.run(["scores"], {"images": images.astype(np.float32)})
    np.testing.assert_allclose(
        scores, pipeline.load(MODEL_URI).predict(images)["scores"], atol=1e-5
    )
    metadata = {
        key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()
    }
    assert metadata["class_names"] == list(CLASS_NAMES)

    photo = Image.fromarray(np.random.randint(256, size=(37, 53), dtype=np.uint8))
    photo.save("photo.png")
    resized = photo.resize((28, 28), Image.Resampling[metadata["interpolation"].upper()])
    (scores,) = session.run(["scores"], {"images": np.float32(resized)[None, None] / 255})
    (predicted,) = pipeline.predict(MODEL_URI, "photo.png")
    np.testing.assert_allclose(scores[0], list(predicted.scores.values()), atol=1e-5)


def test_fine_tuning_with_new_classes_keeps_existing_weights(trained, tmp_path):
    extended_images = write_digits(
        tmp_path / "more", (*CLASS_NAMES, "3", "new"), images_per_class=10
    )
    settings = [
        f"data.path={extended_images}",
        f"train.init_from={MODEL_URI}",
        "train.epochs=1",
        "pictures=false",
    ]
    tuned = pipeline.load(pipeline.train("folder", [*settings, "optim.lr=1e-9"]).run_id)
    parent = pipeline.load(MODEL_URI)
    assert tuned.classes == ["3", "=1+1", "[red]é", "new", "two"]
    torch.testing.assert_close(tuned.net.routed[0].weight[[1, 2, 4]], parent.net.routed[0].weight)
    torch.testing.assert_close(
        tuned.net.decoder[0].weight[:, -16:], parent.net.decoder[0].weight[:, -16:]
    )
    torch.testing.assert_close(tuned.net.conv[0].weight, parent.net.conv[0].weight)
    with pytest.raises(InputError, match=r"model\.conv_channels=8"):
        pipeline.train("folder", [*settings, "model.conv_channels=128"])  # the stem's default


def test_fine_tuning_inherits_stem_from_model_not_recipe(trained):
    parent_run_id = pipeline.train("digits", [*TINY_OVERRIDES, "train.epochs=1"]).run_id
    settings = [f"data.path={trained.images}", f"train.init_from={parent_run_id}", "train.epochs=1"]
    recipe = ["data.name=folder", "pictures=false"]
    tuned = pipeline.load(pipeline.train("mnist-best", [*settings, *recipe]).run_id)
    assert tuned.net.settings == pipeline.load(parent_run_id).net.settings


def test_multilabel_training_from_csv(trained, tmp_path):
    files = sorted(trained.images.glob("*/*"))
    extra_labels = {CLASS_NAMES[0]: ";round"}
    lines = [f"{file},{file.parent.name}{extra_labels.get(file.parent.name, '')}" for file in files]
    (tmp_path / "l.csv").write_text("\n".join(["path,labels", *lines]))
    overrides = ["data.path=l.csv", "train.epochs=8", "sweep.metric=val/balanced_accuracy"]
    run = pipeline.train("folder", [*trained.settings, *overrides])
    assert run.metrics["val/balanced_accuracy"] > 0.9
    assert [
        prediction.label for prediction in pipeline.predict(run.run_id, files[0], files[-1])
    ] == [
        ["=1+1", "round"],
        ["two"],
    ]
    assert pipeline.predict(run.run_id, files[0], files[-1], output="p.parquet") == 2
    labels = pyarrow.parquet.read_table("p.parquet")["label"].to_pylist()
    assert labels == [["=1+1", "round"], ["two"]]


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models:/nothing@champion", "There is no models:/nothing"),
        ("mine", "Pass a URI"),
        ("0" * 32, "There is no sweep or run"),
        ("malicious.ckpt", "plain weights"),
        ("future.ckpt", "format version is 99"),
        ("truncated.ckpt", "not a usable"),
    ],
)
def test_invalid_models_are_rejected_without_running_code(model, message):
    torch.save({"state_dict": MaliciousPickle()}, "malicious.ckpt")
    torch.save({"capsnet_format": 99}, "future.ckpt")
    Path("truncated.ckpt").write_bytes(Path("future.ckpt").read_bytes()[:200])
    with pytest.raises(InputError, match=message):
        pipeline.load(model)
    assert not Path("ran").exists()
