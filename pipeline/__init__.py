"""The Python API for CapsNet experiments, with a function for each `capsnet` command."""

from pipeline.commands.models import (
    evaluate,
    evaluate_all,
    explain,
    explore,
    export,
    load,
    predict,
    register,
)
from pipeline.commands.studies import (
    compare,
    delete,
    inspect_cache,
    list_runs,
    plots,
    report,
    results,
)
from pipeline.commands.training import describe_data, plan, refit, sweep, train
from pipeline.errors import InputError, PipelineError
from pipeline.version import __version__ as __version__

__all__ = [
    "InputError",
    "PipelineError",
    "compare",
    "delete",
    "describe_data",
    "evaluate",
    "evaluate_all",
    "explain",
    "explore",
    "export",
    "inspect_cache",
    "list_runs",
    "load",
    "plan",
    "plots",
    "predict",
    "refit",
    "register",
    "report",
    "results",
    "sweep",
    "train",
]
