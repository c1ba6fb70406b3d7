"""A store with one real sweep, which is copied, corrupted, extended, compared and deleted."""

import shutil
import signal
from unittest.mock import Mock

import pytest
from harness import (
    TINY_OVERRIDES,
    connect_to_mlflow,
    count_completed_epochs,
    get_metric_steps,
    list_trial_runs,
    load_latest_journal,
    set_environment_variables,
    start_capsnet,
    start_mlflow,
)
from mlflow import MlflowClient

import pipeline
from pipeline import InputError
from pipeline.journal.store import UnsupportedFormatError
from pipeline.tracking import lookup
from pipeline.tracking.relocation import relocate_artifacts

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("store")]
SHORT_RUN = [*TINY_OVERRIDES, "data.limit=100", "train.epochs=2"]


@pytest.fixture(scope="module")
def original_home(tmp_path_factory, empty_store):
    directory = tmp_path_factory.mktemp("original")
    shutil.copy(empty_store, directory)
    (directory / "mine.yaml").write_text("extends: digits\nsweep: {trials: 3, scheduler: none}")
    with set_environment_variables(CAPSNET_HOME=directory):
        pipeline.sweep(directory / "mine.yaml", SHORT_RUN)
    return directory


def read_all_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.fixture
def sweep(original_home, home):
    """The sweep's results in a copy of the store. The original must stay unchanged."""
    before = read_all_files(original_home)
    shutil.copytree(original_home, home)
    yield pipeline.results()
    assert read_all_files(original_home) == before


def test_copied_store_resumes_without_modifying_original(store, home, tmp_path, monkeypatch):
    with start_capsnet("train", *TINY_OVERRIDES, "data.limit=400", "train.epochs=12") as run:
        run.wait_until(count_completed_epochs)
        run.popen.send_signal(signal.SIGTERM)
        run.wait_for_exit(130)
    before = read_all_files(home)
    monkeypatch.setenv("CAPSNET_HOME", str(shutil.copytree(home, tmp_path / "a copy")))
    uri = pipeline.train(resume=True).model_uri
    assert read_all_files(home) == before and count_completed_epochs() == 12
    monkeypatch.setenv("CAPSNET_HOME", str(shutil.move(tmp_path / "a copy", tmp_path / "moved")))
    assert pipeline.load(uri).classes and pipeline.register(name="m").version == 1
    assert not (tmp_path / "a copy").exists()


def test_new_client_clears_mlflow_artifact_cache(store, home, tmp_path, monkeypatch):
    """Fails if MLflow changes the private cache that `clear_artifact_cache` depends on."""
    experiment_id = store.create_experiment("cache", (home / "artifacts").as_uri())
    run_id = store.create_run(experiment_id).info.run_id
    store.log_text(run_id, "", "original.txt")
    copy = shutil.copytree(home, tmp_path / "copy")
    relocate_artifacts(copy / "mlflow.db")
    monkeypatch.setenv("CAPSNET_HOME", str(copy))

    MlflowClient(f"sqlite:///{copy}/mlflow.db").log_text(run_id, "", "stale.txt")
    assert list(home.rglob("stale.txt")), "MLflow's cache is fixed: delete artifact_cache.py"

    connect_to_mlflow().log_text(run_id, "", "cleared.txt")
    assert list(copy.rglob("cleared.txt")) and not list(home.rglob("cleared.txt"))


def test_winner_is_marked_and_logged_and_checkpoints_are_hard_linked(sweep, original_home):
    runs = sorted(
        list_trial_runs(connect_to_mlflow(), sweep.sweep_id),
        key=lambda run: run.data.metrics["rank"],
    )
    assert [run.info.run_id for run in runs] == [trial.run_id for trial in sweep.trials]
    assert [run.info.run_name[0] for run in runs] == ["★", "2", "3"]
    outputs = [connect_to_mlflow().get_run(run.info.run_id).outputs.model_outputs for run in runs]
    assert list(map(len, outputs)) == [1, 0, 0]
    assert runs[0].data.metrics["cost/parameters"] == 119_104
    assert runs[0].data.metrics["cost/flops"] > 1e5
    checkpoints = original_home.glob("artifacts/*/artifacts/*/best.ckpt")
    assert [file.stat().st_nlink for file in checkpoints] == [2] * 3
    end_time = connect_to_mlflow().get_run(sweep.sweep_id).info.end_time
    pipeline.sweep(resume=True)
    assert connect_to_mlflow().get_run(sweep.sweep_id).info.end_time == end_time


