"""The time estimate of a dry run and the time left of a sweep. No test depends on real speed."""

import itertools
import random
import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from harness import write_shapes
from test_sweep_rules import LOSS_NAMES, create_coordinator, resume_coordinator
from tiny_backbones import save_backbone
from training_runs import SMALL_MODEL_OVERRIDES, make_attempt

import pipeline
from capsnet.kernels import compilation
from capsnet.module import ReplayedModule
from pipeline.cluster.resources import NodeGroup
from pipeline.commands import plan_estimate, plan_probes, pretrained
from pipeline.commands.plan import load_new_datasets, make_plan
from pipeline.config.load import load_config
from pipeline.config.schema import Sweep
from pipeline.data.load import load_dataset
from pipeline.journal.records import Trial
from pipeline.sweeps.duration import TrialWork, estimate_seconds_left, simulate_durations
from pipeline.sweeps.pruning import Pruner
from pipeline.sweeps.state import get_sweep_state
from pipeline.terminal import live
from pipeline.training import timing
from pipeline.training.fit import fit
from pipeline.training.messages import Epoch, Progress, Started
from pipeline.training.rank_context import RankContext

METRICS = dict.fromkeys([*LOSS_NAMES, "val/accuracy", "train/images_per_second"], 0.5)
STARTED = Started({"device": "cpu", "precision": "fp32"}, {})
FIXED_TIMING = timing.Timing(
    train_per_image=0.1,
    val_per_image=0,
    batch_norm_per_image=0,
    fixed_per_epoch=10,
    setup=0,
    features_per_image=0,
    feature_shape=(),
    device_name="CPU",
    has_compiled_kernels=True,
)


@pytest.fixture(autouse=True)
def _enable_estimate(monkeypatch, in_process):
    monkeypatch.delenv("CAPSNET_TIME_ESTIMATE")


def parse_durations(text):
    times = re.findall(r"(\d+):(\d\d):(\d\d)", text)
    return [
        int(hours) * 3600 + int(minutes) * 60 + int(seconds) for hours, minutes, seconds in times
    ]


def create_plan(recipe, *overrides):
    return make_plan(load_config(recipe, overrides, sweep=True), partial(load_new_datasets, ()))


@pytest.mark.parametrize(
    ("settings", "concurrency", "expected"),
    [
        ({"scheduler": "none"}, 1, 5 * 62),
        ({"scheduler": "none"}, 2, 3 * 62),
        ({"scheduler": "pbt", "pbt_interval": 2}, 5, 60 + 3 * 2),
        ({"scheduler": "asha", "repeats": 5}, 1, 5 * 62),
        ({"scheduler": "none", "time_budget": 100}, 1, 110),
    ],
)
def test_duration_follows_the_scheduler_and_budget(settings, concurrency, expected):
    trials = [TrialWork(10, 6, setup_seconds=2)] * 5
    assert simulate_durations(trials, Sweep(**settings), concurrency) == [expected]


@pytest.mark.parametrize("reduction", [2, 3])
def test_simulation_prunes_as_the_real_asha_scheduler_does(reduction):
    sweep = Sweep(trials=20, asha_grace=2, asha_reduction=reduction)
    pruner = Pruner(sweep, [])
    rng = random.Random(0)
    works = [TrialWork(1, 20, score=rng.random()) for _ in range(sweep.trials)]
    epoch_count = 0
    for number, work in enumerate(works):
        trial = Trial(number=number, params={}, data={}, started=0)
        for epoch_number in range(1, 21):
            epoch_count += 1
            if pruner.should_prune(trial, Epoch(epoch_number, 0, {"val/accuracy": work.score})):
                break
    assert set(simulate_durations(works, sweep, 1)) == {epoch_count} and epoch_count < 400


def test_time_left_uses_the_rank_of_a_running_trial():
    """Trial 1 passed the first rung with the best score, so no later rung is likely to prune it."""
    coordinator = create_coordinator("sweep.trials=2", "sweep.asha_grace=1", "train.epochs=10")
    for accuracy, epoch_count in (0.5, 10), (0.9, 1):
        attempt = coordinator.schedule_attempt()
        for number in range(1, epoch_count + 1):
            epoch = Epoch(number, 0, METRICS | {"val/accuracy": accuracy}, seconds=60)
            coordinator.handle_message(attempt, epoch)
    assert estimate_seconds_left(coordinator.journal) == 9 * 60


def test_time_left_is_in_the_log_and_summary_and_survives_a_resume(capsys):
    coordinator = create_coordinator("sweep.trials=4", "sweep.scheduler=none", "train.epochs=3")
    view = live._ProgressView(coordinator)
    attempts = [coordinator.schedule_attempt() for _ in range(2)]
    assert estimate_seconds_left(coordinator.journal) is None
    for attempt in attempts:
        coordinator.handle_message(attempt, STARTED)
        coordinator.handle_message(attempt, Epoch(1, 0, METRICS, seconds=60))
    view.print_updates()
    assert "img/s  0:05:00 left in the sweep" in capsys.readouterr().err
    assert "About 0:05:00 left" in get_sweep_state(coordinator.journal).summary
    for attempt in attempts:
        coordinator.handle_message(attempt, Progress(0.5))
    live.console.print(view.render())
    assert "0:04:30 left" in capsys.readouterr().err
    coordinator.close(interrupted=True)
    assert "left" not in get_sweep_state(coordinator.journal).summary
    with live.display_progress(resume_coordinator(coordinator)):
        assert "Time left: about 0:05:00" in capsys.readouterr().err


