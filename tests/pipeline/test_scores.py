"""Statistical validity of the reported metrics: leakage, class imbalance and intervals."""

import csv
import io
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from harness import (
    SHAPES,
    TINY_OVERRIDES,
    draw_shapes,
    load_latest_journal,
    save_image,
    start_capsnet,
    write_shapes,
    write_table,
)
from PIL import Image
from sklearn.metrics import f1_score, recall_score, roc_auc_score

import pipeline
from capsnet.labels import Predictions
from capsnet.metrics.auc import compute_auc
from pipeline.evaluation.intervals import compute_accuracy_interval, compute_auc_interval

pytestmark = pytest.mark.slow

FAST_OVERRIDES = [*TINY_OVERRIDES, "train.batch_size=16", "train.epochs=4"]


def train_on_path(path, *overrides):
    return pipeline.train("folder", [*FAST_OVERRIDES, f"data.path={path}", *overrides])


def test_grouping_prevents_leakage_of_random_patient_labels(store):
    rng = np.random.RandomState(0)
    rows = []
    for patient in range(100):
        texture = rng.rand(6, 6).repeat(4, 0).repeat(4, 1)
        label = rng.choice(["a", "b"])
        for index in range(6):
            name = f"{patient}-{index}.png"
            save_image(np.uint8(230 * texture + 25 * rng.rand(24, 24)), name)
            rows.append([name, label, patient])
    table = write_table("l.csv", ["path", "label", "patient_id"], rows)
    grouped_run = train_on_path(table, "model.conv_channels=32", "data.group=auto")
    grouped = pipeline.evaluate(grouped_run.run_id).metrics
    ungrouped_run = train_on_path(table, "model.conv_channels=32", "data.group=none")
    ungrouped = pipeline.evaluate(ungrouped_run.run_id).metrics
    assert grouped["test/accuracy"] < 0.75 and ungrouped["test/accuracy"] > 0.9
    assert grouped["test/accuracy_high"] - grouped["test/accuracy_low"] > 0.3  # of 20 patients

    # The first 100 patients are those of the training table.
    visits = [[f"new{patient}.png", "ab"[patient % 2], patient] for patient in range(150)]
    for (name, *_), image in zip(visits, draw_shapes(150)[0], strict=True):
        save_image(image, name)
    later_table = write_table("later.csv", ["path", "label", "patient_id"], visits)
    grouped_run_id = pipeline.list_runs()[-1].id
    metrics = pipeline.evaluate(grouped_run_id, {"data.path": later_table}).metrics
    assert metrics["test/left_out"] == 100 - grouped["test/images"] / 6


def test_evaluate_excludes_images_seen_by_the_model_or_its_ancestors(store, tmp_path, capsys):
    directory = write_shapes("clean", 150)
    first_run_id = train_on_path(directory, "train.epochs=1").run_id
    test_stems = {Path(image.path).stem for image in pipeline.evaluate(first_run_id).images}
    for file in directory.glob("*/*"):
        save_image(
            np.asarray(Image.open(file)), f"jpeg/{file.parent.name}/{file.stem}.jpg", quality=90
        )
    save_image(draw_shapes(1, seed=5)[0][0], directory / "bar/new.png")
    for path, new_stems in (directory, {"new"}), ("jpeg", set()):
        evaluation = pipeline.evaluate(first_run_id, {"data.path": path})
        assert {Path(image.path).stem for image in evaluation.images} == test_stems | new_stems
        assert evaluation.metrics["test/left_out"] == 120
    assert "120 test images are left out" in capsys.readouterr().err

    # Exclusion also holds after two fine-tunings, with the first run's files deleted.
    shutil.rmtree(directory)
    second_run_id = train_on_path(
        write_shapes("other", seed=1), f"train.init_from={first_run_id}", "train.epochs=1"
    ).run_id
    write_shapes("jpeg", 90, seed=2, start_index=1000)
    overrides = [f"train.init_from={second_run_id}", "train.epochs=1"]
    third_run_id = train_on_path("jpeg", *overrides).run_id
    evaluated_stems = {Path(image.path).stem for image in pipeline.evaluate(third_run_id).images}
    assert evaluated_stems
    assert all(stem in test_stems or int(stem) >= 1000 for stem in evaluated_stems)
    assert "validation images are left out" in capsys.readouterr().err
    assert pipeline.train(resume=True).run_id == third_run_id
    shutil.copytree("other", "seen")
    for image in pipeline.evaluate(second_run_id).images:
        Path(image.path.replace("/other/", "/seen/")).unlink()
    with pytest.raises(pipeline.InputError, match="No image is left"):
        pipeline.evaluate(second_run_id, {"data.path": "seen"})


def test_class_weights_raise_sensitivity_for_a_rare_class(store, capsys):
    """The class ratio is 95:5, and the signal is weak relative to the noise."""
    rng = np.random.RandomState(0)
    labels = (np.arange(2400) % 20 == 0).astype(int)
    images = (
        rng.normal(100, 40, (2400, 24, 24))
        + labels[:, None, None] * 25 * (np.arange(24) % 12 < 2)[:, None] * 0.8
    )
    splits = np.repeat(["train", "val", "test"], [1000, 400, 1000])
    np.savez("d.npz", images=images.clip(0, 255).astype("u1"), labels=labels, split=splits)
    settings = ["train.batch_size=64", "train.epochs=3", "data.augment=none"]
    weighted_run = train_on_path("d.npz", *settings)
    assert "95.0% are '0'" in capsys.readouterr().err
    assert load_latest_journal().header.config.sweep.metric == "val/balanced_accuracy"
    assert store.get_run(weighted_run.run_id).data.params["train.class_weights"] == "balanced"
    unweighted_run = train_on_path(
        "d.npz", *settings, "train.class_weights=none", "sweep.metric=val/accuracy"
    )
    assert load_latest_journal().header.config.sweep.metric == "val/accuracy"
    runs = weighted_run, unweighted_run
    weighted, unweighted = (pipeline.evaluate(run.run_id).metrics for run in runs)
    rules = [pipeline.load(run.run_id).decision_rule for run in runs]
    assert rules == ["the highest score, with class weights", "the most probable class"]
    assert unweighted["test/sensitivity"] < 0.2 < 0.5 < weighted["test/sensitivity"]
    assert weighted["test/balanced_accuracy"] > unweighted["test/balanced_accuracy"] + 0.1


