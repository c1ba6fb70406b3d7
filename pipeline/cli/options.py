"""Typer annotations for the arguments and options that several commands share."""

from typing import Annotated

import typer

from pipeline.evaluation.perturbations import CORRUPTION_LEVELS, DEFAULT_PGD_STEPS, DEFAULT_SEVERITY

Json = Annotated[bool, typer.Option("--json", help="Print only the result, as JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")]
Latex = Annotated[bool, typer.Option("--latex", help="Print the result as a LaTeX table.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--columns", metavar="A,B,...", help="The table's columns, by their headings."),
]
Attack = Annotated[
    list[str] | None,
    typer.Option("--attack", metavar="fgsm|pgd", help="Also score under attack. Repeatable."),
]
Epsilon = Annotated[
    str | None,
    typer.Option("--epsilon", metavar="E", help="The attack's L∞ radius, such as 0.1 or 8/255."),
]
Steps = Annotated[
    int | None,
    typer.Option("--steps", metavar="N", help=f"PGD's step count. Default: {DEFAULT_PGD_STEPS}."),
]
Corruption = Annotated[
    list[str] | None,
    typer.Option(
        "--corruption",
        metavar="NAME",
        help=f"Also score under one of: {', '.join(CORRUPTION_LEVELS)}. Repeatable.",
    ),
]
Severity = Annotated[
    int | None,
    typer.Option(
        "--severity", metavar="1..5", help=f"Of a corruption. Default: {DEFAULT_SEVERITY}."
    ),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Resume the given run or sweep. Default: the latest.")
]
Model = Annotated[str, typer.Argument(help="An MLflow model URI, a run id or a checkpoint file.")]
DryRun = Annotated[
    bool,
    typer.Option("--dry-run", help="Validate the settings, and print the plan and its duration."),
]
Seeds = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Train with N seeds, for a mean and standard deviation."),
]
Folds = Annotated[int | None, typer.Option(min=2, metavar="K", help="Cross-validate in K folds.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="FILE", help="A Python file that defines parts. Repeatable."),
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="auto, cpu, cuda or cuda:N; see train.device."),
]
RecipeArguments = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [key=value]...")]
JoinedOverrides = Annotated[
    str, typer.Option("--set", help="Several key=value pairs in one argument.")
]
