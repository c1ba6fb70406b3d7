"""The CLI commands that take a trained model."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.cli import options
from pipeline.cli.output import print_json, print_result_table, stdout_console
from pipeline.commands import models
from pipeline.errors import InputError
from pipeline.files import write_csv

# Not `Path`, which would normalize the text and corrupt a URI.
InputPaths = Annotated[
    list[str], typer.Argument(help="Image files, and whatever data.path can be, such as a table.")
]


def register_model(
    name: Annotated[str, typer.Option(help="The registered model's name.")],
    run_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A sweep or a run. Default: the latest.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Make it the champion even if it is not better.")
    ] = False,
    ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Combine the best point's seeds and folds.")
    ] = False,
    device: options.Device = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Register the best epoch, as the champion if it is better."""
    from pipeline.terminal import tables

    registration = models.register(
        run_id or None, name=name, force=force, ensemble=ensemble, device=device, plugins=plugins
    )
    if as_json:
        keys = ("name", "version", "model_uri", "promoted")
        print_json({key: getattr(registration, key) for key in keys})
    else:
        print(tables.format_registration(registration))


def evaluate_model(
    model: options.Model,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[data.path=... | data.name=...]")
    ] = None,
    all_trials: Annotated[
        bool, typer.Option("--all", help="MODEL is a sweep: score each of its points and seeds.")
    ] = False,
    own_test_set: Annotated[
        bool, typer.Option("--own-test-set", help="Find the model's own test images in data.path.")
    ] = False,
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
    as_json: options.Json = False,
) -> None:
    """Score a model on its own test set, or on another."""
    from pipeline.terminal import result_tables, tables

    if all_trials and own_test_set:
        raise InputError("--own-test-set is for one model, and cannot be combined with --all.")
    arguments: dict[str, Any] = {"attack": attack, "epsilon": epsilon, "steps": steps}
    arguments |= {"corruption": corruption, "severity": severity}
    arguments |= {"device": device, "plugins": plugins}
    if all_trials:
        points = models.evaluate_all(model, overrides or (), **arguments)
        if as_json:
            print_json({"points": list(map(asdict, points))})
        else:
            print_result_table(result_tables.tabulate_points(points), as_csv, as_latex, columns)
        return
    if as_latex or columns:
        option = "--latex" if as_latex else "--columns"
        raise InputError(f"{option} needs `evaluate --all` or `compare`.")
    evaluation = models.evaluate(model, overrides or (), own_test_set=own_test_set, **arguments)
    if as_json:
        result = {"metrics": evaluation.flatten_metrics(), "images": len(evaluation.images)}
        if evaluation.perturbations:
            result["perturbations"] = evaluation.perturbations
        print_json(result)
    elif as_csv:
        write_csv(tables.iter_evaluation_rows(evaluation), sys.stdout)
    else:
        stdout_console.print(tables.render_evaluation(evaluation))


def predict_labels(
    model: options.Model,
    paths: InputPaths,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE_OR_URI", help="Write Parquet. Run again to resume."
        ),
    ] = None,
    capsules: Annotated[
        bool, typer.Option("--capsules", help="Add the class capsules to --output or --json.")
    ] = False,
    device: options.Device = None,
    plugins: options.Plugins = None,
    as_csv: options.Csv = False,
    as_json: options.Json = False,
) -> None:
    """Predict the labels of images."""
    from pipeline.terminal import predictions

    if output is not None:
        if as_csv or as_json:
            raise InputError(
                "--output writes Parquet, and cannot be combined with --csv or --json."
            )
        models.predict(
            model, *paths, output=output, capsules=capsules, device=device, plugins=plugins
        )
        print(output)
        return
    if capsules and not as_json:
        raise InputError("--capsules needs --output or --json.")
    results = models.predict(model, *paths, capsules=capsules, device=device, plugins=plugins)
    if as_json:
        predictions.write_predictions_json(results, sys.stdout)
    elif as_csv:
        predictions.write_predictions_csv(results, sys.stdout)
    else:
        predictions.write_predictions_table(results, sys.stdout)


def explain_predictions(
    model: options.Model,
    paths: InputPaths,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR")] = Path("heat-maps"),
    label: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Default: the predicted class.")
    ] = None,
    cells: Annotated[
        int | None, typer.Option(metavar="N", help="The heat map's resolution along a side.")
    ] = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Write an occlusion heat map of the evidence for each image's class."""
    from pipeline.terminal import predictions, tables

    explanations = models.explain(
        model, *paths, folder=output, label=label, cells=cells, device=device, plugins=plugins
    )
    if as_json:
        predictions.write_predictions_json(explanations, sys.stdout)
    else:
        for explanation in explanations:
            print(tables.escape_control_characters(f"{explanation.label}  {explanation.file}"))


def write_explorer(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("explorer.html"),
    device: options.Device = None,
    plugins: options.Plugins = None,
) -> None:
    """Write the capsule explorer, one HTML file."""
    models.explore(model, output, device=device, plugins=plugins)
    print(output.resolve())


def export_model(
    model: options.Model,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    plugins: options.Plugins = None,
) -> None:
    """Write a model as ONNX, for any batch size."""
    models.export(model, file, plugins=plugins)
    print(file.resolve())
