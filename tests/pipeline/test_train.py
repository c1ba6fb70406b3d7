"""Single training runs end to end: MLflow logging, reproducibility, resuming and failures."""

import os
import shlex
import signal

import pytest
import torch
from harness import (
    ROOT,
    TINY_OVERRIDES,
    Process,
    connect_to_mlflow,
    count_completed_epochs,
    get_image_steps,
    get_metric_steps,
    list_trial_runs,
    load_latest_journal,
    start_capsnet,
    start_mlflow,
    start_python,
    write_idx,
)

import pipeline
from capsnet import CapsNetModule, margin_loss
from pipeline.data.batches import get_first_batch
from pipeline.evaluation.model_data import load_own_dataset
from pipeline.sweeps.formatting import format_reproduce_command

pytestmark = pytest.mark.slow

SHORT_OVERRIDES = [*TINY_OVERRIDES, "data.limit=101", "train.epochs=3"]
DEEP_OVERRIDES = ["model.stem=deep", "optim.name=muon", "optim.muon_routing=true"]
DEEP_OVERRIDES += ["optim.average=0.9", "data.augment.erase=0.5"]


def load_weights(run_id, checkpoint_name):
    directory = load_latest_journal().get_trial_files(0).get_path()
    assert run_id in directory
    return torch.load(f"{directory}/{checkpoint_name}.ckpt", weights_only=True)["state_dict"]


def test_run_logs_params_metrics_and_artifacts_and_is_reproducible(store, home):
    result = pipeline.train("digits", [*TINY_OVERRIDES, "train.epochs=5", "optim.lr=0.01"])
    run = store.get_run(result.run_id)
    assert run.info.status == result.status == "FINISHED" and result.metrics["val/accuracy"] > 0.6
    assert run.data.params["optim.lr"] == "0.01" and run.data.params["model.class_dim"] == "16"
    assert run.data.tags["version.torch"] and run.data.tags["capsnet.precision"] == "fp32"
    assert len(run.data.tags["data.fingerprint.val"]) == 16
    losses = [
        f"{split}/{prefix}loss"
        for split in ("train", "val")
        for prefix in ("", "margin_", "reconstruction_")
    ]
    other_keys = ["train/learning_rate", "train/images_per_second", "val/coupling_entropy"]
    for key in *losses, *other_keys, "val/accuracy", "system/rank_0_memory_usage_megabytes":
        assert get_metric_steps(store, result.run_id, key) == [0, 1, 2, 3, 4], key
    metrics = run.data.metrics
    assert metrics["val/loss"] == pytest.approx(
        metrics["val/margin_loss"] + metrics["val/reconstruction_loss"]
    )
    assert "test/accuracy" not in metrics
    assert get_image_steps(store, result.run_id) == [0, 1, 2, 3, 4]
    best_epoch_number = result.metrics["epoch"]
    assert set(load_latest_journal().get_trial_files(0).list_names()) == {
        f"epoch-{number:04d}.ckpt" for number in (best_epoch_number, 5)
    }
    file = store.download_artifacts(result.run_id, "checkpoints/best.ckpt", ".")
    assert CapsNetModule.load_from_checkpoint(file, weights_only=True).class_names[9] == "9"

    # The logged config and the printed command each reproduce the run.
    config = store.download_artifacts(result.run_id, "config.yaml", ".")
    _, _, recipe, *overrides = shlex.split(
        format_reproduce_command(load_latest_journal().header, load_latest_journal().trials[0])
    )
    for rerun in pipeline.train(config), pipeline.train(recipe, overrides):
        assert rerun.metrics["val/loss"] == result.metrics["val/loss"]


@pytest.mark.parametrize("overrides", [[], DEEP_OVERRIDES], ids=["paper", "deep"])
def test_two_workers_match_single_worker_losses(store, overrides):
    """With 101 images and a batch size of 50, one rank's shard of the last batch is empty."""
    pipeline.train("digits", SHORT_OVERRIDES + overrides)
    (single_rank_trial,) = load_latest_journal().trials
    with start_capsnet("train", *SHORT_OVERRIDES, *overrides, "train.workers=2", "--json") as run:
        assert set(run.wait_for_exit().json) == {"run_id", "status", "metrics", "model_uri"}
    (two_rank_trial,) = load_latest_journal().trials
    assert two_rank_trial.hardware["ranks"].count(",") == 1 and len(two_rank_trial.epochs) == 3
    for expected, actual in zip(single_rank_trial.epochs, two_rank_trial.epochs, strict=True):
        for key in "train/loss", "val/loss", "val/reconstruction_loss", "val/auc", "val/f1":
            assert actual.metrics[key] == pytest.approx(expected.metrics[key], abs=1e-4)
        # 287 validation images do not divide between two ranks; none may be counted twice.
        correct_count = actual.metrics["val/accuracy"] * 287
        assert correct_count == pytest.approx(round(correct_count))


