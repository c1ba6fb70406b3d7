"""What MLflow, `results`, the report and the registry say about PBT, folds and a killed sweep."""

import html
import re
import shlex
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from harness import TINY_OVERRIDES, list_trial_runs, load_latest_journal
from test_sweep_rules import simulate_epochs
from test_sync import create_tracked_coordinator, score_by_trial_number, sync_journal

import pipeline
from pipeline.commands import launch, runners
from pipeline.sweeps.coordinator import Coordinator
from pipeline.tracking import artifacts
from pipeline.training import tiles
from pipeline.training.messages import Epoch, Failure
from pipeline.visualization import reconstructions, report

SMALL_SWEEP = [*TINY_OVERRIDES, "data.limit=50"]
PBT_OVERRIDES = ["sweep.scheduler=pbt", "sweep.pbt_interval=1"]


@pytest.fixture
def without_ray(in_process, monkeypatch):
    """Train a sweep's attempts in the test's process, with the runner of a single run."""
    monkeypatch.setattr(
        launch, "open_runner", lambda _, *arguments: runners.open_runner("train", *arguments)
    )


def read_report():
    pipeline.report(file="report.html")
    return Path("report.html").read_text()


def get_element_content(page, element_id):
    return re.search(rf'<(\w+) id="{element_id}">(.*?)</\1>', page, re.DOTALL)[2]


def parse_table(page, table_id):
    """Return a dict from heading to cell text for each row of the table `table_id`."""
    rows = re.findall("<tr>(.*?)</tr>", get_element_content(page, table_id))
    headings, *cell_rows = (re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in rows)
    return [dict(zip(headings, cells, strict=True)) for cells in cell_rows]


def assert_report_shows_killed_sweep(page):
    """Compare the report `page` with the latest journal, whose driver did not close it."""
    journal = load_latest_journal()
    assert journal.header.status == "RUNNING"
    unfinished_count = len(journal.unfinished_trials)
    state = get_element_content(page, "state")
    assert state.startswith("<b>Interrupted:</b>") and f"{unfinished_count} interrupted" in state
    assert f"continues {unfinished_count} stopped" in state
    assert f"capsnet sweep --resume {journal.header.id}" in page
    rows = parse_table(page, "leaderboard")
    assert {int(row["trial"]): (row["status"], int(row["epochs"])) for row in rows} == {
        trial.number: ("interrupted" if trial.is_unfinished else "finished", len(trial.epochs))
        for trial in journal.trials
    }


@pytest.mark.slow
def test_pbt_winner_has_the_params_of_its_checkpoint(store, without_ray, monkeypatch):
    """Training is real. The scores are replaced, so that the winner's learning rate changes both
    before and after its best epoch: trial 0 copies trial 2, wins in epoch 2, and copies trial 1.
    """
    scores = [[0.1, 0.9, 0.2, 0.6], [0.2, 0.3, 0.5, 0.6], [0.3, 0.25, 0.4, 0.6]]
    handle_message = Coordinator.handle_message

    def handle_with_scripted_score(coordinator, attempt, message):
        if isinstance(message, Epoch):
            score = scores[attempt.trial_number][message.step]
            message = replace(message, metrics=message.metrics | {"val/accuracy": score})
        return handle_message(coordinator, attempt, message)

    monkeypatch.setattr(Coordinator, "handle_message", handle_with_scripted_score)
    overrides = [*SMALL_SWEEP, *PBT_OVERRIDES, "sweep.trials=3", "train.epochs=4"]
    overrides += ["optim.schedule=exponential", "optim.lr_decay=1", "optim.warmup=0"]
    overrides += ["sweep.search=random", "sweep.space={optim.lr: {loguniform: [1e-4, 1e-2]}}"]
    run_id = pipeline.sweep("digits", overrides, register="m").best_run_id

    trials = load_latest_journal().trials
    learning_rates = [epoch.metrics["train/learning_rate"] for epoch in trials[0].epochs]
    expected = learning_rates[1]
    assert expected not in (learning_rates[0], learning_rates[-1])
    checkpoint = torch.load(store.download_artifacts(run_id, "checkpoints/best.ckpt", "."))
    registered_checkpoint = pipeline.load("models:/m@champion").checkpoint
    torch.testing.assert_close(registered_checkpoint["state_dict"], checkpoint["state_dict"])
    run = store.get_run(run_id)
    version = store.get_model_version_by_alias("m", "champion")
    logged_model = store.get_logged_model(version.source.removeprefix("models:/"))
    config_path = Path(store.download_artifacts(run_id, "config.yaml", "."))
    page = read_report()
    reported_values = {
        "checkpoint": checkpoint["hyper_parameters"]["optim"]["lr"],
        "run": float(run.data.params["optim.lr"]),
        "config.yaml": yaml.safe_load(config_path.read_text())["optim"]["lr"],
        "logged model": float(logged_model.params["optim.lr"]),
        "results": pipeline.results().trials[0].params["optim.lr"],
        "report": float(parse_table(page, "leaderboard")[0]["lr"]),
    }
    assert reported_values == dict.fromkeys(reported_values, expected)
    assert run.info.run_name == f"★ 0.9000 #0 lr={expected}"
    assert float(run.data.params["initial.optim.lr"]) == learning_rates[0]
    assert version.tags["epoch"] == "2"

    donor_learning_rate = trials[2].epochs[0].metrics["train/learning_rate"]
    assert [list(row.values()) for row in parse_table(page, "history")] == [
        ["1", "1", "2", f"lr={donor_learning_rate}"],
        ["2", "2", "0", f"lr={expected}"],
    ]
    assert 'id="command"' not in page and 'id="setting-optim.lr"' in page


