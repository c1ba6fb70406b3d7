"""Time each recipe's epoch against the baseline: python -m benchmarks.recipes [RECIPE ...]

Our side is `fit`, as every command runs it. The baseline is a plain loop with the same batches,
losses and optimizer, the plain routing formula, PyTorch's convolutions and `torch.compile`. Both
validate and save a checkpoint. On a CPU their epochs are interleaved. The first is a warm-up.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.formulas import METHODS
from benchmarks.timing import DEVICE
from capsnet import CapsNetModule, Capsules
from pipeline.cluster.resources import MAX_CPUS_PER_GPU_WORKER
from pipeline.config.effects import select_parts
from pipeline.config.load import load_config
from pipeline.config.schema import Config
from pipeline.data.batches import DeviceData
from pipeline.data.dataset import Dataset
from pipeline.data.load import load_dataset
from pipeline.environment import silence_libraries
from pipeline.process import disable_malloc_trimming
from pipeline.training.fit import create_batches, fit
from pipeline.training.messages import Attempt, Epoch, Message
from pipeline.training.precision import has_bf16
from pipeline.training.rank_context import RankContext
from pipeline.training.storage import TrialFiles

DEFAULT_RECIPES = "digits mnist mnist-paper mnist-best fashion-mnist-best multimnist efficient"
ON_GPU = DEVICE == "cuda"
THREAD_COUNT = MAX_CPUS_PER_GPU_WORKER if ON_GPU else torch.get_num_threads()


class BaselineCapsuleLayer(torch.nn.Module):
    """A capsule layer with the weights of `layer` that routes with the plain formula."""

    def __init__(self, layer: Any, settings: dict[str, Any]) -> None:
        super().__init__()
        self.weight = layer.weight
        self.routing = layer.routing
        self.settings = settings
        self.weight.data = self.weight.data.contiguous()  # the layout that einsum needs

    def forward(self, inputs: Capsules) -> Capsules:
        formula = METHODS[self.settings["routing"]][1]
        if self.settings["routing"] == "attention":
            return Capsules(formula(inputs.pose, self.weight, self.routing.bias).float())
        options = {"bias": self.routing.bias, "all_gradients": self.routing.all_gradients}
        return Capsules(formula(inputs.pose, self.weight, self.routing.iterations, **options))


def build_baseline_epoch(config: Config, dataset: Dataset, directory: str) -> Callable[[], None]:
    """Return a function that trains and validates an epoch, and saves to `directory`."""
    data = DeviceData(dataset, torch.device(DEVICE))
    train_batches, validation_batches = create_batches(
        config, select_parts(config), data, RankContext(1)
    )
    settings = config.model, config.loss, config.optim.model_dump(), dataset.labels_per_image
    module = CapsNetModule(data.shape, dataset.classes, *settings).to(DEVICE)
    optimizer = module.configure_optimizers()
    module.net.routed = BaselineCapsuleLayer(module.net.capsule_layers[0], module.net.settings)
    mode = "reduce-overhead" if ON_GPU else "default"
    use_bf16 = has_bf16(data.device)

    @torch.compile(fullgraph=True, dynamic=False, mode=mode)
    def compute_loss(batch: Any) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, use_bf16):
            return module.objective(module.net, batch).losses[0].mean()

    def run_epoch() -> None:
        module.train()
        for batch in train_batches:
            optimizer.zero_grad()
            compute_loss(batch).backward()
            optimizer.step()
        module.eval()
        with torch.no_grad():
            torch.stack([compute_loss(batch).clone() for batch in validation_batches]).mean().item()
        torch.save([module.state_dict(), optimizer.state_dict()], Path(directory, "baseline.pt"))

    return run_epoch


def measure_epochs(config: Config, directory: str) -> tuple[float, float, float]:
    """Return the median seconds of the baseline's epoch, our epoch, and our training steps."""
    dataset = load_dataset(config.data)
    run_baseline_epoch = build_baseline_epoch(config, dataset, directory)
    baseline_seconds, our_seconds, step_seconds = [], [], []
    start_time = time.perf_counter()

    def time_baseline_epoch() -> None:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            baseline_seconds.append(timeit.timeit(run_baseline_epoch, number=1))

    def handle_message(message: Message) -> bool:
        nonlocal start_time
        if isinstance(message, Epoch):
            our_seconds.append(time.perf_counter() - start_time)
            step_seconds.append(message.metrics["train/seconds"])
            if not ON_GPU:  # a GPU is already training the next epoch
                time_baseline_epoch()
            start_time = time.perf_counter()
        return not isinstance(message, Epoch) or message.number < config.train.epochs - 1

    attempt = Attempt(0, config, TrialFiles(directory, "ours"), None, config.train.epochs)
    fit(attempt, dataset, RankContext(THREAD_COUNT, 0 if ON_GPU else None), handle_message)
    while len(baseline_seconds) < len(our_seconds):
        time_baseline_epoch()
    median = statistics.median
    return median(baseline_seconds[1:]), median(our_seconds[1:]), median(step_seconds[1:])


def load_benchmark_config(recipe: str, round_count: int, image_fraction: float) -> Config:
    """Load `recipe` with `round_count` timed epochs on `image_fraction` of its images."""
    # Add an epoch for compilation, and a final one that is skipped: its checkpoint is smaller.
    overrides = [f"train.epochs={round_count + 2}"]
    config = load_config(recipe, overrides)
    if image_fraction >= 1 or recipe == "digits":
        return config
    image_count = len(load_dataset(config.data).train)
    batch_count = round(image_count * image_fraction / config.train.batch_size)
    overrides.append(f"data.limit={batch_count * config.train.batch_size}")
    overrides.append(f"data.validation={config.data.validation * image_fraction}")
    return load_config(recipe, overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=DEFAULT_RECIPES.split())
    parser.add_argument(
        "--fraction", type=float, default=1 if ON_GPU else 0.05, help="of the images to use"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    silence_libraries()
    disable_malloc_trimming()  # as the commands do; it applies to the baseline too
    for recipe in options.recipes:
        config = load_benchmark_config(recipe, options.rounds, options.fraction)
        with tempfile.TemporaryDirectory() as directory:
            baseline_seconds, our_seconds, step_seconds = measure_epochs(config, directory)
        torch.compiler.reset()
        print(
            f"{recipe:20} {baseline_seconds:6.2f} / {our_seconds:5.2f} s = "
            f"{baseline_seconds / our_seconds:4.2f}x; "
            f"validation and checkpoint {1 - step_seconds / our_seconds:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
