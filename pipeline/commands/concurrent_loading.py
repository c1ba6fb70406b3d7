"""Overlap the import of torch with a command that imports MLflow, which takes about as long."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import TypeVar

from pipeline.commands.helper_process import HelperProcess
from pipeline.commands.isolation import disable_isolation

T = TypeVar("T")

_is_enabled = False


def enable_concurrent_loading() -> None:
    """For the CLI only. The Python API's helper keeps MLflow imported for later calls instead."""
    global _is_enabled
    _is_enabled = True


def call_while_importing_torch(command: Callable[[], T]) -> T:
    """Return `command()`, a picklable call that needs MLflow, for a caller that needs only torch.

    Imports hold the GIL, so `command` runs in a temporary helper process. If either library is
    already imported, there is nothing to overlap and it is called directly.
    """
    if not _is_enabled or "torch" in sys.modules or "mlflow" in sys.modules:
        return command()
    with ThreadPoolExecutor(1) as executor:
        helper = HelperProcess(os.environ)
        try:
            # If this fails, the caller's own import raises the error.
            executor.submit(import_module, "pipeline.inference.model_loading")
            helper.submit_call(partial(_call_without_isolation, command), os.environ)
            result: T = helper.wait_for_outcome().get_result()
            return result
        finally:
            helper.kill()


def _call_without_isolation(command: Callable[[], T]) -> T:
    disable_isolation()
    return command()