def test_only_the_training_pbt_trial_is_running(store, in_process, monkeypatch):
    monkeypatch.setattr(report, "list_sweep_plots", lambda _: {})
    coordinator = create_tracked_coordinator(*PBT_OVERRIDES)

    def sync_and_list_statuses():
        sync_journal(coordinator.journal)
        return [run.info.status for run in list_trial_runs(store, coordinator.journal.header.id)]

    simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
    attempt = coordinator.schedule_attempt()
    assert sync_and_list_statuses() == ["SCHEDULED", "SCHEDULED", "RUNNING"]
    coordinator.handle_message(attempt, Failure("The node was lost", "", is_retryable=True))
    assert coordinator.journal.trials[2].outcome == "waiting"
    simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
    coordinator.schedule_attempt()
    assert sync_and_list_statuses() == ["FINISHED", "RUNNING", "SCHEDULED"]
    assert_report_shows_killed_sweep(read_report())


@pytest.mark.slow
def test_pbt_logs_settings_that_follow_from_an_exploit(store, monkeypatch):
    """The exploit changes a whole section, and gives `optim.lr_decay` an effect."""
    monkeypatch.setattr("pipeline.sweeps.pbt._mutate_value", lambda value, *_: value)
    space = (
        "sweep.space={optim.schedule: {choice: [linear, exponential]}, "
        "optim.lr_decay: {choice: [0.5, 0.9]}, "
        "data.augment: {choice: [{shift: 0.1}, {shift: 0.2}]}}"
    )
    coordinator = create_tracked_coordinator(
        *PBT_OVERRIDES, space, "sweep.search=grid", "sweep.trials=8"
    )

    def compute_score(trial_number, epoch_number, config):
        return 0.9 if (trial_number, epoch_number) == (0, 2) else trial_number / 10

    (trial,) = simulate_epochs(coordinator, compute_score, max_epochs=1)
    assert trial.idle == ("optim.lr_decay",)
    sync_journal(coordinator.journal)
    monkeypatch.setattr("pipeline.sweeps.pbt.EXPLOIT_FRACTION", 0.01)  # only the best is a donor
    simulate_epochs(coordinator, compute_score, max_epochs=coordinator.sweep.trial_count)
    sync_journal(coordinator.journal)
    run = list_trial_runs(store, coordinator.journal.header.id)[0]
    assert run.data.params["data.augment.shift"] == "0.2"
    assert "schedule=exponential lr_decay=0.9" in run.info.run_name


@pytest.mark.slow
def test_report_of_folds_shows_means_and_repeats_one_fold(store, without_ray):
    space = "sweep.space={optim.lr: {choice: [1e-7, 0.01]}}"
    overrides = [*SMALL_SWEEP, space, "sweep.search=grid", "train.epochs=1", "train.batch_size=10"]
    sweep_id = pipeline.sweep("digits", overrides, folds=2).sweep_id
    runs = list_trial_runs(store, sweep_id)
    page = read_report()
    rows = parse_table(page, "leaderboard")
    for row, fold_runs in zip(rows, (runs[2:], runs[:2]), strict=True):
        scores = [run.data.metrics["val/best_accuracy"] for run in fold_runs]
        summary = f"{statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f} (n=2)"
        assert (row["status"], row["val/accuracy"]) == ("finished", summary)
        assert row["trial"] == ",".join(run.data.tags["capsnet.trial"] for run in fold_runs)
    assert "4 of 4 runs completed." in page and "trial 2's own score" in page
    _, _, recipe, *settings = shlex.split(html.unescape(get_element_content(page, "command")))
    assert "data.fold=1/2" in settings
    assert pipeline.train(recipe, settings).metrics["val/loss"] == runs[2].data.metrics["val/loss"]


def test_reconstruction_figure_shows_first_best_and_last_epochs(store):
    run_id = store.create_run(
        store.create_experiment("e", Path("a").resolve().as_uri())
    ).info.run_id
    inputs = torch.zeros(6, 1, 12, 20)
    inputs[5] = 0.5  # in the grid's second row
    for number in range(1, 13):
        png = tiles.render_reconstruction_pairs(inputs, torch.full((6, 1, 1, 12, 20), number / 255))
        artifacts.log_epoch_image(store, run_id, Epoch(number, 0, {}), png)
    images = reconstructions.download_epoch_images(store, run_id, best_epoch=2)
    assert list(images) == [1, 2, 3, 4, 6, 7, 9, 10, 12]
    figure = reconstructions.plot_epoch_reconstructions(images, 2, (1, 12, 20))
    assert figure.axes[1].get_ylabel() == "epoch 2\n(best)"
    for axes, number in zip(figure.axes, images, strict=True):
        first_column = axes.images[0].get_array()[:, 0]
        assert set(axes.images[0].get_array().flat) == {0, number, 255} and not first_column.any()
