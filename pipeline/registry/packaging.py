"""Logging a checkpoint as an MLflow model that needs neither this project nor a pickle."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mlflow import MlflowClient, pyfunc
from mlflow.entities import Dataset, LoggedModelOutput, Metric
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

import capsnet
from capsnet.checkpoint import serialize_checkpoint
from capsnet.serving.predictor import Predictor
from pipeline.config.devices import override_device
from pipeline.config.plugins import iter_imported_modules
from pipeline.config.resolve import apply_params
from pipeline.config.schema import FIXED_METRICS
from pipeline.errors import InputError, PipelineError
from pipeline.inference.model_loading import load_predictor
from pipeline.inference.model_sources import (
    add_default_device,
    download_model,
    read_epoch_checkpoint,
)
from pipeline.journal.records import JournalHeader, Trial
from pipeline.journal.store import Journal
from pipeline.registry.champion import find_source_run, get_model_id
from pipeline.sweeps.formatting import format_plugin_options, format_resume_command, get_source_name
from pipeline.sweeps.ranking import find_best_trial
from pipeline.tracking import lookup, store
from pipeline.tracking.metadata import build_datasets, build_trial_params
from pipeline.tracking.pages import DESCRIPTION_TAG, TEST_SCORE_HINT, get_best_metric_key
from pipeline.training.messages import Epoch
from pipeline.training.provenance import read_stored_plugins

MODEL_DIRECTORY = "model"
REQUIREMENTS = ("mlflow", "numpy", "pillow", "pydantic", "torch")
# The modules through which pydicom decodes compressed files, if they are installed.
DICOM_DECODER_MODULES = ("pylibjpeg", "libjpeg", "openjpeg", "rle", "jpeg_ls", "gdcm")


class Candidate(NamedTuple):
    """A model to register: one trial's, or an ensemble."""

    model: Predictor
    run_id: str
    metrics: dict[str, float]  # on the validation images
    tags: dict[str, str]  # the fingerprint of those images, and what identifies the weights
    log_model: Callable[[], str]  # returns the logged model's URI
    log_test_scores: Callable[[str, Mapping[str, float]], None] | None = None  # takes its id first


def find_best_available_trial(
    client: MlflowClient, journal: Journal, trials: Sequence[Trial]
) -> tuple[Trial, Epoch]:
    """Return the best of `trials` whose run and weights are not deleted, and its best epoch.

    Raises:
        InputError: No such trial has a result, or the best one is not logged to MLflow yet.
    """
    header = journal.header
    while best := find_best_trial(trials, header.config.sweep):
        best_trial, _ = best
        run_id = best_trial.sent.run_id
        if run_id is None:
            raise InputError(
                f"Trial {best_trial.number}, the best one, is not logged to MLflow yet. "
                f"Run: {format_resume_command(header)}"
            )
        if store.get_run_state(client, run_id) == "active" and not best_trial.discarded:
            return best
        trials = [trial for trial in trials if trial is not best_trial]
    raise InputError(f"{header.id} has no trial with a result to register.")


def load_trial_model(
    journal: Journal, trial: Trial, epoch: Epoch, device: str | None = None
) -> Predictor:
    """Load the checkpoint of `trial` at `epoch` on `device`, by default that of its run."""
    content = read_epoch_checkpoint(journal, trial, epoch)
    return load_predictor(content, f"The checkpoint of run {trial.sent.run_id}", device)


def format_model_name(header: JournalHeader, suffix: str) -> str:
    """Return a valid name for a logged model of the sweep or run `header`."""
    return re.sub(r"[^\w -]", "-", f"{get_source_name(header.name)}-{suffix}")


