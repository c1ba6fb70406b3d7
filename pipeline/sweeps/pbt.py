"""Synchronous population-based training (Jaderberg et al., 2017).

Tune's PBT pickles its state and manages checkpoints outside the journal. Here the step between two
generations is a function of the journal, so it resumes like any other part of a sweep.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.config.schema import Config
from pipeline.config.space import Dimension
from pipeline.journal.records import Exploit, Trial
from pipeline.sweeps.ranking import compute_ranking_key
from pipeline.sweeps.search import round_and_clamp

EXPLOIT_FRACTION = 0.25
PERTURBATION_FACTORS = (0.8, 1.25)


@dataclass(frozen=True)
class HistorySegment:
    """Consecutive epochs, counted from 1, that one trial trained with the same `params`."""

    first_epoch: int
    last_epoch: int
    trial_number: int
    params: dict[str, Any]


def iter_exploits(config: Config, population: Sequence[Trial]) -> Iterator[tuple[Trial, Exploit]]:
    """Yield each trial of the bottom quartile with a top-quartile donor and its mutated params.

    All trials of `population` must have completed the same number of epochs.
    """
    epoch_number = len(population[0].epochs)
    rng = random.Random(f"{config.seed} {epoch_number}")
    worst_first = sorted(
        population, key=lambda trial: compute_ranking_key(trial.epochs[-1].metrics, config.sweep)
    )
    exploit_count = min(math.ceil(len(population) * EXPLOIT_FRACTION), len(population) // 2)
    for trial in worst_first[:exploit_count]:
        donor = rng.choice(worst_first[-exploit_count:])
        params = {
            key: _mutate_value(value, config.sweep.space[key], rng)
            for key, value in donor.get_params_at_epoch(epoch_number).items()
        }
        yield trial, Exploit(epoch=epoch_number, donor=donor.number, params=params)


def trace_history(
    population: Sequence[Trial], trial_number: int, epoch_number: int
) -> list[HistorySegment]:
    """Return the segments that trained a trial's checkpoint of `epoch_number`, oldest first.

    The history follows each exploit to its donor, as far as `population` has that trial's record.
    """
    trials_by_number = {trial.number: trial for trial in population}
    segments = []
    while trial := trials_by_number.get(trial_number):
        exploits = [exploit for exploit in trial.exploits if exploit.epoch < epoch_number]
        first_epoch = exploits[-1].epoch + 1 if exploits else 1
        params = trial.get_params_at_epoch(epoch_number)
        segments.append(HistorySegment(first_epoch, epoch_number, trial_number, params))
        if not exploits:
            break
        trial_number, epoch_number = exploits[-1].donor, exploits[-1].epoch
    return segments[::-1]


def _mutate_value(value: Any, dimension: Dimension, rng: random.Random) -> Any:
    """Pick the same or an adjacent choice, or scale a number. Resample it if scaling is a no-op."""
    if dimension.choice:
        index = dimension.choice.index(value)
        return rng.choice(dimension.choice[max(0, index - 1) : index + 2])
    scaled_values = [round_and_clamp(dimension, value * factor) for factor in PERTURBATION_FACTORS]
    candidates = [scaled for scaled in scaled_values if scaled != value]
    if candidates:
        return rng.choice(candidates)
    return round_and_clamp(dimension, rng.uniform(*dimension.bounds))
