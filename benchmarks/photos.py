"""Test scores of the `photos` recipe over 3 seeds, and of a tuned linear head on the same backbone.

python -m benchmarks.photos PATH [key=value ...]

The linear head's features and L2 penalty are chosen by 5-fold cross-validation on the training and
validation images, and it is then fitted on all of them. Both use the cache in CAPSNET_HOME.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pipeline
from pipeline.commands import pretrained
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import load_config
from pipeline.training.features import FeatureExtractor, View

PARAMETER_GRID = {"logisticregression__C": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1]}


def evaluate_linear_head(overrides: list[str]) -> None:
    """Tune a logistic regression on the features of `photos` with `overrides`; print its scores."""
    plan = make_plan(load_config("photos", overrides), partial(load_new_datasets, ()))
    plan = plan.with_weights(partial(pretrained.fetch_weights, parent_checkpoint=None))
    (dataset,) = pretrained.prepare_features(
        plan.datasets, plan.boundary_configs, plan.weights
    ).values()
    (backbone,) = dataset.pretrained.values()
    (weights,) = plan.weights.values()
    model_settings = plan.config.model
    labels = dataset.snapshot.labels
    training_rows = np.append(dataset.train, dataset.val)
    training_features = backbone.features[0][training_rows]
    extractor = FeatureExtractor(
        backbone.architecture, weights["state"], dataset, dataset.test, torch.device("cpu")
    )
    view = View(model_settings["pool"], model_settings["feature_depths"])
    test_features = extractor.get_features(view, "fp32")[dataset.test]
    channels_per_depth = test_features.shape[1] // model_settings["feature_depths"]
    reductions: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "the mean of the last maps": lambda maps: maps[:, -channels_per_depth:].mean((2, 3)),
        "the mean of all maps": lambda maps: maps.mean((2, 3)),
        "the full input of the capsules": lambda maps: maps.reshape(len(maps), -1),
    }
    auc_scorer = "roc_auc_ovr" if len(dataset.classes) > 2 else "roc_auc"
    searches = {}
    for name, reduce_maps in reductions.items():
        search = GridSearchCV(
            make_pipeline(StandardScaler(), LogisticRegression(tol=1e-3, max_iter=1000)),
            PARAMETER_GRID,
            scoring={"accuracy": "accuracy", "auc": auc_scorer},
            refit="auc",
            cv=StratifiedKFold(5, shuffle=True, random_state=0),
        )
        searches[name] = search.fit(reduce_maps(training_features), labels[training_rows])
    best_name = max(searches, key=lambda name: searches[name].best_score_)
    search = searches[best_name]
    print(f"Linear head on {best_name}, {search.best_params_}")
    for metric, scorer in search.scorer_.items():
        cv_score = search.cv_results_[f"mean_test_{metric}"][search.best_index_]
        test_score = scorer(search, reductions[best_name](test_features), labels[dataset.test])
        print(f"  {metric}: {cv_score:.3f} in cross-validation, {test_score:.3f} on the test set")


def main() -> None:
    overrides = [f"data.path={sys.argv[1]}", *sys.argv[2:]]
    results = pipeline.sweep("photos", [*overrides, "pictures=false"], seeds=3)
    (point,) = pipeline.evaluate_all(results.sweep_id)
    print("Capsules")
    for metric in "accuracy", "auc":
        scores = np.array(point.metrics[f"test/{metric}"])
        print(f"  {metric}: {scores.mean():.3f} on the test set, from {scores.round(3)}")
    evaluate_linear_head(overrides)


if __name__ == "__main__":
    main()
