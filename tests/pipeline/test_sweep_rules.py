"""The coordinator on a real journal, with scripted scores instead of training."""

import io
import json
import math
import random
import time
import uuid
from functools import partial

import pytest
from rich.console import Console
from scipy.stats import ttest_rel

from pipeline import InputError
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import amend_config, load_config
from pipeline.files import write_csv
from pipeline.journal.records import JournalHeader, Trial
from pipeline.journal.store import Journal, UnsupportedFormatError, get_storage_root
from pipeline.sweeps.analysis import compute_pareto_front, estimate_importance
from pipeline.sweeps.comparison import ComparisonEntry, ScoredRun, compare_entries
from pipeline.sweeps.coordinator import Coordinator
from pipeline.sweeps.pruning import Pruner
from pipeline.sweeps.ranking import build_leaderboard_rows, find_best_trial
from pipeline.sweeps.results import build_sweep_results
from pipeline.sweeps.search import build_study
from pipeline.terminal import result_tables
from pipeline.terminal.latex import render_latex
from pipeline.terminal.tables import render_leaderboard
from pipeline.tracking.pages import format_run_description
from pipeline.training.messages import Epoch, Failure
from pipeline.visualization.report import render_report

LOSS_NAMES = ("train/loss", "train/margin_loss", "val/loss", "val/margin_loss")


def create_coordinator(*overrides, recipe="digits") -> Coordinator:
    config = load_config(recipe, overrides, sweep=True)
    header = JournalHeader(
        id=uuid.uuid4().hex,
        kind="sweep",
        name="t",
        config=config,
        storage=get_storage_root(config),
        store="",
        experiment_id="1",
        started=0,
    )
    plan = make_plan(config, partial(load_new_datasets, ()))
    return Coordinator(Journal.create(header), plan.datasets)


def resume_coordinator(coordinator: Coordinator) -> Coordinator:
    return Coordinator(Journal.open(coordinator.journal.directory), coordinator.datasets)


def simulate_epochs(coordinator: Coordinator, compute_score, max_epochs=math.inf) -> list[Trial]:
    """Simulate up to `max_epochs` epochs in total, one attempt at a time, and return the trials.

    An epoch's accuracy is `compute_score(trial_number, epoch_number, config)`. A checkpoint has one
    byte per epoch: the number of the trial that trained it.
    """
    remaining_epochs = max_epochs
    while remaining_epochs:
        attempt = coordinator.schedule_attempt()
        if attempt is None:
            break
        epoch_number = len(coordinator.journal.trials[attempt.trial_number].epochs)
        weights = (
            attempt.files.read(f"{attempt.start_checkpoint}.ckpt")
            if attempt.start_checkpoint
            else b""
        )
        should_continue = True
        while should_continue and remaining_epochs:
            epoch_number += 1
            remaining_epochs -= 1
            weights += bytes([attempt.trial_number])
            for suffix in "ckpt", "resume":
                attempt.files.write(f"epoch-{epoch_number:04d}.{suffix}", weights)
            score = compute_score(attempt.trial_number, epoch_number, attempt.config)
            metrics = dict.fromkeys(LOSS_NAMES, 1 - score)
            metrics |= {"val/accuracy": score, "train/seconds": 30}
            should_continue = coordinator.handle_message(
                attempt, Epoch(epoch_number, time.time(), metrics)
            )
    return coordinator.journal.trials


def score_by_learning_rate(trial_number, epoch_number, config):
    """The optimum is at a learning rate of 1e-3."""
    return 0.9 - abs(math.log10(config.optim.lr) + 3) + epoch_number / 100


def make_constant_scorer(scores):
    """Return a `compute_score` that gives each trial its entry of `scores` in every epoch."""
    return lambda trial_number, *_: scores[trial_number]


def test_ranking_ignores_losses_with_different_definitions():
    """The CNN has the lower margin loss, and the lower accuracy or AUC."""
    space = "sweep.space={model.kind: {choice: [cnn, capsnet]}}"
    overrides = [space, "data.name=digits", "train.epochs=1", "sweep.search=grid"]
    for accuracies in (0.8, 0.9), (0.9, 0.9):
        coordinator = create_coordinator(*overrides, recipe="mnist-best")
        for accuracy, auc, loss in zip(accuracies, (0.95, 0.97), (0.01, 0.5), strict=True):
            metrics = dict.fromkeys(("train/loss", "val/loss", "val/margin_loss"), loss)
            metrics |= {"val/accuracy": accuracy, "val/auc": auc}
            coordinator.handle_message(coordinator.schedule_attempt(), Epoch(1, 0, metrics))
        assert coordinator.sweep.metric == "val/margin_loss"
        best_trial, _ = find_best_trial(coordinator.journal.trials, coordinator.sweep)
        assert best_trial.params == {"model.kind": "capsnet"}


