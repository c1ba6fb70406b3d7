"""Rescoring a champion and its challenger when they were validated on different images."""

from collections.abc import Sequence

from capsnet.serving.predictor import Predictor
from pipeline.data.records import Split
from pipeline.errors import InputError
from pipeline.evaluation.model_data import get_manifests, load_own_dataset
from pipeline.evaluation.paired import compute_metric, predict_paired, select_unseen_rows
from pipeline.inference.model_loading import open_model
from pipeline.registry.champion import ChallengeScores

MIN_IMAGE_COUNT = 30  # or half of the challenger's validation images, if that is fewer


def score_challenge(
    challenger: Predictor, metrics: Sequence[str], champion_uri: str
) -> ChallengeScores:
    """Score both models on the challenger's validation images that neither was trained on.

    The first of `metrics` that is defined on those images is used.

    Raises:
        InputError: The champion cannot be run, too few images remain, or no metric is defined.
    """
    champion = open_model(champion_uri)
    dataset = load_own_dataset(challenger)
    if not get_manifests(champion, dataset.data):
        raise InputError("Its checkpoint does not list its training images.")
    models = challenger, champion
    rows = select_unseen_rows(models, dataset, Split.VAL)
    if not len(rows) or len(rows) < min(MIN_IMAGE_COUNT, len(dataset.val) / 2):
        raise InputError(
            f"Only {len(rows):,} of the {len(dataset.val):,} validation images are outside "
            "the training splits of both models."
        )
    challenger_predictions, champion_predictions = predict_paired(models, dataset, rows).predictions
    for metric in metrics:
        name = metric.removeprefix("val/")
        challenger_score = compute_metric(name, challenger_predictions)
        champion_score = compute_metric(name, champion_predictions)
        if challenger_score is not None and champion_score is not None:
            return ChallengeScores(metric, challenger_score, champion_score, len(rows))
    raise InputError(f"{metrics[-1]} is undefined on the validation images.")
