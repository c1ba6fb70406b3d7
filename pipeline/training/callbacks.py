"""Lightning callbacks that seed each epoch, store its checkpoint and report it to the driver."""

import time
from collections import ChainMap
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Callback, Checkpoint
from torch import Tensor

from capsnet.kernels.compilation import training_clock
from capsnet.labels import Predictions
from pipeline.data.batches import Batches
from pipeline.data.seeding import derive_seed, seed_global_generators
from pipeline.training import diagnostics, hardware
from pipeline.training.checkpoints import SplitCheckpointIO, copy_to_cpu
from pipeline.training.decision_rule import fit_decision_rule
from pipeline.training.host_lock import release_host_lock, wait_for_stream
from pipeline.training.messages import Attempt, Epoch, Progress, ReportFunction
from pipeline.training.storage import format_checkpoint_name, format_reconstruction_filename
from pipeline.training.tiles import MAX_IMAGE_PAIRS, render_reconstruction_pairs

PROGRESS_INTERVAL_SECONDS = 0.5


class EpochSeedCallback(Callback):
    """Reseeds the global generators each epoch, so that a resume repeats dropout and noise."""

    def __init__(self, seed: int, rank: int) -> None:
        self.seed = seed
        self.rank = rank

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        seed_global_generators(derive_seed(self.seed, trainer.current_epoch, self.rank, 1))


class AttemptStopped(Exception):
    """The driver ended the attempt at the previous epoch, so the current one is discarded."""


