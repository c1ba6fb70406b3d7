"""The `capsnet` command line: it parses arguments, calls `pipeline.commands`, and prints."""

import io
import re
import sys
from collections.abc import Callable

import typer

from pipeline.cli import models, studies, training
from pipeline.commands.concurrent_loading import enable_concurrent_loading
from pipeline.commands.isolation import disable_isolation
from pipeline.console import print_message
from pipeline.environment import is_debug_enabled
from pipeline.errors import PipelineError

# In the order of `--help`, which shows each function's docstring.
COMMANDS: dict[str, Callable[..., None]] = {
    "data": training.show_data,
    "train": training.train_model,
    "sweep": training.run_sweep,
    "refit": training.refit_model,
    "results": studies.show_results,
    "list": studies.list_runs,
    "compare": studies.compare_runs,
    "delete": studies.delete_run,
    "cache": studies.show_cache,
    "register": models.register_model,
    "evaluate": models.evaluate_model,
    "predict": models.predict_labels,
    "explain": models.explain_predictions,
    "explore": models.write_explorer,
    "export": models.export_model,
    "ui": studies.serve_ui,
}
SETTING_OPTION_PATTERN = re.compile(r"--(\w+\.\w|seed\b|storage\b|plugins\b)")

app = typer.Typer(
    help="Train capsule networks, sweep them on Ray, browse and register them in MLflow.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, function in COMMANDS.items():
    app.command(name)(function)


def _convert_setting_options(arguments: list[str]) -> list[str]:
    """Rewrite `--a.b 1`, which is how `mlflow run` passes `-P a.b=1`, as `a.b=1`."""
    remaining = iter(arguments)
    converted = []
    for argument in remaining:
        if SETTING_OPTION_PATTERN.match(argument):
            argument = argument.removeprefix("--")
            if "=" not in argument:
                argument += f"={next(remaining, '')}"
        converted.append(argument)
    return converted


def main() -> None:
    """Run the command in `sys.argv`. Expected errors get no traceback unless CAPSNET_DEBUG=1."""
    disable_isolation()
    if sys.argv[1:2] != ["compare"]:  # its second model would import MLflow again
        enable_concurrent_loading()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name need not be valid Unicode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(_convert_setting_options(sys.argv[1:]), "capsnet")
    except (PipelineError, OSError) as error:
        if is_debug_enabled():
            raise
        print_message(f"Error: {error}", "red")
        sys.exit(getattr(error, "exit_code", 1))
