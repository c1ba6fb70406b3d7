"""The commands that load a recipe or train a model.

In each, `overrides` is a sequence of `key=value` strings or a mapping of settings, `device` sets
`train.device`, and `plugins` lists plug-in files. Each raises InputError for invalid input, and
PipelineError for other failures.
"""

from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.commands.arguments import (
    DEFAULT_RECIPE,
    PluginPaths,
    check_model_name,
    get_config_source,
    merge_overrides,
)
from pipeline.commands.isolation import run_in_helper_process
from pipeline.config.devices import override_device
from pipeline.config.load import load_config
from pipeline.config.overrides import (
    Overrides,
    add_device_override,
    add_overrides,
    get_device_override,
)
from pipeline.config.resolve import resolve_config
from pipeline.console import print_message, show_import_spinner, show_spinner
from pipeline.environment import retry_http_requests
from pipeline.errors import InputError, PipelineError

if TYPE_CHECKING:
    from pipeline.data.summary import DataSummary
    from pipeline.journal.store import Journal
    from pipeline.sweeps.results import RunResult, SweepResults


@run_in_helper_process
def train(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "RunResult":
    """Train one model.

    Args:
        recipe: A shipped recipe or a YAML file, by default `digits`. With `resume`, the id or name
            of the run to continue, by default the latest.
        overrides: Settings, as `key=value` strings or as a mapping.
        resume: Continue a run instead of starting one.
        device: The value of `train.device`: auto, cpu, cuda or cuda:N.
        plugins: Python files that define parts.

    Returns:
        The run's id and status, the best epoch's metrics, and the model's URI.

    Raises:
        InputError: A setting or the data is invalid.
        PipelineError: Training failed.
    """
    source = get_config_source(recipe)
    overrides = merge_overrides(overrides, device, plugins)
    config = None if resume else load_config(source, overrides)  # validated before the slow imports
    from pipeline.commands import launch

    if config:
        journal = launch.start_run("train", source, config, None)
    else:
        journal = launch.resume_run("train", source if recipe else None, overrides, None)
    return _finish_single_run(journal)


@run_in_helper_process
def sweep(
    sweep: str | Path | None = None,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    register: str | None = None,
    seeds: int | None = None,
    folds: int | None = None,
    search: bool = True,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "SweepResults":
    """Run a hyperparameter sweep. `overrides`, `device` and `plugins` are as in `train`.

    With `seeds` or `folds`, a recipe without a search space is one hyperparameter point.

    Args:
        sweep: A shipped sweep or recipe or a YAML file, by default `quickstart`. With `resume`,
            the id or name of the sweep to continue, by default the latest.
        resume: Continue a sweep instead of starting one.
        register: The name to register the best model under.
        seeds: The number of seeds to train each point with.
        folds: The number of cross-validation folds for each point.
        search: If false, ignore the search space, and default to the recipe `digits`.

    Returns:
        The sweep's id, the best run's id, and the trials with the best first.

    Raises:
        InputError: A setting or the data is invalid.
        PipelineError: Every trial failed.
    """
    if register is not None:
        check_model_name(register)
    source = get_config_source(sweep, search)
    overrides = merge_overrides(overrides, device, plugins)
    config = (
        None if resume else load_config(source, overrides, sweep=search, seeds=seeds, folds=folds)
    )
    from pipeline.commands import launch
    from pipeline.commands.sweep_id_file import read_sweep_id
    from pipeline.journal.store import RUN_ID_PATTERN
    from pipeline.sweeps.results import build_sweep_results
    from pipeline.terminal import tables

    recorded_id = read_sweep_id()
    if config and recorded_id:  # a restarted job; `load_config` has loaded its plug-ins
        device_override = add_device_override((), get_device_override(overrides))
        journal = launch.resume_run("sweep", recorded_id, device_override, register)
    elif config:
        journal = launch.start_run("sweep", source, config, register)
    else:
        counts = {"sweep.repeats": seeds, "sweep.folds": folds}
        counts = {key: count for key, count in counts.items() if count is not None}
        overrides = add_overrides(overrides, counts)
        run_reference = source if sweep else None
        if not RUN_ID_PATTERN.fullmatch(run_reference or ""):  # a name may now mean a newer sweep
            run_reference = recorded_id or run_reference
        journal = launch.resume_run("sweep", run_reference, overrides, register)
    _publish_outputs(journal)
    if model_name := journal.header.register_as:
        from pipeline.cluster.scoring_device import use_scoring_device
        from pipeline.commands.placement import get_driver_device
        from pipeline.registry.register import register_best_model

        with use_scoring_device(get_driver_device(journal.header.config.train)):
            registration = register_best_model(journal, journal.trials, model_name, force=False)
        print_message(tables.format_registration(registration))
    return build_sweep_results(journal)


@run_in_helper_process
def refit(
    run_id: str | None = None,
    overrides: Overrides = (),
    *,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "RunResult":
    """Retrain the best point of `run_id` on the training and validation images together.

    `run_id` names a sweep or run, by default the latest. Training stops at the median best epoch
    of that point's trials. The other arguments and the result are as in `train`.

    Raises:
        InputError: `run_id` has no trained model, or PBT changed its best trial's settings.
    """
    from pipeline.config.plugins import load_catalog, read_plugins
    from pipeline.sweeps.formatting import build_trial_overrides, get_source_name
    from pipeline.sweeps.ranking import build_leaderboard_rows
    from pipeline.tracking.lookup import find_journal

    journal, trials = find_journal(run_id)
    config = journal.header.config
    rows = build_leaderboard_rows(trials, config.sweep)
    if not rows or not rows[0].best_epochs:
        raise InputError(f"{journal.header.id} has no trained model.")
    best_trial = rows[0].trials[0]
    if best_trial.exploits:
        raise InputError(
            f"Cannot refit {journal.header.id}: PBT changed its best trial's settings during "
            "training, so a single run cannot reproduce it."
        )
    loaded_plugins = read_plugins(plugins or ()) or config.code
    load_catalog(config.code, journal.header.id)  # fails if the sweep's plug-ins were not passed
    params = {key: best_trial.params[key] for key in config.sweep.space}
    best_epochs = sorted(epoch.number for epoch in rows[0].best_epochs)
    base_settings = build_trial_overrides(config, params) | {
        "plugins": [plugin.path for plugin in loaded_plugins],
        "train.refit_epoch": best_epochs[len(best_epochs) // 2],
    }
    refit_config = load_config(
        "defaults", add_device_override(overrides, device), base=base_settings
    )
    from pipeline.commands import launch

    name = f"{get_source_name(journal.header.name)}-refit"
    return _finish_single_run(launch.start_refit(name, refit_config, journal, best_trial))


@run_in_helper_process
def plan(
    sweep: str | Path | None = None,
    overrides: Overrides = (),
    *,
    seeds: int | None = None,
    folds: int | None = None,
    search: bool = True,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> list[str]:
    """Validate a sweep without training, and return the lines that `--dry-run` prints.

    The arguments are as in `pipeline.sweep`.

    Raises:
        InputError: A setting or the data is invalid, or a trial can never be scheduled.
    """
    source = get_config_source(sweep, search)
    overrides = merge_overrides(overrides, device, plugins)
    config = load_config(source, overrides, sweep=search, seeds=seeds, folds=folds)
    from pipeline.commands.launch import describe_plan

    return describe_plan(config)


@run_in_helper_process
def describe_data(recipe: str | Path | None = None, overrides: Overrides = ()) -> "DataSummary":
    """Return the classes, splits and notes of the dataset that `train` would load.

    `recipe` defaults to `folder` if `overrides` sets `data.path`, and otherwise to `digits`.
    """
    has_data_path = any(override.startswith("data.path") for override in overrides)
    config = load_config(recipe or ("folder" if has_data_path else DEFAULT_RECIPE), overrides)
    from pipeline.commands.fine_tuning import prepare_fine_tuning
    from pipeline.commands.pretrained import get_backbone_size
    from pipeline.data.load import load_dataset
    from pipeline.data.summary import summarize_dataset

    config, _, history = prepare_fine_tuning(config)
    config = resolve_config(config, backbone_size=get_backbone_size(config))
    return summarize_dataset(load_dataset(config.data, history), config.data)


def _use_driver_device(journal: "Journal") -> AbstractContextManager[None]:
    from pipeline.commands.placement import get_driver_device

    return override_device(get_driver_device(journal.header.config.train))


def _finish_single_run(journal: "Journal") -> "RunResult":
    from pipeline.sweeps.results import RunResult, build_sweep_results

    model_uri = _publish_outputs(journal)
    metrics = build_sweep_results(journal).trials[0].metrics
    return RunResult(journal.header.run_id, journal.header.status, metrics, model_uri)


@retry_http_requests()
def _publish_outputs(journal: "Journal") -> str:
    """Log the best model and the figures to MLflow, and return the model's URI, or "" if none.

    Raises:
        PipelineError: Every trial failed. The figures are logged first.
    """
    from pipeline.sweeps.formatting import format_resume_command

    header = journal.header
    model_uri = ""
    best_checkpoint = None
    if header.status != "FAILED":
        with show_spinner("Logging the model"):
            from pipeline.registry.packaging import find_best_available_trial, log_model
            from pipeline.tracking import store

            with store.open_client() as client:
                with suppress(InputError):  # the user has deleted every run that has weights
                    best_checkpoint = find_best_available_trial(client, journal, journal.trials)
                if best_checkpoint:
                    model_uri = log_model(client, journal, *best_checkpoint)
    if header.config.pictures:
        with show_import_spinner():
            from pipeline.visualization.publish import publish_visualizations
        with _use_driver_device(journal):
            publish_visualizations(journal, best_checkpoint)
    if header.status == "FAILED":
        lines = list(dict.fromkeys(trial.cause for trial in journal.trials if trial.cause))
        if journal.unfinished_trials:
            lines.append(f"Continue with: {format_resume_command(header)}")
        subject = "Every trial" if header.kind == "sweep" else "The run"
        raise PipelineError(f"{subject} failed. " + "\n".join(lines))
    return model_uri
