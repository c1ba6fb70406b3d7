"""Data that grows, moves or changes: stable splits, manifests, the cache and retraining."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    TINY_OVERRIDES,
    draw_texture,
    load_latest_journal,
    save_image,
    start_capsnet,
    write_table,
    write_textures,
)
from scipy.stats import binomtest
from tiny_backbones import save_backbone

import pipeline
from capsnet.stems.pretrained import Backbone
from pipeline import InputError
from pipeline.data import cache, snapshot_builder
from pipeline.sweeps.coordinator import Coordinator
from pipeline.training.features import FeatureExtractor
from pipeline.training.provenance import read_manifests

pytestmark = pytest.mark.usefixtures("in_process")
FAST_OVERRIDES = [*TINY_OVERRIDES, "train.batch_size=16", "train.epochs=1"]


def train_on_path(path, *overrides):
    return pipeline.train("folder", [*FAST_OVERRIDES, f"data.path={path}", *overrides]).run_id


def get_splits(path, *overrides):
    images = pipeline.describe_data("folder", [f"data.path={path}", *overrides]).images
    return {image.path: image.split for image in images}


def get_file_names(evaluation):
    return [Path(image.path).name for image in evaluation.images]


def write_patient_table(file, indices, get_patient, column="patient_id"):
    rows = [[f"scans/{i}.png", "ab"[get_patient(i) % 2], f"id-{get_patient(i)}"] for i in indices]
    for index in indices:
        save_image(draw_texture(index), f"scans/{index}.png")
    return write_table(file, ["path", "label", column], rows)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["data.fold=2/4"]])
def test_splits_are_stable_when_images_are_added_or_removed(overrides):
    original = get_splits(write_textures("d", 190), *overrides)
    write_textures("d", 110, start=190)
    grown = get_splits("d", *overrides)
    assert original.items() < grown.items()
    assert list(grown.values()).count("test") / 300 == pytest.approx(0.2, abs=0.06)
    for path in list(grown)[::3]:
        Path(path).unlink()
    assert get_splits("d", *overrides).items() < grown.items()


@pytest.mark.slow
def test_group_split_is_stable_when_the_group_grows():
    original = get_splits(write_patient_table("l.csv", range(80), lambda i: i % 40))
    assert (
        original.items()
        < get_splits(write_patient_table("l.csv", range(200), lambda i: i % 40)).items()
    )


@pytest.mark.parametrize("start", range(0, 60, 12))
def test_a_class_of_three_images_has_one_in_each_split(start):
    write_textures("d", 12, start, classes="abcd")
    counts = pipeline.describe_data("folder", ["data.path=d"]).counts
    assert counts == dict.fromkeys(["train", "val", "test"], dict.fromkeys("abcd", 1))


@pytest.mark.slow
def test_challenger_and_champion_are_compared_on_grown_data(store):
    train_on_path(write_textures("d", 190, marked=True), "optim.lr=1e-9", "data.image_size=24")
    first = pipeline.register(name="m")
    first_test_set = get_file_names(pipeline.evaluate(first.model_uri))
    write_textures("d", 30, start=190, marked=True)
    train_on_path("d", "train.epochs=4")
    second = pipeline.register(name="m")
    validation_count = list(get_splits("d").values()).count("val")
    assert second.promoted and f"on {validation_count} validation images" in second.reason
    assert f"{second.metrics['val/accuracy']:.4f} against" in second.reason
    write_textures("d", 20, start=220, marked=True)
    train_on_path("d", "optim.lr=1e-9")
    third = pipeline.register(name="m")
    assert not third.promoted and "that neither was trained on" in third.reason
    assert get_file_names(pipeline.evaluate(first.model_uri)) == first_test_set

    uris = first.model_uri, second.model_uri
    old, new = start_capsnet("compare", *uris, "--json").wait_for_exit().json
    test_set = pipeline.evaluate(second.model_uri).images
    old_labels = [p.label for p in pipeline.predict(uris[0], *(image.path for image in test_set))]
    new_labels = [image.prediction for image in test_set]
    is_correct = np.array([old_labels, new_labels]) == [image.truth for image in test_set]
    discordant = is_correct[0][is_correct[0] != is_correct[1]]
    assert old["image_count"] == len(test_set)
    assert [old["mean"], new["mean"]] == pytest.approx(is_correct.mean(1))
    assert new["p_value"] == pytest.approx(binomtest(discordant.sum(), len(discordant)).pvalue)
    assert 0 < pipeline.compare(*uris, metric="test/balanced_accuracy")[1].p_value < 0.05


@pytest.mark.slow
def test_compare_excludes_images_seen_by_either_model(store):
    write_textures("d", 100)
    shutil.copytree("d", "given/train")
    moved = sorted(Path("given/train").glob("*/*"))[::2]
    for file in moved:
        Path("given/test", file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(Path("given/test", file.parent.name, file.name))
    runs = train_on_path("d"), train_on_path("given")
    test_sets = [set(get_file_names(pipeline.evaluate(run))) for run in runs]
    uris = [pipeline.register(run, name="m").model_uri for run in runs]
    assert pipeline.compare(*uris)[0].image_count == len(test_sets[0] & test_sets[1]) > 0


@pytest.mark.slow
def test_test_set_is_located_by_content_and_missing_images_are_counted(store, capsys):
    run = train_on_path(write_textures("d", 100))
    expected = pipeline.evaluate(run)
    Path("d").rename("moved")
    Path("moved/a").rename("moved/renamed")
    write_textures("moved/more", 20, start=100)
    with pytest.raises(InputError, match="--own-test-set"):
        pipeline.evaluate(run)
    relocated = pipeline.evaluate(run, ["data.path=moved"], own_test_set=True)
    assert relocated.metrics == pytest.approx(expected.metrics)
    train_on_path("moved")  # records the new location in the store
    for image in relocated.images[:3]:
        Path(image.path).unlink()
    Path("moved/b/broken.png").write_text("?")
    partial_evaluation = pipeline.evaluate(run)
    assert get_file_names(partial_evaluation) == get_file_names(expected)[3:]
    assert partial_evaluation.metrics["test/missing"] == 3
    assert f"3 of the model's {len(expected.images)} test images" in capsys.readouterr().err


@pytest.mark.slow
def test_evaluate_skips_deleted_files_of_a_table(store):
    run = train_on_path(write_patient_table("l.csv", range(60), lambda i: i // 2))
    first, *remaining = pipeline.evaluate(run).images
    Path(first.path).unlink()
    assert [image.path for image in pipeline.evaluate(run).images] == [i.path for i in remaining]


@pytest.mark.slow
def test_seen_groups_are_excluded_after_training_data_is_deleted(store):
    table = write_patient_table("l.csv", range(120), lambda i: i % 60, "mouse")
    summary = pipeline.describe_data("folder", [f"data.path={table}", "data.group=mouse"])
    seen_groups = {image.group for image in summary.images if image.split != "test"}
    run = train_on_path(table, "data.group=mouse")
    checkpoint = pipeline.load(run).checkpoint
    assert b"id-1" not in checkpoint["manifests"][0].numpy().tobytes()
    assert len(set(read_manifests(checkpoint)[0].group_hashes)) == 60
    table.unlink()
    shutil.rmtree("scans")

    later_table = write_patient_table("later.csv", range(200, 320), lambda i: i - 200, "mouse")
    evaluated_names = get_file_names(pipeline.evaluate(run, [f"data.path={later_table}"]))
    assert set(evaluated_names) == {
        f"{200 + i}.png" for i in range(120) if f"id-{i}" not in seen_groups
    }
    fine_tuned_run = train_on_path(later_table, f"train.init_from={run}", "data.split_seed=1")
    manifests = read_manifests(pipeline.load(fine_tuned_run).checkpoint)
    assert len(manifests) == 2 and len(manifests[1].splits) < 120
    assert set(get_file_names(pipeline.evaluate(fine_tuned_run))) <= set(evaluated_names)


@pytest.mark.slow
def test_evaluate_matches_padded_class_numbers_and_reports_resizing(store, capsys):
    run = train_on_path(write_textures("d", 30, classes=("00000", "00001")), "data.image_size=28")
    rows = [[f"{index}.png", index % 2] for index in range(6)]
    for index in range(6):
        save_image(draw_texture(100 + index), f"{index}.png")
    table = write_table("l.csv", ["Filename", "ClassId"], rows)
    assert pipeline.evaluate(run, [f"data.path={table}"]).classes["00001"].images == 3
    assert "shrunk from 32×32 to 28×28" in capsys.readouterr().err


@pytest.mark.slow
def test_a_resume_uses_its_manifest_after_the_data_has_grown_and_moved(store):
    overrides = ["train.epochs=2", "sweep.metric=val/loss"]
    expected = pipeline.load(train_on_path(write_textures("d", 60), *overrides)).net.state_dict()
    commit = Coordinator._commit_epoch

    def commit_and_fail(*arguments):
        commit(*arguments)
        raise OSError("power failure")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(pipeline.PipelineError):
        patch.setattr(Coordinator, "_commit_epoch", commit_and_fail)
        train_on_path("d", *overrides)
    write_textures("d", 20, start=60)
    Path("d").rename("moved")
    next(
        Path(load_latest_journal().get_trial_files(0).parent.get_path()).glob("manifest-*")
    ).unlink()  # MLflow has a copy
    resumed = pipeline.load(pipeline.train(None, ["data.path=moved"], resume=True).run_id)
    torch.testing.assert_close(resumed.net.state_dict(), expected, rtol=0, atol=0)


@pytest.fixture
def photo_settings(tmp_path):
    path = write_textures("d", 60, marked=True)
    backbone = save_backbone(tmp_path)
    settings = ["train.precision=fp32", "train.cpus_per_worker=1", "train.gpus_per_worker=0"]
    settings += ["train.epochs=2", "train.batch_size=16", "pictures=false"]
    return [*settings, f"data.path={path}", f"model.backbone={backbone}"]


@pytest.fixture
def forward_counts(monkeypatch):
    """The number of images in each batch that a backbone computes features for."""
    counts, forward = [], Backbone.compute_features

    def count_and_forward(backbone, images, poolings):
        is_shape_probe = images.is_meta or not images.any()
        counts.append(0 if is_shape_probe else len(images))
        return forward(backbone, images, poolings)

    monkeypatch.setattr(Backbone, "compute_features", count_and_forward)
    monkeypatch.setattr("pipeline.training.features.MAX_BATCH_PIXELS", {"cpu": 8 * 32**2})
    return counts


@pytest.mark.slow
def test_refit_uses_stored_images_and_weights_or_raises(store, photo_settings, tmp_path):
    run = pipeline.train("photos", photo_settings).run_id
    expected = pipeline.load(pipeline.refit(run).run_id).net.state_dict()
    splits = get_splits("d")
    save_backbone(tmp_path, seed=1)
    write_textures("d", 20, start=60, marked=True)
    actual = pipeline.load(pipeline.refit(run).run_id).net.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    save_image(draw_texture(999), next(path for path, split in splits.items() if split == "train"))
    with pytest.raises(InputError, match="1 of its training and validation images"):
        pipeline.refit(run)


@pytest.mark.slow
@pytest.mark.parametrize("view_count", [1, 2])
def test_new_images_cost_one_forward_pass_each(store, photo_settings, forward_counts, view_count):
    def train_and_evaluate():
        forward_counts.clear()
        run = pipeline.train("photos", [*photo_settings, f"train.cached_views={view_count}"])
        return pipeline.evaluate(run.run_id).metrics["test/images"]

    test_count = train_and_evaluate()
    write_textures("d", 10, start=60, marked=True)
    Path("d/a").rename("d/c")
    new_test_count = train_and_evaluate() - test_count
    assert sum(forward_counts) == new_test_count + view_count * (10 - new_test_count)


@pytest.mark.slow
def test_interrupted_feature_extraction_resumes(store, photo_settings, forward_counts, monkeypatch):
    read_images = FeatureExtractor._read_images

    def read_or_interrupt(*arguments):
        if sum(forward_counts) == 16:
            raise KeyboardInterrupt
        return read_images(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FeatureExtractor, "_read_images", read_or_interrupt)
        pipeline.train("photos", photo_settings)
    pipeline.train("photos", photo_settings)
    images = load_latest_journal().trials[0].images
    assert sum(forward_counts) == images["train"] + images["val"]


def rename_class_and_decode(home):
    Path("d/a").rename("d/z")
    get_splits("d", "data.image_size=32", "data.resize=stretch")
    Path("d/z").rename("d/a")


def touch_and_decode(home):
    Path("d/a/0.png").touch()
    get_splits("d", "data.image_size=32", "data.resize=stretch")


def delete_cache(home):
    shutil.rmtree(home / "cache")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interfere", "owner", "name"),
    [
        (rename_class_and_decode, FeatureExtractor, "_read_images"),
        (touch_and_decode, cache, "write_features"),
        (delete_cache, cache, "write_features"),
        (delete_cache, snapshot_builder, "_learn_ranges"),
    ],
)
def test_concurrent_cache_changes_do_not_affect_a_run(
    store, home, photo_settings, monkeypatch, interfere, owner, name
):
    expected = pipeline.train("photos", photo_settings).metrics["val/loss"]
    delete_cache(home)
    original, calls = getattr(owner, name), []

    def interfere_once(*arguments):
        calls.append(name)
        if len(calls) == 1:
            interfere(home)
        return original(*arguments)

    monkeypatch.setattr(owner, name, interfere_once)
    for _ in range(2):  # the second run reads what the first has left in the cache
        actual = pipeline.train("photos", photo_settings).metrics["val/loss"]
        assert actual == pytest.approx(expected)
    assert calls


@pytest.mark.slow
def test_cache_pruning_deletes_only_unused_entries(store, home, photo_settings, forward_counts):
    run = pipeline.train("photos", photo_settings).run_id
    assert pipeline.inspect_cache().unused_bytes == 0
    used_paths = set(home.glob("cache/**/*"))
    get_splits(write_textures("other", 20, start=100))
    save_image(draw_texture(0), home / "cache/0123456789abcdef/old.png")
    assert "No run needs" in start_capsnet("cache").wait_for_exit().out
    assert (
        start_capsnet("cache", "--prune", "--json").wait_for_exit().json["unused_bytes"]
        > 20 * 32**2
    )
    assert {path for path in home.glob("cache/**/*") if path.suffix != ".lock"} <= used_paths
    forward_counts.clear()
    second = pipeline.train("photos", photo_settings).run_id
    assert sum(forward_counts) == 0
    for run_id in run, second:
        pipeline.delete(run_id)
    pipeline.inspect_cache(prune=True)
    assert pipeline.inspect_cache().feature_bytes == pipeline.inspect_cache().snapshot_bytes == 0
