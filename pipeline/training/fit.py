"""The training entry point. `capsnet train` and every rank of every trial call `fit`."""

import gc
import json
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Callback

from capsnet.checkpoint import deserialize_checkpoint, transfer_weights, upgrade_checkpoint
from capsnet.kernels.compilation import training_clock
from capsnet.module import ReplayedModule
from capsnet.serving.predictor import get_inference_batch_size
from capsnet.settings import PartSelection
from capsnet.sizes import NetworkSize, measure_network
from capsnet.stems.pretrained import FEATURES_ARCHITECTURE
from pipeline.config.effects import is_pretrained, select_parts
from pipeline.config.plugins import trust_plugins
from pipeline.config.schema import Config
from pipeline.data.batches import Batches, DeviceData, compute_class_weights
from pipeline.data.dataset import Dataset
from pipeline.data.seeding import seed_global_generators
from pipeline.training import backbones, features, hardware
from pipeline.training.averaging import create_averaging_callback
from pipeline.training.batch_groups import MAX_GROUP_SIZE, BatchGroups
from pipeline.training.batch_norm import BatchNormCallback, has_batch_norm
from pipeline.training.callbacks import AttemptStopped, EpochSeedCallback, ReportCallback
from pipeline.training.checkpoints import SplitCheckpointIO
from pipeline.training.host_lock import StreamThrottle, hold_host_lock
from pipeline.training.messages import Attempt, ReportFunction, Started
from pipeline.training.provenance import build_provenance
from pipeline.training.rank_context import RankContext
from pipeline.training.storage import INITIAL_CHECKPOINT_NAME, translate_storage_errors

# An eager pass on a GPU is bound by kernel launches, so validation uses larger batches there.
MAX_VALIDATION_BYTES = 2**30  # of activations on each rank
MAX_VALIDATION_BATCH_FACTOR = 16  # relative to the default inference batch size


def fit(
    attempt: Attempt,
    dataset: Dataset,
    context: RankContext,
    report: ReportFunction,
    extra_callbacks: Sequence[Callback] = (),
) -> None:
    """Train `attempt` on `dataset` until its last epoch, or until `report` returns False.

    Every rank calls this with its own `context`. Only rank 0 writes files and calls `report`.
    `extra_callbacks` follow the built-in callbacks.

    Raises:
        MachineError: The GPU or the checkpoint storage failed.
        InterruptedError: `report` returned False in the middle of an epoch.
    """
    device = context.activate_device()
    with hold_host_lock(device) if context.shares_gpu else nullcontext():
        try:
            _run_attempt(attempt, dataset, context, device, report, extra_callbacks)
        finally:
            if device.type == "cuda":  # the process is reused for the next attempt
                torch.compiler.reset()
                gc.collect()
                torch.cuda.empty_cache()