def test_evaluate_metrics_match_scikit_learn_on_the_csv_output(store):
    images, labels = draw_shapes(300)
    np.savez("d.npz", images=images, labels=np.where(np.arange(300) % 7, labels % 2, 1))
    run = train_on_path("d.npz", "sweep.metric=val/auc")
    best = max(epoch.metrics["val/auc"] for epoch in load_latest_journal().trials[0].epochs)
    assert run.metrics["val/auc"] == best and 0 < run.metrics["val/f1"] < 1
    rows = list(
        csv.DictReader(
            io.StringIO(start_capsnet("evaluate", run.run_id, "--csv").wait_for_exit().out)
        )
    )
    truth, predicted = ([row[key] for row in rows] for key in ("truth", "prediction"))
    margins = [float(row["score/1"]) - float(row["score/0"]) for row in rows]
    expected = {
        "test/auc": roc_auc_score(truth, margins),
        "test/f1": f1_score(truth, predicted, average="macro"),
        "test/sensitivity": recall_score(truth, predicted, pos_label="1"),
        "test/specificity": recall_score(truth, predicted, pos_label="0"),
    }
    report = start_capsnet("evaluate", run.run_id, "--json").wait_for_exit().json
    assert {key: report["metrics"][key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert report["images"] == len(rows) == 60
    assert (
        report["metrics"]["test/auc_low"]
        < expected["test/auc"]
        < report["metrics"]["test/auc_high"]
    )


@pytest.mark.parametrize("images_per_patient", [1, 8])
def test_confidence_intervals_have_95_percent_coverage(images_per_patient):
    """The images of one patient have equal scores, so only patients are independent samples."""
    rng = np.random.RandomState(0)
    is_covered = []
    groups = np.arange(60).repeat(images_per_patient)
    is_positive = groups % 2 == 1
    true_auc, true_accuracy = 0.802, 0.7257  # of unit normals whose means differ by 1.2
    for _ in range(300):
        margins = (rng.randn(60)[groups] + is_positive * 1.2 - 0.6) / 20
        scores = torch.tensor(np.stack([0.5 - margins, 0.5 + margins], 1))
        one_hot = torch.tensor(np.stack([~is_positive, is_positive], 1))
        predictions = Predictions(scores, one_hot, None, False)
        intervals = (
            compute_auc_interval(predictions, compute_auc(predictions), groups),
            compute_accuracy_interval((margins > 0) == is_positive, groups),
        )
        cases = zip(intervals, (true_auc, true_accuracy), strict=True)
        is_covered.append([low < true_value < high for (low, high), true_value in cases])
    assert np.mean(is_covered, 0) == pytest.approx(0.95, abs=0.03)


def test_model_stores_pixel_range_and_band_count(store, monkeypatch):
    images, labels = draw_shapes(150)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_image(
            image.astype("u2") * (4 if index == 0 else 1) // 2, f"d/{SHAPES[label]}/{index}.png"
        )
    train_on_path("d")
    registration = pipeline.register(name="dim")
    assert registration.metrics["test/accuracy"] > 0.9
    evaluated_images = pipeline.evaluate(registration.model_uri).images
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.tracking_uri)
    pyfunc_model = mlflow.pyfunc.load_model(registration.model_uri)
    files = np.array([Path(image.path).read_bytes() for image in evaluated_images], object)
    arrays = np.stack([np.asarray(Image.open(image.path))[None] for image in evaluated_images])
    expected = [image.scores for image in evaluated_images]
    for inputs in files, arrays:
        np.testing.assert_allclose(pyfunc_model.predict(inputs)["scores"], expected, atol=1e-5)

    np.savez("bands.npz", images=images[..., None].repeat(13, 3), labels=labels)
    run = train_on_path("bands.npz", "pictures=true")
    assert pipeline.load(run.run_id).image_shape == (13, 24, 24)
    assert run.metrics["val/accuracy"] > 0.9
    assert len(store.list_artifacts(run.run_id, "pictures")) == 10


def test_train_accepts_seeds_folds_and_dry_run(store):
    arguments = ["train", "folder", f"data.path={write_shapes('d')}", *FAST_OVERRIDES]
    arguments += ["train.epochs=1", "--folds", "2", "--seeds", "2"]
    assert (
        "2 seeds × 2 folds" in start_capsnet(*arguments, "--dry-run").wait_for_exit().out
        and not load_latest_journal()
    )
    trials = start_capsnet(*arguments, "--json").wait_for_exit().json["trials"]
    runs = {(trial["params"]["seed"], trial["params"]["data.fold"]) for trial in trials}
    assert runs == {(0, "1/2"), (0, "2/2"), (1, "1/2"), (1, "2/2")}
    mean = np.mean([trial["metrics"]["val/auc"] for trial in trials])
    assert trials[0]["metrics"]["mean/val/auc"] == pytest.approx(mean)
    (point,) = pipeline.evaluate_all()
    assert point.metrics["test/images"] == [18] * 4
