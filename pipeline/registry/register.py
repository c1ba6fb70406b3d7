"""Registering the best epoch of the best trial, or an ensemble, as a version, and promoting it."""

import json
from collections.abc import Mapping, Sequence
from functools import partial

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from capsnet.serving.predictor import Predictor
from pipeline.config.schema import FIXED_METRICS, Config
from pipeline.console import show_spinner
from pipeline.data.batches import get_first_batch
from pipeline.environment import get_home_directory, retry_http_requests
from pipeline.evaluation.model_data import load_own_dataset
from pipeline.evaluation.scoring import evaluate_dataset
from pipeline.journal.records import Trial
from pipeline.journal.store import Journal
from pipeline.registry import packaging
from pipeline.registry.challenge import score_challenge
from pipeline.registry.champion import CHAMPION_ALIAS, FINGERPRINT_TAG, decide_promotion
from pipeline.registry.ensemble import ENSEMBLE_TAG, prepare_ensemble
from pipeline.registry.results import Registration
from pipeline.tracking import store
from pipeline.tracking.metadata import build_datasets

VERIFICATION_IMAGE_COUNT = 37
IDENTITY_TAGS = ("epoch", ENSEMBLE_TAG)  # with the run, they identify a version's weights
VERSIONS_TAG = "mlflow.modelVersions"  # the UI links a logged model to its versions by this tag


@retry_http_requests()
def register_best_model(
    journal: Journal, trials: Sequence[Trial], name: str, force: bool, ensemble: bool = False
) -> Registration:
    """Test, log and register the best of `trials`. A repeated call returns the same version.

    Args:
        journal: The sweep or run that `trials` belong to.
        trials: The candidates.
        name: The name of the registered model.
        force: Assign the alias `champion` without comparing scores.
        ensemble: Register all seeds and folds of the best trial's point as one model.

    Raises:
        InputError: No trial has a usable checkpoint, or the model's test images are missing.
        PipelineError: The MLflow store fails, or the logged model does not match its checkpoint.
    """
    config = journal.header.config
    with store.open_client() as client:
        candidate = (prepare_ensemble if ensemble else _prepare_best_trial)(client, journal, trials)
        model = candidate.model
        with show_spinner("Loading the test images"):
            dataset = load_own_dataset(model)
            batch_size = min(VERIFICATION_IMAGE_COUNT, model.batch_size)
            batch = get_first_batch(dataset, dataset.test, batch_size)
        test_metrics = evaluate_dataset(model, dataset).metrics
        metrics = candidate.metrics | test_metrics
        tags = {key: repr(value) for key, value in metrics.items()} | candidate.tags
        promotion_metrics = _select_promotion_metrics(config)
        get_home_directory().mkdir(parents=True, exist_ok=True)
        with FileLock(get_home_directory() / "registry.lock"):
            with show_spinner("Logging the model and loading it back"):
                logged_uri = candidate.log_model()
                packaging.verify_logged_model(logged_uri, model, batch.images.numpy())
            model_id = logged_uri.removeprefix("models:/")
            if candidate.log_test_scores:
                candidate.log_test_scores(model_id, test_metrics)
            version = _get_or_create_version(client, name, model_id, candidate.run_id, tags)
            number = int(version.version)
            version_uri = f"models:/{name}/{number}"
            if not version.description:
                description = _format_description(version_uri, model, metrics)
                client.update_model_version(name, str(number), description)
            rescore = partial(score_challenge, model, promotion_metrics)
            promoted, reason = decide_promotion(client, version, promotion_metrics, force, rescore)
            if promoted:
                client.set_registered_model_alias(name, CHAMPION_ALIAS, str(number))
    return Registration(name, number, version_uri, promoted, reason, metrics, promotion_metrics[0])


