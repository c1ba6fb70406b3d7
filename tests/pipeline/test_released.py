"""Backward compatibility with stores that earlier releases wrote (released/make_store_*.py)."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from harness import (
    connect_to_mlflow,
    get_metric_steps,
    load_latest_journal,
    save_image,
    start_python,
    write_digits,
    write_table,
)
from PIL import Image

import pipeline
from capsnet import CapsNetModule
from pipeline.evaluation.model_data import load_own_dataset
from pipeline.journal.store import Journal, find_journal_directory

ORIGINAL_ROOT = Path("/tmp/capsnet-store")  # the stored runs refer to their images by this path
MODEL_URI = "models:/released@champion"
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("released")]
release_0_5_0 = pytest.mark.parametrize("release", ["0.5.0"])


@pytest.fixture
def release():
    return "0.4.1"


@pytest.fixture(autouse=True)
def expected(home, release):
    """Extract the store of `release` into `home`, and yield the results recorded with it."""
    with FileLock(f"{ORIGINAL_ROOT}.lock"):
        shutil.rmtree(ORIGINAL_ROOT, ignore_errors=True)
        file = Path(__file__).with_name("released") / f"store-{release}.tar.xz"
        with tarfile.open(file) as archive:
            # Not the parameter `filter`, which needs Python 3.11.4.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(ORIGINAL_ROOT)
        shutil.move(ORIGINAL_ROOT / "home", home)
        yield json.loads((ORIGINAL_ROOT / "expected.json").read_text())
        assert not (ORIGINAL_ROOT / "home").exists()
        shutil.rmtree(ORIGINAL_ROOT)


@pytest.mark.parametrize("name", ["folder", "table"])
def test_released_run_reproduces_test_split_and_scores(expected, name):
    run = expected[name]
    assert load_own_dataset(pipeline.load(run["id"])).test.tolist() == run["test_rows"]
    metrics = pipeline.evaluate(run["id"]).metrics
    assert {key: metrics[key] for key in run["metrics"]} == pytest.approx(run["metrics"], abs=1e-5)
    for prediction in pipeline.predict(run["id"], *run["scores"]):
        assert prediction.scores == pytest.approx(run["scores"][prediction.path], abs=1e-5)
    file = connect_to_mlflow().download_artifacts(run["id"], "checkpoints/best.ckpt", ".")
    assert len(CapsNetModule.load_from_checkpoint(file, weights_only=True).class_names) == 3
    assert pipeline.register(run["id"], name="again").metrics["test/images"] == 12


def test_released_model_serves_with_bundled_code(expected):
    path, scores = next(iter(expected["folder"]["scores"].items()))
    script = f"""
import mlflow, numpy, pathlib
files = numpy.array([pathlib.Path("{path}").read_bytes()], object)
print(mlflow.pyfunc.load_model("{MODEL_URI}").predict(files)["scores"][0].tolist())"""
    served = start_python(script, env={"MLFLOW_TRACKING_URI": connect_to_mlflow().tracking_uri})
    np.testing.assert_allclose(served.wait_for_exit().json, list(scores.values()), atol=1e-5)


def test_fine_tuned_released_model_excludes_seen_images(tmp_path):
    extended_images = shutil.copytree(ORIGINAL_ROOT / "images", tmp_path / "more")
    write_digits(extended_images, ("new",), images_per_class=20)
    settings = [
        f"data.path={extended_images}",
        f"train.init_from={MODEL_URI}",
        "train.epochs=1",
        "pictures=false",
    ]
    parent_dataset = load_own_dataset(pipeline.load(MODEL_URI))
    training_paths = {
        Path(parent_dataset.snapshot.ids[row]).relative_to(ORIGINAL_ROOT / "images")
        for row in parent_dataset.train
    }
    evaluation = pipeline.evaluate(pipeline.train("folder", settings).run_id)
    assert not training_paths & {
        Path(image.path).relative_to(extended_images) for image in evaluation.images
    }
    assert evaluation.metrics["test/left_out"] > 0
    shutil.rmtree(extended_images / "new")
    assert pipeline.evaluate(MODEL_URI, {"data.path": extended_images}).metrics["test/images"] == 12


@pytest.mark.parametrize(
    ("release", "name"), [("0.4.1", "asha"), ("0.4.1", "pbt"), ("0.5.0", "folds")]
)
def test_resumed_released_sweep_matches_uninterrupted_sweep(expected, name):
    sweep_id = expected[name]["id"]
    assert pipeline.results(sweep_id).trials and load_latest_journal().header.status == "KILLED"
    pipeline.report(sweep_id, "report.html")
    pipeline.sweep(sweep_id, resume=True)
    trials = Journal.open(find_journal_directory(sweep_id)).trials
    for trial, (outcome, losses) in zip(trials, expected[name]["trials"], strict=True):
        assert trial.outcome == outcome
        assert [epoch.metrics["val/loss"] for epoch in trial.epochs] == pytest.approx(
            losses, rel=0.01
        )
        assert get_metric_steps(connect_to_mlflow(), trial.sent.run_id) == list(range(len(losses)))


@release_0_5_0
@pytest.mark.parametrize("name", ["grouped", "calibrated", "backbone", "plugin"])
def test_released_model_reproduces_test_images_scores_and_labels(expected, name):
    run = expected[name]
    uri = f"models:/{name}@champion"
    plugins = [ORIGINAL_ROOT / "my_routing.py"] if name == "plugin" else []
    paths = [prediction["path"] for prediction in run["predictions"]]
    evaluation = pipeline.evaluate(uri, plugins=plugins)
    assert [image.path for image in evaluation.images] == paths
    metrics = {key: evaluation.metrics[key] for key in run["metrics"]}
    assert metrics == pytest.approx(run["metrics"], abs=1e-4)
    predictions = pipeline.predict(run["id"], *paths, plugins=plugins)
    for actual, stored in zip(predictions, run["predictions"], strict=True):
        assert actual.label == stored["label"] and actual.decision_rule
        assert actual.probabilities == pytest.approx(stored["probabilities"], abs=1e-4)
    assert pipeline.register(run["id"], name="again", plugins=plugins).promoted


@release_0_5_0
def test_all_released_models_serve_in_one_process(expected):
    names = "grouped", "calibrated", "backbone", "plugin"
    stored = {name: expected[name]["predictions"][0] for name in names}
    paths = {name: prediction["path"] for name, prediction in stored.items()}
    script = f"""
