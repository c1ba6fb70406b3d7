"""Deleting a sweep's runs and models from MLflow, except those that the registry needs."""

from collections.abc import Iterator
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from pipeline.journal.store import Journal
from pipeline.registry.champion import get_model_id
from pipeline.tracking import artifacts, store
from pipeline.tracking.pages import get_view_tag


def delete_runs(journal: Journal) -> list[str]:
    """Delete the runs of `journal`, with their artifacts and logged models.

    Returns:
        The names of the registered versions whose model and source run were kept.
    """
    header = journal.header
    if store.is_top_run_missing(header):
        return []
    kept_versions = []
    trial_run_ids = [trial.sent.run_id for trial in journal.trials]
    with store.open_client() as client:
        versions = list(_iter_model_versions(client))
        for run_id in dict.fromkeys([*trial_run_ids, header.run_id]):
            if run_id is None:
                continue
            state = store.get_run_state(client, run_id)
            if state == "missing":
                continue
            run = client.get_run(run_id)
            models = client.search_logged_models(
                [run.info.experiment_id], f"source_run_id = '{run_id}'"
            )
            model_ids = [model.model_id for model in models]
            dependent_versions = [
                f"{version.name} version {version.version}"
                for version in versions
                if run_id in f"{version.run_id} {version.source}"
                or get_model_id(version) in model_ids
            ]
            if dependent_versions:
                kept_versions += dependent_versions
                continue
            for model in models:
                with suppress(FileNotFoundError):
                    artifacts.delete_by_uri(client, model.artifact_location)
                client.delete_logged_model(model.model_id)
            with suppress(FileNotFoundError):
                artifacts.delete_by_uri(client, run.info.artifact_uri)
            if state == "active":
                client.delete_run(run_id)
        if header.has_view:
            with suppress(MlflowException):  # the user may have deleted the view
                client.delete_experiment_tag(header.experiment_id, get_view_tag(header))
    return kept_versions


def _iter_model_versions(client: MlflowClient) -> Iterator[ModelVersion]:
    page = client.search_model_versions()
    yield from page
    while page.token:
        page = client.search_model_versions(page_token=page.token)
        yield from page