def _prepare_best_trial(
    client: MlflowClient, journal: Journal, trials: Sequence[Trial]
) -> packaging.Candidate:
    trial, epoch = packaging.find_best_available_trial(client, journal, trials)
    with show_spinner("Loading the best checkpoint"):
        model = packaging.load_trial_model(journal, trial, epoch)

    def log_test_scores(model_id: str, scores: Mapping[str, float]) -> None:
        logged_metrics = client.get_logged_model(model_id).metrics or ()
        if not any(metric.key == "test/accuracy" for metric in logged_metrics):
            test_set = build_datasets(journal.header.config, trial)["test"]
            packaging.log_scores(client, trial, epoch, model_id, test_set, scores)

    return packaging.Candidate(
        model,
        str(trial.sent.run_id),
        {key: value for key, value in epoch.metrics.items() if key.startswith("val/")},
        {FINGERPRINT_TAG: trial.data["val"], "epoch": str(epoch.number)},
        partial(packaging.log_model, client, journal, trial, epoch),
        log_test_scores,
    )


def _select_promotion_metrics(config: Config) -> list[str]:
    """Return the metrics that compare versions, in order of preference.

    Losses depend on the settings, so they are not comparable between versions.
    """
    is_balanced = config.train.class_weights == "balanced"
    fallback = "val/balanced_accuracy" if is_balanced else "val/accuracy"
    return [metric for metric in (config.sweep.metric, fallback) if metric in FIXED_METRICS]


def _get_or_create_version(
    client: MlflowClient, name: str, model_id: str, run_id: str, tags: dict[str, str]
) -> ModelVersion:
    """Return the version of `model_id`, creating it unless a command or the UI already has."""
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise

    def find_version_numbers() -> list[int]:
        numbers = []
        for version in client.search_model_versions(f"name = '{name}'"):
            is_same_model = False
            if version.run_id == run_id:  # Unity Catalog's search results have no tags
                version_tags = client.get_model_version(name, str(version.version)).tags
                is_same_model = all(version_tags.get(key) == tags.get(key) for key in IDENTITY_TAGS)
            if model_id in version.source or (
                is_same_model and packaging.has_model(client, version.source)
            ):
                numbers.append(int(version.version))
        return numbers

    numbers = find_version_numbers()
    if not numbers:
        uri = f"models:/{model_id}"
        created = client.create_model_version(name, uri, run_id, tags, model_id=model_id)
        numbers = find_version_numbers()
        if int(created.version) != min(numbers):  # another machine registered it concurrently
            client.delete_model_version(name, str(created.version))
    number = str(min(numbers))
    version = client.get_model_version(name, number)
    for key in tags.keys() - version.tags.keys():
        client.set_model_version_tag(name, number, key, tags[key])
    links = json.loads(client.get_logged_model(model_id).tags.get(VERSIONS_TAG, "[]"))
    if not any(link["name"] == name and str(link["version"]) == number for link in links):
        links.append({"name": name, "version": version.version})
        client.set_logged_model_tags(model_id, {VERSIONS_TAG: json.dumps(links)})
    return client.get_model_version(name, number)


def _format_description(uri: str, model: Predictor, metrics: Mapping[str, float]) -> str:
    """Return the Markdown description of the model version at `uri`."""
    data_settings = model.checkpoint["data"]["settings"]
    shape = ", ".join(map(str, model.image_shape))
    splits = {"val/accuracy": "validation", "test/accuracy": "test"}
    scores = [f"{metrics[key]:.2%} on {split}" for key, split in splits.items() if key in metrics]
    kind, member_count = model.net.settings["kind"], len(model.member_run_ids)
    subject = f"An ensemble of {member_count} {kind} models" if member_count else f"A {kind} model"
    return (
        f"{subject} for {len(model.classes)} classes. "
        f"Accuracy: {', '.join(scores)}. "
        f"It was trained on:\n\n    {data_settings['path'] or data_settings['name']!r}\n\n"
        f"It takes float32 `[N, {shape}]` in 0..1, or an array of base64-encoded image files:\n\n"
        f'    model = mlflow.pyfunc.load_model("{uri}")\n'
        '    model.predict(images)["label"]'
    )