def log_model(client: MlflowClient, journal: Journal, trial: Trial, epoch: Epoch) -> str:
    """Log the checkpoint of `trial` at `epoch` as an MLflow model, and return the model's URI.

    An existing model is reused; its files are logged again if they are missing or corrupt.
    """
    header = journal.header
    run_id = trial.sent.run_id
    assert run_id is not None
    content = lookup.read_trial_checkpoint(journal, trial, epoch.number)
    lookup.restore_checkpoint_artifact(journal, trial, content)
    run = client.get_run(run_id)
    outputs = run.outputs.model_outputs if run.outputs else ()
    candidate_ids = [output.model_id for output in outputs if output.step == epoch.step]
    model_id = next(
        (candidate for candidate in candidate_ids if has_model(client, candidate)), None
    )
    if model_id and is_intact_model(f"models:/{model_id}"):
        return f"models:/{model_id}"
    content = add_default_device(content, journal, trial)
    model = load_predictor(content, f"The checkpoint of run {run_id}", "cpu")
    config = apply_params(header.config, trial.get_params_at_epoch(epoch.number))
    is_new = model_id is None
    if is_new:
        suffix = f"trial-{trial.number}" if header.kind == "sweep" else header.id[:8]
        name = format_model_name(header, suffix)
        params = build_trial_params(config)
        command = f"capsnet register {run_id} --name NAME{format_plugin_options(header)}"
        tags = {DESCRIPTION_TAG: f"{TEST_SCORE_HINT}\n\n    {command}"}
        model_id = client.create_logged_model(
            run.info.experiment_id, name, run_id, tags=tags, params=params
        ).model_id
    assert model_id is not None
    log_model_files(client, model, run_id, model_id)
    if is_new:
        client.finalize_logged_model(model_id, "READY")
        scores = {
            get_best_metric_key(key): value
            for key, value in epoch.metrics.items()
            if key in FIXED_METRICS
        }
        log_scores(client, trial, epoch, model_id, build_datasets(config, trial)["val"], scores)
        client.log_outputs(run_id, [LoggedModelOutput(model_id, epoch.step)])
    return f"models:/{model_id}"


def log_model_files(client: MlflowClient, model: Predictor, run_id: str, model_id: str) -> None:
    """Package `model`, and upload it as the files of the logged model `model_id`."""
    # MLflow loads the model that it saves, to check the input example.
    with tempfile.TemporaryDirectory() as temp_directory, override_device("cpu"):
        model_directory = _save_model(
            Path(temp_directory), model, Model(run_id=run_id, model_id=model_id)
        )
        client.log_model_artifacts(model_id, str(model_directory))


def restore_logged_model(uri: str) -> bool:
    """Log the files of the logged or registered model `uri` again, from its run's checkpoint.

    Returns:
        Whether the model was restored.
    """
    if not store.is_initialized():
        return False
    with store.open_client() as client, suppress(MlflowException, InputError):
        name, *selector = re.split("[/@]", uri.removeprefix("models:/"), maxsplit=1)
        get_version = client.get_model_version_by_alias if "@" in uri else client.get_model_version
        model_id = get_model_id(get_version(name, *selector)) if selector else name
        run, step = find_source_run(client, model_id)
        journal, (trial, *_) = lookup.find_journal(run.info.run_id)
        return log_model(client, journal, trial, trial.epochs[step]) == f"models:/{model_id}"
    return False


def log_scores(
    client: MlflowClient,
    trial: Trial,
    epoch: Epoch,
    model_id: str,
    dataset: Dataset,
    scores: Mapping[str, float],
) -> None:
    """Log `scores` on `dataset` to both the run of `trial` and the logged model `model_id`."""
    timestamp_ms = int(epoch.time * 1000)
    metrics = [
        Metric(key, value, timestamp_ms, epoch.step, model_id, dataset.name, dataset.digest)
        for key, value in scores.items()
    ]
    client.log_batch(trial.sent.run_id, metrics, synchronous=True)


def has_model(client: MlflowClient, id_or_uri: str) -> bool:
    """Return whether the store has the logged model `id_or_uri`."""
    try:
        return bool(client.get_logged_model(id_or_uri.removeprefix("models:/")))
    except MlflowException as error:
        if store.is_not_found_error(error):
            return False
        raise


