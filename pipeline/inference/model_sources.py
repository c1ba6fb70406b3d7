"""Reading a model's checkpoint from an MLflow URI, a run id or a path."""

import re
import tempfile
from pathlib import Path

from capsnet.serving.devices import DEVICE_KEY
from pipeline.environment import get_tracking_uri, redact_secrets, retry_http_requests
from pipeline.errors import InputError
from pipeline.journal.records import Trial
from pipeline.journal.store import RUN_ID_PATTERN, Journal
from pipeline.sweeps.ranking import find_best_trial
from pipeline.tracking import lookup
from pipeline.training.messages import Epoch


def read_checkpoint(model: str | Path) -> bytes:
    """Return the checkpoint of `model`: a file, a model directory, a run id or an MLflow URI.

    A sweep's id selects the best epoch of its best trial.

    Raises:
        InputError: `model` does not exist, or has no checkpoint.
    """
    path = Path(model).expanduser()
    if path.exists():
        if path.is_dir():
            path /= lookup.MODEL_CHECKPOINT_PATH
        if not path.is_file():
            raise InputError(f"The model {model} has no checkpoint file at {path}.")
        return path.read_bytes()
    if RUN_ID_PATTERN.fullmatch(str(model)):
        journal, trials = lookup.find_journal(str(model))
        best = find_best_trial(trials, journal.header.config.sweep)
        if not best:
            raise InputError(f"{model} has no trained model.")
        return read_epoch_checkpoint(journal, *best)
    if ":/" not in str(model):
        raise InputError(
            f"There is no model {model}. Pass a URI such as models:/NAME@champion, "
            "a run id or a checkpoint file. `capsnet evaluate NAME --all` scores a sweep."
        )
    with tempfile.TemporaryDirectory() as temp_directory:
        return read_checkpoint(download_model(str(model), temp_directory))


def read_epoch_checkpoint(journal: Journal, trial: Trial, epoch: Epoch) -> bytes:
    """Return the checkpoint of `trial` at `epoch`, with the default device of its run."""
    content = lookup.read_trial_checkpoint(journal, trial, epoch.number)
    return add_default_device(content, journal, trial)


def add_default_device(content: bytes, journal: Journal, trial: Trial) -> bytes:
    """Return the checkpoint `content`, with the CPU as its default device if `trial` forces that.

    The journal decides, since a resume can change the device after a checkpoint was written.
    """
    default_gpus = journal.header.config.train.gpus_per_worker
    if trial.params.get("train.gpus_per_worker", default_gpus) != 0:
        return content
    from capsnet.checkpoint import deserialize_checkpoint, serialize_checkpoint

    return bytes(serialize_checkpoint(deserialize_checkpoint(content) | {DEVICE_KEY: "cpu"}))


@retry_http_requests()
def download_model(uri: str, output_directory: str) -> str:
    """Download the MLflow model `uri` into `output_directory`, and return its local path.

    Raises:
        InputError: The store or the model does not exist.
    """
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    from pipeline.tracking import store

    store_name = f"the MLflow store at {redact_secrets(get_tracking_uri())}"
    if not store.is_initialized():
        raise InputError(f"There is no {uri}, because {store_name} does not exist.")
    with store.open_client():
        try:
            return download_artifacts(uri, dst_path=output_directory)
        except MlflowException as error:
            status = error.get_http_status_code()
            if status < 500 and status not in store.ACCESS_HINTS:
                cause = error.message
                if re.fullmatch(r"models:/(?!m-)[^/@]+", uri):  # MLflow reads that as a model id
                    cause = f"add an alias or a version, as in {uri}@champion or {uri}/1."
                raise InputError(f"There is no {uri} in {store_name}: {cause}") from None
            raise
