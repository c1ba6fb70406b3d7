"""The CLI commands that load a recipe or train a model."""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.cli import options
from pipeline.cli.output import print_json, print_next_commands, stdout_console
from pipeline.cli.studies import show_results
from pipeline.commands import studies, training
from pipeline.commands.arguments import check_model_name
from pipeline.config.schema import FIXED_METRICS
from pipeline.console import print_message
from pipeline.errors import InputError
from pipeline.files import write_csv

if TYPE_CHECKING:
    from pipeline.sweeps.results import RunResult


def show_data(
    arguments: options.RecipeArguments = None,
    as_csv: options.Csv = False,
    as_json: options.Json = False,
) -> None:
    """Summarize the dataset. With --csv or --json, list each image's split."""
    from pipeline.terminal import tables

    summary = training.describe_data(*_parse_arguments(arguments))
    if as_json:
        print_json(list(map(vars, summary.images)))
    elif as_csv:
        write_csv(tables.iter_image_rows(summary), sys.stdout)
    else:
        stdout_console.print(tables.render_data_counts(summary), "", sep="\n")
    for note in summary.notes:
        if as_json or as_csv:
            print_message(f"{note}.")
        else:
            print(f"{tables.escape_control_characters(note)}.")


def train_model(
    arguments: options.RecipeArguments = None,
    dry_run: options.DryRun = False,
    seeds: options.Seeds = None,
    folds: options.Folds = None,
    resume: options.Resume = False,
    device: options.Device = None,
    plugins: options.Plugins = None,
    joined_overrides: options.JoinedOverrides = "",
    as_json: options.Json = False,
) -> None:
    """Train one model from a recipe (default: digits) or a YAML file."""
    source, overrides = _parse_arguments(arguments, joined_overrides)
    keywords: dict[str, Any] = {
        "seeds": seeds,
        "folds": folds,
        "device": device,
        "plugins": plugins,
    }
    if dry_run:
        _show_plan(source, overrides, resume, as_json, search=False, **keywords)
    elif seeds or folds:
        results = training.sweep(source, overrides, resume=resume, search=False, **keywords)
        show_results(results.sweep_id, as_json=as_json)
    else:
        result = training.train(source, overrides, resume=resume, device=device, plugins=plugins)
        _show_run_result(result, as_json)


def run_sweep(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[SWEEP] [key=value]...")] = None,
    dry_run: options.DryRun = False,
    model_name: Annotated[
        str | None, typer.Option("--register", metavar="NAME", help="Register the best model.")
    ] = None,
    seeds: options.Seeds = None,
    folds: options.Folds = None,
    resume: options.Resume = False,
    device: options.Device = None,
    plugins: options.Plugins = None,
    joined_overrides: options.JoinedOverrides = "",
    as_json: options.Json = False,
) -> None:
    """Run a sweep from a shipped name (default: quickstart) or a YAML file."""
    source, overrides = _parse_arguments(arguments, joined_overrides)
    keywords: dict[str, Any] = {
        "seeds": seeds,
        "folds": folds,
        "device": device,
        "plugins": plugins,
    }
    if dry_run:
        if model_name:
            check_model_name(model_name)
        _show_plan(source, overrides, resume, as_json, **keywords)
    else:
        results = training.sweep(
            source, overrides, resume=resume, register=model_name or None, **keywords
        )
        show_results(results.sweep_id, as_json=as_json)


def refit_model(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ID] [key=value]...")] = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Retrain a sweep's best settings on the training and validation images together."""
    run_id, overrides = _parse_arguments(arguments)
    _show_run_result(training.refit(run_id, overrides, device=device, plugins=plugins), as_json)


def _parse_arguments(
    arguments: Sequence[str] | None, joined_overrides: str = ""
) -> tuple[str | None, list[str]]:
    """Return the optional leading name, and the `key=value` overrides with those from `--set`."""
    overrides = list(arguments or ())
    name = None
    if overrides and not re.match(r"[\w.]+=", overrides[0]):
        name = overrides.pop(0)
    if joined_overrides.strip():
        overrides += re.split(r"\s+(?=[\w.]+=)", joined_overrides.strip())
    return name, overrides


def _show_plan(
    source: str | None, overrides: list[str], resume: bool, as_json: bool, **keywords: Any
) -> None:
    if resume:
        raise InputError(
            "--dry-run cannot be combined with --resume. `capsnet results` shows an existing run."
        )
    lines = training.plan(source, overrides, **keywords)
    if as_json:
        print_json({"plan": lines})
    else:
        print("\n".join(lines))


def _show_run_result(result: "RunResult", as_json: bool) -> None:
    from pipeline.sweeps.formatting import format_plugin_options

    if as_json:
        print_json(asdict(result))
        return
    plugin_options = format_plugin_options(studies.load_journal(result.run_id).header)
    metrics = result.metrics
    scores = [f"{name} {metrics[name]:.4f}" for name in FIXED_METRICS if name in metrics]
    if scores:
        stdout_console.print(f"Best epoch {metrics['epoch']}: {', '.join(scores)}")
    stdout_console.print(f"Model: {result.model_uri}")
    print_next_commands(
        "capsnet ui", f"capsnet register {result.run_id} --name NAME{plugin_options}"
    )