def test_corrupt_journal_is_restored_and_other_sweeps_are_unaffected(sweep, home):
    directory = load_latest_journal().directory
    other_run = pipeline.train("digits", SHORT_RUN)
    (directory / "sweep.json").write_text('{"format": 2, "i')
    (directory / "trial-0001.json").unlink()
    assert pipeline.results().sweep_id == other_run.run_id and pipeline.register(name="m").promoted
    process = start_capsnet("results", sweep.sweep_id).wait_for_exit()
    assert "killed" not in process.out + process.err
    with pytest.raises(InputError, match="6 characters"):
        pipeline.results(sweep.sweep_id[:5])
    assert pipeline.results(sweep.sweep_id) == sweep == pipeline.sweep(sweep.sweep_id, resume=True)
    assert (
        len(list_trial_runs(connect_to_mlflow(), sweep.sweep_id)) == 3
        and len(list(directory.iterdir())) == 4
    )


@pytest.mark.parametrize(
    ("header", "error_type", "download_count"),
    [('{"format": 99}', UnsupportedFormatError, 0), ('{"format": 3, "i', InputError, 1)],
)
def test_only_corrupt_header_falls_back_to_mlflow_copy(
    tmp_path, monkeypatch, header, error_type, download_count
):
    directory = tmp_path / "format is"  # the path appears in the error message
    directory.mkdir()
    (directory / "sweep.json").write_text(header)
    download_snapshot = Mock(return_value=None)
    monkeypatch.setattr(lookup, "_download_journal", download_snapshot)
    with pytest.raises(error_type):
        lookup.open_journal(directory, repair=True)
    assert download_snapshot.call_count == download_count


def test_unrecoverable_trial_is_retrained_with_same_number(sweep, home):
    before = load_latest_journal()
    (before.directory / "trial-0001.json").unlink()
    next(home.glob(f"artifacts/{sweep.sweep_id}/*/journal.json")).unlink()
    assert pipeline.results() == sweep  # from the replica
    (home / f"checkpoints/{sweep.sweep_id}/journal/trial-0001.json").unlink()
    with pytest.raises(InputError, match=r"trial 1 is missing.*--resume"):
        pipeline.register(name="m")
    pipeline.sweep(resume=True)
    after = load_latest_journal().trials
    assert [trial.epochs for trial in after[::2]] == [trial.epochs for trial in before.trials[::2]]
    assert [epoch.metrics["val/loss"] for epoch in after[1].epochs] == [
        epoch.metrics["val/loss"] for epoch in before.trials[1].epochs
    ]
    assert len(list_trial_runs(connect_to_mlflow(), sweep.sweep_id)) == 3


def test_missing_checkpoint_omits_only_its_own_test_scores(sweep, home):
    worst_trial = next(
        trial
        for trial in load_latest_journal().trials
        if trial.sent.run_id == sweep.trials[-1].run_id
    )
    shutil.rmtree(home / f"checkpoints/{sweep.sweep_id}/trial-{worst_trial.number:04d}")
    shutil.rmtree(home / f"artifacts/{worst_trial.sent.run_id}")
    assert ["test/accuracy" in point.metrics for point in pipeline.evaluate_all()] == [
        True,
        True,
        False,
    ]


def test_resume_extends_sweep_after_garbage_collection_of_run(sweep):
    store = connect_to_mlflow()
    first = load_latest_journal().trials[0]
    store.delete_run(first.sent.run_id)
    start_mlflow(
        "gc",
        "--backend-store-uri",
        store.tracking_uri,
        env={"MLFLOW_TRACKING_URI": store.tracking_uri},
    ).wait_for_exit()
    load_latest_journal().update_trial(0, sent=first.sent.model_copy(update={"epochs": 0}))
    for override, message in (
        ("sweep.trials=2", "more have started"),
        ("train.epochs=3", "cannot change"),
    ):
        with pytest.raises(InputError, match=message):
            pipeline.sweep(resume=True, overrides=[override])
    with start_capsnet("sweep", "--resume", "sweep.trials=4", "sweep.keep=1") as run:
        assert "MLflow is unavailable" not in run.wait_for_exit().err
    runs = list_trial_runs(store, sweep.sweep_id)
    assert [run.data.tags["capsnet.trial"] for run in runs] == ["1", "2", "3"]
    assert get_metric_steps(store, runs[2].info.run_id) == [0, 1]
    assert (
        sum(
            bool(load_latest_journal().get_trial_files(number).list_names()) for number in (1, 2, 3)
        )
        == 1
    )