def _run_attempt(
    attempt: Attempt,
    dataset: Dataset,
    context: RankContext,
    device: torch.device,
    report: ReportFunction,
    extra_callbacks: Sequence[Callback],
) -> None:
    config = attempt.config
    hardware_info = hardware.gather_hardware_info(context, device, config.train.precision)
    trust_plugins(plugin.digest for plugin in config.code)
    selection = select_parts(config)
    pretrained = None
    model_settings = dict(config.model)
    if is_pretrained(config):
        pretrained = dataset.pretrained[features.get_feature_key(config)]
        model_settings["architecture"] = pretrained.architecture
    size = _measure_size(
        dataset.image_shape, len(dataset.classes), json.dumps(model_settings), config.code
    )
    if context.rank == 0:
        report(Started(hardware_info, {"parameters": size.parameter_count, "flops": size.flops}))
    data = DeviceData(dataset, device, pretrained.features if pretrained else ())

    # The model and its initial weights.
    seed_global_generators(config.seed)
    module = _build_module(config, model_settings, selection, data)
    extra_entries = build_provenance(config, dataset)
    frozen_weights = {}
    sweep_files = attempt.files.parent
    if pretrained:
        frozen_weights = backbones.load_backbone_weights(
            module, sweep_files, pretrained.weights_file
        )
        extra_entries |= backbones.build_checkpoint_entries(module, pretrained, dataset.image_shape)
    if config.train.init_from and attempt.start_checkpoint is None:
        with translate_storage_errors():
            content = sweep_files.read(INITIAL_CHECKPOINT_NAME)
        initial_checkpoint = upgrade_checkpoint(deserialize_checkpoint(content))
        transfer_weights(initial_checkpoint, module.net, module.class_names)

    # The batches.
    train_batches, val_batches = create_batches(config, selection, data, context)
    train_batches.get_epoch = lambda: module.current_epoch
    uses_overlap = hardware.uses_overlap(context)
    if device.type == "cuda":
        max_by_memory = MAX_VALIDATION_BYTES // max(size.activation_bytes, 1) * context.rank_count
        max_by_factor = MAX_VALIDATION_BATCH_FACTOR * get_inference_batch_size(data.shape)
        val_batches.batch_size = max(val_batches.batch_size, min(max_by_memory, max_by_factor))
    # Weight averaging runs once per Lightning step, so it needs one batch per step.
    is_grouped = uses_overlap and not config.optim.average
    batch_groups = BatchGroups(train_batches, MAX_GROUP_SIZE if is_grouped else 1)

    # The callbacks and the execution mode.
    callbacks: list[Callback] = [EpochSeedCallback(config.seed, context.rank)]
    if uses_overlap:
        callbacks.append(StreamThrottle(device))
    if config.optim.average:
        callbacks.append(create_averaging_callback(config.optim.average, device))
    uses_batch_norm = has_batch_norm(module.net)
    if uses_batch_norm:  # must follow the averaging callback, which swaps in the averaged weights
        callbacks.append(BatchNormCallback(module.net, train_batches))
    # The compiler's caches are global, and compiling would hold the host lock for about 30 s.
    can_compile = device.type == "cuda" and not context.shares_gpu
    can_compile &= not (uses_batch_norm and context.rank_count > 1)
    if can_compile and hardware.should_compile(len(train_batches) * attempt.epoch_count):
        training_clock.exclude_torch_compile()
        module.compile_training()
    # If cuDNN selects kernels by benchmarking them, rounding depends on the GPU's load.
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False

    checkpoint_io = SplitCheckpointIO(attempt.files, extra_entries, frozen_weights)
    device_arguments = hardware.build_trainer_arguments(context, device)
    device_arguments["plugins"].append(checkpoint_io)
    in_background = uses_overlap and context.rank_count == 1
    reporter = ReportCallback(
        attempt, train_batches, val_batches, checkpoint_io, report, in_background
    )
    trainer = Trainer(
        **device_arguments,
        precision="bf16-mixed" if hardware_info["precision"] == "bf16" else "32-true",
        max_epochs=config.train.epochs,
        callbacks=[*callbacks, reporter, *extra_callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
    )
    with closing(reporter), suppress(AttemptStopped):
        trainer.fit(
            module, batch_groups, val_batches, ckpt_path=attempt.start_checkpoint, weights_only=True
        )


def _build_module(
    config: Config, model_settings: dict[str, Any], selection: PartSelection, data: DeviceData
) -> ReplayedModule:
    if not data.has_pixels:  # cached features replace the backbone
        model_settings = model_settings | {"architecture": FEATURES_ARCHITECTURE}
    metric_parts = [part for part in selection.parts if part.slot == "metric"]
    return ReplayedModule(
        data.shape,
        data.dataset.classes,
        model_settings,
        config.loss,
        config.optim.model_dump(),
        data.dataset.labels_per_image,
        objects=data.dataset.objects_per_image,
        metrics={part.name: selection.get_part_settings(part) for part in metric_parts},
    )


def create_batches(
    config: Config, selection: PartSelection, data: DeviceData, context: RankContext
) -> tuple[Batches, Batches]:
    """Return the training and the validation batches of `data` for the rank of `context`."""
    dataset = data.dataset
    rows = dataset.get_training_rows(config)
    augment = config.data.augment if data.has_pixels else None
    train_batches = Batches(
        data, rows, config.train.batch_size, context.rank, context.rank_count, config.seed, augment
    )
    if augment and augment.custom != "none":
        train_batches.custom_augmentation = selection.bind_part("augmentation")
    if config.train.class_weights == "balanced":
        train_batches.row_weights = compute_class_weights(dataset, rows).to(data.device)
    val_batch_size = max(config.train.batch_size, get_inference_batch_size(data.shape))
    val_batches = Batches(data, dataset.val, val_batch_size, context.rank, context.rank_count)
    return train_batches, val_batches


@cache
def _measure_size(
    image_shape: tuple[int, int, int], class_count: int, settings_json: str, plugins: object
) -> NetworkSize:
    """The settings are JSON so that they are hashable. `plugins` is only part of the cache key."""
    return measure_network(image_shape, class_count, **json.loads(settings_json))
