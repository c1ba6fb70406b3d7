"""Times two short epochs of `fit` on a sample of the data, for the estimate of `--dry-run`.

The first epoch is a warm-up. Nothing is downloaded, and files go to a temporary directory.
"""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pytorch_lightning.callbacks import Checkpoint

from capsnet.backbones import describe_architecture
from capsnet.checkpoint import serialize_checkpoint
from capsnet.kernels.compilation import KernelNotCachedError, training_clock, use_kernel_mode
from capsnet.serving.devices import select_device
from capsnet.stems.pretrained import Backbone
from pipeline.config.effects import count_cached_views, is_pretrained
from pipeline.config.plugins import trust_plugins
from pipeline.config.schema import Config
from pipeline.data.batches import get_first_batch
from pipeline.data.dataset import Dataset, PreparedBackbone
from pipeline.training.batch_norm import CALIBRATION_IMAGE_COUNT
from pipeline.training.features import get_feature_key
from pipeline.training.fit import fit
from pipeline.training.host_lock import wait_for_stream
from pipeline.training.messages import Attempt, Epoch, Message
from pipeline.training.precision import has_bf16
from pipeline.training.rank_context import RankContext
from pipeline.training.storage import TrialFiles
from pipeline.training.thread import TRAINING_EXECUTOR

TIMED_EPOCH = 2
OPTIONAL_PROBE_DEADLINE_SECONDS = 3  # no optional probe starts after this
BACKBONE_BATCH_SIZES = {"cpu": 4, "cuda": 64}
BACKBONE_FILENAME = "backbone.pt"


@dataclass(frozen=True)
class Probe:
    """A config for one worker, with the sample of the data on which it is timed."""

    config: Config
    dataset: Dataset
    thread_count: int
    is_optional: bool


@dataclass(frozen=True)
class Timing:
    """The costs that a probe measured, in seconds."""

    train_per_image: float
    val_per_image: float
    batch_norm_per_image: float  # of recomputing the statistics before validation
    fixed_per_epoch: float  # diagnostics, metrics and the checkpoint
    setup: float  # of an attempt
    features_per_image: float  # 0 unless a backbone's features are cached
    feature_shape: tuple[int, ...]
    device_name: str
    has_compiled_kernels: bool  # false if Numba's cache was cold


def run_probes(probes: Sequence[Probe], device_name: str) -> list[Timing | None]:
    """Time `probes` in order on the `train.device` `device_name`. A skipped one gives None."""
    device = select_device(device_name, lambda _: None)  # the plan has reported skipped GPUs
    default_thread_count = torch.get_num_threads()
    deadline = time.monotonic() + OPTIONAL_PROBE_DEADLINE_SECONDS
    timings: list[Timing | None] = []
    for probe in probes:
        if probe.is_optional and time.monotonic() > deadline:
            timings.append(None)
            continue
        try:
            with tempfile.TemporaryDirectory() as directory:
                timings.append(_run_probe(probe, device, TrialFiles(directory, "sweep/trial")))
        finally:
            torch.set_num_threads(default_thread_count)
    return timings


def _run_probe(probe: Probe, device: torch.device, files: TrialFiles) -> Timing:
    config, dataset = probe.config, probe.dataset
    trust_plugins(plugin.digest for plugin in config.code)
    features_per_image = 0.0
    feature_shape: tuple[int, ...] = ()
    if is_pretrained(config):
        backbone, features_per_image = _prepare_backbone(config, dataset, device, files.parent)
        dataset = replace(dataset, pretrained={get_feature_key(config): backbone})
        feature_shape = backbone.features[0].shape[1:] if backbone.features else ()
    attempt = Attempt(0, config, files, None, TIMED_EPOCH)
    context = RankContext(probe.thread_count, device.index)
    has_compiled_kernels = True
    try:
        with use_kernel_mode("cached"):
            timer, epoch = _time_epochs(attempt, dataset, context, device)
    except KernelNotCachedError:
        has_compiled_kernels = False
        with use_kernel_mode("off"):
            timer, epoch = _time_epochs(attempt, dataset, context, device)
    train_seconds = epoch.metrics["train/seconds"]
    val_seconds, batch_norm_seconds = timer.seconds["val"], timer.seconds["batch_norm"]
    return Timing(
        train_per_image=train_seconds / len(dataset.train),
        val_per_image=val_seconds / len(dataset.val),
        batch_norm_per_image=batch_norm_seconds / min(len(dataset.train), CALIBRATION_IMAGE_COUNT),
        fixed_per_epoch=epoch.seconds - train_seconds - val_seconds - batch_norm_seconds,
        setup=timer.setup_seconds,
        features_per_image=features_per_image,
        feature_shape=feature_shape,
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        has_compiled_kernels=has_compiled_kernels,
    )


def _time_epochs(
    attempt: Attempt, dataset: Dataset, context: RankContext, device: torch.device
) -> tuple["_PhaseTimer", Epoch]:
    epochs = []

    def record_message(message: Message) -> bool:
        if isinstance(message, Epoch):
            epochs.append(message)
        return len(epochs) < TIMED_EPOCH

    timer = _PhaseTimer(device)
    # On the main thread, Lightning would replace the signal handlers.
    TRAINING_EXECUTOR.submit(fit, attempt, dataset, context, record_message, [timer]).result()
    return timer, epochs[-1]


def _prepare_backbone(
    config: Config, dataset: Dataset, device: torch.device, files: TrialFiles
) -> tuple[PreparedBackbone, float]:
    """Return a backbone with random weights, and the seconds that one image's features take."""
    model = config.model
    shape = dataset.image_shape
    architecture = model.get("architecture") or describe_architecture(model["backbone"], shape)
    backbone = Backbone(architecture, shape, model["pool"], model["feature_depths"])
    if not count_cached_views(config):
        files.write(BACKBONE_FILENAME, serialize_checkpoint({"state": backbone.model.state_dict()}))
        return PreparedBackbone(architecture, BACKBONE_FILENAME), 0
    backbone.to(device)
    images = get_first_batch(dataset, dataset.train, BACKBONE_BATCH_SIZES[device.type]).images
    precision = config.train.precision
    uses_bf16 = has_bf16(device) if precision == "auto" else precision == "bf16"
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, uses_bf16):
        backbone(images.to(device)).cpu()  # warm-up
        start_time = time.perf_counter()
        feature_shape = backbone(images.to(device)).cpu().shape[1:]
        seconds_per_image = (time.perf_counter() - start_time) / len(images)
    features = torch.randn(len(dataset.snapshot.ids), *feature_shape).numpy()
    return PreparedBackbone(architecture, BACKBONE_FILENAME, (features,)), seconds_per_image


class _PhaseTimer(Checkpoint):
    """Measures the setup, and the phases of the latest validation.

    Lightning calls a `Checkpoint` last, so a batch's time excludes `ReportCallback`'s diagnostics.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start_time = training_clock.read_seconds()
        self.setup_seconds = 0.0
        self.seconds: dict[str, float] = {}

    def _restart_timer(self) -> float:
        """Return the seconds since the previous call."""
        wait_for_stream(self.device)
        previous_time, self.start_time = self.start_time, training_clock.read_seconds()
        return self.start_time - previous_time

    def on_train_start(self, *_: Any) -> None:
        self.setup_seconds = self._restart_timer()

    def on_validation_start(self, *_: Any) -> None:
        self._restart_timer()

    def on_validation_epoch_start(self, *_: Any) -> None:
        self.seconds = {"batch_norm": self._restart_timer(), "val": 0}

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._restart_timer()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.seconds["val"] += self._restart_timer()
