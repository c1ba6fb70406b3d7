"""Combining the seeds and folds of one hyperparameter point into a model to register."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mlflow import MlflowClient

from capsnet.checkpoint import (
    ENSEMBLE_FORMAT_VERSION,
    FORMAT_KEY,
    MEMBERS_KEY,
    serialize_checkpoint,
)
from capsnet.label_metrics import compute_label_metrics
from capsnet.labels import Predictions, predict_labels
from capsnet.objective import Objective
from capsnet.serving.predictor import Predictor
from pipeline.config.schema import Config
from pipeline.console import print_message, show_spinner
from pipeline.data.records import Split
from pipeline.errors import InputError
from pipeline.evaluation.model_data import get_manifests, load_own_dataset
from pipeline.evaluation.scoring import predict_rows
from pipeline.inference.model_loading import load_predictor
from pipeline.journal.records import Trial
from pipeline.journal.store import Journal
from pipeline.registry import packaging
from pipeline.registry.champion import FINGERPRINT_TAG
from pipeline.sweeps.ranking import build_leaderboard_rows
from pipeline.tracking import store
from pipeline.tracking.metadata import build_trial_config, build_trial_params
from pipeline.training.decision_rule import fit_decision_rule
from pipeline.training.messages import Epoch
from pipeline.training.provenance import pack_manifests

ENSEMBLE_TAG = "ensemble"  # a hash of the members' runs and epochs
# The entries of a trial's checkpoint that do not apply to an ensemble.
MEMBER_ONLY_KEYS = ("state_dict", "calibration", "validation_scores", "epoch", "global_step")


class Member(NamedTuple):
    """A trial, its best epoch, and that epoch's checkpoint."""

    trial: Trial
    epoch: Epoch
    checkpoint: dict[str, Any]


