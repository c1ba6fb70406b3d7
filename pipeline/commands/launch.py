"""Start or resume a sweep or run: plan it, open its journal, train, and sync it to MLflow."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.commands import pretrained
from pipeline.commands.fine_tuning import load_parent_history, prepare_fine_tuning
from pipeline.commands.plan import Plan, load_new_datasets, make_plan
from pipeline.commands.plan_formatting import format_dry_run
from pipeline.commands.resume_overrides import apply_resume_overrides
from pipeline.commands.runners import Runner, find_available_nodes, open_runner
from pipeline.commands.stored_splits import load_stored_datasets, store_manifests
from pipeline.commands.sweep_id_file import write_sweep_id
from pipeline.config.overrides import Overrides
from pipeline.config.resolve import apply_params
from pipeline.config.schema import Config, Data
from pipeline.console import print_message, show_spinner
from pipeline.data.dataset import Dataset
from pipeline.environment import get_tracking_uri, redact_secrets
from pipeline.errors import InputError, PipelineError
from pipeline.journal.records import JournalHeader, RunKind, Trial
from pipeline.journal.store import Journal, get_storage_root, lock_journal
from pipeline.signals import Interruption
from pipeline.sweeps.coordinator import Coordinator
from pipeline.sweeps.formatting import format_resume_command
from pipeline.sweeps.state import get_sweep_state
from pipeline.terminal.live import display_progress
from pipeline.tracking import lookup
from pipeline.training.storage import INITIAL_CHECKPOINT_NAME, TrialFiles


def describe_plan(config: Config) -> list[str]:
    """Validate `config` without training or recording anything, and return the plan's lines."""
    config, _, history = prepare_fine_tuning(config)
    plan = make_plan(config, partial(load_new_datasets, history))
    return format_dry_run(plan, find_available_nodes(config))


def start_run(kind: RunKind, name: str, config: Config, register_as: str | None) -> Journal:
    """Train a new sweep or single run, and return its journal.

    Args:
        kind: "sweep" or "train".
        name: The recipe, sweep or file that `config` was loaded from.
        config: The validated settings.
        register_as: The name to register the best model under, which the journal records.
    """
    _check_home_directory()
    config, parent_checkpoint, history = prepare_fine_tuning(config)
    plan = make_plan(config, partial(load_new_datasets, history))
    plan = plan.with_weights(partial(pretrained.fetch_weights, parent_checkpoint=parent_checkpoint))
    return _start_plan(kind, name, plan, parent_checkpoint, register_as)


def start_refit(name: str, config: Config, journal: Journal, trial: Trial) -> Journal:
    """Train `config` as a new run called `name`, and return that run's journal.

    The run reuses the images and initial weights of `trial` in `journal`, unless `config` selects
    others.
    """
    _check_home_directory()
    trial_config = apply_params(journal.header.config, trial.params)
    trial_source = trial_config.data.source
    has_same_parent = config.train.init_from == trial_config.train.init_from
    stored_checkpoint = None
    if config.train.init_from and has_same_parent:
        stored_checkpoint = journal.get_trial_files(0).parent.read(INITIAL_CHECKPOINT_NAME)
    config, parent_checkpoint, history = prepare_fine_tuning(config, stored_checkpoint)

    def load_datasets(sources: Sequence[Data]) -> dict[Data, Dataset]:
        (source,) = sources
        has_same_data = source.model_copy(update={"fold": trial_source.fold}) == trial_source
        if has_same_parent and has_same_data:
            return {source: load_stored_datasets(journal, history, [trial_source])[trial_source]}
        return load_new_datasets(history, sources)

    def load_weights(config: Config, dataset: Dataset) -> dict[str, Any]:
        has_same_backbone = config.model["backbone"] == trial_config.model.get("backbone")
        if has_same_backbone and not parent_checkpoint:
            return pretrained.load_stored_weights(journal, config, dataset)
        return pretrained.fetch_weights(config, dataset, parent_checkpoint)

    plan = make_plan(config, load_datasets).with_weights(load_weights)
    return _start_plan("train", name, plan, parent_checkpoint, None)


