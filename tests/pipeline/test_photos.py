"""Pretrained stems from training to serving, and resizing that preserves the aspect ratio."""

import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import load_latest_journal, save_image, start_capsnet, write_shapes
from ray import cloudpickle
from tiny_backbones import save_backbone

import pipeline
from capsnet.serving.images import Preprocessing, to_pixels
from capsnet.stems.pretrained import Backbone
from pipeline.cluster import batch_inference, shared_dataset, stored_arrays
from pipeline.commands import pretrained
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import amend_config, load_config
from pipeline.config.resolve import needs_fold_count, resolve_config
from pipeline.data.batches import Batches, DeviceData, get_first_batch
from pipeline.data.load import load_dataset
from pipeline.data.mapped_arrays import SharedArray
from pipeline.inference import model_loading
from pipeline.inference.export import export_onnx
from pipeline.signals import Interruption
from pipeline.sweeps.formatting import build_trial_overrides
from pipeline.training.features import get_feature_key
from pipeline.training.storage import TrialFiles

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def photo_overrides(tmp_path):
    values = {"data.path": write_shapes("shapes"), "model.backbone": save_backbone(tmp_path)}
    values |= {"train.epochs": 2, "train.batch_size": 16, "model.feature_dropout": 0}
    values |= {"train.precision": "fp32", "train.gpus_per_worker": 0, "pictures": "false"}
    return [f"{key}={value}" for key, value in values.items()] + ["train.cpus_per_worker=1"]


def create_sweep_plan(*overrides):
    return make_plan(load_config("photos", overrides, sweep=True), partial(load_new_datasets, ()))


def get_losses(trial):
    return [epoch.metrics[key] for epoch in trial.epochs for key in ("train/loss", "val/loss")]


def get_feature_mtimes(home):
    return {file: file.stat().st_mtime_ns for file in home.glob("cache/features/*/*/*")}


@pytest.mark.slow
def test_cached_features_give_the_same_losses_as_the_backbone(
    store, home, photo_overrides, tmp_path
):
    overrides = [*photo_overrides, "data.augment=none", "optim.average=0.5"]
    pipeline.train("photos", [*overrides, "train.cached_views=0"])
    expected = get_losses(load_latest_journal().trials[0])
    assert not get_feature_mtimes(home)
    result = pipeline.train("photos", overrides)
    assert get_losses(load_latest_journal().trials[0]) == pytest.approx(expected, abs=1e-4)

    # Features are recomputed for a corrupt cache file, and for new weights in the same directory.
    file, *other_files = get_feature_mtimes(home)
    file.write_bytes(bytes(file.stat().st_size))
    # That image is recomputed in a batch of one, which rounds differently.
    expected_loss = pytest.approx(result.metrics["val/loss"], rel=1e-5)
    assert pipeline.train("photos", overrides).metrics["val/loss"] == expected_loss
    save_backbone(tmp_path, seed=1)
    assert pipeline.train("photos", overrides).metrics["val/loss"] != expected_loss
    assert len(get_feature_mtimes(home)) == 2 * (len(other_files) + 1)


@pytest.mark.slow
def test_scoring_on_a_cluster_keeps_the_order_and_uses_the_workers_device(
    store, home, photo_overrides, monkeypatch
):
    """`test_cluster.py` tests the real `map_batches`."""
    device_names = []

    def map_in_reverse(device_name, load_model, read_batch, batch_count):
        device_names.append(device_name)
        model = pickle.loads(cloudpickle.dumps(load_model))("cpu", pytest.fail)
        yield from ((index, model(read_batch(index))) for index in reversed(range(batch_count)))

    monkeypatch.setattr("capsnet.serving.predictor.MAX_BATCH_IMAGES", 2)
    monkeypatch.setattr("pipeline.training.features.MAX_BATCH_PIXELS", {"cpu": 2 * 32**2})
    run_id = pipeline.train("photos", [*photo_overrides, "train.epochs=1"]).run_id
    expected = pipeline.evaluate(run_id)
    shutil.rmtree(home / "cache/features")
    monkeypatch.setattr(batch_inference, "map_batches", map_in_reverse)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert pipeline.evaluate(run_id, device="cuda") == expected
    assert pipeline.evaluate(run_id) == expected  # with cached features, on the run's device
    assert device_names == ["cuda", "cuda", "cpu"]
    with pytest.raises(pipeline.InputError, match="assigns the GPUs"):
        pipeline.evaluate(run_id, device="cuda:0")