def test_corrupt_checkpoint_and_logged_model_are_restored(sweep, home):
    registration = pipeline.register(name="m")
    checkpoint = next(home.glob(f"artifacts/{sweep.best_run_id}/**/best.ckpt"))
    intact_content = checkpoint.read_bytes()
    checkpoint.write_bytes(intact_content[:1000] + bytes(5000) + intact_content[6000:])
    shutil.rmtree(next(home.glob("artifacts/models/*")))
    assert (
        pipeline.evaluate(registration.model_uri).metrics["test/accuracy"]
        == registration.metrics["test/accuracy"]
    )
    assert checkpoint.read_bytes() == intact_content
    shutil.rmtree(home / "checkpoints")
    checkpoint.unlink()
    assert pipeline.register(name="m").version == 1 and checkpoint.exists()

    store = connect_to_mlflow()
    store.delete_logged_model(store.get_run(sweep.best_run_id).outputs.model_outputs[0].model_id)
    assert pipeline.load(pipeline.register(name="again").model_uri).classes


def test_runs_are_logged_again_to_emptied_store(sweep, home, empty_store):
    shutil.rmtree(home / "artifacts")
    (home / "mlflow.db").unlink()
    assert pipeline.register(name="m").promoted
    results = pipeline.results()
    assert results.sweep_id != sweep.sweep_id and pipeline.results(sweep.sweep_id) == results
    runs = list_trial_runs(connect_to_mlflow(), results.sweep_id)
    assert [get_metric_steps(connect_to_mlflow(), run.info.run_id) for run in runs] == [[0, 1]] * 3


def test_concurrent_registrations_create_one_version(sweep):
    runs = [
        start_capsnet("register", sweep.trials[1].run_id, "--name", "m", "--json") for _ in range(2)
    ]
    assert [run.wait_for_exit().json["version"] for run in runs] == [1, 1]


def test_list_compare_refit_and_delete(sweep, home):
    cnn_id = pipeline.train("digits", [*SHORT_RUN, "model.kind=cnn"]).run_id
    other_split_id = pipeline.train("digits", [*SHORT_RUN, "data.split_seed=1"]).run_id
    entries = start_capsnet("list", "--json").wait_for_exit().json
    entry = entries[2]
    assert (entry["id"], entry["name"], entry["status"]) == (sweep.sweep_id, "mine", "FINISHED")
    first, second = start_capsnet("compare", "mine", cnn_id, "--json").wait_for_exit().json
    assert first["mean"] == sweep.trials[0].metrics["val/accuracy"] and second["cost"]["flops"] > 0
    assert (
        "different images" in start_capsnet("compare", "mine", other_split_id).wait_for_exit(2).err
    )
    with pytest.raises(InputError, match="the same runs"):
        pipeline.compare("mine", cnn_id, sweep.best_run_id)
    test_comparison = pipeline.compare("mine", other_split_id, metric="test/accuracy")
    assert test_comparison[0].mean == pipeline.evaluate_all("mine")[0].metrics["test/accuracy"][0]
    assert (
        start_capsnet("evaluate", "mine", "--all", "--latex").wait_for_exit().out.count(r"\\") == 4
    )
    assert {file.read_bytes()[:4] for file in pipeline.plots("mine", "plots", "pdf")} == {b"%PDF"}

    refit = pipeline.refit("mine")
    assert not [key for key in refit.metrics if key.startswith("val/")]
    assert load_latest_journal().trials[0].images["train"] == 100 + 287
    assert load_latest_journal().header.config.optim.lr == sweep.trials[0].params["optim.lr"]
    assert pipeline.register(name="final").metrics["test/images"] == 359

    pipeline.register("mine", name="m")
    assert (
        "Permanently delete" in start_capsnet("delete", sweep.sweep_id).wait_for_exit(1).err
        and len(pipeline.list_runs()) == 4
    )
    assert (
        "Kept m version 1"
        in start_capsnet("delete", sweep.sweep_id[:8], "--yes").wait_for_exit().out
    )
    assert len(pipeline.list_runs()) == 3 and not (home / "checkpoints" / sweep.sweep_id).exists()
    assert [run.info.run_id for run in list_trial_runs(connect_to_mlflow(), sweep.sweep_id)] == [
        sweep.best_run_id
    ]
    assert (
        pipeline.evaluate("models:/m@champion").metrics["test/accuracy"] == test_comparison[0].mean
    )


def test_shared_database_stores_artifacts_beside_it(tmp_path, empty_store, monkeypatch, home):
    (tmp_path / "shared").mkdir()
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_store, tmp_path / 'shared')}"
    )
    run_id = pipeline.train("digits", SHORT_RUN).run_id
    assert (tmp_path / "shared/artifacts" / run_id).exists() and not (home / "artifacts").exists()