def test_epoch_seconds_exclude_compilation(tmp_path, monkeypatch):
    """On a fake clock, each step takes 1 s, and the first one also compiles for 30 s."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(compilation, "time", clock)
    monkeypatch.setattr(compilation.training_clock, "_excluded_seconds", 0.0)
    compile_seconds = itertools.chain([30], itertools.repeat(0))
    compute_losses = ReplayedModule.compute_losses

    def compute_slowly(module, batch):
        with compilation.training_clock.exclude_block():
            clock.now += next(compile_seconds)
        clock.now += 1
        return compute_losses(module, batch)

    monkeypatch.setattr(ReplayedModule, "compute_losses", compute_slowly)
    attempt = make_attempt(tmp_path, [*SMALL_MODEL_OVERRIDES, "data.limit=100", "train.epochs=2"])
    dataset = load_dataset(attempt.config.data)
    messages = []
    with compilation.use_kernel_mode("off"):
        report = lambda message: messages.append(message) or True  # noqa: E731
        fit(attempt, replace(dataset, val=dataset.val[:20]), RankContext(1), report)
    epochs = [message for message in messages if isinstance(message, Epoch)]
    assert [(epoch.metrics["train/seconds"], epoch.seconds) for epoch in epochs] == [(2, 3)] * 2
    assert epochs[0].metrics["train/images_per_second"] == 50


def test_estimate_scales_with_the_space_seeds_and_concurrency(monkeypatch):
    probes = []

    def run_probes(new_probes, device_name):
        probes.extend(new_probes)
        return [FIXED_TIMING] * len(new_probes)

    monkeypatch.setattr(timing, "run_probes", run_probes)
    space = "sweep.space={data.limit: {choice: [100, 500]}, optim.lr: {choice: [1e-3, 2e-3]}}"
    plan = create_plan("digits", space, "sweep.search=grid", "sweep.repeats=2")
    for cpu_count, training_seconds in (1, 4 * (200 + 600)), (16, 600):
        total, parts, basis = plan_estimate.describe_duration(plan, [NodeGroup(cpu_count, 0)])
        expected, low, high = parse_durations(total)
        assert low < expected < high and basis == "timed on this machine's CPU"
        assert parse_durations(parts)[0] == training_seconds
    assert [probe.thread_count for probe in probes] == [1, 2]


def test_gpu_trials_are_never_timed_on_the_cpu(monkeypatch):
    plan = create_plan("digits", *SMALL_MODEL_OVERRIDES)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(
        plan_probes, "open_child_process", lambda: nullcontext(lambda call, *args: call(*args))
    )
    for node_groups in [NodeGroup(4, 1)], None:
        (line,) = plan_estimate.describe_duration(plan, node_groups)
        assert line.startswith("not estimated: ")


@pytest.mark.slow
def test_dry_run_trains_without_compiling_or_recording(home, monkeypatch):
    modes = []

    def fit_with_cold_cache(*arguments):
        modes.append(compilation.get_kernel_mode())
        if modes[-1] == "cached":
            raise compilation.KernelNotCachedError
        fit(*arguments)

    monkeypatch.setattr(timing, "fit", fit_with_cold_cache)
    overrides = [*SMALL_MODEL_OVERRIDES, "data.limit=100"]
    text = "\n".join(pipeline.plan("digits", overrides, search=False, device="cpu"))
    expected, low, high, *_ = parse_durations(text)
    assert 0 < low < expected < high and "without the faster Numba kernels" in text
    assert modes == ["cached", "off"] and {path.name for path in home.iterdir()} == {"cache"}


@pytest.mark.slow
def test_estimate_counts_only_uncached_features(home, tmp_path, monkeypatch):
    run_probes = timing.run_probes
    monkeypatch.setattr(
        timing,
        "run_probes",
        lambda *args: [replace(item, features_per_image=10) for item in run_probes(*args)],
    )
    overrides = [
        f"data.path={write_shapes('images')}",
        f"model.backbone={save_backbone(tmp_path, 'vit')}",
    ]
    plan = create_plan("photos", *overrides, "sweep.space={seed: {choice: [0, 1]}}")
    dataset = plan.get_dataset(plan.config)

    def estimate_feature_seconds():
        return parse_durations(plan_estimate.describe_duration(plan, [NodeGroup(1, 0)])[1])[1]

    assert estimate_feature_seconds() == 10 * (len(dataset.train) + len(dataset.val))
    assert not (home / "cache" / "features").exists()
    weights = plan.with_weights(partial(pretrained.fetch_weights, parent_checkpoint=None)).weights
    pretrained.prepare_features(plan.datasets, plan.boundary_configs, weights)
    assert estimate_feature_seconds() == 0
