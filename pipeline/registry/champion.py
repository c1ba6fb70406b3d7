"""Deciding whether a new model version gets the alias `champion`."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from pipeline.errors import InputError, PipelineError

CHAMPION_ALIAS = "champion"
FINGERPRINT_TAG = "data.fingerprint.val"


class ChallengeScores(NamedTuple):
    """The values of one validation metric for the challenger and the champion."""

    metric: str
    challenger: float
    champion: float
    image_count: int | None = None  # set if both models were rescored


def decide_promotion(
    client: MlflowClient,
    challenger: ModelVersion,
    metrics: Sequence[str],
    force: bool,
    score_challenge: Callable[[str], ChallengeScores],
) -> tuple[bool, str]:
    """Return whether `challenger` becomes the champion, and the reason.

    The first of `metrics` that both versions have decides, unless `force` is set. If they did not
    log it on the same validation images, `score_challenge` is called with the champion's URI.
    """
    champion_number = client.get_registered_model(challenger.name).aliases.get(CHAMPION_ALIAS)
    if champion_number is None:
        return True, "no version had the alias"
    if str(champion_number) == str(challenger.version):
        return False, "this version already has the alias"
    if force:
        return True, f"forced, replacing version {champion_number}"
    champion = client.get_model_version(challenger.name, champion_number)
    remedy = "--force moves the alias anyway"
    if metrics[-1] not in challenger.tags:
        return False, f"version {challenger.version} has no validation score to compare; {remedy}"
    champion_tags = champion.tags
    if FINGERPRINT_TAG not in champion_tags:
        champion_tags = _derive_tags_from_run(client, champion, metrics)
    metric = next((key for key in metrics if key in champion_tags and key in challenger.tags), None)
    if metric and champion_tags[FINGERPRINT_TAG] == challenger.tags[FINGERPRINT_TAG]:
        scores = ChallengeScores(
            metric, float(challenger.tags[metric]), float(champion_tags[metric])
        )
    else:
        try:
            scores = score_challenge(f"models:/{challenger.name}/{champion_number}")
        except PipelineError as error:
            return False, f"version {champion_number} cannot be compared. {error} {remedy}"
    reason = f"{scores.metric} {scores.challenger:.4f} against {scores.champion:.4f}"
    reason += f" of version {champion_number}"
    if scores.image_count:
        reason += f", on {scores.image_count:,} validation images that neither was trained on"
    if scores.challenger > scores.champion:
        return True, reason
    return False, f"{reason}; {remedy}"


def get_model_id(version: ModelVersion) -> str | None:
    """Return the id of the logged model that `version` was registered from, if any."""
    match = re.search(r"\bm-[0-9a-f]{32}\b", version.source or "")
    return version.model_id or (match[0] if match else None)


def find_source_run(client: MlflowClient, model_id: str | None) -> tuple[Run, int]:
    """Return the run that logged the model `model_id`, and the step at which it did.

    Raises:
        MlflowException: The model or the run does not exist.
        InputError: The run does not list the model as an output.
    """
    run = client.get_run(client.get_logged_model(model_id).source_run_id)
    for output in run.outputs.model_outputs:
        if output.model_id == model_id:
            return run, output.step
    raise InputError(f"Run {run.info.run_id} does not list the model {model_id} as an output.")


def _derive_tags_from_run(
    client: MlflowClient, version: ModelVersion, metrics: Sequence[str]
) -> dict[str, str]:
    """Read the scores and the fingerprint from the run: a version made in the UI has no tags."""
    with suppress(MlflowException, KeyError, InputError):
        if model_id := get_model_id(version):
            run, step = find_source_run(client, model_id)
            tags: dict[str, str] = {}
            for metric in metrics:
                history = client.get_metric_history(run.info.run_id, metric)
                tags |= {entry.key: repr(entry.value) for entry in history if entry.step == step}
            return tags | {FINGERPRINT_TAG: run.data.tags[FINGERPRINT_TAG]}
    return {}
