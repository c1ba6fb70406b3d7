"""Loading a checkpoint as a `Predictor`."""

import pickle
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from capsnet.checkpoint import deserialize_checkpoint, upgrade_checkpoint
from capsnet.plugins import activate_plugins
from capsnet.serving.devices import DeviceError
from capsnet.serving.predictor import Predictor
from pipeline.config.devices import convert_device_errors
from pipeline.config.plugins import load_catalog
from pipeline.console import print_notice_once
from pipeline.errors import InputError
from pipeline.inference.model_sources import read_checkpoint
from pipeline.training.provenance import read_stored_plugins

P = ParamSpec("P")
T = TypeVar("T")


def load_predictor(content: bytes, origin: object, device: str | None = None) -> Predictor:
    """Build a predictor on `device` from the checkpoint `content`, without running code from it.

    `origin` names the checkpoint in error messages.

    Raises:
        InputError: The checkpoint is invalid, needs a plug-in that the user did not pass, or
            `device` is unavailable.
    """
    try:
        checkpoint = upgrade_checkpoint(deserialize_checkpoint(content), allow_ensemble=True)
        load_catalog(read_stored_plugins(checkpoint), origin)
        return Predictor(checkpoint, device, print_notice_once)
    except InputError:
        raise
    except DeviceError as error:
        raise InputError(str(error)) from None
    except pickle.UnpicklingError:
        raise InputError(f"{origin} is not a checkpoint of plain weights and values.") from None
    except Exception as error:  # torch.load raises many exception types for a corrupt file
        raise InputError(f"{origin} is not a usable CapsNet checkpoint: {error}") from None


def add_cpu_fallback(
    function: Callable[Concatenate[Predictor, P], T],
) -> Callable[Concatenate[Predictor, P], T]:
    """Decorate a function that runs a model; see `Predictor.call_with_cpu_fallback`."""

    @wraps(function)
    def wrapper(model: Predictor, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with convert_device_errors():
            return model.call_with_cpu_fallback(lambda: function(model, *args, **kwargs))

    return wrapper


def open_model(model: str | Path) -> Predictor:
    """Load `model`, which is an MLflow URI, a run id or a path, on its default device."""
    return load_predictor(read_checkpoint(model), model)


def load_worker_predictor(
    checkpoint: Mapping[str, Any], device_name: str, warn: Callable[[str], object]
) -> Predictor:
    """Load `checkpoint` on a worker's `device_name`. The driver has checked its plug-ins' trust."""
    activate_plugins(read_stored_plugins(checkpoint))
    return Predictor(checkpoint, device_name, warn)