@pytest.mark.parametrize("search", ["grid", "random", "optuna"])
def test_equivalent_points_are_deduplicated(search):
    space = "{model.kind: {choice: [capsnet, cnn]}, model.routing_iterations: {integer: [1, 3]}}"
    coordinator = create_coordinator(
        f"sweep.space={space}", f"sweep.search={search}", "train.epochs=1"
    )
    trials = simulate_epochs(coordinator, score_by_learning_rate)
    capsnet_params = [trial.params for trial in trials if trial.params["model.kind"] == "capsnet"]
    assert len(trials) == 4
    assert {params["model.routing_iterations"] for params in capsnet_params} == {1, 2, 3}


def test_optuna_study_includes_running_and_pruned_trials():
    coordinator = create_coordinator("sweep.trials=4", "train.epochs=4")
    trials = simulate_epochs(
        coordinator, lambda number, epoch, _: 0.9 - number / 10 + epoch / 100, max_epochs=7
    )
    study_trials = build_study(coordinator.config, trials).trials
    assert [trial.state.name for trial in study_trials] == ["COMPLETE", "PRUNED", "RUNNING"]
    _, pruned, running = study_trials
    assert pruned.intermediate_values == pytest.approx({1: 0.81, 2: 0.82})
    assert running.params


def test_asha_scheduler_accepts_a_trial_stub():
    """Ray's scheduler is driven without a controller, by an object that has only a `trial_id`."""
    sweep = load_config(
        "digits", ["sweep.asha_grace=2", "sweep.asha_reduction=2"], sweep=True
    ).sweep
    pruner = Pruner(sweep, [])

    def is_pruned(trial_number, epoch_number, score):
        trial = Trial(number=trial_number, params={}, data={}, started=0)
        return pruner.should_prune(trial, Epoch(epoch_number, 0, {"val/accuracy": score}))

    assert not is_pruned(0, 1, 0.9)
    assert not is_pruned(0, 2, 0.9)
    assert not is_pruned(1, 1, 0.1)
    assert not is_pruned(2, 2, 0.95)
    assert is_pruned(1, 2, 0.1)
    assert not is_pruned(0, 3, 0.0)


def test_pruning_compares_only_trials_with_the_same_training_set():
    limits = "sweep.space.data.limit={choice: [1000, 100]}"
    grid = ["sweep.search=grid", "train.epochs=4", "sweep.asha_grace=1"]
    coordinator = create_coordinator(
        *grid, "sweep.space={optim.lr: {choice: [0.01, 0.001]}}", limits
    )

    def compute_score(trial_number, epoch_number, config):
        return config.data.limit / 2000 + config.optim.lr

    trials = simulate_epochs(coordinator, compute_score)
    outcomes = {tuple(trial.params.values()): trial.outcome for trial in trials}
    assert outcomes[0.01, 100] == outcomes[0.01, 1000] == "finished"
    assert outcomes[0.001, 100] == outcomes[0.001, 1000] == "pruned"
    assert not load_config("digits", [*grid, limits], sweep=True).sweep.uses_pruning


def test_folds_are_ranked_by_their_mean_and_have_distinct_validation_sets():
    coordinator = create_coordinator("sweep.trials=2", "sweep.folds=3", "train.epochs=2")
    trials = simulate_epochs(coordinator, make_constant_scorer([0.99, 0.5, 0.5, 0.7, 0.9, 0.8]))
    assert [trial.params["data.fold"] for trial in trials] == ["1/3", "2/3", "3/3"] * 2
    assert len({trial.data["val"] for trial in trials}) == 3
    assert len({trial.data["test"] for trial in trials}) == 1
    best_result = build_sweep_results(coordinator.journal).trials[0]
    assert best_result.metrics["mean/val/accuracy"] == pytest.approx(0.8)
    assert best_result.metrics["std/val/accuracy"] == pytest.approx(0.1)
    assert best_result.params == trials[3].params
    assert "0.8000 ± 0.1000" in format_run_description(coordinator.journal)