def resume_run(
    kind: RunKind, run_reference: str | None, overrides: Overrides, register_as: str | None
) -> Journal:
    """Continue the sweep or run with the id or name `run_reference`, by default the latest.

    Raises:
        InputError: There is no such run, another process is running it, its storage is
            inaccessible, or `overrides` changes a setting that a resume cannot change.
    """
    journal = lookup.find_journal_to_resume(run_reference, kind)
    with lock_journal(journal.header.id, journal.storage) as lease, ExitStack() as stack:
        journal = lookup.reopen_journal(journal)
        header = journal.header
        config = apply_resume_overrides(journal, overrides)
        history = load_parent_history(config, journal.get_trial_files(0).parent)
        plan = make_plan(config, partial(load_stored_datasets, journal, history))
        stack.enter_context(journal.replicate(lease))
        from pipeline.tracking import sync

        sync.reset_missing_runs(journal)
        needs_training = _needs_training(journal, config)
        runner = None
        if needs_training:
            plan = plan.with_weights(partial(pretrained.load_stored_weights, journal))
            runner = open_runner(header.kind, plan, journal.storage, stack)
            plan = _add_features(plan)
        interruption = stack.enter_context(Interruption())
        journal.update_header(
            config=config,
            status="RUNNING" if needs_training else header.status,
            register_as=register_as or header.register_as,
            cache_keys=plan.cache_keys if needs_training else header.cache_keys,
        )
        return _run_trials(journal, plan, runner, interruption)


def _start_plan(
    kind: RunKind,
    name: str,
    plan: Plan,
    parent_checkpoint: memoryview | None,
    register_as: str | None,
) -> Journal:
    config = plan.config
    storage = get_storage_root(config)
    with ExitStack() as stack:
        runner = open_runner(kind, plan, storage, stack)
        plan = _add_features(plan)
        with show_spinner("Opening the MLflow store"):
            from pipeline.tracking import store

            client = store.create_client()
        interruption = stack.enter_context(Interruption())
        run_info = store.open_top_run(client, kind, name, config).info
        lease = stack.enter_context(lock_journal(run_info.run_id, storage))
        shared_files = TrialFiles(storage, run_info.run_id)
        if parent_checkpoint:  # copied, since an alias may move and workers cannot reach MLflow
            shared_files.write(INITIAL_CHECKPOINT_NAME, parent_checkpoint)
        pretrained.store_weights(plan.weights, shared_files)
        store_manifests(plan.datasets, shared_files)
        header = JournalHeader(
            id=run_info.run_id,
            kind=kind,
            name=name,
            config=config,
            storage=storage,
            store=redact_secrets(get_tracking_uri()),
            experiment_id=run_info.experiment_id,
            started=run_info.start_time / 1000,
            register_as=register_as,
            cache_keys=plan.cache_keys,
        )
        journal = Journal.create(header)
        stack.enter_context(journal.replicate(lease))
        return _run_trials(journal, plan, runner, interruption)


def _check_home_directory() -> None:
    is_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if is_ray_job and not Path(os.environ.get("CAPSNET_HOME", "")).expanduser().is_absolute():
        raise InputError(
            "CAPSNET_HOME is unset or relative, and Ray deletes a job's working directory. "
            "Set CAPSNET_HOME to an absolute path on persistent storage."
        )


def _needs_training(journal: Journal, config: Config) -> bool:
    """Return whether `journal` would have trials and time left under `config`."""
    journal_copy = Journal(journal.create_snapshot())
    journal_copy.header = journal.header.model_copy(update={"config": config})
    if not journal_copy.remaining_trial_count:
        return False
    return not (journal.trials and journal_copy.header.is_out_of_time)


def _add_features(plan: Plan) -> Plan:
    return replace(
        plan,
        datasets=pretrained.prepare_features(plan.datasets, plan.boundary_configs, plan.weights),
    )


def _run_trials(
    journal: Journal, plan: Plan, runner: Runner | None, interruption: Interruption
) -> Journal:
    """Run the remaining trials while syncing `journal` to MLflow. Without `runner`, only sync."""
    from pipeline.tracking.sync import MlflowSync

    header = journal.header
    write_sweep_id(header)
    print_message(f"{'Sweep:' if header.kind == 'sweep' else 'Run:':10} {header.id}")
    resume_hint = f"Continue with: {format_resume_command(header)}"
    sync = MlflowSync(journal)
    try:
        coordinator = Coordinator(journal, plan.datasets)
        try:
            if runner and not coordinator.is_done:
                with display_progress(coordinator):
                    runner(coordinator, interruption)
        finally:
            coordinator.close(interrupted=not coordinator.is_done)
    except OSError as error:
        raise PipelineError(f"{error}\n{resume_hint}") from error
    finally:
        if interruption.requested:
            print_message(f"Interrupted.\n{resume_hint}", "yellow")
        with show_spinner("Syncing to MLflow"):
            sync_error = sync.flush_and_stop(interruption)
    if interruption.requested:
        raise KeyboardInterrupt
    has_failed = journal.header.status == "FAILED"
    if sync_error and not has_failed:
        raise PipelineError(
            "Training finished and is saved, but the sync to MLflow is incomplete: "
            f"{sync_error}\n{resume_hint}"
        )
    state = get_sweep_state(journal)
    if state.resume_command and not has_failed:
        print_message(
            f"{state.label.capitalize()}: {state.summary}\nContinue with: {state.resume_command}",
            "yellow",
        )
    return journal
