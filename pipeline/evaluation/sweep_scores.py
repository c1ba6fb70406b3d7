"""Test scores for every hyperparameter point of a sweep, as an ablation study needs."""

from collections.abc import Iterator, Sequence

from capsnet.recording import RESERVED_NAMES
from pipeline.config.schema import Data
from pipeline.console import print_message, track_progress
from pipeline.errors import InputError
from pipeline.evaluation.perturbations import Perturbation, describe_perturbations
from pipeline.evaluation.results import Evaluation, PointScores
from pipeline.evaluation.scoring import evaluate_model
from pipeline.inference.model_loading import load_predictor
from pipeline.inference.model_sources import read_epoch_checkpoint
from pipeline.journal.records import Trial
from pipeline.journal.store import Journal
from pipeline.sweeps.comparison import get_loss_settings
from pipeline.sweeps.formatting import get_display_metrics
from pipeline.sweeps.ranking import build_leaderboard_rows
from pipeline.tracking import lookup
from pipeline.training.messages import Epoch


def score_points(
    journal: Journal, data: Data | None, perturbations: Sequence[Perturbation] = ()
) -> Iterator[PointScores]:
    """Yield the scores of each hyperparameter point, ordered by validation score alone.

    Each trial is scored on `data`, or else on its own test set. A point gets no test scores if
    one of its checkpoints is unrecoverable.

    Raises:
        InputError: The sweep has no trained model.
    """
    sweep = journal.header.config.sweep
    leaderboard = build_leaderboard_rows(journal.trials, sweep)
    rows = [row for row in leaderboard if row.best_epochs and not row.trials[0].discarded]
    if not rows:
        raise InputError(f"{journal.header.id} has no trained model.")
    validation_keys = get_display_metrics(sweep)
    for row in track_progress(rows, "Scoring the points", len(rows)):
        runs = sorted(zip(row.trials, row.best_epochs, strict=False), key=lambda run: run[0].number)
        metrics: dict[str, list[float]] = {}
        is_complete = True
        for trial, epoch in runs:
            scores = {
                key: value
                for key, value in epoch.metrics.items()
                if key in validation_keys or _is_routing_metric(key, epoch)
            }
            try:
                scores |= evaluate_trial(journal, trial, epoch, data, perturbations).metrics
            except lookup.UnrecoverableFileError as error:
                print_message(
                    f"{error} Omitting the test scores of its hyperparameter point.", "yellow"
                )
                is_complete = False
            for key, value in scores.items():
                metrics.setdefault(key, []).append(value)
        if not is_complete:
            metrics = {key: values for key, values in metrics.items() if key.startswith("val/")}
        params = row.trials[0].get_display_params(row.best_epochs[0].number, sweep.space)
        run_ids = [trial.sent.run_id for trial, _ in runs]
        outcomes = sorted({trial.outcome for trial in row.trials})
        loss = get_loss_settings(journal.header.config, row)
        descriptions = describe_perturbations(perturbations)
        yield PointScores(
            params, run_ids, metrics, ", ".join(outcomes), row.cost, loss, descriptions
        )


def _is_routing_metric(key: str, epoch: Epoch) -> bool:
    """Return whether `key` is the validation value of a routing's `add_loss` or `log_metric`."""
    stage, _, name = key.partition("/")
    return stage == "val" and f"train/{name}" in epoch.metrics and name not in RESERVED_NAMES


def evaluate_trial(
    journal: Journal,
    trial: Trial,
    epoch: Epoch,
    data: Data | None = None,
    perturbations: Sequence[Perturbation] = (),
) -> Evaluation:
    """Score the checkpoint of `trial` at `epoch` on `data`, or else on its own test set.

    Raises:
        UnrecoverableFileError: Every copy of the checkpoint is corrupt or missing.
    """
    content = read_epoch_checkpoint(journal, trial, epoch)
    model = load_predictor(content, f"Trial {trial.number}")
    return evaluate_model(model, data, perturbations=perturbations)