def test_ranking_uses_the_best_epoch_and_excludes_diverged_trials():
    scores = [[0.9, 0.6], [0.7, 0.8], [0.95, math.nan]]
    coordinator = create_coordinator("sweep.trials=3", "train.epochs=2", "sweep.scheduler=none")
    trials = simulate_epochs(coordinator, lambda number, epoch, _: scores[number][epoch - 1])
    best_trial, epoch = find_best_trial(trials, coordinator.sweep)
    assert (best_trial.number, epoch.number) == (0, 1)
    statuses = [trial.status for trial in resume_coordinator(coordinator).journal.trials]
    assert statuses == ["FINISHED", "FINISHED", "FAILED"]
    json.dumps(
        [vars(result) for result in build_sweep_results(coordinator.journal).trials],
        allow_nan=False,
    )


def test_loss_metric_is_minimized():
    coordinator = create_coordinator(
        "sweep.trials=3", "train.epochs=1", "sweep.metric=val/margin_loss"
    )
    trials = simulate_epochs(coordinator, make_constant_scorer([0.2, 0.7, 0.5]))
    assert find_best_trial(trials, coordinator.sweep)[0].number == 1
    console = Console(width=200, record=True)
    console.print(render_leaderboard(coordinator.journal, 200))
    headings, _, best_row, *_ = map(str.split, console.export_text().splitlines())
    assert headings[3:5] == ["val/margin_loss", "val/accuracy"]
    assert best_row[3:5] == ["0.3000", "0.7000"]


def test_early_stopping_keeps_the_best_and_the_last_checkpoint():
    coordinator = create_coordinator("sweep.trials=1", "train.patience=3")
    (trial,) = simulate_epochs(coordinator, lambda number, epoch, _: 1 - abs(epoch - 2) / 10)
    assert (trial.outcome, trial.status, len(trial.epochs)) == ("stopped early", "FINISHED", 5)
    assert sorted(coordinator.journal.get_trial_files(0).list_names()) == [
        "epoch-0002.ckpt",
        "epoch-0005.ckpt",
    ]


def test_grid_points_are_ranked_by_their_mean_over_seeds():
    space = "{model.decoder_hidden: {choice: [[8], [8, 9]]}, data.limit: {integer: [5, 6]}}"
    coordinator = create_coordinator(
        f"sweep.space={space}", "sweep.search=grid", "sweep.repeats=2", "train.epochs=2"
    )
    scores = [0.99, 0.5, 0.8, 0.9, 0.95, math.nan, 0.1, 0.1]
    trials = simulate_epochs(coordinator, make_constant_scorer(scores))
    assert len({json.dumps(trial.params) for trial in trials}) == 8
    rows = build_leaderboard_rows(trials, coordinator.sweep)
    assert [row.trials[0].number for row in rows] == [3, 0, 6, 4]
    assert (rows[0].mean, rows[0].std) == pytest.approx((0.85, 0.0707), abs=1e-4)


@pytest.mark.parametrize(
    "search_overrides", ["sweep.search=optuna", "sweep.search=random sweep.scheduler=pbt"]
)
def test_repeatedly_resumed_sweep_equals_an_uninterrupted_sweep(search_overrides):
    overrides = ["sweep.trials=8", "train.epochs=4", *search_overrides.split()]
    expected_trials = simulate_epochs(create_coordinator(*overrides), score_by_learning_rate)
    coordinator = create_coordinator(*overrides)
    while not coordinator.is_done:
        simulate_epochs(coordinator, score_by_learning_rate, max_epochs=3)
        coordinator = resume_coordinator(coordinator)

    def get_history(trial):
        metrics = [epoch.metrics for epoch in trial.epochs]
        return trial.params, trial.outcome, trial.exploits, metrics

    histories = list(map(get_history, coordinator.journal.trials))
    assert histories == list(map(get_history, expected_trials))
    assert any(trial.outcome == "pruned" or trial.exploits for trial in expected_trials)


@pytest.mark.slow
def test_optuna_converges_and_the_report_estimates_importance():
    coordinator = create_coordinator("sweep.trials=30", "train.epochs=3")
    simulate_epochs(coordinator, score_by_learning_rate, max_epochs=5)
    assert "Not estimated" in render_report(coordinator.journal).decode()
    coordinator = resume_coordinator(coordinator)
    trials = simulate_epochs(coordinator, score_by_learning_rate)
    distances = [abs(math.log10(trial.params["optim.lr"]) + 3) for trial in trials]
    assert sum(distances[20:]) < sum(distances[:10]) * 0.7
    pruned_epoch_count = sum(3 - len(trial.epochs) for trial in trials)
    page = render_report(coordinator.journal).decode()
    assert 'id="importance"' in page
    assert f"saved {pruned_epoch_count} of 90 epochs" in " ".join(page.split())


