"""Time an epoch of `capsnet train` against its training steps alone, and time the visualizations.

python -m benchmarks.epoch [RECIPE] [key=value ...]

The command is suspended every few seconds while this process times plain training steps, so both
measurements see the same machine load.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

from benchmarks.commands import open_latest_journal, run_capsnet, use_temporary_home
from capsnet import CapsNet, margin_loss, reconstruction_loss
from capsnet.muon import Muon
from pipeline.config.load import load_config
from pipeline.config.schema import Config
from pipeline.data.dataset import Dataset
from pipeline.data.load import load_dataset
from pipeline.process import disable_malloc_trimming
from pipeline.sweeps.ranking import find_best_trial
from pipeline.training.precision import has_bf16

WARM_UP_STEPS = 10
STEPS_PER_PAUSE = 6
PAUSE_INTERVAL_SECONDS = 3


class Pause(NamedTuple):
    """An interval in which the command was suspended, and the step time measured during it."""

    start_time: float  # as time.time(), like the journal's timestamps
    seconds: float
    step_seconds: float


def build_step_timer(config: Config, dataset: Dataset) -> Callable[[int], float]:
    """Return a function that runs a number of training steps and returns their mean seconds.

    A step is the forward pass, backward pass and optimizer update, on a batch on the device.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = config.train.precision
    use_bf16 = precision == "bf16" or (precision == "auto" and has_bf16(device))
    net = CapsNet(dataset.image_shape, len(dataset.classes), **config.model).to(device)
    optimizer: torch.optim.Optimizer = torch.optim.Adam(net.parameters(), fused=True)
    if config.optim.name == "muon":
        optimizer = Muon(net, config.optim.lr, config.optim.muon_routing)
    rows = dataset.train[: config.train.batch_size]
    images = torch.tensor(dataset.snapshot.images[rows], device=device) / 255
    labels = torch.tensor(dataset.snapshot.labels[rows], device=device)
    reconstruction_weight = config.loss["reconstruction_weight"]

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(step_count):
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
                output = net(images)
                pixel_loss = reconstruction_loss(net.reconstruct(output.capsules, labels), images)
                loss = margin_loss(output.lengths, labels) + reconstruction_weight * pixel_loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # synchronizes with a GPU
        return (time.perf_counter() - start_time) / step_count

    time_steps(WARM_UP_STEPS)
    return time_steps


def time_visualizations(config: Config) -> float:
    """Return the seconds to publish the latest run's visualizations, imports included."""
    start_time = time.perf_counter()
    from pipeline.visualization.publish import publish_visualizations

    journal = open_latest_journal()
    publish_visualizations(journal, find_best_trial(journal.trials, config.sweep))
    return time.perf_counter() - start_time


def main() -> None:
    disable_malloc_trimming()  # as the command does
    recipe, *overrides = sys.argv[1:] or ["defaults", "data.name=mnist", "train.epochs=5"]
    with use_temporary_home():
        config = load_config(recipe, overrides)
        dataset = load_dataset(config.data)
        step_count = math.ceil(len(dataset.train[: config.data.limit]) / config.train.batch_size)
        time_steps = build_step_timer(config, dataset)
        pauses = []

        def pause_and_time_steps(process: psutil.Popen) -> None:
            time.sleep(PAUSE_INTERVAL_SECONDS)
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                start_time = time.time()
                time_steps(1)  # refills the CPU caches
                step_seconds = time_steps(STEPS_PER_PAUSE)
                pauses.append(Pause(start_time, time.time() - start_time, step_seconds))
                process.resume()

        usage = run_capsnet("train", recipe, *overrides, on_poll=pause_and_time_steps)
        command_seconds = usage.seconds - sum(pause.seconds for pause in pauses)
        epochs = open_latest_journal().trials[0].epochs
        first, *_, last = epochs
        pauses = [pause for pause in pauses if first.time < pause.start_time < last.time]
        paused_seconds = sum(pause.seconds for pause in pauses)
        epoch_seconds = (last.time - first.time - paused_seconds) / (len(epochs) - 1)
        steps_seconds = step_count / statistics.fmean(1 / pause.step_seconds for pause in pauses)
        print(
            f"epoch: {epoch_seconds:.1f} s; training steps alone: {steps_seconds:.1f} s; "
            f"{epoch_seconds / steps_seconds:.3f}x"
        )

        seconds = time_visualizations(config)
        print(
            f"visualizations: {seconds:.1f} s, "
            f"{seconds / command_seconds:.1%} of the command's {command_seconds:.0f} s"
        )
        print(f"best val/accuracy: {max(epoch.metrics['val/accuracy'] for epoch in epochs):.4f}")


if __name__ == "__main__":
    main()
