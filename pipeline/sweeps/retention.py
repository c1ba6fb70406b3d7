"""Checkpoint retention: a trial keeps its best and last weights, and the state to resume from."""

from collections.abc import Sequence

from pipeline.config.schema import Sweep
from pipeline.journal.records import Trial
from pipeline.sweeps.ranking import build_leaderboard_rows, find_best_epoch
from pipeline.training.storage import (
    RESUME_SUFFIX,
    WEIGHTS_SUFFIX,
    TrialFiles,
    format_checkpoint_name,
)


def _format_inherited_name(epoch_number: int) -> str:
    return f"inherited-{epoch_number:04d}"


def get_start_checkpoint(trial: Trial) -> str | None:
    """Return the name of the checkpoint that the next epoch of `trial` starts from, if any."""
    epoch_count = len(trial.epochs)
    if trial.exploits and trial.exploits[-1].epoch == epoch_count:
        return _format_inherited_name(epoch_count)
    return format_checkpoint_name(epoch_count) if epoch_count else None


def copy_checkpoint(donor: TrialFiles, recipient: TrialFiles, epoch_number: int) -> None:
    """Copy a checkpoint for a PBT exploit, because the donor deletes it as training continues."""
    for suffix in WEIGHTS_SUFFIX, RESUME_SUFFIX:
        content = donor.read(format_checkpoint_name(epoch_number) + suffix)
        recipient.write(_format_inherited_name(epoch_number) + suffix, content)


def select_trials_to_discard(trials: Sequence[Trial], sweep: Sweep) -> list[Trial]:
    """Return the trials with weights whose points rank below the best `sweep.keep` ended points."""
    if sweep.keep is None:
        return []
    ended_rows = [
        row
        for row in build_leaderboard_rows(trials, sweep)
        if len(row.trials) == sweep.runs_per_point
        and not any(trial.is_unfinished or trial.sent.gone for trial in row.trials)
    ]
    return [
        trial for row in ended_rows[sweep.keep :] for trial in row.trials if not trial.discarded
    ]


def delete_stale_checkpoints(files: TrialFiles, trial: Trial, metric: str) -> None:
    """Delete the `files` that `trial` no longer refers to. `metric` selects its best epoch.

    PNG files are kept; the MLflow sync deletes them after their upload.
    """
    retained_names = set()
    if not trial.discarded:
        epochs = (find_best_epoch(trial.epochs, metric), *trial.epochs[-1:])
        retained_names |= {
            format_checkpoint_name(epoch.number) + WEIGHTS_SUFFIX for epoch in epochs if epoch
        }
    if trial.is_unfinished:
        start_checkpoint = get_start_checkpoint(trial)
        retained_names |= {
            f"{start_checkpoint}{suffix}" for suffix in (WEIGHTS_SUFFIX, RESUME_SUFFIX)
        }
    for name in files.list_names():
        if name not in retained_names and not name.endswith(".png"):
            files.delete(name)