def test_pbt_copies_the_best_weights_and_mutated_params_to_the_worst_trial():
    coordinator = create_coordinator(
        "sweep.trials=4", "train.epochs=4", "sweep.scheduler=pbt", "sweep.pbt_interval=2"
    )
    trials = simulate_epochs(coordinator, lambda number, epoch, _: number / 10 + epoch / 100)
    (exploit,) = trials[0].exploits
    assert (exploit.epoch, exploit.donor) == (2, 3)
    assert not any(trial.exploits for trial in trials[1:])
    ratio = exploit.params["optim.lr"] / trials[3].params["optim.lr"]
    assert ratio != 1 and 0.79 < ratio < 1.26
    assert coordinator.journal.get_trial_files(0).read("epoch-0004.ckpt") == bytes([3, 3, 0, 0])
    assert coordinator.journal.get_trial_files(0).list_names() == ["epoch-0004.ckpt"]


def test_pbt_resume_applies_the_exploits_that_a_crash_skipped(monkeypatch):
    overrides = ["sweep.trials=8", "train.epochs=2", "sweep.scheduler=pbt", "sweep.search=random"]
    expected_trials = simulate_epochs(create_coordinator(*overrides), score_by_learning_rate)
    coordinator = create_coordinator(*overrides)
    original_update = coordinator.journal.update_trial

    def update_and_exit_after_exploit(number, **changes):
        trial = original_update(number, **changes)
        if "exploits" in changes:
            raise SystemExit
        return trial

    monkeypatch.setattr(coordinator.journal, "update_trial", update_and_exit_after_exploit)
    with pytest.raises(SystemExit):
        simulate_epochs(coordinator, score_by_learning_rate)
    trials = simulate_epochs(resume_coordinator(coordinator), score_by_learning_rate)
    assert [trial.exploits for trial in trials] == [trial.exploits for trial in expected_trials]
    assert sum(len(trial.exploits) for trial in expected_trials) == 2


def test_only_the_best_trials_keep_their_weights():
    coordinator = create_coordinator("sweep.trials=5", "train.epochs=1", "sweep.keep=2")
    simulate_epochs(coordinator, make_constant_scorer([0.5, 0.9, 0.1, 0.7, 0.6]))
    assert [
        number for number in range(5) if coordinator.journal.get_trial_files(number).list_names()
    ] == [1, 3]


def test_importance_matches_the_variances_of_a_known_function():
    space = "{optim.lr: {choice: [0.1, 0.2, 0.3]}, seed: {integer: [0, 2]}, "
    space += "optim.warmup: {choice: [0, 0.5]}}"
    rng = random.Random(0)

    def run_and_estimate(score_optimizer):
        coordinator = create_coordinator(
            f"sweep.space={space}", "sweep.search=grid", "train.epochs=1"
        )
        trials = simulate_epochs(
            coordinator, lambda number, epoch, config: score_optimizer(config.optim)
        )
        return estimate_importance(
            build_leaderboard_rows(trials, coordinator.sweep), coordinator.sweep
        )

    # The variances are 0.06 and 0.0156, and the seed has no effect.
    fractions = run_and_estimate(lambda optim: 3 * optim.lr + optim.warmup / 2 - 0.2)
    assert fractions == pytest.approx({"optim.lr": 0.79, "optim.warmup": 0.21, "seed": 0}, abs=0.1)
    assert fractions["seed"] < 0.02
    assert run_and_estimate(lambda _: rng.random()) == {}


def test_pareto_front_excludes_dominated_points():
    coordinator = create_coordinator("sweep.trials=4", "train.epochs=1")
    simulate_epochs(coordinator, make_constant_scorer([0.5, 0.9, 0.7, 0.6]))
    for number, parameter_count in enumerate([10, 40, 20, 30]):
        coordinator.journal.update_trial(number, cost={"parameters": parameter_count})
    front = compute_pareto_front(
        build_leaderboard_rows(coordinator.journal.trials, coordinator.sweep), "parameters"
    )
    assert [row.trials[0].number for row in front] == [0, 2, 1]
    assert 'id="cost-parameters"' in render_report(coordinator.journal).decode()


