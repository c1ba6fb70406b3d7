"""Finding a run's journal and checkpoints locally, with MLflow's copies as the fallback."""

import io
import re
import tempfile
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from pipeline.console import print_notice_once
from pipeline.environment import (
    get_home_directory,
    get_tracking_uri,
    is_store_shared,
    redact_secrets,
    retry_http_requests,
)
from pipeline.errors import InputError, PipelineError
from pipeline.journal.records import JournalSnapshot, RunKind, Trial
from pipeline.journal.store import (
    RUN_ID_PATTERN,
    Journal,
    UnsupportedFormatError,
    find_journal_by_trial_run,
    find_journal_directory,
    parse_record,
)
from pipeline.sweeps.formatting import format_resume_command
from pipeline.training.storage import (
    BACKBONE_PREFIX,
    MANIFEST_PREFIX,
    WEIGHTS_SUFFIX,
    format_checkpoint_name,
)

JOURNAL_PATH = "journal.json"
BEST_CHECKPOINT_PATH = "checkpoints/best.ckpt"
# By prefix, the top run's artifact directory for each kind of file that a sweep's trials share.
SHARED_DIRECTORIES = {BACKBONE_PREFIX: "backbones", MANIFEST_PREFIX: "manifests"}
MODEL_CHECKPOINT_PATH = "artifacts/model.ckpt"  # inside an MLflow model


class UnrecoverableFileError(PipelineError):
    """Every copy of a checkpoint, backbone file or manifest is corrupt or missing."""


def find_journal(
    run_reference: str | None, kind: RunKind | None = None
) -> tuple[Journal, list[Trial]]:
    """Return the journal that `run_reference` identifies, and the trials that it selects.

    Args:
        run_reference: A run id or its prefix, a recipe or sweep name, or None for the latest.
            A trial's run id selects that trial alone; anything else selects all trials.
        kind: Restricts the search by name, or for the latest, to sweeps or to single runs.

    Raises:
        InputError: Nothing matches, or a trial's record is missing.
    """
    if directory := find_journal_directory(run_reference, kind):
        journal = apply_current_state(open_journal(directory))
        missing_numbers = journal.missing_trial_numbers
        if missing_numbers and not journal.has_live_driver:
            raise InputError(
                f"The record of trial {missing_numbers[0]} is missing, so the best trial is "
                f"unknown. To retrain it, run: {format_resume_command(journal.header)}"
            )
        return journal, journal.trials
    is_id = run_reference and RUN_ID_PATTERN.fullmatch(run_reference)
    if is_id and (directory := find_journal_by_trial_run(str(run_reference))):
        journal, run_id = open_journal(directory), str(run_reference)
    elif match := _find_in_store(run_reference, kind):
        journal, run_id = match
    elif run_reference and re.fullmatch("[0-9a-f]{1,5}", run_reference):
        raise InputError(
            f"No sweep or run is named {run_reference}. An id prefix needs at least 6 characters."
        )
    else:
        raise InputError(
            f"There is no sweep or run {run_reference or 'yet'} in "
            f"{redact_secrets(get_tracking_uri())}. "
            "See `capsnet list`, start one with `capsnet sweep`, or check CAPSNET_HOME and "
            "MLFLOW_TRACKING_URI."
        )
    apply_current_state(journal)
    return journal, [
        trial
        for trial in journal.trials
        if run_id == journal.header.run_id or (trial.sent.run_id or "").startswith(run_id)
    ]


def find_journal_to_resume(run_reference: str | None, kind: RunKind) -> Journal:
    """Return the journal that `--resume run_reference` continues.

    Outside CAPSNET_HOME, only an id or the setting `name` matches. The latest run of a shared
    store, or the latest of a recipe, could be anybody's.

    Raises:
        InputError: Nothing matches, or the storage of another machine's sweep is inaccessible.
    """
    if directory := find_journal_directory(run_reference, kind):
        return open_journal(directory)
    if run_reference and is_store_shared() and (match := _find_in_store(run_reference, kind)):
        journal, _ = match
        header = journal.header
        if header.run_id.startswith(run_reference) or header.config.name == run_reference:
            if not journal.directory.exists():
                _check_replica(journal)
            return journal
    subject = f"{kind} {run_reference}" if run_reference else kind
    hint = ", or pass an id from `capsnet list`" if is_store_shared() else ""
    raise InputError(
        f"There is no {subject} to resume in {get_home_directory()}. Check CAPSNET_HOME{hint}."
    )


def _check_replica(journal: Journal) -> None:
    """Raise InputError unless this machine can read the replica of `journal`."""
    try:
        if journal.load_replica():
            return
        cause = "it has no journal there"
    except OSError as error:
        cause = str(error)
    raise InputError(
        f"Cannot resume {journal.header.id} on this machine, which cannot read its checkpoint "
        f"storage {journal.storage}: {cause}. Mount that storage under the same path, or resume on "
        "the machine that started the sweep. A sweep of release 0.5.0 needs one resume there."
    )


