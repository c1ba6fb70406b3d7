"""Connecting to the MLflow store, and creating the top run of a sweep."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from getpass import getuser
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from pipeline.config.schema import Config
from pipeline.environment import (
    SQLITE_PREFIX,
    get_database_path,
    get_tracking_uri,
    is_store_shared,
    override_environment,
    redact_secrets,
)
from pipeline.errors import InputError, PipelineError
from pipeline.journal.records import JournalHeader, RunKind
from pipeline.sweeps.formatting import get_source_name
from pipeline.tracking.artifact_cache import clear_artifact_cache
from pipeline.tracking.relocation import relocate_artifacts

KIND_TAG = "capsnet.kind"
# Without 404, which a proxy also returns while its server restarts.
PERMANENT_HTTP_STATUSES = (400, 401, 403, 405, 413, 422)
ACCESS_HINTS = {
    401: "The server rejected the credentials, or there are none. Set MLFLOW_TRACKING_USERNAME "
    "and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
    403: "The user lacks a permission: writing needs EDIT, and deleting needs MANAGE.",
}


def is_not_found_error(error: Exception) -> bool:
    """Return whether `error` is MLflow's error for a resource that does not exist."""
    return getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"


def is_permanent_error(error: BaseException) -> bool:
    """Return whether `error` is the rejection of a request, which a retry would not change."""
    return _get_http_status(error) in PERMANENT_HTTP_STATUSES


def _get_http_status(error: BaseException) -> int:
    """Return the status of the response that caused `error`, or 0 if there was none."""
    response: Any = getattr(error, "response", None)
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    if isinstance(response, dict):  # from botocore, for artifacts in S3
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    return int(getattr(response, "status_code", 0))  # from requests, for proxied artifacts


def describe_error(error: Exception) -> str:
    """Return the tracking URI and the root cause of `error` in one line, without credentials."""
    root: BaseException = error
    while (cause := root.__cause__ or root.__context__) and not isinstance(cause, KeyError):
        root = cause
    line = redact_secrets(f"{get_tracking_uri()}: {str(root).strip()[:300]}").partition("\n")[0]
    hint = ACCESS_HINTS.get(_get_http_status(error))
    return f"{line.rstrip('.')}. {hint}" if hint else line


@contextmanager
def _convert_store_errors() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:  # a database driver or an object storage client
        raise InputError(f"The MLflow store needs {error.name}, which is not installed.") from None
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        error_type = InputError if _get_http_status(error) in ACCESS_HINTS else PipelineError
        raise error_type(f"Cannot use the MLflow store at {describe_error(error)}") from error


def is_initialized() -> bool:
    """Return False if the store is a SQLite file that has not been created yet."""
    path = get_database_path()
    return path is None or path.exists()


@contextmanager
def open_client() -> Iterator[MlflowClient]:
    """Yield a client, and convert store errors in the block to `PipelineError`.

    This sets an environment variable, so the sync thread must use `create_client` instead.
    """
    # Some MLflow calls resolve a logged model through the environment and ignore the client's URI.
    with _convert_store_errors(), override_environment(MLFLOW_TRACKING_URI=get_tracking_uri()):
        yield create_client()


def create_client() -> MlflowClient:
    """Return a client for the tracking URI. A SQLite store is created or relocated as needed.

    Raises:
        InputError: MLflow cannot parse the URI, or a driver is not installed.
        PipelineError: The store cannot be opened.
    """
    with _convert_store_errors():
        if path := get_database_path():
            _create_database(path)
            relocate_artifacts(path)
            clear_artifact_cache()
        elif re.match(
            r"https?://[^/@]*:(?!\d+/)[^@]*[/?#].*@|https?://[^?]*\?", get_tracking_uri()
        ):
            raise InputError(
                "MLFLOW_TRACKING_URI has a query, or a password with '/', '?' or '#', which MLflow "
                "cannot read. Use MLFLOW_TRACKING_PASSWORD or MLFLOW_TRACKING_TOKEN."
            )
        return MlflowClient(get_tracking_uri())


