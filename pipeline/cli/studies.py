"""The CLI commands that list, report, compare and delete stored sweeps and runs."""

import re
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli import options
from pipeline.cli.output import print_json, print_next_commands, print_result_table, stdout_console
from pipeline.commands import studies
from pipeline.console import print_message
from pipeline.errors import InputError
from pipeline.files import write_csv

if TYPE_CHECKING:
    from pipeline.journal.records import JournalHeader


def show_results(
    sweep_id: Annotated[str | None, typer.Argument(help="Default: the latest.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write the HTML report to this file.")] = None,
    plots: Annotated[Path | None, typer.Option(help="Write the report's plots here.")] = None,
    plot_format: Annotated[str, typer.Option("--format", help="svg, pdf or png.")] = "svg",
    as_csv: options.Csv = False,
    as_json: options.Json = False,
) -> None:
    """Show a sweep's leaderboard."""
    from pipeline.sweeps.state import format_title
    from pipeline.terminal import tables

    journal = studies.load_journal(sweep_id)
    header = journal.header
    if report:
        studies.report(header.run_id, report)
        print_message(f"Wrote {report}")
    if plots:
        for path in studies.plots(header.run_id, plots, plot_format):
            print_message(f"Wrote {path}")
    if as_json:
        print_json(asdict(studies.results(header.run_id)))
    elif as_csv:
        write_csv(tables.iter_result_rows(studies.results(header.run_id)), sys.stdout)
    else:
        leaderboard = tables.render_leaderboard(journal, stdout_console.width)
        stdout_console.print(f"\n{format_title(journal)}", leaderboard, "", sep="\n")
        print_next_commands(*_list_next_commands(header))


def _list_next_commands(header: "JournalHeader") -> list[str]:
    from pipeline.sweeps.formatting import format_plugin_options, format_resume_command

    if header.status == "KILLED":
        return [format_resume_command(header)]
    plugin_options = format_plugin_options(header)
    commands = ["capsnet ui"]
    if header.config.sweep.runs_per_point > 1:
        commands.append(f"capsnet evaluate {header.id} --all{plugin_options}")
    if header.register_as:
        model_uri = shlex.quote(f"models:/{header.register_as}@champion")
        commands.append(f"capsnet predict {model_uri} IMAGES{plugin_options}")
    else:
        commands.append(f"capsnet register {header.id} --name NAME{plugin_options}")
    return commands


def list_runs(as_json: options.Json = False) -> None:
    """List the sweeps and runs of this store, the latest first."""
    from pipeline.terminal import tables

    runs = studies.list_runs()
    if as_json:
        print_json(list(map(vars, runs)))
    else:
        stdout_console.print(tables.render_run_list(runs))


def compare_runs(
    ids: Annotated[
        list[str], typer.Argument(metavar="ID... [data.path=...]", help="Sweeps, runs or models.")
    ],
    metric: Annotated[
        str | None, typer.Option(help="Such as val/auc or test/accuracy. Default: the first one's.")
    ] = None,
    attack: options.Attack = None,
    epsilon: options.Epsilon = None,
    steps: options.Steps = None,
    corruption: options.Corruption = None,
    severity: options.Severity = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    as_csv: options.Csv = False,
    as_latex: options.Latex = False,
    columns: options.Columns = None,
    row_names: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="TEXT", help="A row's name. Give one for each ID."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare sweeps, runs or models, with a paired test against the first."""
    from pipeline.terminal import result_tables

    overrides = [argument for argument in ids if re.match(r"(data\.\w+|train\.device)=", argument)]
    names = [argument for argument in ids if argument not in overrides]
    if row_names and len(row_names) != len(names):
        raise InputError(
            f"Give one --name for each of the {len(names)} rows, not {len(row_names)}."
        )
    entries = studies.compare(
        *names,
        metric=metric,
        overrides=overrides,
        attack=attack,
        epsilon=epsilon,
        steps=steps,
        corruption=corruption,
        severity=severity,
        device=device,
        plugins=plugins,
    )
    if as_json:
        print_json(list(map(asdict, entries)))
    else:
        table = result_tables.tabulate_comparison(entries, row_names or ())
        print_result_table(table, as_csv, as_latex, columns)


def delete_run(
    sweep_id: Annotated[str, typer.Argument(metavar="ID")],
    skip_confirmation: Annotated[
        bool, typer.Option("--yes", "-y", help="Skip the confirmation.")
    ] = False,
) -> None:
    """Delete a sweep or run: its MLflow runs, checkpoints and journal. Keeps registered models."""
    from pipeline.sweeps.state import format_title

    journal = studies.load_journal_by_id(sweep_id)
    question = f"{format_title(journal)}\nPermanently delete its {len(journal.trials)} trial(s)?"
    if not skip_confirmation:
        typer.confirm(question, abort=True, err=True)
    kept_versions = studies.delete(journal.header.id)
    print(f"Deleted {journal.header.id}.")
    for version in kept_versions:
        print(f"Kept {version}, with its source run.")


def show_cache(
    prune: Annotated[bool, typer.Option("--prune", help="Delete what no run needs.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the size of the cache of decoded images, features, and S3 and zip data."""
    from rich.filesize import decimal

    usage = studies.inspect_cache(prune=prune)
    if as_json:
        print_json(asdict(usage))
        return
    print(f"Cache:           {usage.directory}")
    print(f"Decoded images:  {decimal(usage.snapshot_bytes)}")
    print(f"S3 and zip data: {decimal(usage.mirror_bytes)}")
    print(f"Features:        {decimal(usage.feature_bytes)}")
    print(f"{'Deleted:' if prune else 'No run needs:':16} {decimal(usage.unused_bytes)}")
    if usage.unused_bytes and not prune:
        print_next_commands("capsnet cache --prune")


def serve_ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Serve the MLflow UI for this store, on this machine only."""
    from pipeline.tracking import ui

    ui.serve_ui(port)