class ReportCallback(Checkpoint):
    """Stores each epoch, reports it to the driver, and broadcasts the reply to all ranks.

    Args:
        report: Called on rank 0 only.
        in_background: Store and report on a thread while the next epoch starts. Requires a single
            rank. No further epoch is stored until the driver has replied.
    """

    def __init__(
        self,
        attempt: Attempt,
        train_batches: Batches,
        val_batches: Batches,
        checkpoint_io: SplitCheckpointIO,
        report: ReportFunction,
        in_background: bool,
    ) -> None:
        self.attempt = attempt
        self.train_batches = train_batches
        self.val_batches = val_batches
        self.checkpoint_io = checkpoint_io
        self.report = report
        self.in_background = in_background
        self.device = val_batches.data.device
        self.epoch_start_time = 0.0  # on `training_clock`, as is `last_report_time`
        self.last_report_time = 0.0
        self.last_progress_time = 0.0
        self.train_seconds = 0.0
        self.system_monitor = diagnostics.SystemMonitor(val_batches.rank, self.device)
        self.sample_images = val_batches.get_first_examples(
            min(MAX_IMAGE_PAIRS, val_batches.batch_size)
        ).images
        self.routing_metrics: dict[str, float] = {}
        self.image_pairs: tuple[Tensor, Tensor] | None = None  # `sample_images`, reconstructions
        self.executor = ThreadPoolExecutor(1, "checkpoints")
        self.pending_reply: Future[bool] | None = None

    def close(self) -> None:
        """Wait until the last epoch is stored and reported. Raises the error if that failed."""
        self.executor.shutdown(wait=False)
        with suppress(AttemptStopped):
            self._wait_for_reply()

    def _wait_for_reply(self) -> None:
        """Raise `AttemptStopped` if the driver's pending reply is to stop."""
        reply = self.pending_reply
        if reply is None:
            return
        self.pending_reply = None
        with release_host_lock(self.device):
            if not reply.result():
                raise AttemptStopped

    def on_train_start(self, *_: Any) -> None:
        self.last_report_time = training_clock.read_seconds()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.epoch_start_time = training_clock.read_seconds()
        self.last_progress_time = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_index: int
    ) -> None:
        self._report_progress(trainer, (batch_index + 1) / trainer.num_training_batches)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._report_progress(trainer, 1)

    def _report_progress(self, trainer: Trainer, fraction: float) -> None:
        if self.pending_reply is not None and not self.pending_reply.done():
            return  # the previous epoch's message must reach the driver first
        self._wait_for_reply()
        now = time.perf_counter()
        if trainer.is_global_zero and now - self.last_progress_time > PROGRESS_INTERVAL_SECONDS:
            self.last_progress_time = now
            if not self.report(Progress(fraction)):
                raise InterruptedError

    def on_validation_start(self, *_: Any) -> None:
        wait_for_stream(self.device)
        self.train_seconds = training_clock.read_seconds() - self.epoch_start_time

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, batch_index: int, *_: Any
    ) -> None:
        # Only during validation does the module hold the (averaged) weights that will be stored.
        if batch_index == 0 and trainer.is_global_zero:
            self._collect_diagnostics(module)

    def _collect_diagnostics(self, module: Any) -> None:
        images = self.sample_images
        chunk_size = max(8, self.val_batches.batch_size // 16) if images.is_cuda else 8
        self.routing_metrics = diagnostics.compute_coupling_entropy(module.net, images, chunk_size)
        self.image_pairs = None
        if module.net.decoder is not None:
            with suppress(Exception):  # a failed visualization must not end the training
                reconstructions = diagnostics.reconstruct_images(
                    module.net, images, module.labels_per_image, module.hparams["objects"]
                )
                self.image_pairs = images.cpu(), reconstructions.cpu()

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        positive_class = self.attempt.config.train.positive
        checkpoint["positive"] = module.class_names.index(positive_class) if positive_class else 1

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._wait_for_reply()
        epoch_number = trainer.current_epoch + 1
        # `weights_only=True` would skip the hook that stores the averaged weights.
        trainer.save_checkpoint(format_checkpoint_name(epoch_number), weights_only=False)
        rank_results = hardware.all_gather_values(
            (self.system_monitor.read_metrics(), self.train_seconds), self.val_batches.world_size
        )
        rank_metrics, rank_seconds = zip(*rank_results, strict=True)
        self.train_seconds = min(rank_seconds)  # all ranks wait for the one that compiles longest
        should_continue = True
        if trainer.is_global_zero:
            system_metrics = dict(ChainMap(*rank_metrics))
            epoch = Epoch(epoch_number, time.time(), self._collect_metrics(module), system_metrics)
            measures = module.measures
            store_epoch = partial(
                self._store_epoch,
                epoch,
                measures.latest_predictions,
                measures.metric_function,
                self.image_pairs,
            )
            checkpoint = self.checkpoint_io.pop_staged()
            if self.in_background:
                self.pending_reply = self.executor.submit(store_epoch, copy_to_cpu(checkpoint))
            else:
                with release_host_lock(self.device):
                    should_continue = store_epoch(checkpoint)
        trainer.should_stop = not trainer.strategy.broadcast(should_continue)

    def _collect_metrics(self, module: Any) -> dict[str, float]:
        metrics: dict[str, float] = module.scores | self.routing_metrics
        if self.attempt.config.train.refit_epoch:  # a refit trains on the validation images
            metrics = {name: value for name, value in metrics.items() if "val/" not in name}
        metrics["train/seconds"] = self.train_seconds
        metrics["train/images_per_second"] = len(self.train_batches.rows) / self.train_seconds
        return metrics

    def _store_epoch(
        self,
        epoch: Epoch,
        predictions: Predictions,
        compute_metrics: Callable[[Predictions], dict[str, float]],
        image_pairs: tuple[Tensor, Tensor] | None,
        checkpoint: dict[str, Any],
    ) -> bool:
        """Write the epoch's files and report it. Returns whether the attempt should continue."""
        train_config = self.attempt.config.train
        if image_pairs is not None:
            with suppress(Exception):  # a failed visualization must not end the training
                self.attempt.files.write(
                    format_reconstruction_filename(epoch.number),
                    render_reconstruction_pairs(*image_pairs),
                )
        if not train_config.refit_epoch:
            labels_per_image = self.val_batches.data.dataset.labels_per_image
            entries, metrics = fit_decision_rule(
                predictions, train_config, checkpoint["positive"], labels_per_image, compute_metrics
            )
            checkpoint |= entries
            epoch = replace(epoch, metrics=epoch.metrics | metrics)
            # For the visualizations. With several ranks, the scores are not in dataset order.
            if self.val_batches.world_size == 1:
                checkpoint["validation_scores"] = predictions.scores.clone()
        is_final = epoch.number == train_config.epochs
        self.checkpoint_io.write_checkpoint(
            format_checkpoint_name(epoch.number), checkpoint, is_final
        )
        previous_time, self.last_report_time = self.last_report_time, training_clock.read_seconds()
        seconds = self.last_report_time - previous_time
        return self.report(replace(epoch, time=time.time(), seconds=seconds))
