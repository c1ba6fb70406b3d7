"""The commands that take a trained model. `load` describes `model`, `device` and `plugins`."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, overload

from pipeline.cluster.scoring_device import use_scoring_device
from pipeline.commands.arguments import (
    PluginPaths,
    check_model_name,
    prepare_evaluation,
    prepare_inference,
)
from pipeline.commands.concurrent_loading import call_while_importing_torch
from pipeline.commands.isolation import run_in_helper_process
from pipeline.config.overrides import Overrides, parse_overrides
from pipeline.config.plugins import load_catalog
from pipeline.console import print_message, show_import_spinner, show_spinner
from pipeline.errors import InputError, PipelineError, format_items
from pipeline.evaluation.perturbations import Names, parse_perturbations
from pipeline.files import write_file_atomically

if TYPE_CHECKING:
    from capsnet.serving.predictor import Predictor
    from pipeline.evaluation.results import Evaluation, PointScores
    from pipeline.inference.results import Explanation, PredictionStream
    from pipeline.registry.results import Registration

MAX_EXPLORER_IMAGES = 500
MAX_HEAT_MAP_CELLS = 64


@run_in_helper_process
def register(
    run_id: str | None = None,
    *,
    name: str,
    force: bool = False,
    ensemble: bool = False,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "Registration":
    """Register a best epoch as a version of a model. `device` and `plugins` are as in `load`.

    Args:
        run_id: A sweep, trial or run, by default the latest.
        name: The registered model's name.
        force: Move the `champion` alias to the new version even if it is not better.
        ensemble: Register all seeds and folds of the best point, or of a trial's, as one model.

    Returns:
        The version, its URI and metrics, and whether it became the champion.

    Raises:
        InputError: `name` is invalid, or `run_id` has no trained model, or only one for `ensemble`.
    """
    check_model_name(name)
    device = prepare_inference(device, plugins)
    from pipeline.sweeps.state import get_sweep_state
    from pipeline.tracking.lookup import find_journal

    journal, trials = find_journal(run_id)
    load_catalog(journal.header.config.code, journal.header.id)  # fails if a plug-in was not passed
    if journal.remaining_trial_count:
        summary = get_sweep_state(journal).summary
        print_message(f"Registering the best epoch so far: {summary}", "yellow")
    with show_import_spinner():
        from pipeline.registry.register import register_best_model
        from pipeline.tracking import sync
    sync.resend_missing_runs(journal)
    with use_scoring_device(device):
        return register_best_model(
            journal, [journal.get_trial(trial.number) for trial in trials], name, force, ensemble
        )


def load(model: str | Path, *, device: str | None = None, plugins: PluginPaths = ()) -> "Predictor":
    """Load a trained model into this process.

    Args:
        model: An MLflow model URI, a run id or a checkpoint path.
        device: auto, cpu, cuda or cuda:N. Overrides CAPSNET_DEVICE.
        plugins: The plug-in files that the model was trained with.

    Raises:
        InputError: The model is missing or invalid, or needs a plug-in that was not passed.
    """
    device = prepare_inference(device, plugins)
    fetch = partial(_fetch_checkpoint, model)
    checkpoint = call_while_importing_torch(fetch) if ":/" in str(model) else fetch()
    with show_spinner("Loading the model"):
        from pipeline.inference.model_loading import load_predictor

        return load_predictor(checkpoint, model, device)


@run_in_helper_process
def _fetch_checkpoint(model: str | Path) -> bytes:
    """Read the checkpoint of `model`. A corrupt or missing logged model is logged again first."""
    with show_spinner("Loading the model"):
        from pipeline.inference.model_sources import read_checkpoint
        from pipeline.tracking.lookup import is_valid_archive

        if not str(model).startswith("models:/"):
            return read_checkpoint(model)
        try:
            checkpoint = read_checkpoint(model)
            if not is_valid_archive(checkpoint):
                raise InputError(f"The checkpoint of {model} is corrupt.")
            return checkpoint
        except (PipelineError, OSError):
            from pipeline.registry.packaging import restore_logged_model

            if not restore_logged_model(str(model)):
                raise
            return read_checkpoint(model)


@run_in_helper_process
def evaluate(
    model: str | Path,
    overrides: Overrides = (),
    *,
    own_test_set: bool = False,
    attack: Names = None,
    epsilon: float | str | None = None,
    steps: int | None = None,
    corruption: Names = None,
    severity: int | None = None,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "Evaluation":
    """Score `model` on a test set. `model`, `device` and `plugins` are as in `load`.

    Args:
        overrides: `data.*` settings. `data.path` or `data.name` replaces the model's own test set.
        own_test_set: Treat `data.path` as the current location of the model's own test images.
        attack: `fgsm`, `pgd` or a list of them. Each adds metrics such as `pgd/accuracy`.
        epsilon: An attack's largest change of a pixel in 0..1, such as 0.1 or "8/255".
        steps: The number of PGD steps, by default 20.
        corruption: The name of a corruption, or a list. Each adds metrics under its name.
        severity: Of the corruptions, from 1 to 5, by default 3.

    Returns:
        The metrics, overall and for each class, and each image's prediction. The `test/`
        metrics are always those of the clean images.
    """
    perturbations = parse_perturbations(attack, epsilon, steps, corruption, severity)
    data, device = prepare_evaluation(overrides, device, plugins)
    settings = dict(item for layer in parse_overrides(overrides) for item in layer.values.items())
    with use_scoring_device(device):
        predictor = load(model)
        with show_import_spinner():
            from pipeline.evaluation import scoring
        return scoring.evaluate_model(
            predictor, data, own_test_set, settings.get("data.path"), perturbations
        )


@run_in_helper_process
def evaluate_all(
    sweep_id: str | None = None,
    overrides: Overrides = (),
    *,
    attack: Names = None,
    epsilon: float | str | None = None,
    steps: int | None = None,
    corruption: Names = None,
    severity: int | None = None,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "list[PointScores]":
    """Score every trial of the sweep `sweep_id`, by default the latest, as `evaluate` does.

    Returns:
        One entry for each hyperparameter point, with the metrics of its seeds and folds.
    """
    from pipeline.sweeps.state import format_title
    from pipeline.tracking.lookup import find_journal

    if ":/" in (sweep_id or ""):
        raise InputError(f"--all needs a sweep's id or name, but {sweep_id} is a model URI.")
    perturbations = parse_perturbations(attack, epsilon, steps, corruption, severity)
    data, device = prepare_evaluation(overrides, device, plugins)
    journal, _ = find_journal(sweep_id, "sweep")
    test_set = (data.path or data.name) if data else "its own test set"
    print_message(format_title(journal))
    print_message(f"Scoring each trial on {test_set}")
    with show_import_spinner():
        from pipeline.evaluation.sweep_scores import score_points
    with use_scoring_device(device):
        return list(score_points(journal, data, perturbations))


@overload
def predict(
    model: str | Path,
    *paths: str | Path,
    output: None = None,
    capsules: bool = False,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "PredictionStream": ...


@overload
def predict(
    model: str | Path,
    *paths: str | Path,
    output: str | Path,
    capsules: bool = False,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> int: ...


def predict(
    model: str | Path,
    *paths: str | Path,
    output: str | Path | None = None,
    capsules: bool = False,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "PredictionStream | int":
    """Predict a label for each input. `model`, `device` and `plugins` are as in `load`.

    Args:
        paths: Image files, and whatever `data.path` can be. A table has an input in each row.
        output: A Parquet file or s3:// URI to write, on the cluster at RAY_ADDRESS if that is set.
            The same call resumes an interrupted one.
        capsules: Also return the class capsules.

    Returns:
        An iterator of predictions, computed as it is consumed; with `output`, the row count.

    Raises:
        InputError: After the last prediction, if some inputs were missing or unreadable.
    """
    from pipeline.inference import inputs, prediction

    inputs.check_paths(paths)
    if output is not None:
        return _write_predictions(model, paths, output, capsules, device, plugins)
    predictor = load(model, device=device, plugins=plugins)
    rows = prediction.open_inputs(predictor, paths)
    return prediction.stream_predictions(predictor, rows, capsules)


@run_in_helper_process
def _write_predictions(
    model: str | Path,
    paths: Sequence[str | Path],
    output: str | Path,
    capsules: bool,
    device: str | None,
    plugins: PluginPaths,
) -> int:
    from pipeline.inference.parquet_output import ParquetOutput
    from pipeline.inference.prediction import open_inputs

    parquet_output = ParquetOutput(output)
    with use_scoring_device(prepare_inference(device, plugins)):
        predictor = load(model)
        from pipeline.inference.batch_job import run_batch_job

        return run_batch_job(predictor, open_inputs(predictor, paths), parquet_output, capsules)


def explain(
    model: str | Path,
    *paths: str | Path,
    folder: str | Path = "heat-maps",
    label: str | None = None,
    cells: int | None = None,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "list[Explanation]":
    """Write an occlusion heat map for each image. The other arguments are as in `predict`.

    Args:
        folder: The output directory.
        label: The class to explain, by default the predicted one.
        cells: The heat map's resolution along a side, from 2 to 64.

    Returns:
        For each image, the class, the heat map's values and the written file.
    """
    from pipeline.inference.inputs import check_paths
    from pipeline.inference.prediction import open_inputs

    if cells is not None and not 2 <= cells <= MAX_HEAT_MAP_CELLS:
        raise InputError(f"cells must be between 2 and {MAX_HEAT_MAP_CELLS}, not {cells}.")
    check_paths(paths)
    predictor = load(model, device=device, plugins=plugins)
    from pipeline.visualization.heat_maps import explain_inputs

    inputs = open_inputs(predictor, paths)
    return list(explain_inputs(predictor, inputs, Path(folder).expanduser(), label, cells))


@run_in_helper_process
def explore(
    model: str | Path,
    file: str | Path = "explorer.html",
    *,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> None:
    """Write the capsule explorer for `model` and its validation images to the HTML `file`.

    Raises:
        InputError: The model is an ensemble, or has no capsules with a dense decoder.
    """
    predictor = load(model, device=device, plugins=plugins)
    with show_import_spinner():
        from pipeline.evaluation.model_data import load_own_dataset
        from pipeline.visualization.explorer import can_explore, render_explorer
        from pipeline.visualization.samples import collect_samples
    if predictor.member_run_ids:
        raise InputError(
            f"{model} is an ensemble, and explore shows one network. Pass the run id of a member: "
            f"{format_items(predictor.member_run_ids)}."
        )
    if not can_explore(predictor.net):
        raise InputError(f"{model} has no capsules with a dense decoder, which explore needs.")
    dataset = load_own_dataset(predictor)
    with show_spinner("Building the explorer"):
        write_file_atomically(
            Path(file),
            render_explorer(collect_samples(predictor, dataset, max_images=MAX_EXPLORER_IMAGES)),
        )


@run_in_helper_process
def export(model: str | Path, file: str | Path, *, plugins: PluginPaths = ()) -> None:
    """Write `model` to the ONNX `file`, and verify its outputs with ONNX Runtime.

    Raises:
        InputError: `file` does not end in .onnx, or the `onnx` extra is not installed.
    """
    if Path(file).suffix.lower() != ".onnx":
        raise InputError(f"The output file must end in .onnx, but it is {file}.")
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("Export needs the `onnx` extra: pip install onnxscript onnxruntime")
    predictor = load(model, device="cpu", plugins=plugins)
    with show_spinner("Exporting and verifying the model"):
        from pipeline.inference.export import export_onnx

        export_onnx(predictor, Path(file))