def test_comparison_matches_scipy_paired_t_test_and_escapes_names():
    scores = [0.8, 0.85, 0.7], [0.83, 0.86, 0.76]
    baseline_runs = [ScoredRun(seed, None, "x", score) for seed, score in enumerate(scores[0])]
    other_runs = [ScoredRun(seed, None, "x", score) for seed, score in enumerate(scores[1])]
    other_runs.reverse()  # runs are paired by seed, not by index
    entries = [
        ComparisonEntry("a" * 32, "=1+1", {}, baseline_runs, {"seconds": 1}),
        ComparisonEntry("a" * 32, r"\\input{x} 5% & a_b", {}, other_runs, {"seconds": 1}),
    ]
    rows = compare_entries(entries, "val/auc")
    assert [row.p_value for row in rows] == [None, pytest.approx(ttest_rel(*scores).pvalue)]

    latex = render_latex(result_tables.tabulate_comparison(rows))
    assert r"input\{x\} 5\% \& a\_b" in latex
    assert r"\input" not in latex
    assert r"78.33 $\pm$" in latex
    csv_buffer = io.StringIO()
    write_csv(result_tables.iter_csv_rows(result_tables.tabulate_comparison(rows)), csv_buffer)
    assert ",'=1+1," in csv_buffer.getvalue()
    assert "val/auc,std/val/auc" in csv_buffer.getvalue()

    entries[1].runs[0] = ScoredRun(2, None, "other", 0.9)
    with pytest.raises(InputError, match="different images"):
        compare_entries(entries, "val/auc")


def test_time_budget_ends_the_sweep_and_accumulates_across_resumes():
    coordinator = create_coordinator("sweep.time_budget=1h")
    simulate_epochs(coordinator, score_by_learning_rate, max_epochs=1)
    coordinator.journal.update_header(seconds=3601)
    coordinator = resume_coordinator(coordinator)
    (trial,) = simulate_epochs(coordinator, score_by_learning_rate)
    coordinator.close(interrupted=False)
    assert (trial.outcome, coordinator.journal.header.status) == ("out of time", "FINISHED")
    assert resume_coordinator(coordinator).is_done
    assert coordinator.journal.remaining_trial_count == 8
    coordinator.journal.update_header(
        config=amend_config(coordinator.config, ["sweep.time_budget=2h"])
    )
    trials = simulate_epochs(resume_coordinator(coordinator), score_by_learning_rate)
    assert trials[0].outcome == "finished"


def test_mean_excludes_an_interrupted_seed():
    coordinator = create_coordinator("sweep.trials=2", "sweep.repeats=2", "train.epochs=2")
    simulate_epochs(
        coordinator, lambda number, epoch, _: 0.1 if epoch == 1 else 0.8 + number / 20, max_epochs=7
    )
    coordinator.close(interrupted=True)
    rows = build_leaderboard_rows(coordinator.journal.trials, coordinator.sweep)
    assert [(len(row.best_epochs), round(row.mean, 3)) for row in rows] == [(2, 0.825), (1, 0.9)]


def test_leaderboard_fits_80_columns():
    coordinator = create_coordinator("sweep.trials=2", "train.epochs=1")
    simulate_epochs(coordinator, score_by_learning_rate)
    console = Console(width=80, record=True)
    console.print(render_leaderboard(coordinator.journal, 80, {0: 0.5}))
    assert {"reconstruction", "iterations", "accuracy"} <= set(console.export_text().split())


def test_retries_are_bounded_and_reset_on_resume():
    coordinator = create_coordinator("sweep.trials=1", "train.retries=2")
    attempt_count = 0
    while attempt := coordinator.schedule_attempt():
        attempt_count += 1
        coordinator.handle_message(attempt, Failure("node lost", "", is_retryable=True))
    assert (attempt_count, coordinator.journal.trials[0].status) == (3, "FAILED")
    (trial,) = simulate_epochs(resume_coordinator(coordinator), score_by_learning_rate)
    assert trial.status == "FINISHED"


def test_trial_that_fails_after_an_epoch_keeps_its_resume_state():
    coordinator = create_coordinator("sweep.trials=1", "train.epochs=3")
    simulate_epochs(coordinator, score_by_learning_rate, max_epochs=2)
    coordinator = resume_coordinator(coordinator)
    coordinator.handle_message(
        coordinator.schedule_attempt(), Failure("out of memory", "", is_retryable=False)
    )
    assert coordinator.is_done
    assert coordinator.journal.trials[0].outcome == "failed"
    assert "epoch-0002.resume" in coordinator.journal.get_trial_files(0).list_names()
    (trial,) = simulate_epochs(resume_coordinator(coordinator), score_by_learning_rate)
    assert trial.outcome == "finished"


def test_newer_journal_format_is_rejected():
    journal = create_coordinator().journal
    journal.update_header(format=99)
    with pytest.raises(UnsupportedFormatError, match="format is 99"):
        Journal.open(journal.directory)
