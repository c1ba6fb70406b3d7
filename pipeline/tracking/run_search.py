"""Searching all experiments of the MLflow store for sweeps and runs, whoever started them."""

from collections.abc import Callable, Iterator
from functools import partial
from getpass import getuser
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from pipeline.errors import InputError, format_items
from pipeline.journal.records import RunKind
from pipeline.journal.store import RUN_ID_PATTERN
from pipeline.tracking.store import KIND_TAG, get_run_state

RUN_ID_LENGTH = 32


def iter_top_runs(client: MlflowClient, kind: RunKind | None = None) -> Iterator[Run]:
    """Iterate over the active top runs of `kind`, or of both kinds, newest first."""
    condition = f"= '{kind}'" if kind else "!= 'trial'"
    return _iter_runs(client, f"tags.`{KIND_TAG}` {condition}")


def get_display_name(run: Run) -> str:
    """Return the name of the top run `run`, without the suffix of a sweep's default name."""
    return str(run.info.run_name).removesuffix(" sweep")


def get_user_name(run: Run) -> str:
    """Return the login name of the user who started `run`."""
    return str(run.data.tags.get("mlflow.user", ""))


def find_run(client: MlflowClient, run_reference: str | None, kind: RunKind | None) -> Run | None:
    """Return the run with the id prefix `run_reference`, or else the newest top run of that name.

    This user's runs take precedence for a name. With None, only they are considered.

    Raises:
        InputError: The id prefix matches several runs, or several other users have used the name.
    """
    is_id = run_reference and RUN_ID_PATTERN.fullmatch(run_reference)
    if is_id and (run := _find_run_by_id(client, str(run_reference))):
        return run
    newest_by_user: dict[str, Run] = {}
    for run in iter_top_runs(client, kind):
        if run_reference in (None, run.info.run_name, get_display_name(run)):
            if get_user_name(run) == getuser():
                return run
            newest_by_user.setdefault(get_user_name(run), run)
    if run_reference is None:
        return None
    if len(newest_by_user) > 1:
        choices = (f"{run.info.run_id[:8]} by {user}" for user, run in newest_by_user.items())
        raise InputError(
            f"Several users have a run named {run_reference}: {format_items(choices)}. Pass an id."
        )
    return next(iter(newest_by_user.values()), None)


def _find_run_by_id(client: MlflowClient, id_prefix: str) -> Run | None:
    if len(id_prefix) < RUN_ID_LENGTH:
        runs = list(_iter_runs(client, f"attributes.run_id LIKE '{id_prefix}%'"))
    else:
        runs = [client.get_run(id_prefix)] if get_run_state(client, id_prefix) == "active" else []
    runs = [run for run in runs if KIND_TAG in run.data.tags]
    if len(runs) > 1:
        raise InputError(
            f"The id prefix {id_prefix} matches {len(runs)} runs. Use a longer prefix."
        )
    return runs[0] if runs else None


def _iter_runs(client: MlflowClient, query: str) -> Iterator[Run]:
    experiments = _iter_pages(client.search_experiments)
    experiment_ids = [experiment.experiment_id for experiment in experiments]
    if experiment_ids:
        yield from _iter_pages(partial(client.search_runs, experiment_ids, query))


def _iter_pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page
