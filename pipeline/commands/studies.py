"""The commands that list, report, compare and delete stored sweeps and runs."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cluster.scoring_device import use_scoring_device
from pipeline.commands.arguments import PluginPaths, prepare_evaluation
from pipeline.commands.isolation import run_in_helper_process
from pipeline.commands.models import load
from pipeline.config.overrides import Overrides
from pipeline.config.resolve import get_explicit_settings
from pipeline.config.schema import FIXED_METRICS
from pipeline.errors import InputError, format_items, format_suggestion
from pipeline.evaluation.perturbations import (
    Names,
    Perturbation,
    describe_perturbations,
    parse_perturbations,
)
from pipeline.files import write_file_atomically

if TYPE_CHECKING:
    from pipeline.data.cache_pruning import CacheUsage
    from pipeline.journal.records import Trial
    from pipeline.journal.store import Journal
    from pipeline.sweeps.comparison import ComparisonEntry, ComparisonResult
    from pipeline.sweeps.results import RunSummary, SweepResults

PLOT_FORMATS = ("svg", "pdf", "png")


@run_in_helper_process
def results(sweep_id: str | None = None) -> "SweepResults":
    """Return the trials of the sweep `sweep_id`, by default the latest, with the best first."""
    from pipeline.sweeps.results import build_sweep_results

    return build_sweep_results(load_journal(sweep_id))


@run_in_helper_process
def list_runs() -> "list[RunSummary]":
    """Return the sweeps and runs in CAPSNET_HOME and in a shared MLflow store, latest first."""
    from pipeline.tracking.listing import list_run_summaries

    return list_run_summaries()


@run_in_helper_process
def report(sweep_id: str | None = None, file: str | Path = "report.html") -> None:
    """Write the HTML report of `sweep_id`, by default the latest, to `file`. It may be running."""
    from pipeline.visualization.report import render_report

    write_file_atomically(Path(file), render_report(load_journal(sweep_id)))


@run_in_helper_process
def plots(sweep_id: str | None = None, folder: str | Path = ".", kind: str = "svg") -> list[Path]:
    """Write the report's plots as separate files, and return their paths.

    Args:
        sweep_id: The sweep's id or name, by default the latest.
        folder: The output directory.
        kind: The file format: svg, pdf or png.
    """
    if kind not in PLOT_FORMATS:
        raise InputError(f"Unknown plot format {kind!r}. {format_suggestion(kind, PLOT_FORMATS)}")
    from pipeline.visualization import report, style

    paths = []
    for name, draw_plot in report.list_sweep_plots(load_journal(sweep_id)).items():
        path = Path(folder, f"{name}.{kind}")
        write_file_atomically(path, style.render_figure(draw_plot, kind))
        paths.append(path)
    return paths


@run_in_helper_process
def compare(
    *ids: str,
    metric: str | None = None,
    overrides: Overrides = (),
    attack: Names = None,
    epsilon: float | str | None = None,
    steps: int | None = None,
    corruption: Names = None,
    severity: int | None = None,
    device: str | None = None,
    plugins: PluginPaths = (),
) -> "list[ComparisonResult]":
    """Compare sweeps, runs or models with the first one. `device` and `plugins` are as in `load`.

    Args:
        ids: Sweeps, runs or trials, each represented by its best hyperparameter point. If one is a
            model URI or a checkpoint file, or `overrides` names data, all are loaded as models and
            scored on the same images, which none of them has seen.
        metric: By default the first sweep's ranking metric, or test/accuracy for models. A `test/`
            metric evaluates the trials first.
        overrides: `data.*` settings, as in `evaluate`.
        attack, epsilon, steps, corruption, severity: As in `evaluate`. `metric` is then scored on
            clean images and under each perturbation, and the test uses the last of those scores.

    Returns:
        One entry for each of `ids`, with its score and a paired test against the first.

    Raises:
        InputError: Two ids refer to the same runs, or `metric` is a loss or is not recorded.
    """
    from pipeline.tracking.lookup import find_journal

    if not ids:
        raise InputError("Name the sweeps or runs to compare. `capsnet list` shows them.")
    if any(isinstance(name, list | tuple) for name in ids):
        raise InputError("Pass each id as a separate argument, as in compare(*ids).")
    perturbations = parse_perturbations(attack, epsilon, steps, corruption, severity)
    if perturbations and not (metric := metric or "test/accuracy").startswith("test/"):
        raise InputError(
            f"With --attack or --corruption, --metric must be a test metric such as test/accuracy, "
            f"not {metric}."
        )
    data, device = prepare_evaluation(overrides, device, plugins)
    if data or any(":/" in str(name) or str(name).endswith(".ckpt") for name in ids):
        if len(ids) < 2 or len(set(ids)) < len(ids):
            raise InputError(f"Name two or more different models, not {format_items(ids)}.")
        with use_scoring_device(device):
            models = {str(name): load(name) for name in ids}
            from pipeline.evaluation.model_comparison import compare_models

            return compare_models(models, metric or "test/accuracy", data, perturbations)
    selections = [find_journal(run_reference) for run_reference in ids]
    baseline_journal, _ = selections[0]
    ranking_metric = baseline_journal.header.config.sweep.ranking_metric
    metric = metric or (ranking_metric if ranking_metric in FIXED_METRICS else "val/accuracy")
    if metric.endswith("loss"):
        raise InputError(f"{metric} is not comparable across models. Choose another metric.")
    with use_scoring_device(device):
        # The clean comparison comes first, so that it reports invalid input before a slow attack.
        rows = _compare_selections(ids, selections, metric, ())
        if perturbations:
            metric = f"{perturbations[-1].name}/{metric.removeprefix('test/')}"
            rows = _compare_selections(ids, selections, metric, perturbations)
    return rows


def _compare_selections(
    ids: Sequence[str],
    selections: "Sequence[tuple[Journal, list[Trial]]]",
    metric: str,
    perturbations: Sequence[Perturbation],
) -> "list[ComparisonResult]":
    """Compare the `selections` that `find_journal` returns for `ids`."""
    from pipeline.sweeps.comparison import compare_entries

    entries = [_build_entry(*selection, metric, perturbations) for selection in selections]
    points = [
        (journal.header.id, entry.params)
        for (journal, _), entry in zip(selections, entries, strict=True)
    ]
    for index, point in enumerate(points):
        first_index = points.index(point)
        if first_index < index:
            raise InputError(
                f"{ids[first_index]} and {ids[index]} refer to the same runs. Remove one."
            )
    return compare_entries(entries, metric, describe_perturbations(perturbations))


def _build_entry(
    journal: "Journal",
    selected_trials: Sequence["Trial"],
    metric: str,
    perturbations: Sequence[Perturbation],
) -> "ComparisonEntry":
    """Collect `metric` for each seed and fold of the best point among `selected_trials`."""
    from pipeline.sweeps.comparison import ComparisonEntry, ScoredRun, get_loss_settings
    from pipeline.sweeps.formatting import get_sweep_name
    from pipeline.sweeps.ranking import build_leaderboard_rows

    header = journal.header
    config = header.config
    selected_numbers = {trial.number for trial in selected_trials}
    for row in build_leaderboard_rows(journal.trials, config.sweep):
        if row.best_epochs and any(trial.number in selected_numbers for trial in row.trials):
            break
    else:
        raise InputError(f"{header.id} has no trained model.")
    runs = []
    image_shape = None
    scores_by_metric: dict[str, list[float]] = {}
    for trial, epoch in zip(row.trials, row.best_epochs, strict=False):
        metrics = epoch.metrics
        fingerprint = trial.data["val"]
        if perturbations or metric.startswith("test/"):
            from pipeline.evaluation.sweep_scores import evaluate_trial

            evaluation = evaluate_trial(journal, trial, epoch, perturbations=perturbations)
            metrics = {key: metrics[key] for key in metrics if key.startswith("val/")}
            metrics |= evaluation.metrics
            image_shape = evaluation.image_shape
            fingerprint = evaluation.fingerprint
        if metric not in metrics:
            raise InputError(
                f"{header.id} has no metric {metric}. "
                f"{format_suggestion(metric, [*metrics, 'test/accuracy'])}"
            )
        seed = trial.params.get("seed", config.seed)
        fold = trial.params.get("data.fold", config.data.fold)
        runs.append(ScoredRun(seed, fold, fingerprint, metrics[metric]))
        for key, value in metrics.items():
            scores_by_metric.setdefault(key, []).append(value)
    params = row.trials[0].get_display_params(row.best_epochs[0].number, config.sweep.space)
    selects_all_trials = len(selected_trials) == len(journal.trials)
    run_id = header.id if selects_all_trials else str(selected_trials[0].sent.run_id)
    return ComparisonEntry(
        run_id,
        get_sweep_name(header),
        params,
        runs,
        row.cost,
        scores_by_metric,
        get_loss_settings(config, row),
        get_explicit_settings(config, row.params),
        image_shape,
    )


@run_in_helper_process
def delete(sweep_id: str) -> list[str]:
    """Delete the MLflow runs, checkpoints and journal of the sweep or run `sweep_id`.

    Returns:
        Its registered model versions, which are kept together with the runs that produced them.

    Raises:
        InputError: `sweep_id` is not the id or id prefix of a sweep or run, or that is running.
    """
    from pipeline.journal.lease import StorageFullError, make_running_error
    from pipeline.journal.store import lock_journal
    from pipeline.registry.deletion import delete_runs

    journal = load_journal_by_id(sweep_id)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_journal(journal.header.id, journal.storage))
        except StorageFullError:  # a deletion frees space, and no new driver can get the lease
            if journal.has_live_driver:
                raise make_running_error(journal.header.id, None) from None
        with suppress(InputError):  # a corrupt replica must not prevent the deletion
            journal.load_replica()
        kept_versions = delete_runs(journal)
        journal.get_trial_files(0).parent.delete_all()
        shutil.rmtree(journal.directory)
    return kept_versions


@run_in_helper_process
def inspect_cache(*, prune: bool = False) -> "CacheUsage":
    """Return the cache's size. With `prune`, delete the entries that no stored run needs."""
    from pipeline.data import cache_pruning
    from pipeline.journal.store import iter_journal_headers

    used_keys = {
        key for _, header in iter_journal_headers() for key in header.get("cache_keys", ())
    }
    return cache_pruning.inspect_cache(used_keys, prune)


def load_journal(run_reference: str | None) -> "Journal":
    """Return the journal of the sweep or run with this id or name, by default the latest."""
    from pipeline.tracking.lookup import find_journal

    journal, _ = find_journal(run_reference)
    return journal


def load_journal_by_id(sweep_id: str) -> "Journal":
    """Return the local journal whose id starts with `sweep_id`, or raise InputError.

    Deletion uses this, because a name may refer to a different sweep than the user expects.
    """
    from pipeline.journal.store import find_journal_directory
    from pipeline.tracking.lookup import apply_current_state, open_journal

    if sweep_id and (directory := find_journal_directory(sweep_id)):
        journal = apply_current_state(open_journal(directory))
        if journal.header.id.startswith(sweep_id) or journal.header.run_id.startswith(sweep_id):
            return journal
    raise InputError(
        f"No sweep or single run in CAPSNET_HOME has the id {sweep_id}. `capsnet list` shows the "
        "ids. A trial can only be deleted with its sweep."
    )
