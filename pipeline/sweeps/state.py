"""The state of a sweep, as MLflow's description, the terminal and the report all show it."""

from collections import Counter
from dataclasses import dataclass

from pipeline.journal.store import Journal
from pipeline.sweeps.duration import estimate_seconds_left
from pipeline.sweeps.formatting import (
    format_duration,
    format_resume_command,
    format_status,
    get_sweep_name,
)


@dataclass(frozen=True)
class SweepState:
    """A sweep's or a single run's progress.

    Attributes:
        label: The state in a few lowercase words, such as "finished with failures".
        summary: Sentences with the trial counts and the effect of a resume.
        resume_command: Empty if the sweep is running, or if a resume would train nothing.
    """

    label: str
    summary: str
    resume_command: str


def get_sweep_state(journal: Journal) -> SweepState:
    """Return the current state of the sweep in `journal`."""
    header = journal.header
    trials = journal.trials
    total_count = header.config.sweep.trial_count
    unstarted_count = total_count - len(trials)
    is_out_of_time = header.is_out_of_time and journal.remaining_trial_count > 0
    status_counts = Counter(trial.status for trial in trials)

    label = format_status(header.status)
    if header.status == "FINISHED" and is_out_of_time:
        label = "out of time"
    elif header.status == "FINISHED" and status_counts["FAILED"]:
        label = "finished with failures"

    counts = Counter(trial.outcome for trial in trials if trial.status != "FINISHED")
    parts = [f"{status_counts['FINISHED']} of {total_count} runs completed"]
    parts += [f"{count} {outcome}" for outcome, count in counts.items()]
    if unstarted_count > 0:
        parts.append(f"{unstarted_count} not started")
    summary = f"{', '.join(parts)}."
    if header.status == "RUNNING" and (seconds_left := estimate_seconds_left(journal)):
        summary += f" About {format_duration(seconds_left)} left after the latest epoch."
    if header.status == "RUNNING" or not journal.remaining_trial_count:
        return SweepState(label, summary, "")

    unfinished_trials = journal.unfinished_trials
    retry_count = sum(trial.status == "FAILED" for trial in unfinished_trials)
    actions = {
        "retries {} failed": retry_count,
        "continues {} stopped": len(unfinished_trials) - retry_count,
        "starts {} new": unstarted_count,
    }
    effects = [action.format(count) for action, count in actions.items() if count > 0]
    summary += f" A resume {' and '.join(effects)} run(s)."
    resume_command = format_resume_command(header)
    if is_out_of_time:
        summary += " sweep.time_budget is exhausted, so it needs a longer one."
        resume_command += " sweep.time_budget=LONGER"
    return SweepState(label, summary, resume_command)


def format_title(journal: Journal) -> str:
    """Format the name, kind, id and state of `journal` as one line."""
    header = journal.header
    return f"{get_sweep_name(header)} {header.kind} {header.id}: {get_sweep_state(journal).label}"