def reopen_journal(journal: Journal) -> Journal:
    """Return the newest state of `journal`, for the holder of its lease.

    Raises:
        InputError: The replica is corrupt or has a newer format.
        OSError: The storage failed, so a newer state cannot be ruled out.
    """
    if journal.directory.exists():
        return open_journal(journal.directory, repair=True)
    journal = _create_adopted_journal(journal.create_snapshot())
    _check_replica(journal)
    return journal


def apply_current_state(journal: Journal) -> Journal:
    """In memory only, load any newer replica, and mark `journal` as killed if it has no driver.

    Another machine's journal keeps its recorded status if its storage is inaccessible.
    """
    has_replica = False
    try:
        has_replica = journal.load_replica()
    except (OSError, InputError) as error:
        print_notice_once(f"The state of {journal.header.id} may be out of date. {error}")
    is_observable = has_replica or journal.directory.exists()
    if journal.header.status == "RUNNING" and is_observable and not journal.has_live_driver:
        journal.header = journal.header.model_copy(update={"status": "KILLED"})
        for index, trial in enumerate(journal.trials):
            if trial.is_active:
                journal.trials[index] = trial.model_copy(update={"outcome": "interrupted"})
    return journal


@retry_http_requests()
def _find_in_store(run_reference: str | None, kind: RunKind | None) -> tuple[Journal, str] | None:
    """Return the journal and the id of the run in MLflow that `run_reference` identifies."""
    from pipeline.tracking import run_search, store

    if not store.is_initialized():
        return None
    with store.open_client() as client:
        run = run_search.find_run(client, run_reference, kind)
    if run is None:
        return None
    run_id = run.info.run_id
    tags = run.data.tags
    top_run_id = tags["mlflow.parentRunId"] if tags[store.KIND_TAG] == "trial" else run_id
    journal = open_tracked_journal(top_run_id)
    return (journal, run_id) if journal else None


def open_tracked_journal(run_id: str) -> Journal | None:
    """Return the journal of the top run `run_id`: the local one, or else MLflow's copy, if any."""
    snapshot = _download_journal(run_id)
    if not snapshot or not RUN_ID_PATTERN.fullmatch(snapshot.header.id):  # it becomes a path
        return None
    journal = _create_adopted_journal(snapshot)
    return open_journal(journal.directory) if journal.directory.exists() else journal


def _create_adopted_journal(snapshot: JournalSnapshot) -> Journal:
    """Return another machine's journal, with generation 0 so that any replica replaces it."""
    journal = Journal(snapshot)
    journal.header = snapshot.header.model_copy(update={"is_adopted": True, "generation": 0})
    return journal


def _download_artifact(run_id: str, path: str) -> bytes:
    from pipeline.tracking import store

    with store.open_client() as client, tempfile.TemporaryDirectory() as temp_directory:
        return Path(client.download_artifacts(run_id, path, temp_directory)).read_bytes()


def _download_journal(run_id: str) -> JournalSnapshot | None:
    """Return MLflow's copy of the journal of the top run `run_id`, if it is readable."""
    try:
        return parse_record(
            JournalSnapshot, _download_artifact(run_id, JOURNAL_PATH), f"run {run_id}"
        )
    except (PipelineError, OSError):
        return None


def open_journal(directory: Path, repair: bool = False) -> Journal:
    """Open the journal in `directory`, replacing corrupt or missing records in memory.

    The replacements come from the replica, or else from MLflow's copy. With `repair`, which is for
    a driver, both are always consulted, and a replica that cannot be read is an error.

    Raises:
        UnsupportedFormatError: This release cannot read the journal's format version.
        InputError: The header is unreadable, and MLflow has no copy. With `repair`, also if
            MLflow's copy is newer than both the local one and the replica.
    """
    try:
        journal = Journal.open(directory)
    except UnsupportedFormatError:
        raise
    except (InputError, OSError) as error:
        backup = _download_journal(directory.name)
        if not backup:
            raise InputError(f"{error}\nMLflow has no copy of it to restore.") from None
        journal = Journal.open(directory, backup.header)
        if repair:
            running_statuses = {"status": "RUNNING", "sent_status": "RUNNING"}
            journal.header = journal.header.model_copy(update=running_statuses)
    if repair:
        journal.load_replica(add_missing_trials=True)
    elif journal.missing_trial_numbers:
        with suppress(OSError, InputError):
            journal.load_replica(add_missing_trials=True)
    local_numbers = {trial.number for trial in journal.trials}
    backup = (
        _download_journal(journal.header.run_id)
        if journal.missing_trial_numbers or repair
        else None
    )
    if backup:
        if repair and backup.header.generation > journal.header.generation:
            raise InputError(
                f"Another machine has continued {journal.header.id}, and the checkpoint storage "
                f"{journal.storage} does not show that state here. Mount that storage, or resume "
                "on the other machine."
            )
        for trial in backup.trials:
            # The copy of an unfinished trial refers to deleted checkpoints, so it is retrained.
            if trial.number not in local_numbers and not trial.is_unfinished:
                journal.put_trial(trial, write=False)
    return journal