def _create_database(path: Path) -> None:
    """Create the database atomically: concurrent or interrupted migrations would corrupt it."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            temp_path = path.with_suffix(".partial")
            temp_path.unlink(missing_ok=True)
            store = SqlAlchemyStore(f"{SQLITE_PREFIX}{temp_path}", str(path.with_name("artifacts")))
            store.engine.dispose()
            temp_path.replace(path)


def open_top_run(
    client: MlflowClient, kind: RunKind, name: str, config: Config, started: float | None = None
) -> Run:
    """Create the top run of a sweep or a single run, or adopt the one that `mlflow run` created.

    `name` is the recipe or file that it was started from, and `started` a Unix time in seconds.

    Raises:
        InputError: The experiment is deleted, or a shared database has no artifact location.
    """
    tags = config.tags | {KIND_TAG: kind, "mlflow.user": getuser()}
    run_name = f"{get_source_name(name)} sweep" if kind == "sweep" else get_source_name(name)
    run_name = config.name or run_name
    with _convert_store_errors():
        run_id = os.environ.pop("MLFLOW_RUN_ID", None)
        if run_id and KIND_TAG not in client.get_run(run_id).data.tags:
            for key, value in (tags | {"mlflow.runName": run_name}).items():
                client.set_tag(run_id, key, value)
            return client.get_run(run_id)
        experiment_id = _get_or_create_experiment(client, config)
        start_time_ms = started and int(started * 1000)
        return client.create_run(experiment_id, start_time_ms, tags, run_name)


def _get_or_create_experiment(client: MlflowClient, config: Config) -> str:
    name = config.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "capsnet"
    if client.get_experiment_by_name(name) is None:
        try:
            location = _resolve_artifact_root(config)
            client.create_experiment(
                name, location, {"mlflow.experimentKind": "custom_model_development"}
            )
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # created concurrently
                raise
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The experiment {name!r} was deleted. Restore it, or set experiment=NAME."
        )
    return str(experiment.experiment_id)


def _resolve_artifact_root(config: Config) -> str | None:
    """Return a new experiment's artifact location, or None to let a server choose it.

    With a direct database connection, MLflow would default to this user's working directory.
    """
    if path := get_database_path():
        return path.with_name("artifacts").as_uri()
    if get_tracking_uri().startswith(("http", "databricks")):
        return None
    if root := os.environ.get("MLFLOW_DEFAULT_ARTIFACT_ROOT"):
        return root
    if config.storage:
        return f"{config.storage.rstrip('/')}/artifacts"
    raise InputError(
        "A shared database needs an artifact location that all its users can access. "
        "Set MLFLOW_DEFAULT_ARTIFACT_ROOT or storage= to a shared directory or a bucket."
    )


def get_run_state(client: MlflowClient, run_id: str) -> Literal["active", "deleted", "missing"]:
    """Return whether the run is active, soft-deleted, or absent from the store."""
    try:
        return "active" if client.get_run(run_id).info.lifecycle_stage == "active" else "deleted"
    except MlflowException as error:
        if is_not_found_error(error):
            return "missing"
        raise


def is_top_run_missing(header: JournalHeader) -> bool:
    """Return whether the store is reachable and lacks the top run of `header`.

    Raises:
        InputError: The run is missing because it was tracked in a different store.
    """
    try:
        if get_run_state(create_client(), header.run_id) != "missing":
            return False
    except (MlflowException, PipelineError):
        return False
    default_uri = f"{SQLITE_PREFIX}{Path(header.storage).with_name('mlflow.db')}"
    is_moved_store = header.store == default_uri and not is_store_shared()
    if header.store != redact_secrets(get_tracking_uri()) and not is_moved_store:
        raise InputError(
            f"{header.id} is not in the MLflow store at {redact_secrets(get_tracking_uri())}. "
            f"It was tracked with MLFLOW_TRACKING_URI={header.store}"
        )
    return True
