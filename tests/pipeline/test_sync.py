"""The sync from a journal with scripted scores to an MLflow store."""

import shutil
from pathlib import Path

from harness import list_trial_runs, wait_until
from test_sweep_rules import LOSS_NAMES, create_coordinator, resume_coordinator, simulate_epochs

from pipeline.journal.store import Journal
from pipeline.signals import Interruption
from pipeline.sweeps.coordinator import Coordinator
from pipeline.sweeps.state import format_title
from pipeline.tracking.pages import DESCRIPTION_TAG
from pipeline.tracking.store import create_client, open_top_run
from pipeline.tracking.sync import MlflowSync
from pipeline.training.messages import Epoch, Failure
from pipeline.visualization import report


def create_tracked_coordinator(*overrides) -> Coordinator:
    """Return the coordinator of a sweep with a top run, and three trials of two epochs."""
    coordinator = create_coordinator(
        "sweep.trials=3",
        "train.epochs=2",
        "sweep.scheduler=none",
        "sweep.search=random",
        *overrides,
    )
    shutil.rmtree(coordinator.journal.directory)
    run_info = open_top_run(create_client(), "sweep", "t", coordinator.config).info
    header = coordinator.journal.header.model_copy(
        update={"id": run_info.run_id, "experiment_id": run_info.experiment_id}
    )
    return Coordinator(Journal.create(header), coordinator.datasets)


def sync_journal(journal: Journal) -> None:
    assert MlflowSync(journal).flush_and_stop(Interruption()) is None


def score_by_trial_number(trial_number, epoch_number, config):
    return 0.5 + trial_number / 10


def test_sync_preserves_user_text_in_description(store):
    coordinator = create_tracked_coordinator()
    run_id = coordinator.journal.header.id

    def train_and_get_tags():
        simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
        sync_journal(coordinator.journal)
        return store.get_run(run_id).data.tags

    store.set_tag(
        run_id, DESCRIPTION_TAG, f"Before\n{train_and_get_tags()[DESCRIPTION_TAG]}\nAfter"
    )
    tags = train_and_get_tags()
    assert "0.6000" in tags["capsnet.summary"]
    assert tags[DESCRIPTION_TAG] == f"Before\n{tags['capsnet.summary']}\nAfter"

    store.set_tag(run_id, DESCRIPTION_TAG, "For the paper")
    tags = train_and_get_tags()
    assert tags[DESCRIPTION_TAG] == "For the paper" and "0.7000" in tags["capsnet.summary"]


def test_plugin_name_with_invalid_tag_characters_is_tracked(store):
    Path("my_routing (1).py").write_text("FIRST = 1")
    Path("valid name.py").write_text("SECOND = 2")
    coordinator = create_tracked_coordinator('plugins=["my_routing (1).py", "valid name.py"]')
    simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
    sync_journal(coordinator.journal)
    (run,) = list_trial_runs(store, coordinator.journal.header.id)
    first, second = coordinator.config.code
    assert run.data.tags[f"capsnet.plugin.my_routing _1_.{first.digest}"] == first.digest
    assert run.data.tags["capsnet.plugin.valid name"] == second.digest
    path = f"plugins/{first.digest}/my_routing (1).py"
    assert Path(store.download_artifacts(run.info.run_id, path, ".")).read_text() == "FIRST = 1"


def test_top_run_has_name_and_tags(store):
    coordinator = create_tracked_coordinator("name=1.10", "tags.batch=007")
    simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
    sync_journal(coordinator.journal)
    run = store.get_run(coordinator.journal.header.id)
    assert (run.info.run_name, run.data.tags["batch"]) == ("1.10", "007")
    assert not {"name", "tags"} & run.data.params.keys()
    assert "name=" not in run.data.tags[DESCRIPTION_TAG]


def start_trial_with_one_epoch(coordinator: Coordinator):
    attempt = coordinator.schedule_attempt()
    metrics = dict.fromkeys([*LOSS_NAMES, "val/accuracy", "train/seconds"], 0.1)
    coordinator.handle_message(attempt, Epoch(1, 0, metrics))
    return attempt


def test_description_title_and_report_show_one_state(store, monkeypatch):
    monkeypatch.setattr(report, "list_sweep_plots", lambda _: {})
    coordinator = create_tracked_coordinator()
    journal = coordinator.journal
    coordinator.handle_message(start_trial_with_one_epoch(coordinator), Failure("Error", "", False))
    simulate_epochs(coordinator, score_by_trial_number)
    coordinator.close(interrupted=False)
    sync_journal(journal)
    report_html = report.render_report(journal).decode()
    for page in report_html, store.get_run(journal.header.id).data.tags[DESCRIPTION_TAG]:
        assert "Finished with failures:" in page and "--resume" in page
        assert "2 of 3 runs completed, 1 failed. A resume retries 1 failed run(s)." in page
    assert format_title(journal).endswith("finished with failures")
    assert "<td>0</td><td>failed</td><td>1</td>" in report_html


def test_only_scheduled_trials_are_running_after_resume(store):
    coordinator = create_tracked_coordinator()
    attempts = [start_trial_with_one_epoch(coordinator) for _ in range(3)]
    coordinator.handle_message(attempts[2], Failure("Error", "", False))
    sync_journal(coordinator.journal)
    coordinator = resume_coordinator(coordinator)
    assert coordinator.schedule_attempt().trial_number == 0
    sync_journal(coordinator.journal)
    runs = list_trial_runs(store, coordinator.journal.header.id)
    assert [run.info.status for run in runs] == ["RUNNING", "KILLED", "FAILED"]
    assert [coordinator.schedule_attempt().trial_number for _ in range(2)] == [1, 2]
    assert {trial.status for trial in coordinator.journal.trials} == {"RUNNING"}


def test_leader_mark_follows_a_running_sweep(store, monkeypatch):
    monkeypatch.setattr("pipeline.tracking.sync.SNAPSHOT_INTERVAL_SECONDS", 0)
    coordinator = create_tracked_coordinator()

    def list_marks_and_ranks():
        runs = list_trial_runs(store, coordinator.journal.header.id)
        return [(run.info.run_name[0], run.data.metrics.get("rank")) for run in runs]

    sync = MlflowSync(coordinator.journal)
    try:
        simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
        wait_until(lambda: list_marks_and_ranks() == [("★", 1)])
        simulate_epochs(coordinator, score_by_trial_number, max_epochs=2)
        wait_until(lambda: list_marks_and_ranks() == [("2", 2), ("★", 1)])
    finally:
        assert sync.flush_and_stop(Interruption()) is None