def is_intact_model(uri: str) -> bool:
    """Return whether the logged model `uri` has its code and an uncorrupted checkpoint."""
    # A corrupt model can raise any exception type.
    with suppress(Exception), tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(download_model(uri, temp_directory))
        package = Model.load(directory).flavors["python_function"]["config"]["package"]
        checkpoint = (directory / lookup.MODEL_CHECKPOINT_PATH).read_bytes()
        has_code = (directory / "code" / package).is_dir() and (directory / "served.py").exists()
        return has_code and lookup.is_valid_archive(checkpoint)
    return False


def _save_model(temp_directory: Path, model: Predictor, mlflow_model: Model) -> Path:
    checkpoint = temp_directory / Path(lookup.MODEL_CHECKPOINT_PATH).name
    checkpoint.write_bytes(serialize_checkpoint(model.checkpoint))
    package = _copy_package(temp_directory)
    pyfunc.save_model(
        temp_directory / MODEL_DIRECTORY,
        mlflow_model=mlflow_model,
        python_model=str(Path(__file__).with_name("served.py")),
        code_paths=[str(package)],
        artifacts={"checkpoint": str(checkpoint)},
        model_config={"package": package.name},
        signature=_build_signature(model),
        input_example=np.zeros((1, *model.image_shape), np.float32),
        pip_requirements=_list_requirements(model),
        metadata=model.description | {"image_shape": list(model.image_shape)},
    )
    return temp_directory / MODEL_DIRECTORY


def _copy_package(temp_directory: Path) -> Path:
    """Copy `capsnet` under a content-hashed name, so that no other release can shadow it."""
    root = Path(capsnet.__file__).parent
    code = b"".join(file.read_bytes() for file in sorted(root.rglob("*.py")))
    package = temp_directory / f"capsnet_{hashlib.sha256(code).hexdigest()[:12]}"
    return shutil.copytree(root, package, ignore=shutil.ignore_patterns("__pycache__"))


def _list_requirements(model: Predictor) -> list[str]:
    names = set(REQUIREMENTS)
    if model.preprocessing.all_bands:
        names |= {"imagecodecs", "tifffile"}
    if model.net.settings["stem"] == "pretrained":
        names |= {"timm", "torchvision"}
    plugins = read_stored_plugins(model.checkpoint)
    modules = [module for plugin in plugins for module in iter_imported_modules(plugin)]
    if model.preprocessing.has_dicom:
        modules += ["pydicom", *DICOM_DECODER_MODULES]
    if modules:
        distributions = packages_distributions()
        names.update(name for module in modules for name in distributions.get(module, ()))
    return [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]


def _build_signature(model: Predictor) -> ModelSignature:
    # The only input dtype for which MLflow accepts both pixel arrays and encoded files.
    object_dtype = np.dtype(object)
    names = ["scores", "probabilities"] if model.calibration else ["scores"]
    output_specs = [
        TensorSpec(np.dtype(np.float32), (-1, len(model.classes)), name) for name in names
    ]
    if model.overrides_probabilities:
        output_specs.append(TensorSpec(object_dtype, (-1,), "decision_rule"))
    return ModelSignature(
        Schema([TensorSpec(object_dtype, (-1,))]),
        Schema([TensorSpec(object_dtype, (-1,), "label"), *output_specs]),
        ParamSchema(
            [ParamSpec(name, "boolean", False) for name in ("capsules", "reconstructions")]
        ),
    )


def verify_logged_model(uri: str, model: Predictor, pixels: np.ndarray) -> None:
    """Load `uri` through pyfunc, and compare its scores with those of `model` at two batch sizes.

    `pixels` is float32 [N, C, H, W] in 0..1.

    Raises:
        PipelineError: The scores differ.
    """
    with tempfile.TemporaryDirectory() as temp_directory:
        # Checking for library version mismatches, only to warn, takes about a second.
        pyfunc_model = pyfunc.load_model(
            download_model(uri, temp_directory), suppress_warnings=True
        )
        for batch in pixels[:1], pixels:
            scores = pyfunc_model.predict(batch)["scores"]
            if not np.allclose(scores, model.predict(batch)["scores"], atol=1e-3):
                raise PipelineError(
                    f"The scores of {uri} differ from its checkpoint's at batch size {len(batch)}."
                )