def prepare_ensemble(
    client: MlflowClient, journal: Journal, trials: Sequence[Trial]
) -> packaging.Candidate:
    """Combine the point of the best of `trials`, and calibrate it on out-of-fold scores.

    Raises:
        InputError: The point has fewer than two usable trials, or validation images are missing.
        UnrecoverableFileError: Every copy of a member's checkpoint is corrupt or missing.
    """
    selection = _select_members(client, journal, trials)
    with show_spinner(f"Loading {len(selection)} checkpoints"):
        members = _load_members(journal, selection)
    config = build_trial_config(journal.header.config, members[0].trial)
    folds = defaultdict(list)
    for member in members:
        folds[member.trial.data["val"]].append(member)
    predictions = _predict_out_of_fold(list(folds.values()))
    first = members[0].checkpoint
    settings = first["hyper_parameters"]
    labels_per_image = settings["labels_per_image"]
    objective = Objective(
        settings["model"], settings["loss"], settings["metrics"], labels_per_image
    )
    entries, threshold_metrics = fit_decision_rule(
        predictions,
        config.train,
        first.get("positive", 1),
        labels_per_image,
        objective.compute_metrics,
    )
    values = compute_label_metrics(predictions) | objective.compute_metrics(predictions)
    metrics = {f"val/{name}": value for name, value in values.items()} | threshold_metrics
    model = _combine_members(members, entries)
    # Scores that are pooled over folds are comparable only with those over the same folds.
    fingerprint = _hash_value(sorted(folds)) if len(folds) > 1 else next(iter(folds))
    key = _hash_value([(journal.header.id, trial.number, epoch.time) for trial, epoch in selection])
    tags = {FINGERPRINT_TAG: fingerprint, ENSEMBLE_TAG: key, "members": str(len(members))}
    log_model = partial(_log_ensemble, client, journal, model, config, key)
    return packaging.Candidate(model, journal.header.run_id, metrics, tags, log_model)


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _select_members(
    client: MlflowClient, journal: Journal, trials: Sequence[Trial]
) -> list[tuple[Trial, Epoch]]:
    """Return the trials that the point's mean score counts, except those whose run is deleted."""
    sweep = journal.header.config.sweep
    run_count = sweep.runs_per_point
    if run_count == 1:
        raise InputError(
            f"--ensemble needs several seeds or folds, but {journal.header.id} has one run for "
            "each point. Train with --seeds N or --folds N."
        )
    best_trial = trials[0]
    if len(trials) > 1:
        best_trial, _ = packaging.find_best_available_trial(client, journal, trials)
    point = best_trial.number // run_count
    point_trials = [trial for trial in journal.trials if trial.number // run_count == point]
    omitted = {
        trial.number: "its run is deleted"
        for trial in point_trials
        if trial.sent.run_id and store.get_run_state(client, trial.sent.run_id) != "active"
    }
    rows = build_leaderboard_rows([t for t in point_trials if t.number not in omitted], sweep)
    selection = [pair for row in rows for pair in zip(row.trials, row.best_epochs, strict=False)]
    omitted |= {t.number: t.outcome for row in rows for t in row.trials[len(selection) :]}
    summary = f"{len(selection)} of the point's {run_count} runs" + "".join(
        f"; trial {number} is omitted ({cause})" for number, cause in sorted(omitted.items())
    )
    if len(selection) < 2:
        raise InputError(f"--ensemble needs at least 2 members, but found {summary}.")
    if len({trial.data["test"] for trial, _ in selection}) > 1:
        raise InputError("--ensemble needs one test set, but the point's runs have different ones.")
    print_message(f"Combining {summary}", "yellow" if len(selection) < run_count else None)
    return sorted(selection, key=lambda pair: pair[0].number)


def _load_members(journal: Journal, selection: Sequence[tuple[Trial, Epoch]]) -> list[Member]:
    """Read the checkpoints. Equal weights become one tensor, which `torch.save` stores once."""
    members: list[Member] = []
    for trial, epoch in selection:
        model = packaging.load_trial_model(journal, trial, epoch, "cpu")
        checkpoint = {**model.checkpoint, "manifests": pack_manifests(get_manifests(model))}
        members.append(Member(trial, epoch, checkpoint))
        weights = checkpoint["state_dict"]
        for key, first_weight in members[0].checkpoint["state_dict"].items():
            if torch.equal(weights[key], first_weight):
                weights[key] = first_weight
    return members


def _combine_members(
    members: Sequence[Member], entries: Mapping[str, Any] | None = None
) -> Predictor:
    """Return the ensemble of `members`, with the additional checkpoint `entries`.

    It has every member's manifests, so an image that any of them saw counts as seen.
    """
    manifests = {
        packed.numpy().tobytes(): packed
        for member in members
        for packed in member.checkpoint["manifests"]
    }
    records = [
        {"run_id": trial.sent.run_id, "epoch": epoch.number, "state_dict": checkpoint["state_dict"]}
        for trial, epoch, checkpoint in members
    ]
    checkpoint = {
        **{key: item for key, item in members[0].checkpoint.items() if key not in MEMBER_ONLY_KEYS},
        FORMAT_KEY: ENSEMBLE_FORMAT_VERSION,
        MEMBERS_KEY: records,
        "manifests": list(manifests.values()),
        **(entries or {}),
    }
    return load_predictor(bytes(serialize_checkpoint(checkpoint)), "The ensemble")


def _predict_out_of_fold(folds: Sequence[Sequence[Member]]) -> Predictions:
    """Score each fold's validation images with that fold's members alone, and pool the results."""
    outputs = []
    for members in folds:
        model = _combine_members(members)
        dataset = load_own_dataset(model)
        if missing_count := dataset.count_missing_images(Split.VAL):
            raise InputError(
                f"{missing_count:,} validation images of trial {members[0].trial.number} are no "
                f"longer in {dataset.data.path or dataset.data.name}. Restore them, since the "
                "ensemble is calibrated on them."
            )
        outputs.append(predict_rows(model, dataset, dataset.val))
    scores, truth = map(torch.cat, zip(*outputs, strict=True))
    guess = predict_labels(scores, model.labels_per_image)
    return Predictions(scores, truth, guess, model.labels_per_image != 1)


def _log_ensemble(
    client: MlflowClient, journal: Journal, model: Predictor, config: Config, key: str
) -> str:
    """Log `model` under the sweep's top run, or repair its logged copy, and return the URI."""
    header = journal.header
    name = packaging.format_model_name(header, f"ensemble-{key}")
    if models := client.search_logged_models([header.experiment_id], f"name = '{name}'"):
        model_id: str = models[0].model_id
    else:
        params = build_trial_params(config)
        for member_key in "seed", "data.fold":
            params.pop(member_key, None)
        model_id = client.create_logged_model(
            header.experiment_id, name, header.run_id, params=params
        ).model_id
    uri = f"models:/{model_id}"
    if not packaging.is_intact_model(uri):
        packaging.log_model_files(client, model, header.run_id, model_id)
    client.finalize_logged_model(model_id, "READY")
    return uri