@retry_http_requests()
def read_trial_checkpoint(journal: Journal, trial: Trial, epoch: int) -> bytes:
    """Return the checkpoint of `trial` for its best `epoch`, including frozen backbone weights.

    A corrupt or missing file is restored from the run's artifact or from its logged model.

    Raises:
        InputError: `sweep.keep` has deleted the weights.
        UnrecoverableFileError: Every copy is corrupt or missing.
    """
    if trial.discarded:
        raise InputError(f"The weights of trial {trial.number} were deleted by sweep.keep.")
    files = journal.get_trial_files(trial.number)
    name = format_checkpoint_name(epoch) + WEIGHTS_SUFFIX
    run_id = trial.sent.run_id
    readers = [partial(files.read, name)]
    if run_id and trial.sent.checkpoint == epoch:
        readers.append(partial(_download_artifact, run_id, BEST_CHECKPOINT_PATH))
        readers.append(partial(_read_logged_model_checkpoint, run_id, epoch))
    for index, read in enumerate(readers):
        with suppress(OSError, PipelineError):
            content = read()
            if is_valid_archive(content):
                if index > 0 and journal.directory.exists():
                    with suppress(OSError):
                        files.write(name, content)
                return _add_frozen_weights(content, journal)
    raise _make_unrecoverable_error(journal, files.get_path(name))


def get_shared_artifact_path(name: str) -> str | None:
    """Return the artifact path of the sweep-level file `name`, or None if it is not logged."""
    for prefix, directory in SHARED_DIRECTORIES.items():
        if name.startswith(prefix):
            return f"{directory}/{name}"
    return None


def read_shared_file(journal: Journal, name: str) -> bytes:
    """Return the sweep's backbone or manifest file `name`, restoring it from MLflow if needed.

    Raises:
        UnrecoverableFileError: Every copy is corrupt or missing.
    """
    files = journal.get_trial_files(0).parent
    with suppress(OSError):
        content = files.read(name)
        if is_valid_archive(content):
            return content
    with suppress(OSError, PipelineError):
        content = _download_artifact(journal.header.run_id, str(get_shared_artifact_path(name)))
        if is_valid_archive(content):
            if journal.directory.exists():
                with suppress(OSError):
                    files.write(name, content)
            return content
    raise _make_unrecoverable_error(journal, files.get_path(name))


def _make_unrecoverable_error(journal: Journal, path: str) -> UnrecoverableFileError:
    message = f"Every copy of {path} is corrupt or missing."
    if journal.header.is_adopted:
        message += f" Check that this machine can read the checkpoint storage {journal.storage}."
    return UnrecoverableFileError(message)


def _add_frozen_weights(content: bytes, journal: Journal) -> bytes:
    from pipeline.training.backbones import restore_frozen_weights

    return restore_frozen_weights(content, partial(read_shared_file, journal))


def restore_checkpoint_artifact(journal: Journal, trial: Trial, content: bytes) -> None:
    """Log `content` as the best checkpoint of `trial`, unless its run has an identical copy."""
    from pipeline.tracking import artifacts, store

    assert trial.sent.run_id is not None
    with suppress(OSError, PipelineError):
        if _download_artifact(trial.sent.run_id, BEST_CHECKPOINT_PATH) == content:
            return
    artifacts.log_bytes(store.create_client(), trial.sent.run_id, BEST_CHECKPOINT_PATH, content)


def is_valid_archive(content: bytes) -> bool:
    """Return whether `content` is a zip archive with valid checksums, as torch and NumPy write."""
    try:
        return zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    except Exception:  # a corrupt central directory raises many exception types
        return False


def _read_logged_model_checkpoint(run_id: str, epoch: int) -> bytes:
    """Return the checkpoint in the run's logged model for `epoch`, or b"" if there is none."""
    from mlflow.artifacts import download_artifacts

    from pipeline.tracking import store

    with store.open_client() as client, tempfile.TemporaryDirectory() as temp_directory:
        outputs = client.get_run(run_id).outputs
        for output in outputs.model_outputs if outputs else ():
            if output.step == epoch - 1:
                directory = download_artifacts(
                    f"models:/{output.model_id}", dst_path=temp_directory
                )
                return Path(directory, MODEL_CHECKPOINT_PATH).read_bytes()
    return b""
