"""The pyfunc entry point. It imports only the bundled code, so it runs without this project."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

SCORING_SERVER_MODULE = "mlflow.pyfunc.scoring_server"
REQUEST_FORMAT_MESSAGE = (
    'Expected JSON such as {"inputs": [BASE64_FILE, ...], "params": {"capsules": true}}, '
    "where `inputs` may also be an array [N, C, H, W]."
)


def invoke_without_echo(invocations: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the scoring server's `invocations`, and keep the request's data out of its errors."""
    try:
        return invocations(*args, **kwargs)
    except MlflowException as error:
        from mlflow.utils.proto_json_utils import MlflowInvalidInputException

        # `invocations` prepends the data to `message`, while `str` gives the original message.
        # That of a parsing error or of a schema error quotes the data too.
        quotes_data = (
            isinstance(error, MlflowInvalidInputException)
            or error.error_class == "SCHEMA_ENFORCEMENT_FAILED"
        )
        error.message = REQUEST_FORMAT_MESSAGE if quotes_data else str(error)
        raise


class ServedCapsNet(PythonModel):
    """Serves a checkpoint with the copy of `capsnet` that was logged beside it."""

    def load_context(self, context: Any) -> None:
        # MLflow rejects invalid JSON and params before `predict`, and has no hook for its replies.
        if f"{SCORING_SERVER_MODULE}.app" in sys.modules:
            server: Any = sys.modules[SCORING_SERVER_MODULE]
            server.invocations = partial(invoke_without_echo, server.invocations)
        checkpoint = torch.load(context.artifacts["checkpoint"], "cpu", weights_only=True)
        package = context.model_config["package"]
        # Import every part now: a model loaded later reuses this package from `sys.modules`, and
        # its directory may have been deleted by then.
        for part in import_module(f"{package}.builtin_parts").BUILTIN_PARTS.values():
            if part.slot != "metric":
                part.load_implementation()
        plugins = import_module(f"{package}.plugins")
        plugins.activate_plugins(
            [plugins.Plugin(*fields) for fields in checkpoint.get("plugins", ())]
        )
        predictor = import_module(f"{package}.serving.predictor")
        self.predictor = predictor.Predictor(checkpoint)

    def predict(self, context: Any, model_input: np.ndarray, params: Any = None) -> Any:
        try:
            return self.predictor.predict(model_input, **(params or {}))
        except ValueError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


set_model(ServedCapsNet())
