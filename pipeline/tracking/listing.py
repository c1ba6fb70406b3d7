"""The list of sweeps and runs: those in CAPSNET_HOME, and all users' in a shared MLflow store."""

from contextlib import suppress
from dataclasses import replace

from pipeline.console import print_notice_once
from pipeline.environment import is_store_shared
from pipeline.errors import InputError, PipelineError
from pipeline.journal.store import iter_journal_headers
from pipeline.sweeps.formatting import get_source_name
from pipeline.sweeps.results import RunSummary
from pipeline.tracking import lookup


def list_run_summaries() -> list[RunSummary]:
    """Return a summary of each sweep and run, newest first.

    A journal is opened only if its run is recorded as running, or MLflow has a different status.

    Raises:
        InputError: The shared store denies access.
    """
    tracked_runs = _fetch_tracked_runs() if is_store_shared() else {}
    summaries = []
    for directory, header in iter_journal_headers():
        name = header.get("config", {}).get("name") or get_source_name(header["name"])
        status = header["status"]
        summary = RunSummary(directory.name, name, status, header["kind"], header["started"])
        tracked_run = tracked_runs.pop(header.get("new_run_id") or directory.name, summary)
        if status == "RUNNING" or status != tracked_run.status:
            with suppress(InputError):  # such as a journal of a newer release
                status = lookup.apply_current_state(lookup.open_journal(directory)).header.status
        summaries.append(replace(summary, status=status, user=tracked_run.user))
    for summary in tracked_runs.values():
        if summary.status == "RUNNING" and (journal := lookup.open_tracked_journal(summary.id)):
            summary = replace(summary, status=lookup.apply_current_state(journal).header.status)
        summaries.append(summary)
    return sorted(summaries, key=lambda summary: summary.started, reverse=True)


def _fetch_tracked_runs() -> dict[str, RunSummary]:
    """Return the store's top runs by id. During an outage, warn and return none."""
    from pipeline.tracking import run_search, store

    if not store.is_initialized():
        return {}
    try:
        with store.open_client() as client:
            runs = list(run_search.iter_top_runs(client))
    except InputError:
        raise
    except PipelineError as error:
        print_notice_once(f"Listing only the runs in CAPSNET_HOME. {error}")
        return {}
    return {
        run.info.run_id: RunSummary(
            run.info.run_id,
            run_search.get_display_name(run),
            run.info.status,
            run.data.tags[store.KIND_TAG],
            run.info.start_time / 1000,
            run_search.get_user_name(run),
        )
        for run in runs
    }
