"""The time estimate of `--dry-run`: the probes' timings, scaled to the whole sweep."""

import math
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from pipeline.cluster import session
from pipeline.cluster.resources import NodeGroup
from pipeline.commands.plan import Plan
from pipeline.commands.plan_probes import Candidate, list_candidates, time_candidates
from pipeline.console import show_spinner
from pipeline.data import cache
from pipeline.sweeps.duration import TrialWork, simulate_durations
from pipeline.sweeps.formatting import format_duration
from pipeline.training.messages import Failure

if TYPE_CHECKING:
    from pipeline.training.timing import Timing

ESTIMATE_VARIABLE = "CAPSNET_TIME_ESTIMATE"
# The range allows these factors of error, for a timed cost and for one that is inferred.
TIMED_ERROR_FACTOR = 1.3
INFERRED_ERROR_FACTOR = 2.0
RANGE_COVERAGE = 0.8  # the fraction of ASHA's simulations that the range covers
# Start-up and shutdown are mostly imports, so they are estimated as multiples of the time to import
# the training code. The minimum applies to a process that has already imported it.
MIN_IMPORT_SECONDS = 4.5
MIN_TIMED_MODULES = 300  # fewer are too few to extrapolate from
IMPORT_MULTIPLES = {"driver": 1, "mlflow": 1, "pictures": 1, "ray": 0.5, "workers": 1}


class Scenario(NamedTuple):
    """Durations in seconds under one set of assumptions."""

    training: float
    features: float
    overhead: float


@dataclass(frozen=True)
class _CostModel:
    """Scales the timings of `timed` to the trials of `plan`.

    A `bias` of 0 gives the expected value, and -1 and 1 give the ends of the range.
    """

    plan: Plan
    candidates: Sequence[Candidate]
    timed: Sequence[tuple[Candidate, "Timing"]]
    concurrency: int
    import_seconds: float

    def compute_scenario(self, bias: int) -> Scenario:
        config = self.plan.config
        uses_ray = config.sweep.trial_count > 1 or config.train.workers > 1
        phases = ["driver", "mlflow"]
        if config.pictures:
            phases.append("pictures")
        if uses_ray or session.get_cluster_address():
            phases += ["ray", "workers"]
        overhead = self.import_seconds * sum(IMPORT_MULTIPLES[phase] for phase in phases)
        return Scenario(
            self._estimate_training(bias),
            self._estimate_features(bias),
            overhead * INFERRED_ERROR_FACTOR**bias,
        )

    def _estimate_training(self, bias: int) -> float:
        """The points are evenly spaced quantiles of the candidates, ordered by their duration."""
        sweep = self.plan.config.sweep
        works = [self._estimate_work(candidate, bias) for candidate in self.candidates]
        works.sort(key=lambda work: work.epoch_seconds * work.last_epoch)
        # A search that does not cover the space may favor its cheap or its expensive points.
        exponent = 1 if sweep.search == "grid" or sweep.distinct else 2.0**-bias
        points = [
            works[int(((index + 0.5) / sweep.point_count) ** exponent * len(works))]
            for index in range(sweep.point_count)
        ]
        random.Random(0).shuffle(points)
        trials = [point for point in points for _ in range(sweep.runs_per_point)]
        durations = simulate_durations(trials, sweep, self.concurrency)
        if bias:
            return durations[int((0.5 + bias * RANGE_COVERAGE / 2) * len(durations))]
        return statistics.fmean(durations)

    def _estimate_work(self, candidate: Candidate, bias: int) -> TrialWork:
        from pipeline.training.batch_norm import CALIBRATION_IMAGE_COUNT

        reference, timing = self._find_nearest_timing(candidate)
        train = candidate.config.train
        image_seconds = (
            timing.train_per_image * candidate.train_count / train.workers
            + timing.val_per_image * len(candidate.dataset.val) / train.workers
            + timing.batch_norm_per_image * min(candidate.train_count, CALIBRATION_IMAGE_COUNT)
        )
        epoch_seconds = image_seconds * _compute_flops_ratio(candidate, reference)
        # On a shared GPU: the geometric mean of steps that overlap fully and that do not overlap.
        epoch_seconds /= math.sqrt(candidate.resources.gpus_per_worker or 1)
        epoch_seconds += timing.fixed_per_epoch
        is_timed = (
            candidate.cost_key == reference.cost_key
            and timing.has_compiled_kernels
            and train.workers == 1
            and candidate.resources.gpus_per_worker in (0, 1)
        )
        epoch_seconds *= (TIMED_ERROR_FACTOR if is_timed else INFERRED_ERROR_FACTOR) ** bias
        last_epoch = train.last_epoch
        if bias < 0 and train.patience:
            last_epoch = min(last_epoch, train.patience + 1)
        return TrialWork(
            epoch_seconds,
            last_epoch,
            setup_seconds=timing.setup,
            data_limit=candidate.config.data.limit,
        )

    def _find_nearest_timing(self, candidate: Candidate) -> tuple[Candidate, "Timing"]:
        return min(
            (pair for pair in self.timed if pair[0].feature_key == candidate.feature_key),
            key=lambda pair: (
                pair[0].cost_key != candidate.cost_key,
                abs(math.log(_compute_flops_ratio(candidate, pair[0]))),
            ),
        )

    def _estimate_features(self, bias: int) -> float:
        """The upper end assumes an empty cache, since cached files may be of other weights."""
        from pipeline.training.features import list_views

        seconds_by_pass: dict[tuple[str, str], float] = {}  # poolings share one forward pass
        timings = {candidate.feature_key: timing for candidate, timing in self.timed}
        for feature_key in filter(None, timings):
            group = [other for other in self.candidates if other.feature_key == feature_key]
            view_count = len({repr(view) for other in group for view in list_views(other.config)})
            largest = max(group, key=lambda candidate: candidate.train_count)
            dataset = largest.dataset
            rows = {*dataset.get_training_rows(largest.config), *dataset.val}
            names = {dataset.snapshot.pixel_hashes[row].tobytes().hex() for row in rows}
            image_count = len(names) * view_count
            if bias <= 0:
                cached_counts = _count_cached_features(names, timings[feature_key].feature_shape)
                image_count -= sum(sorted(cached_counts, reverse=True)[:view_count])
            seconds = image_count * timings[feature_key].features_per_image
            pass_key = largest.config.model["backbone"], dataset.snapshot.cache_key
            seconds_by_pass[pass_key] = max(seconds, seconds_by_pass.get(pass_key, 0))
        return sum(seconds_by_pass.values()) * TIMED_ERROR_FACTOR**bias