@pytest.mark.slow
def test_sweep_shares_features_and_weights_and_models_are_self_contained(
    store, home, photo_overrides, tmp_path
):
    photo_overrides += ["train.cached_views=2", "sweep.space.optim.lr={choice: [0.003, 0.01]}"]
    with start_capsnet("sweep", "photos", *photo_overrides, "--folds", 2, "train.workers=2") as run:
        run.wait_for_exit()
    sweep_journal = load_latest_journal()
    cached_mtimes = get_feature_mtimes(home)
    assert len({file.parent for file in cached_mtimes}) == 2 and len(sweep_journal.trials) == 4
    (backbone_path,) = home.glob("checkpoints/*/backbone-*")
    checkpoint_path = next(home.glob("checkpoints/*/trial-*/*.ckpt"))
    assert not any("backbone" in key for key in torch.load(checkpoint_path)["state_dict"])
    with pytest.raises(pipeline.InputError, match="run id"):
        model_loading.open_model(checkpoint_path)

    first_trial = sweep_journal.trials[0]
    trial_overrides = [f"{key}={value}" for key, value in first_trial.params.items()]
    pipeline.train("photos", [*photo_overrides[:-1], *trial_overrides])
    assert get_losses(load_latest_journal().trials[0]) == pytest.approx(
        get_losses(first_trial), abs=1e-3
    )
    assert get_feature_mtimes(home) == cached_mtimes

    shutil.rmtree(tmp_path / "resnet")
    backbone_path.unlink()  # MLflow has a copy
    uri = pipeline.register(sweep_journal.header.id, name="shapes").model_uri
    model = model_loading.open_model(uri)
    assert model.preprocessing.resize == "stretch" and model.image_shape == (1, 32, 32)
    evaluated_images = pipeline.evaluate(uri).images
    contents = [Path(image.path).read_bytes() for image in evaluated_images]
    expected_scores = [image.scores for image in evaluated_images]
    np.testing.assert_allclose(expected_scores, model.predict(contents)["scores"], atol=1e-5)
    export_onnx(model, tmp_path / "model.onnx")
    for stage_count in 0, 1:
        overrides = [item for item in photo_overrides[:-1] if not item.startswith("model.backbone")]
        overrides += [f"train.init_from={uri}", f"model.trained_stages={stage_count}"]
        overrides += [f"data.path={write_shapes(f'new-{stage_count}', seed=1)}"]
        tuned_backbone = model_loading.open_model(
            pipeline.train("photos", overrides).run_id
        ).net.backbone
        parameter_pairs = zip(
            tuned_backbone.parameters(), model.net.backbone.parameters(), strict=True
        )
        assert all(torch.equal(*pair) for pair in parameter_pairs) == (stage_count == 0)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_trained_stage_uses_backbone_lr_and_resumes_exactly(store, photo_overrides, optimizer):
    from pipeline.sweeps.coordinator import Coordinator

    photo_overrides += [f"optim.name={optimizer}", "optim.backbone_lr=1e-5", "optim.average=0.5"]
    photo_overrides += ["model.trained_stages=1", "sweep.metric=val/loss"]
    expected = model_loading.open_model(pipeline.train("photos", photo_overrides).run_id).net
    run_files = load_latest_journal().get_trial_files(0).parent
    name = next(name for name in run_files.list_names() if name.startswith("backbone-"))
    before = torch.load(run_files.get_path(name))["state"]
    after = expected.backbone.model.state_dict()
    max_changes = {key: (after[key] - before[key]).abs().max().item() for key in before}
    assert 0 < max(max_changes.values()) < 1e-4
    changed_keys = [key for key, change in max_changes.items() if change]
    assert all(key.startswith("layer4") and "running" not in key for key in changed_keys)

    commit = Coordinator._commit_epoch

    def commit_and_fail(*arguments):
        commit(*arguments)
        raise OSError("power failure")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(pipeline.PipelineError):
        patch.setattr(Coordinator, "_commit_epoch", commit_and_fail)
        pipeline.train("photos", photo_overrides)
    shutil.rmtree("resnet")
    resumed = model_loading.open_model(pipeline.train(resume=True).run_id).net
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_offline_backbone_error_names_the_download_command(photo_overrides, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    overrides = [*photo_overrides, "model.backbone=resnet18"]
    with start_capsnet("train", "photos", *overrides, env=offline) as run:
        error = run.wait_for_exit(2).err
    assert "hf download timm/resnet18.a1_in1k" in error and "model.backbone=DIR" in error
    assert load_latest_journal() is None


def test_cached_views_reject_a_continuous_augmentation_space():
    overrides = [
        "data.path=x",
        "train.cached_views=2",
        "sweep.space.data.augment.crop={uniform: [.5,1]}",
    ]
    with pytest.raises(pipeline.InputError, match="cached_views=0"):
        load_config("photos", overrides, sweep=True)


@pytest.mark.parametrize("band_count", [1, 3, 5])
@pytest.mark.parametrize("resize, side", [("pad", 8), ("crop", 16)])
def test_pad_and_crop_preserve_aspect_ratio(band_count, resize, side):
    image = np.zeros((64, 128, band_count), np.uint8)
    image[16:48, 48:80] = 255
    is_bright = to_pixels(image, Preprocessing((band_count, 32, 32), resize=resize))[-1] > 127
    assert is_bright.any(0).sum() == is_bright.any(1).sum() == side


def test_large_photos_suggest_the_photos_recipe_and_pad_equally_in_serving(photo_overrides):
    from capsnet.serving.images import decode_to_pixels

    rng = np.random.RandomState(0)
    for index in range(20):
        image = rng.randint(256, size=(100 + 9 * index, 150, 3), dtype=np.uint8)
        save_image(image, f"big/{index % 2}/{index}.jpg")
    assert "train photos" in "".join(pipeline.describe_data("folder", ["data.path=big"]).notes)
    overrides = ["data.path=big", "data.resize=pad", "data.image_size=40"]
    snapshot = load_dataset(load_config("folder", overrides).data).snapshot
    for file, pixels in zip(snapshot.ids, snapshot.images, strict=True):
        assert np.array_equal(
            decode_to_pixels(Path(file).read_bytes(), snapshot.preprocessing, file), pixels
        )
    assert np.ptp(snapshot.images[0, :, :5], axis=(1, 2)).max() == 0


@pytest.mark.parametrize("augmentation", ["crop=0.3", "colour=0.5"])
def test_crop_and_jitter_depend_on_epoch_but_not_world_size(augmentation):
    data = load_config("digits", ["data.augment.shift=0", f"data.augment.{augmentation}"]).data
    device_data = DeviceData(load_dataset(data), torch.device("cpu"))
    rows = np.zeros(4, int)

    def get_images(rank, world_size, epoch=0):
        batches = Batches(device_data, rows, 4, rank, world_size, 0, data.augment, lambda: epoch)
        return next(iter(batches)).images

    global_batch = get_images(0, 1)
    assert torch.equal(global_batch, torch.cat([get_images(0, 2), get_images(1, 2)]))
    assert len(torch.cat([global_batch, get_images(0, 1, epoch=1)]).unique(dim=0)) > 6


def test_local_workers_memory_map_large_snapshots(monkeypatch, home):
    monkeypatch.setattr(shared_dataset, "MAX_COPIED_BYTES", 0)
    for name in "put", "get":
        monkeypatch.setattr(shared_dataset.ray, name, lambda value: value)
    data = load_config("digits").data
    dataset = load_dataset(data)
    shared = shared_dataset.share_datasets({data: dataset}, None, Interruption())[data]
    assert isinstance(shared.images, SharedArray) and not shared.snapshot.images.size
    assert np.array_equal(shared.load_dataset().snapshot.images, dataset.snapshot.images)
    shutil.rmtree(home / "cache")
    assert np.array_equal(shared.load_dataset().snapshot.images, dataset.snapshot.images)


def test_arrays_beyond_the_object_store_are_stored_once_and_repaired(monkeypatch, tmp_path):
    def share_dataset(store_bytes):
        monkeypatch.setattr(shared_dataset, "_get_smallest_store_bytes", lambda: store_bytes)
        return shared_dataset.share_datasets({data: dataset}, files, Interruption())[data]

    monkeypatch.setenv("RAY_ADDRESS", "auto")
    for name in "put", "get":
        monkeypatch.setattr(shared_dataset.ray, name, lambda value: value)
    data = load_config("digits").data
    dataset = load_dataset(data)
    images = dataset.snapshot.images
    files = TrialFiles(str(tmp_path), "sweep")
    assert isinstance(share_dataset(images.nbytes).images, stored_arrays.StoredArray)
    (path,) = tmp_path.glob("sweep/arrays/*")
    inode = path.stat().st_ino
    share_dataset(images.nbytes)
    assert path.stat().st_ino == inode

    path.write_bytes(b"truncated")
    path.with_suffix(".partial").touch()
    assert np.array_equal(share_dataset(images.nbytes).load_dataset().snapshot.images, images)
    assert list(path.parent.iterdir()) == [path]
    assert share_dataset(2 * images.nbytes).images is images and not path.exists()


@pytest.mark.parametrize("kind", ["resnet", "vit", "swin"])
def test_poolings_share_one_forward_pass_and_equal_the_served_features(
    kind, photo_overrides, tmp_path, monkeypatch
):
    overrides = [*photo_overrides, f"model.backbone={save_backbone(tmp_path, kind)}"]
    overrides += [
        "sweep.space={model.pool: {choice: [1, 2]}, model.feature_depths: {choice: [1, 2]}}"
    ]
    plan = create_sweep_plan(*overrides)
    plan = plan.with_weights(partial(pretrained.fetch_weights, parent_checkpoint=None))
    image_counts, compute_features = [], Backbone.compute_features

    def count_and_compute(backbone, images, poolings):
        image_counts.append(len(images))
        return compute_features(backbone, images, poolings)

    monkeypatch.setattr(Backbone, "compute_features", count_and_compute)
    (dataset,) = pretrained.prepare_features(
        plan.datasets, plan.boundary_configs, plan.weights
    ).values()
    assert sum(image_counts) == len(dataset.train) + len(dataset.val)
    (weights,) = plan.weights.values()
    images = get_first_batch(dataset, dataset.val, 2).images
    for config in plan.boundary_configs:
        pooling = config.model["pool"], config.model["feature_depths"]
        backbone = Backbone(weights["architecture"], dataset.image_shape, *pooling)
        backbone.model.load_state_dict(weights["state"])
        (features,) = dataset.pretrained[get_feature_key(config)].features
        np.testing.assert_allclose(features[dataset.val[:2]], backbone(images), atol=1e-4)


@pytest.mark.parametrize(
    ("override", "search", "expected_keys"),
    [
        ("seed=1", "grid", "kind feature_depths pool weight_decay"),
        ("sweep.trials=4", "optuna", "kind feature_depths pool weight_decay"),
        ("model.kind=linear", "grid", "feature_depths pool weight_decay"),
        ("model.routing=em", "grid", "feature_depths weight_decay"),
        ("sweep.metric=val/loss", "grid", "feature_depths pool weight_decay"),
        ("sweep.metric=val/f1", "grid", "kind feature_depths pool weight_decay class_weights"),
        ("model.trained_stages=1", "optuna", "lr routing_iterations"),
        ("train.init_from=parent.ckpt", "optuna", "lr routing_iterations"),
        ("sweep.scheduler=pbt", "optuna", "lr routing_iterations"),
        ("sweep.space.optim.lr={uniform: [0.1, 0.2]}", "optuna", "lr"),
    ],
)
def test_default_search_follows_the_users_settings(override, search, expected_keys):
    sweep = load_config("photos", ["data.path=x", override], sweep=True).sweep
    assert sweep.search == search
    assert [key.partition(".")[2] for key in sweep.space] == expected_keys.split()


@pytest.mark.parametrize(
    ("class_sizes", "overrides", "expected"),
    [
        ((40, 12), [], (5, "none", "val/accuracy")),
        ((40, 12), ["sweep.min_validation=2"], (1, "none", "val/accuracy")),
        ((40, 12), ["sweep.folds=2"], (2, "none", "val/accuracy")),
        ((80, 4), [], (1, "balanced", "val/balanced_accuracy")),
    ],
)
def test_folds_and_class_weights_follow_the_data(photo_overrides, class_sizes, overrides, expected):
    labels = np.repeat([0, 1], class_sizes)
    images = np.random.RandomState(0).randint(256, size=(len(labels), 32, 32), dtype=np.uint8)
    np.savez("scans.npz", images=images, labels=labels)
    config = create_sweep_plan(*photo_overrides, "data.path=scans.npz", *overrides).config
    assert (config.sweep.folds, config.train.class_weights, config.sweep.ranking_metric) == expected
    assert not needs_fold_count(amend_config(config, []))  # so a resume keeps the folds


def test_refit_and_reproduce_settings_keep_the_recipes_resize_mode():
    settings = build_trial_overrides(load_config("photos", ["data.path=x"]), {})
    config = resolve_config(load_config("defaults", base=settings), backbone_size=(32, 32))
    assert config.data.resize == "stretch"
