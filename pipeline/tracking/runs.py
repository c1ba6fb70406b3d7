"""Writing the journal's state to MLflow runs. Every step is idempotent."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from getpass import getuser
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from pipeline.console import print_notice_once
from pipeline.journal.records import SyncState, Trial
from pipeline.journal.store import Journal
from pipeline.sweeps import formatting
from pipeline.sweeps.ranking import build_leaderboard_rows, find_best_epoch
from pipeline.tracking import artifacts, metadata, pages, store
from pipeline.tracking.lookup import BEST_CHECKPOINT_PATH, JOURNAL_PATH, get_shared_artifact_path
from pipeline.tracking.metadata import MAX_VALUE_LENGTH
from pipeline.training.storage import (
    WEIGHTS_SUFFIX,
    format_checkpoint_name,
    format_reconstruction_filename,
)

TRACEBACK_PATH = "traceback.txt"


def _build_metrics(
    values: Mapping[str, float], timestamp_seconds: float, step: int
) -> list[Metric]:
    # MLflow deduplicates metrics with equal timestamps, so the timestamp comes from the journal.
    return [
        Metric(key, value, int(timestamp_seconds * 1000), step) for key, value in values.items()
    ]


def needs_sync(trial: Trial, metric: str) -> bool:
    """Return whether `trial` has unsent changes. `metric` selects its best epoch."""
    if trial.sent.gone:
        return False
    return trial.sent != trial.sent.model_copy(update=_get_target_state(trial, metric))


def _get_target_state(trial: Trial, metric: str) -> dict[str, Any]:
    """Return the values that the fields of `trial.sent` have after a complete sync."""
    best = None if trial.is_active else find_best_epoch(trial.epochs, metric)
    checkpoint_epoch = best.number if best else trial.sent.checkpoint
    return {
        "described": True,
        "hardware": trial.hardware,
        "epochs": len(trial.epochs),
        "exploits": len(trial.exploits),
        "outcome": trial.outcome,
        "checkpoint": 0 if trial.discarded else checkpoint_epoch,
    }


class RunWriter:
    """Sends a journal's changes to MLflow, and records in the journal what has been sent."""

    def __init__(self, client: MlflowClient, journal: Journal) -> None:
        self.client = client
        self.journal = journal
        self.sweep = journal.header.config.sweep

    def send_trial(self, trial: Trial) -> None:
        """Send the unsent part of `trial`. Later changes to its record wait for the next call."""
        sent = trial.sent
        target_state = _get_target_state(trial, self.sweep.metric)
        run_id = sent.run_id or self._get_or_create_run(trial)
        if not sent.described:
            with self._skip_if_rejected(run_id, "log the parameters"):
                self._log_trial_config(run_id, trial)
                self._mark_sent(trial, described=True)
        tags = {f"capsnet.{key}": value for key, value in trial.hardware.items()}
        for exploit in trial.exploits[sent.exploits :]:
            change = f"from trial {exploit.donor}: {formatting.format_params(exploit.params)}"
            tags[f"capsnet.pbt.after_epoch_{exploit.epoch}"] = change
        tags["capsnet.outcome"] = trial.outcome
        if trial.cause:
            tags["capsnet.error"] = trial.cause
        files = self.journal.get_trial_files(trial.number)
        stored_names = set(files.list_names()) if len(trial.epochs) > sent.epochs else set()
        epochs_with_images = [
            epoch
            for epoch in trial.epochs[sent.epochs :]
            if format_reconstruction_filename(epoch.number) in stored_names
        ]
        logged_image_names = []
        with self._skip_if_rejected(run_id, "log the reconstructions"):
            for epoch in epochs_with_images:
                name = format_reconstruction_filename(epoch.number)
                artifacts.log_epoch_image(self.client, run_id, epoch, files.read(name))
                logged_image_names.append(name)
                tags["mlflow.loggedImages"] = "True"
        with self._skip_if_rejected(run_id, "log the metrics and tags"):
            self._log_batch(run_id, self._collect_new_metrics(trial), tags)
            counts = {"epochs": len(trial.epochs), "exploits": len(trial.exploits)}
            self._mark_sent(trial, hardware=trial.hardware, **counts)
        for name in logged_image_names:
            files.delete(name)
        if trial.outcome != sent.outcome or trial.ended:
            with self._skip_if_rejected(run_id, "set the status"):
                self._send_outcome(run_id, trial)
                self._mark_sent(trial, outcome=trial.outcome)
        checkpoint = target_state["checkpoint"]
        if checkpoint != sent.checkpoint:
            name = format_checkpoint_name(checkpoint) + WEIGHTS_SUFFIX
            action = f"{'log' if checkpoint else 'delete'} {BEST_CHECKPOINT_PATH}"
            with self._skip_if_rejected(run_id, action):
                if not checkpoint:
                    artifacts.delete_artifact(self.client, run_id, BEST_CHECKPOINT_PATH)
                elif name in files.list_names():
                    artifacts.log_stored_file(
                        self.client, run_id, BEST_CHECKPOINT_PATH, files, name
                    )
                self._mark_sent(trial, checkpoint=checkpoint)

    def get_unsent_ranks(self) -> dict[int, tuple[int, str]]:
        """Return the 1-based ranks and the run names that differ from MLflow's, by trial number."""
        if self.journal.header.kind == "train":
            return {}
        unsent_ranks = {}
        for trial, rank, name in metadata.iter_ranked_names(self.journal):
            sent = trial.sent
            if sent.run_id and not sent.gone and (sent.rank, sent.name) != (rank, name):
                unsent_ranks[trial.number] = rank, name
        return unsent_ranks

    def send_rank(self, trial: Trial, rank: int, name: str) -> None:
        """Log the `rank` and the run `name` of `trial`, and tag whether it is the leader."""
        assert trial.sent.run_id is not None
        is_leader = name.startswith(metadata.LEADER_MARK)
        tags = {"mlflow.runName": name, "capsnet.winner": str(is_leader).lower()}
        tags["capsnet.sweep"] = self.journal.header.id
        self._log_batch(
            trial.sent.run_id, _build_metrics({pages.RANK_METRIC: rank}, time.time(), 0), tags
        )
        self._mark_sent(trial, rank=rank, name=name)

    def send_top_run(self) -> None:
        """Send the top run's description, a copy of the journal, and its status."""
        journal = self.journal
        header = journal.header
        metrics = []
        if header.kind == "sweep":
            if header.sent_status is None or header.status != "RUNNING":
                with self._skip_if_rejected(header.run_id, "log the parameters"):
                    self._log_sweep_config()
            if not header.has_view:
                with self._skip_if_rejected(header.run_id, "save the view of the trials"):
                    self.client.set_experiment_tag(
                        header.experiment_id,
                        pages.get_view_tag(header),
                        pages.build_view_state(header),
                    )
                    journal.update_header(has_view=True)
            for row in build_leaderboard_rows(journal.trials, self.sweep)[:1]:
                if row.best_epochs and header.status != "RUNNING":
                    scores = {pages.get_best_metric_key(row.metric): row.mean}
                    if row.std is not None:
                        scores["val/best_spread"] = row.std
                    times = [epoch.time for trial in journal.trials for epoch in trial.epochs]
                    metrics = _build_metrics(scores, max(times), len(times))
        if header.sent_status is None:
            files = journal.get_trial_files(0).parent
            for name in files.list_names():
                if path := get_shared_artifact_path(name):
                    with self._skip_if_rejected(header.run_id, f"log {path}"):
                        artifacts.log_stored_file(self.client, header.run_id, path, files, name)
        with self._skip_if_rejected(header.run_id, "log the summary"):
            tags = self.client.get_run(header.run_id).data.tags
            self._log_batch(header.run_id, metrics, metadata.build_description_tags(journal, tags))
        snapshot = journal.create_snapshot().model_dump_json().encode()
        with self._skip_if_rejected(header.run_id, f"log {JOURNAL_PATH}"):
            artifacts.log_bytes(self.client, header.run_id, JOURNAL_PATH, snapshot)
        if header.status != header.sent_status:
            if header.status == "RUNNING":
                self.client.update_run(header.run_id, "RUNNING")
            else:
                end_time_ms = int((header.ended or time.time()) * 1000)
                self.client.set_terminated(header.run_id, header.status, end_time_ms)
            journal.update_header(sent_status=header.status)

    def reset_runs(self) -> None:
        """Create a new top run, and mark everything as unsent so that it goes to new runs."""
        header = self.journal.header
        for trial in self.journal.trials:
            self.journal.update_trial(trial.number, sent=SyncState())
        run = store.open_top_run(
            self.client, header.kind, header.name, header.config, header.started
        )
        self.journal.update_header(
            new_run_id=run.info.run_id,
            experiment_id=run.info.experiment_id,
            sent_status=None,
            has_view=False,
        )

    @contextmanager
    def _skip_if_rejected(self, run_id: str, action: str) -> Iterator[None]:
        """Turn a permanent error in the block into a warning, so that the other steps still run.

        A deleted run also rejects requests. That error is raised, for the caller to handle.
        """
        try:
            yield
        except Exception as error:
            if not store.is_permanent_error(error):
                raise
            if store.get_run_state(self.client, run_id) != "active":
                raise
            print_notice_once(
                f"MLflow rejected the request to {action} of run {run_id[:8]}; "
                f"the rest is still tracked. {store.describe_error(error)}"
            )

    def _collect_new_metrics(self, trial: Trial) -> list[Metric]:
        metrics = []
        for epoch in trial.epochs[trial.sent.epochs :]:
            values = epoch.metrics | epoch.system
            if self.sweep.scheduler == "pbt":
                for key, value in trial.get_params_at_epoch(epoch.number).items():
                    if isinstance(value, int | float):
                        values[f"pbt/{key}"] = float(value)
            metrics += _build_metrics(values, epoch.time, epoch.step)
        if best := find_best_epoch(trial.epochs, self.sweep.metric):
            last_epoch = trial.epochs[-1]
            metric = self.sweep.ranking_metric
            scores: dict[str, float] = {f"cost/{name}": value for name, value in trial.cost.items()}
            scores["cost/seconds"] = trial.train_seconds
            if metric in best.metrics:
                score = math.nan if trial.status == "FAILED" else best.metrics[metric]
                scores |= {"val/best_epoch": best.number, pages.get_best_metric_key(metric): score}
            metrics += _build_metrics(
                scores, max(trial.ended or 0, last_epoch.time), last_epoch.step
            )
        return metrics

    def _send_outcome(self, run_id: str, trial: Trial) -> None:
        if trial.cause:
            traceback = (trial.details or trial.cause).encode()
            with self._skip_if_rejected(run_id, f"log {TRACEBACK_PATH}"):
                artifacts.log_bytes(self.client, run_id, TRACEBACK_PATH, traceback)
        elif "capsnet.error" in self.client.get_run(run_id).data.tags:
            with self._skip_if_rejected(run_id, f"delete {TRACEBACK_PATH}"):
                artifacts.delete_artifact(self.client, run_id, TRACEBACK_PATH)
            with self._skip_if_rejected(run_id, "delete the tag capsnet.error"):
                self.client.delete_tag(run_id, "capsnet.error")
        if self.sweep.scheduler == "pbt" and not trial.is_active:
            with self._skip_if_rejected(run_id, "log the parameters"):
                self._log_trial_config(run_id, trial)
        if trial.ended:
            self.client.set_terminated(run_id, trial.status, int(trial.ended * 1000))
        else:
            self.client.update_run(run_id, trial.status)

    def _get_or_create_run(self, trial: Trial) -> str:
        header = self.journal.header
        run_id = header.run_id
        if header.kind == "sweep":
            tags = {"mlflow.parentRunId": header.run_id, "capsnet.trial": str(trial.number)}
            query = " and ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items())
            start_time_ms = int(trial.started * 1000)
            name = metadata.format_trial_name(trial, self.sweep)
            run = None
            for existing_run in self.client.search_runs([header.experiment_id], query):
                if existing_run.info.start_time == start_time_ms:
                    # An earlier request created this run, but its response was lost.
                    run = existing_run
                else:
                    # The trial's record was lost, so the trial is being retrained.
                    self.client.delete_run(existing_run.info.run_id)
            tags |= {store.KIND_TAG: "trial", "capsnet.sweep": header.id, "mlflow.user": getuser()}
            run = run or self.client.create_run(header.experiment_id, start_time_ms, tags, name)
            run_id = run.info.run_id
        self._mark_sent(trial, run_id=run_id)
        return run_id

    def _log_trial_config(self, run_id: str, trial: Trial) -> None:
        config = metadata.build_trial_config(self.journal.header.config, trial)
        settings = config.to_nested_dict() | {"sweep": {"metric": self.sweep.metric}}
        self._log_config(run_id, metadata.build_trial_run_params(config, trial), settings)
        self.client.log_inputs(run_id, metadata.build_dataset_inputs(config, trial))
        tags = {f"data.fingerprint.{split}": digest for split, digest in trial.data.items()}
        self._log_batch(run_id, [], tags)

    def _log_sweep_config(self) -> None:
        header = self.journal.header
        params = metadata.build_sweep_params(header.config)
        self._log_config(header.run_id, params, header.config.to_nested_dict())

    def _log_config(self, run_id: str, params: Mapping[str, str], config: dict[str, Any]) -> None:
        # `mlflow run` may have logged some params already, in a different format.
        logged = self.client.get_run(run_id).data
        new_params = [
            Param(key, value[:MAX_VALUE_LENGTH])
            for key, value in params.items()
            if key not in logged.params
        ]
        tags = metadata.build_code_tags(self.journal.header.config)
        new_tags = {key: value for key, value in tags.items() if key not in logged.tags}
        self._log_batch(run_id, [], new_tags, new_params)
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        artifacts.log_bytes(self.client, run_id, "config.yaml", text.encode())
        for plugin in self.journal.header.config.code:
            path = f"plugins/{plugin.digest}/{plugin.name}.py"
            artifacts.log_bytes(self.client, run_id, path, plugin.source.encode())

    def _log_batch(
        self,
        run_id: str,
        metrics: Sequence[Metric],
        tags: Mapping[str, str],
        params: Sequence[Param] = (),
    ) -> None:
        run_tags = [RunTag(key, value[:MAX_VALUE_LENGTH]) for key, value in tags.items()]
        self.client.log_batch(run_id, metrics, params, run_tags, synchronous=True)

    def _mark_sent(self, trial: Trial, **changes: Any) -> None:
        sent = self.journal.get_trial(trial.number).sent
        self.journal.update_trial(trial.number, sent=sent.model_copy(update=changes))
