"""`register --ensemble`, on sweeps that train in this process to avoid starting Ray."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from harness import (
    TINY_OVERRIDES,
    load_latest_journal,
    start_capsnet,
    write_digits,
    write_textures,
)
from tiny_backbones import save_backbone

import pipeline
from capsnet.calibration import compute_threshold, fit_calibration
from capsnet.checkpoint import BACKBONE_KEY_PREFIX
from capsnet.labels import Predictions, predict_labels
from pipeline import InputError, PipelineError
from pipeline.commands import launch, runners
from pipeline.evaluation.model_data import load_own_dataset

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def train_in_driver(monkeypatch, in_process, store):
    monkeypatch.setattr(launch, "open_runner", lambda _, *args: runners.open_runner("train", *args))


def load_members(journal):
    """Return the models of the trials that have kept their weights."""
    return [pipeline.load(trial.sent.run_id) for trial in journal.trials if not trial.discarded]


def predict_validation_images(members):
    """Return the mean scores of `members` on their validation images, and the one-hot labels."""
    dataset = load_own_dataset(members[0])
    images, labels = dataset.snapshot.images[dataset.val], dataset.snapshot.labels[dataset.val]
    scores = np.mean([member.predict(images)["scores"] for member in members], 0)
    return torch.tensor(scores), torch.tensor(np.eye(len(dataset.classes), dtype=bool)[labels])


def test_fold_ensemble_is_calibrated_out_of_fold_and_scores_no_seen_image(store, home, tmp_path):
    images = write_digits(tmp_path / "images", "ab", images_per_class=40)
    settings = [*TINY_OVERRIDES, f"data.path={images}", "train.epochs=1", "data.limit=16"]
    threshold_settings = ["train.sensitivity=0.8", "train.positive=a"]
    pipeline.sweep("folder", [*settings, *threshold_settings], seeds=2, folds=2, search=False)
    journal = load_latest_journal()
    command = start_capsnet("register", "--name", "mine", "--ensemble", "--json").wait_for_exit()
    assert "4 of the point's 4 runs" in command.err
    uri = command.json["model_uri"]
    model, members = pipeline.load(uri), load_members(journal)

    outputs = [predict_validation_images(members[fold::2]) for fold in range(2)]
    scores, truth = map(torch.cat, zip(*outputs, strict=True))
    calibration = fit_calibration(Predictions(scores, truth, predict_labels(scores), False))
    probabilities = calibration.compute_probabilities(scores)
    actual = model.calibration.compute_probabilities(scores)
    torch.testing.assert_close(actual, probabilities, atol=0.01, rtol=0)
    threshold = compute_threshold(0.8, probabilities[:, 0], truth[:, 0])
    assert model.threshold == pytest.approx(threshold, abs=0.01)
    labels = replace(calibration, threshold=threshold).apply_threshold(scores, 0)
    version = store.get_model_version("mine", "1")
    assert float(version.tags["val/accuracy"]) == pytest.approx((labels == truth).numpy().mean())
    assert "ensemble of 4" in version.description

    # Because of `data.limit`, the first member has not seen all of the second fold's images.
    dataset = load_own_dataset(members[1])
    new_images = write_digits(tmp_path / "new", "ab", images_per_class=3, offset=100)
    for row in dataset.val:
        file = images / dataset.snapshot.ids[row]
        shutil.copy(file, new_images / file.parent.name / f"seen-{file.name}")
    overrides = {"data.path": new_images}
    assert len(pipeline.evaluate(model.member_run_ids[0], overrides).images) > 6
    assert len(pipeline.evaluate(uri, overrides).images) == 6
    assert len(pipeline.evaluate(uri).images) == len(dataset.test)
    assert pipeline.compare(model.member_run_ids[0], uri, overrides=overrides)[0].image_count == 6

    (explanation,) = pipeline.explain(uri, images / "a/0.png", cells=2)
    assert Path(explanation.file).exists()
    assert pipeline.predict(uri, images / "a/0.png", output="labels.parquet", capsules=True) == 1
    with pytest.raises(InputError, match=f"is an ensemble.*{model.member_run_ids[0]}"):
        pipeline.explore(uri)
    with pytest.raises(InputError, match=f"is an ensemble.*{model.member_run_ids[0]}"):
        pipeline.train("folder", [*settings, f"train.init_from={uri}"])

    single = pipeline.register(journal.header.id, name="mine")
    untrained_count = len(outputs[0][0]) - 16  # the second fold trained on 16 of these images
    assert f"on {untrained_count} validation images that neither" in single.reason
    (logged_checkpoint,) = home.glob(f"artifacts/models/{version.source[8:]}/**/model.ckpt")
    logged_checkpoint.write_bytes(b"corrupt")
    assert pipeline.register(journal.header.id, name="mine", ensemble=True).version == 1
    assert pipeline.load(uri).member_run_ids == model.member_run_ids

    file.unlink()
    with pytest.raises(InputError, match="1 validation images of trial 1 are no longer in"):
        pipeline.register(journal.header.id, name="mine", ensemble=True)


def test_seed_ensemble_survives_retention_and_shares_its_backbone(store, home, tmp_path):
    settings = {
        "data.path": write_textures(tmp_path / "images", 60, marked=True),
        "model.backbone": save_backbone(tmp_path),
        "model.feature_depths": 1,
        "train.epochs": 1,
        "train.precision": "fp32",
        "train.gpus_per_worker": 0,
        "pictures": "false",
        "sweep.keep": 1,
        "sweep.search": "grid",
        "sweep.space": "{optim.lr: {choice: [1e-9, 0.01]}}",
    }
    pipeline.sweep("photos", [f"{key}={value}" for key, value in settings.items()], seeds=2)
    journal = load_latest_journal()
    members = load_members(journal)
    single = pipeline.register(name="mine")
    registration = pipeline.register(name="mine", ensemble=True)
    scores, truth = predict_validation_images(members)
    accuracy = (predict_labels(scores) == truth).numpy().mean()
    assert registration.metrics["val/accuracy"] == pytest.approx(accuracy)
    assert f"{accuracy:.4f} against {single.metrics['val/accuracy']:.4f}" in registration.reason

    model = pipeline.load(registration.model_uri)
    first, second = (member["state_dict"] for member in model.checkpoint["members"])
    backbone_keys = [key for key in first if key.startswith(BACKBONE_KEY_PREFIX)]
    assert backbone_keys
    assert all(first[key].data_ptr() == second[key].data_ptr() for key in backbone_keys)
    pipeline.export(registration.model_uri, "model.onnx")
    images = np.random.RandomState(0).rand(3, *model.image_shape).astype(np.float32)
    (scores,) = onnxruntime.InferenceSession("model.onnx").run(["scores"], {"images": images})
    expected = np.mean([member.predict(images)["scores"] for member in members], 0)
    np.testing.assert_allclose(scores, expected, atol=1e-4)

    discarded = next(trial for trial in journal.trials if trial.discarded)
    with pytest.raises(InputError, match=rf"trial {discarded.number} were deleted by sweep\.keep"):
        pipeline.register(discarded.sent.run_id, name="mine", ensemble=True)
    best_run_id = store.get_model_version("mine", "1").run_id
    kept = next(t for t in journal.trials if not t.discarded and t.sent.run_id != best_run_id)
    for pattern in f"**/trial-*{kept.number}/*.ckpt", f"**/{kept.sent.run_id}/**/best.ckpt":
        for file in list(home.glob(pattern)):
            file.unlink()
    with pytest.raises(PipelineError, match=rf"trial-0*{kept.number}/epoch.* corrupt or missing"):
        pipeline.register(name="mine", ensemble=True)
    store.delete_run(kept.sent.run_id)
    with pytest.raises(InputError, match=rf"trial {kept.number} is omitted \(its run is deleted"):
        pipeline.register(name="mine", ensemble=True)