import json, mlflow, numpy, pathlib
scores = []
for name, path in {paths}.items():
    files = numpy.array([pathlib.Path(path).read_bytes()], object)
    model = mlflow.pyfunc.load_model(f"models:/{{name}}@champion")
    scores.append(model.predict(files)["scores"][0].tolist())
print(json.dumps(scores))"""
    environment = {"MLFLOW_TRACKING_URI": connect_to_mlflow().tracking_uri}
    served = start_python(script, env=environment).wait_for_exit().json
    for scores, prediction in zip(served, stored.values(), strict=True):
        np.testing.assert_allclose(scores, list(prediction["scores"].values()), atol=1e-4)


@release_0_5_0
def test_migrated_manifest_persists_after_data_changes(expected):
    uri = "models:/backbone/1"
    paths = [prediction["path"] for prediction in expected["backbone"]["predictions"]]
    pipeline.evaluate(uri)
    write_digits(ORIGINAL_ROOT / "images", ("three",), images_per_class=10)
    assert [image.path for image in pipeline.evaluate(uri).images] == paths


@release_0_5_0
def test_seen_groups_are_excluded_if_table_changed_before_migration(expected):
    test_paths = {prediction["path"] for prediction in expected["grouped"]["predictions"]}
    table = ORIGINAL_ROOT / "scans/labels.csv"
    rows = [line.split(",") for line in table.read_text().splitlines()[1:]]
    generator = np.random.RandomState(0)
    visits = []
    for index, (_, label, patient) in enumerate(rows):
        save_image(generator.randint(256, size=(8, 8), dtype=np.uint8), f"new/{index}.png")
        visits.append([f"new/{index}.png", label, patient])
    Image.open("new/0.png").rotate(30).save(ORIGINAL_ROOT / "scans/added.png")
    table.write_text(table.read_text() + "\nadded.png,benign,P999")
    settings = {"data.path": write_table("new.csv", ["path", "label", "patient_id"], visits)}
    metrics = pipeline.evaluate("models:/grouped/1", settings).metrics
    assert metrics["test/images"] == len(test_paths)


@release_0_5_0
def test_released_champion_is_rescored_and_released_run_is_refitted(expected):
    settings = [f"data.path={ORIGINAL_ROOT}/images", "train.epochs=1", "pictures=false"]
    pipeline.train("folder", [*settings, "model.conv_channels=4", "data.validation=0.25"])
    assert "that neither was trained on" in pipeline.register(name="backbone").reason
    refit = pipeline.evaluate(pipeline.refit(expected["backbone"]["id"]).run_id)
    paths = [prediction["path"] for prediction in expected["backbone"]["predictions"]]
    assert [image.path for image in refit.images] == paths