def test_resume_after_sigterm_and_sigkill_is_bit_exact(store):
    settings = [*TINY_OVERRIDES, *DEEP_OVERRIDES, "data.limit=400", "train.epochs=12"]
    expected = load_weights(pipeline.train("digits", settings).run_id, "epoch-0012")
    uninterrupted_id = load_latest_journal().header.id
    with start_capsnet("train", *settings) as run:
        run.wait_until(
            lambda: load_latest_journal().header.id != uninterrupted_id and count_completed_epochs()
        )
        run.popen.send_signal(signal.SIGTERM)
        run_id = load_latest_journal().header.id
        assert f"capsnet train --resume {run_id}" in run.wait_for_exit(130).err
    assert store.get_run(run_id).info.status == "KILLED" and count_completed_epochs() < 12
    epoch_count = count_completed_epochs()
    with start_capsnet("train", "--resume") as run:
        run.wait_until(lambda: count_completed_epochs() > epoch_count)
    assert pipeline.results().trials[0].status == "KILLED" and count_completed_epochs() < 12
    with pytest.raises(pipeline.InputError, match=r"cannot change optim\.lr"):
        pipeline.train(run_id, ["optim.lr=1"], resume=True)

    assert pipeline.train("digits", settings, resume=True).run_id == run_id
    torch.testing.assert_close(load_weights(run_id, "epoch-0012"), expected, rtol=0, atol=0)
    assert get_metric_steps(store, run_id) == get_image_steps(store, run_id) == list(range(12))
    assert store.get_run(run_id).info.status == "FINISHED"


def test_checkpoint_stores_the_validated_averaged_weights(store):
    settings = [*SHORT_OVERRIDES, *DEEP_OVERRIDES, "optim.lr=0.02", "optim.schedule=exponential"]
    averaged, unaveraged = (
        pipeline.train("digits", [*settings, f"optim.average={decay}"]) for decay in (0.9, 0)
    )
    assert averaged.metrics["epoch"] == unaveraged.metrics["epoch"]
    assert averaged.metrics["train/loss"] == unaveraged.metrics["train/loss"]
    assert averaged.metrics["val/loss"] != pytest.approx(unaveraged.metrics["val/loss"], rel=1e-3)
    model = pipeline.load(averaged.run_id)
    dataset = load_own_dataset(model)
    val_batch = get_first_batch(dataset, dataset.val, 1000)
    lengths = torch.tensor(model.predict(val_batch.images)["scores"])
    expected = averaged.metrics["val/margin_loss"]
    assert margin_loss(lengths, val_batch.labels).item() == pytest.approx(expected, rel=1e-5)


def test_resume_recovers_from_a_kill_during_a_checkpoint_write(store, home):
    with start_capsnet(
        "train", *SHORT_OVERRIDES, "model.decoder_hidden=[8000]", "train.epochs=8"
    ) as run:
        run.wait_until(
            lambda: count_completed_epochs() and any(home.glob("checkpoints/*/*/epoch*.partial"))
        )
    run_id = pipeline.train(resume=True).run_id
    assert get_metric_steps(store, run_id) == list(range(8))
    assert not any(home.glob("checkpoints/*/*/*.partial"))


@pytest.mark.parametrize(
    ("uri", "message"),
    [("htp://host", "unsupported URI"), ("mssql+pymssql://127.0.0.1:9/db", "needs pymssql")],
)
def test_unusable_tracking_uri_is_rejected(monkeypatch, uri, message):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(pipeline.PipelineError, match=message):
        pipeline.train("digits", SHORT_OVERRIDES)


