"""A child process for the driver's GPU work. Only a process's exit frees its CUDA context."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pipeline.commands.helper_process import HelperExitError, HelperProcess
from pipeline.config.devices import convert_device_errors
from pipeline.errors import PipelineError


@contextmanager
def open_child_process() -> Iterator[Callable[..., Any]]:
    """Yield `call_in_child(function, *arguments)`, which returns the function's result.

    The first call starts the child. The end of the block kills it, even during a call.
    A call raises InputError for an unusable device, and PipelineError if the child crashes.
    """
    child: HelperProcess | None = None

    def call_in_child(function: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal child
        request = partial(_call_with_device_errors, function, *arguments)
        try:
            while child is None or not child.submit_call(request, os.environ):
                child = HelperProcess(os.environ)
            return child.wait_for_outcome().get_result()
        except HelperExitError as error:
            raise PipelineError(
                f"The process that used the GPU exited with code {error.return_code}. "
                "Try train.device=cpu."
            ) from None

    try:
        yield call_in_child
    finally:
        if child:
            child.kill()


def _call_with_device_errors(function: Callable[..., Any], *arguments: Any) -> Any:
    with convert_device_errors():
        return function(*arguments)