def describe_duration(plan: Plan, node_groups: Sequence[NodeGroup] | None) -> list[str]:
    """Time a few steps of `plan`, and return lines that give its duration and their basis.

    `node_groups` is None if an autoscaler has yet to start them. CAPSNET_TIME_ESTIMATE=0 gives
    no lines.

    Raises:
        InputError: A model cannot be built, or a trial can never be scheduled on `node_groups`.
    """
    if os.environ.get(ESTIMATE_VARIABLE) == "0":
        return []
    if node_groups is None:
        return ["not estimated: the cluster has no worker to time the steps on"]
    with show_spinner("Timing a few steps"):
        concurrency = plan.compute_resources(node_groups).concurrency
        candidates = list_candidates(plan, node_groups)
        import_seconds = _measure_import_seconds()
        try:
            timed = time_candidates(candidates)
        except Exception as error:  # the plan is still valid, and a plug-in may raise anything
            return [f"not estimated: {Failure.from_exception(error).cause}"]
    model = _CostModel(plan, candidates, timed, concurrency, import_seconds)
    low, expected, high = map(model.compute_scenario, (-1, 0, 1))
    parts = [f"{format_duration(expected.training)} of training"]
    if high.features:
        parts.append(f"{format_duration(expected.features)} for uncached features")
    parts.append(f"{format_duration(expected.overhead)} to start and finish")
    return [
        f"about {format_duration(sum(expected))} "
        f"({format_duration(sum(low))} to {format_duration(sum(high))})",
        ", ".join(parts),
        *_iter_assumptions(candidates, timed),
    ]


def _iter_assumptions(
    candidates: Sequence[Candidate], timed: Sequence[tuple[Candidate, "Timing"]]
) -> Iterator[str]:
    location = "one worker's" if session.get_cluster_address() else "this machine's"
    text = f"timed on {location} {timed[0][1].device_name}"
    cost_count = len({candidate.cost_key for candidate in candidates})
    if len(timed) < cost_count:
        text += f", for {len(timed)} of {cost_count} configurations; the rest is scaled by FLOPs"
    yield text
    if not all(timing.has_compiled_kernels for _, timing in timed):
        yield "timed without the faster Numba kernels, which the first run compiles once"
    if any(candidate.config.train.workers > 1 for candidate in candidates):
        yield "communication between a trial's workers is not included"
    if any(0 < candidate.resources.gpus_per_worker < 1 for candidate in candidates):
        yield "the gain from sharing a GPU is assumed, not timed"
    if any(candidate.config.train.patience for candidate in candidates):
        yield "only the lower end assumes that train.patience ends trials early"


def _compute_flops_ratio(candidate: Candidate, reference: Candidate) -> float:
    return max(candidate.size.flops, 1) / max(reference.size.flops, 1)


def _count_cached_features(names: set[str], shape: tuple[int, ...]) -> Iterator[int]:
    """Yield how many of the files `names` each cached view with features of `shape` has.

    The exact directory is unknown: its name hashes weights that a dry run does not download.
    """
    for directory in cache.get_cache_directory(cache.FEATURES).glob("*/*/"):
        paths = [path for path in directory.iterdir() if path.name in names]
        features = cache.read_features(paths[0]) if paths else None
        if features is not None and features.shape == shape:
            yield len(paths)


def _measure_import_seconds() -> float:
    """Import the training code, and return the time for all of this process's imports.

    Planning has imported torch already, so the time is scaled by the number of modules.
    """
    module_count = len(sys.modules)
    start_time = time.perf_counter()
    import_module("pipeline.training.timing")
    seconds = time.perf_counter() - start_time
    new_count = max(len(sys.modules) - module_count, MIN_TIMED_MODULES)
    return max(seconds / new_count * len(sys.modules), MIN_IMPORT_SECONDS)