def test_diverged_run_fails_and_reports_the_cause(store):
    with pytest.raises(pipeline.PipelineError, match="not finite in epoch 1"):
        pipeline.train("digits", [*SHORT_OVERRIDES, "optim.lr=1e30"])
    assert store.get_run(load_latest_journal().header.id).info.status == "FAILED"


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
def test_full_disk_preserves_the_previous_checkpoint_for_a_resume(store, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"""
        mount -t tmpfs -o size=8m none {disk}
        capsnet train {shlex.join(TINY_OVERRIDES)} train.epochs=12 storage={disk} train.retries=1 &
        until ls {disk}/*/*/epoch-0002.ckpt 2>/dev/null; do sleep 0.01; done
        while kill -0 $!; do cat /dev/zero >> {disk}/filler; sleep 0.01; done 2>/dev/null
        wait $!; echo exit $?
        rm {disk}/filler
        capsnet train --resume
    """
    with Process("unshare", "--mount", "bash", "-c", script) as run:
        assert "exit 1" in run.wait_for_exit().out and "No space left on device" in run.err
    assert "Traceback" not in run.err and run.err.count("epoch 1 ") == 1
    assert get_metric_steps(store, load_latest_journal().header.id) == list(range(12))
    assert "capsnet.error" not in store.get_run(load_latest_journal().header.id).data.tags
    assert "traceback.txt" not in [
        file.path for file in store.list_artifacts(load_latest_journal().header.id)
    ]


def test_concurrent_commands_initialize_a_new_store_once(tmp_path):
    """Two processes train; the other two only create a top-level run, as training does first."""
    relative_home = {"CAPSNET_HOME": "home"}
    create_run_script = (
        "from pipeline.tracking import store; from pipeline.config.schema import Config;"
        "store.open_top_run(store.create_client(), 'train', 'x', Config())"
    )
    runs = [start_capsnet("train", *SHORT_OVERRIDES, env=relative_home) for _ in range(2)]
    runs += [start_python(create_run_script, env=relative_home) for _ in range(2)]
    for run in runs:
        run.wait_for_exit()
    (experiment,) = (
        experiment
        for experiment in connect_to_mlflow().search_experiments()
        if experiment.name != "Default"
    )
    statuses = [
        run.info.status for run in connect_to_mlflow().search_runs([experiment.experiment_id])
    ]
    assert sorted(statuses) == ["FINISHED", "FINISHED", "RUNNING", "RUNNING"]
    assert os.listdir(tmp_path) == ["home"]  # noqa: PTH208


def test_multimnist_reports_pair_and_label_accuracy(store, tmp_path):
    write_idx(tmp_path / "downloads/MNIST/raw")
    result = pipeline.train("multimnist", [*TINY_OVERRIDES, "train.epochs=2", "pictures=true"])
    assert result.metrics["val/label_accuracy"] > result.metrics["val/accuracy"]
    assert len(store.list_artifacts(result.run_id, "pictures")) == 10
    output = pipeline.load(result.run_id).predict(torch.rand(3, 1, 36, 36), reconstructions=True)
    assert list(map(len, output["label"])) == [2, 2, 2]
    assert output["reconstructions"].shape == (3, 1, 36, 36)
    assert pipeline.evaluate(result.run_id).metrics["test/images"] == 100


def test_mlproject_entry_points_sweep_register_and_train(store, home):
    def run_entry_point(entry_point, *params):
        options = [argument for param in params for argument in ("-P", param)]
        command = ["run", ROOT, "-e", entry_point, "--env-manager", "local", *options]
        with start_mlflow(*command, env={"MLFLOW_TRACKING_URI": store.tracking_uri}) as run:
            return run.wait_for_exit().out

    overrides = "overrides=" + " ".join(
        [*SHORT_OVERRIDES, "model.decoder_hidden=[8, 12]", "sweep.trials=1"]
    )
    run_entry_point("sweep", overrides, "optim.lr=1e-3")
    parent_id = load_latest_journal().header.id
    runs = store.search_runs(
        [experiment.experiment_id for experiment in store.search_experiments()]
    )
    (child,) = list_trial_runs(store, parent_id)
    assert {run.info.run_id for run in runs} == {parent_id, child.info.run_id}
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert child.data.params["model.decoder_hidden"] == "[8,12]"
    assert child.data.params["optim.lr"] == "0.001"
    assert "Registered mine version 1" in run_entry_point("register", "name=mine")
    assert "Best epoch" in run_entry_point("train", overrides)
