"""Links into the MLflow UI, and the description on a sweep's page."""

import json
import shlex

from pipeline.journal.records import JournalHeader
from pipeline.journal.store import Journal
from pipeline.sweeps.formatting import (
    format_mean_and_std,
    format_plugin_options,
    format_reproduce_command,
)
from pipeline.sweeps.ranking import LeaderboardRow, build_leaderboard_rows
from pipeline.sweeps.state import get_sweep_state

# Without this query parameter, MLflow opens its view for language models.
WORKFLOW_QUERY = "workflowType=machine_learning"
DESCRIPTION_TAG = "mlflow.note.content"
TEST_SCORE_HINT = (
    "`capsnet register` computes the test score, also for a version that was registered in the UI."
)
RANK_METRIC = "rank"
EPOCH_RECONSTRUCTIONS_PATH = "reconstructions-by-epoch.png"
MAX_LINE_LENGTH = 60  # in characters; a longer line of code widens the page


def get_best_metric_key(metric: str) -> str:
    """Return the MLflow key for the validation `metric` at a trial's best epoch."""
    return metric.replace("val/", "val/best_")


def get_view_tag(header: JournalHeader) -> str:
    """Return the key of the experiment tag that stores the sweep's saved view."""
    return f"mlflow.sharedViewState.{header.id}"


def build_view_state(header: JournalHeader) -> str:
    """Return the JSON of the sweep's saved view: its trials by rank, with outcome and score."""
    rank_column = f"metrics.`{RANK_METRIC}`"
    score_column = f"metrics.`{get_best_metric_key(header.config.sweep.ranking_metric)}`"
    name_column = "attributes.`Run Name`"
    outcome_column = "tags.`capsnet.outcome`"
    columns = [rank_column, score_column, outcome_column, "attributes.`Duration`"]
    state = {
        "searchFilter": f"tags.`capsnet.sweep` = '{header.id}'",
        "orderByKey": rank_column,
        "orderByAsc": True,
        "selectedColumns": columns,
        "columnOrder": [name_column, *columns],
        "columnWidths": {name_column: 400, score_column: 150, outcome_column: 140},  # in pixels
    }
    return json.dumps(state)


def get_runs_page(header: JournalHeader) -> str:
    """Return the URL fragment of the experiment's runs, in the sweep's saved view if it has one."""
    page = f"#/experiments/{header.experiment_id}/runs?{WORKFLOW_QUERY}"
    return f"{page}&viewStateShareKey={header.id}" if header.has_view else page


def format_run_description(journal: Journal) -> str:
    """Return the Markdown description of the top run: progress, best result and next commands."""
    header = journal.header
    sweep = header.config.sweep
    rows = [row for row in build_leaderboard_rows(journal.trials, sweep) if row.best_epochs]
    state = get_sweep_state(journal)
    paragraphs = [f"**{state.label.capitalize()}:** {state.summary}"]
    commands = [state.resume_command] if state.resume_command else []
    if rows:
        paragraphs.append(_format_best_result(journal, rows[0], len(rows)))
        paragraphs.append(TEST_SCORE_HINT)
        commands.append(f"capsnet register {header.id} --name NAME{format_plugin_options(header)}")
        best_trial = rows[0].trials[0]
        if not best_trial.exploits:
            commands.append(format_reproduce_command(header, best_trial))
    else:
        paragraphs.append("No trial has a result.")
    # Use an indented code block, since a backtick in a path could close a fenced one.
    code = [f"    {line}" for command in commands for line in _wrap_command(command).splitlines()]
    return "\n\n".join([*paragraphs, "\n".join(code)]).strip()


def _format_best_result(journal: Journal, row: LeaderboardRow, point_count: int) -> str:
    header = journal.header
    trial = row.trials[0]
    if row.get_scores():
        text = f"**{header.config.sweep.ranking_metric} {format_mean_and_std(row.get_scores())}**"
    else:
        text = "Trained on the training and validation splits; the model was saved"
    if len(row.best_epochs) > 1:
        text += f", the mean of {len(row.best_epochs)} runs"
    else:
        text += f" in epoch {row.best_epochs[0].number}"
    page = f"#/experiments/{header.experiment_id}/runs/{trial.sent.run_id}"
    if header.kind == "sweep":
        prefix = "Best so far" if journal.remaining_trial_count else f"Best of {point_count}"
        text = f"{prefix}: [trial {trial.number}]({page}?{WORKFLOW_QUERY}), with {text}"
        text += f". [All trials, the best first]({get_runs_page(header)})"
    has_figures = header.config.pictures and header.status == "FINISHED"
    if has_figures and row.best_epochs[0].metrics.get("val/reconstruction_loss"):
        # Link to the artifact, since the "Model metrics" tab lists every parameter above the image.
        image_url = f"{page}/artifacts/{EPOCH_RECONSTRUCTIONS_PATH}?{WORKFLOW_QUERY}"
        text += f". [Its reconstructions by epoch]({image_url})"
    return f"{text}."


def _wrap_command(command: str) -> str:
    """Wrap a shell `command` with line continuations, keeping options beside their values."""
    lines = [""]
    for word in map(shlex.quote, shlex.split(command)):
        can_break = lines[-1] and not lines[-1].endswith(("--name", "--plugin"))
        if can_break and len(lines[-1]) + len(word) >= MAX_LINE_LENGTH:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines).strip()
