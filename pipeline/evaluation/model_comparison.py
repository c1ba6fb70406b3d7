"""`capsnet compare` for models: a paired test on images that none of them has seen."""

from collections.abc import Mapping, Sequence

from capsnet.serving.predictor import Predictor
from pipeline.config.schema import FIXED_METRICS, Data
from pipeline.data.records import Split
from pipeline.errors import InputError, format_suggestion
from pipeline.evaluation.forward_pass import build_objective
from pipeline.evaluation.model_data import load_own_dataset, load_unseen_dataset
from pipeline.evaluation.paired import (
    compute_metric,
    compute_p_value,
    predict_paired,
    select_unseen_rows,
)
from pipeline.evaluation.perturbations import Perturbation, describe_perturbations
from pipeline.sweeps.comparison import ComparisonResult, trim_loss_settings

COMPARABLE_METRICS = [metric.replace("val/", "test/") for metric in FIXED_METRICS]


def compare_models(
    models: Mapping[str, Predictor],
    metric: str,
    data: Data | None,
    perturbations: Sequence[Perturbation] = (),
) -> list[ComparisonResult]:
    """Compare each model with the first, which is the baseline.

    Args:
        models: The models, keyed by the name that the user passed.
        metric: One of COMPARABLE_METRICS.
        data: The images to score. If None, the model test set with the most unseen images.
        perturbations: Each gives a further score. The last one replaces `metric` in the test.

    Raises:
        InputError: `metric` is unknown or undefined, or no unseen image remains.
    """
    if metric not in COMPARABLE_METRICS:
        raise InputError(
            f"Models cannot be compared by {metric}. "
            f"{format_suggestion(metric, COMPARABLE_METRICS)}"
        )
    predictors = list(models.values())
    candidates, errors = [], []
    for model in reversed(predictors):
        try:
            dataset = load_unseen_dataset(model, data) if data else load_own_dataset(model)
            candidates.append((dataset, select_unseen_rows(predictors, dataset, Split.TEST)))
        except InputError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    dataset, rows = max(candidates, key=lambda candidate: len(candidate[1]))
    if not len(rows):
        raise InputError(
            "Every test image was used to train or validate one of the models. "
            "Set data.path=PATH to new images."
        )
    metric_name = metric.removeprefix("test/")
    metrics_by_model: list[dict[str, list[float]]] = [{} for _ in models]
    for perturbation in None, *perturbations:
        metric = f"{perturbation.name if perturbation else 'test'}/{metric_name}"
        predictions, unit_ids = predict_paired(predictors, dataset, rows, perturbation)
        for metrics, model_predictions in zip(metrics_by_model, predictions, strict=True):
            score = compute_metric(metric_name, model_predictions)
            if score is None:
                raise InputError(
                    f"{metric} is undefined, since all unseen images have the same class."
                )
            metrics[metric] = [score]
    results: list[ComparisonResult] = []
    for index, (name, model) in enumerate(models.items()):
        (score,) = metrics_by_model[index][metric]
        difference = p_value = None
        if results:
            difference = score - results[0].mean
            p_value = compute_p_value(metric_name, predictions[0], predictions[index], unit_ids)
        loss_settings = build_objective(model).settings
        results.append(
            ComparisonResult(
                id=name,
                name=name,
                params={},
                metric=metric,
                scores=[score],
                mean=score,
                std=None,
                cost={},
                difference=difference,
                p_value=p_value,
                image_count=len(rows),
                metrics=metrics_by_model[index],
                loss=trim_loss_settings(loss_settings, model.net.decoder is not None),
                perturbations=describe_perturbations(perturbations),
                image_shape=model.net.image_shape,
            )
        )
    return results
