"""The LightningModule: a CapsNet with its losses, optimizer and metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from .checkpoint import CHECKPOINT_FORMAT_VERSION, DEFAULT_METRICS, FORMAT_KEY, upgrade_checkpoint
from .distributed import GradientReducer, broadcast_tensors
from .kernels.cuda_graph import CudaGraphStep
from .layers.batch_norm import GlobalBatchNorm
from .muon import Muon
from .network import DEFAULT_CLASS_COUNT, DEFAULT_IMAGE_SHAPE, CapsNet, NetworkOutput
from .objective import Batch, BatchResult, MetricSums, Objective, compute_metric_sums
from .optimizer_settings import parse_optimizer_settings
from .recording import RoutingRecorder
from .scores import PredictionMetrics, Scores
from .sharded_muon import ShardedMuon

# A batch's result, and the losses and the metrics [B] that its routings reported.
RecordedResult = tuple[BatchResult, dict[str, Tensor], dict[str, Tensor]]


class CapsNetModule(LightningModule):
    """Trains a `CapsNet` on `(images, labels)` batches.

    Args:
        image_shape: Channels, height and width; by default (1, 28, 28).
        classes: The number of classes, or their names; by default 10.
        model, loss, optim: The settings of those sections of a config.
        labels_per_image: None if the number varies.
        objects: The number of overlaid images that the decoder separates; see `Batch.objects`.
        metrics: The settings of each metric by name. They are logged for validation and test.
        net: A network to train as it is. It replaces `image_shape`, `model` and a class count.

    A subclass that overrides `configure_optimizers` controls the learning rate and the weight
    decay, as does a scheduler that a callback installs. Otherwise they follow `optim`.

    Raises:
        ValueError: A setting is invalid, or contradicts `net`.
    """

    def __init__(
        self,
        image_shape: tuple[int, int, int] | None = None,
        classes: int | Sequence[str] | None = None,
        model: Mapping[str, Any] | None = None,
        loss: Mapping[str, Any] | None = None,
        optim: Mapping[str, Any] | None = None,
        labels_per_image: int | None = 1,
        objects: int = 1,
        metrics: Mapping[str, Mapping[str, Any]] = DEFAULT_METRICS,
        net: CapsNet | None = None,
    ) -> None:
        super().__init__()
        if classes is None:
            classes = DEFAULT_CLASS_COUNT if net is None else net.classes
        class_names = range(classes) if isinstance(classes, int) else classes
        self.class_names = [str(name) for name in class_names]
        self.labels_per_image = labels_per_image
        several_labels = labels_per_image != 1
        if net is None:
            image_shape = DEFAULT_IMAGE_SHAPE if image_shape is None else image_shape
            net = CapsNet(image_shape, len(self.class_names), several_labels, **(model or {}))
        elif model or image_shape:
            raise ValueError("`net` has its own settings, so omit `image_shape` and `model`.")
        elif (net.classes, net.task.several_labels) != (len(self.class_names), several_labels):
            raise ValueError(
                f"`net` has {net.classes} classes and several_labels={net.task.several_labels}, "
                f"which contradicts {len(self.class_names)} classes and "
                f"labels_per_image={labels_per_image}."
            )
        self.net = net
        self.objective = Objective(self.net.settings, loss, metrics, labels_per_image)
        self.optim = parse_optimizer_settings(optim or {})
        # Plain values only, so that a checkpoint loads with `weights_only=True`.
        self.save_hyperparameters(
            {
                "image_shape": self.net.image_shape,
                "classes": self.class_names,
                "model": self.net.settings,
                "loss": self.objective.settings,
                "optim": self.optim.model_dump(),
                "labels_per_image": labels_per_image,
                "objects": objects,
                "metrics": {name: dict(settings) for name, settings in metrics.items()},
            }
        )
        self.train_scores = Scores(self.net.classes, several_labels)
        self.val_scores = Scores(self.net.classes, several_labels)
        self.test_scores = Scores(self.net.classes, several_labels)
        self.measures = PredictionMetrics(self.objective.compute_metrics, several_labels)
        self.scores: dict[str, float] = {}  # the latest metrics of each stage, unrounded
        self._progress = torch.ones(())  # a tensor, so that a CUDA graph reads each new value
        self._compute_training_losses: Callable[[Batch], RecordedResult] = self._record_losses

    def forward(self, images: Tensor) -> NetworkOutput:
        output: NetworkOutput = self.net(images)
        return output

    def compute_losses(self, batch: Batch) -> BatchResult:
        """Run the network on `batch`, and return each image's losses and predictions."""
        return self.objective(self.net, batch, self._progress)

    def _record_losses(self, batch: Batch) -> RecordedResult:
        with RoutingRecorder(len(batch.images)) as recorder:
            result = self.compute_losses(batch)
        return result, recorder.losses, recorder.metrics

    def compile_training(self, **options: Any) -> None:
        """Run the training step's forward pass and losses as one `torch.compile` graph.

        `options` go to `torch.compile`. A batch whose size differs from the first runs eagerly, as
        all batches do if compilation fails.
        """
        compiled = torch.compile(self._record_losses, fullgraph=True, dynamic=False, **options)
        compiled_batch_size: int | None = None

        def compute_training_losses(batch: Batch) -> RecordedResult:
            nonlocal compiled_batch_size
            if compiled_batch_size is not None:
                is_same_size = len(batch.images) == compiled_batch_size
                return compiled(batch) if is_same_size else self._record_losses(batch)
            compiled_batch_size = len(batch.images)
            try:
                return compiled(batch)
            except torch._dynamo.exc.TorchDynamoException:  # no compiler, or an untraceable plug-in
                self._compute_training_losses = self._record_losses
                return self._record_losses(batch)

        self._compute_training_losses = compute_training_losses

    def _compute_step_loss(self, items: Sequence[Any]) -> tuple[Tensor, MetricSums]:
        batch = Batch(*items)
        result, added_losses, logged_metrics = (
            self._compute_training_losses(batch) if self.training else self._record_losses(batch)
        )
        loss_weights = batch.loss_weights
        if loss_weights is None:
            loss_weights = torch.full_like(result.losses[0], 1 / len(batch.images))
        is_valid = loss_weights > 0
        if not self.training:
            self.measures.update(result, is_valid)
        # The logged `loss` omits the added losses, so that it compares across their weights.
        total_losses = sum(added_losses.values(), result.losses[0])
        sums = compute_metric_sums(result, is_valid, added_losses | logged_metrics)
        return (total_losses * loss_weights).sum(), sums

    def _log_epoch_metrics(self, stage: str, *sources: Scores | PredictionMetrics) -> None:
        values: dict[str, float] = {}
        for source in sources:
            values |= {f"{stage}/{name}": value for name, value in source.compute().items()}
            source.reset()
        self.scores.update(values)
        self.log_dict(values)

    def training_step(self, batch: Sequence[Any]) -> Tensor:
        loss, sums = self._compute_step_loss(batch)
        self.train_scores.update(sums)
        return loss

    def validation_step(self, batch: Sequence[Any]) -> None:
        self.val_scores.update(self._compute_step_loss(batch)[1])

    def test_step(self, batch: Sequence[Any]) -> None:
        self.test_scores.update(self._compute_step_loss(batch)[1])

    def predict_step(self, batch: Tensor | Sequence[Any]) -> NetworkOutput:
        """Return the network's output for `images`, or for a batch that begins with them."""
        output: NetworkOutput = self(batch if isinstance(batch, Tensor) else batch[0])
        return output

    def on_train_epoch_end(self) -> None:
        self._log_epoch_metrics("train", self.train_scores)

    def on_validation_epoch_end(self) -> None:
        self._log_epoch_metrics("val", self.val_scores, self.measures)

    def on_test_epoch_end(self) -> None:
        self._log_epoch_metrics("test", self.test_scores, self.measures)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the optimizer. A backbone gets a separate group, which Muon leaves to AdamW."""
        backbone = self.net.backbone
        backbone_weights = [] if backbone is None else list(backbone.parameters())
        excluded = set(backbone_weights)
        optimizer: torch.optim.Optimizer
        if self.optim.name == "muon":
            muon_class = self._get_muon_class()
            optimizer = muon_class(self.net, self.optim.lr, self.optim.muon_routing, excluded)
        else:
            weights = [weight for weight in self.parameters() if weight not in excluded]
            optimizer_class = torch.optim.SGD if self.optim.name == "sgd" else torch.optim.AdamW
            optimizer = optimizer_class(weights, self.optim.lr, fused=True)
        if self.optim.clip_norm:  # a GradScaler must unscale the gradients before they are clipped
            optimizer._step_supports_amp_scaling = False
        fine_tuned_weights = [weight for weight in backbone_weights if weight.requires_grad]
        if fine_tuned_weights:
            optimizer.add_param_group({"params": fine_tuned_weights, "pretrained": True})
        self._set_hyperparameters(optimizer, self.optim.lr)
        return optimizer

    def _set_hyperparameters(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        for group in optimizer.param_groups:
            lr_factor = self.optim.backbone_lr / self.optim.lr if group.get("pretrained") else 1
            group.update(lr=lr * lr_factor, weight_decay=self.optim.weight_decay)
            if self.optim.name == "sgd":
                group["momentum"] = self.optim.momentum

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._clip_gradient_norm()

    def _clip_gradient_norm(self) -> None:
        if self.optim.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.optim.clip_norm)

    def _has_custom_schedule(self) -> bool:
        # LightningCLI overrides the method on the instance, so the class alone does not tell.
        method = getattr(self.configure_optimizers, "__func__", None)
        is_overridden = method is not CapsNetModule.configure_optimizers
        return is_overridden or bool(self.trainer.lr_scheduler_configs)

    def _get_muon_class(self) -> type[Muon]:
        return Muon

    def on_fit_start(self) -> None:
        self._progress = self._progress.to(self.device)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._apply_schedule(batch_idx, self.trainer.num_training_batches)

    def _apply_schedule(self, batch_index: int, batch_count: float) -> None:
        progress = self._compute_progress(batch_index, batch_count)
        self._progress.fill_(1 if progress is None else progress)
        optimizer = self.trainer.optimizers[0]
        if not self._has_custom_schedule():
            # The schedule has no state, so the module's settings replace those in a checkpoint.
            lr = self.optim.get_learning_rate(self.current_epoch, progress)
            self._set_hyperparameters(optimizer, lr)
        self.scores["train/learning_rate"] = float(optimizer.param_groups[0]["lr"])

    def _compute_progress(self, batch_index: int, batch_count: float) -> float | None:
        """Return the completed fraction of the Trainer's `max_epochs` or `max_steps`.

        The larger fraction counts, since that limit ends the run. Returns None without a limit.
        """
        trainer = self.trainer
        fractions = []
        if trainer.max_epochs and trainer.max_epochs > 0:
            # An iterable dataset has no length, so its epoch counts as half done throughout.
            epoch_fraction = (
                (batch_index + 0.5) / batch_count if math.isfinite(batch_count) else 0.5
            )
            fractions.append((self.current_epoch + epoch_fraction) / trainer.max_epochs)
        if trainer.max_steps > 0:
            fractions.append((trainer.global_step + 0.5) / trainer.max_steps)
        return max(fractions, default=None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[FORMAT_KEY] = CHECKPOINT_FORMAT_VERSION

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint)


class BatchGroup:
    """Consecutive batches that `ReplayedModule` trains on in one of Lightning's steps.

    An iteration of Lightning's loop takes more host time than a CUDA graph replay. The first batch
    has the index `start_index` among the epoch's `batch_count` batches. This is not a dataclass or
    a tuple, because Lightning would traverse those.
    """

    def __init__(
        self, batches: Sequence[Sequence[Any]], start_index: int, batch_count: int
    ) -> None:
        self.batches = batches
        self.start_index = start_index
        self.batch_count = batch_count


class ReplayedModule(CapsNetModule):
    """A `CapsNetModule` whose `training_step` includes the backward pass, all-reduce and optimizer.

    On a GPU it replays them as one CUDA graph. So the Trainer can neither clip, scale nor
    accumulate gradients, nor wrap the module in DDP. The Trainer's optimizer steps are no-ops but
    still counted, unlike with manual optimization, so each class can resume the other's run.
    """

    def _get_muon_class(self) -> type[Muon]:
        # A GPU's time goes to kernel launches and collectives, and sharding adds to both.
        # Clipping needs the summed gradients, which sharded weights do not have before the step.
        can_shard = self.device.type == "cpu" and not self.optim.clip_norm
        return ShardedMuon if can_shard and self.trainer.world_size > 1 else Muon

    def on_train_start(self) -> None:
        trainer = self.trainer
        is_violated = {
            "a strategy without a DDP wrapper": trainer.model is not self,
            "32-true or bf16-mixed": trainer.precision not in ("32-true", "bf16-mixed"),
            "the optimizer and schedule of `optim`": self._has_custom_schedule(),
            "optim.clip_norm instead of gradient_clip_val": trainer.gradient_clip_val,
            "no gradient accumulation": trainer.accumulate_grad_batches > 1,
        }
        requirements = ", ".join(name for name, violated in is_violated.items() if violated)
        if requirements:
            raise ValueError(f"ReplayedModule needs {requirements}; use CapsNetModule")
        optimizer = trainer.optimizers[0]
        self._global_norms = [
            layer for layer in self.modules() if isinstance(layer, GlobalBatchNorm)
        ]
        self._reducer = None
        if trainer.world_size > 1:
            broadcast_tensors([*self.parameters(), *self.buffers()])
            sharded = optimizer.sharded if isinstance(optimizer, ShardedMuon) else set()
            self._reducer = GradientReducer(self, sharded)
        self._graph_step = None
        if self.device.type == "cuda":
            self._graph_step = CudaGraphStep(self._run_step, optimizer)

    def on_train_end(self) -> None:
        self._graph_step = self._reducer = None  # frees their memory

    def on_validation_start(self) -> None:
        if self.trainer.world_size > 1:
            broadcast_tensors(self.buffers())

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Do nothing: `training_step` applies the schedule for each batch of a group."""

    def training_step(self, batch: Sequence[Any] | BatchGroup, batch_idx: int = 0) -> Tensor:
        if not isinstance(batch, BatchGroup):
            batch = BatchGroup([batch], batch_idx, int(self.trainer.num_training_batches))
        for index, items in enumerate(batch.batches, batch.start_index):
            self._apply_schedule(index, batch.batch_count)
            if self._graph_step is None:
                loss, sums = self._run_step(items)
            elif self._reducer is not None and index == batch.batch_count - 1:
                # NCCL needs all ranks to replay or none, and this batch may be short on only some.
                loss, sums = self._graph_step.run_eagerly(items)
            else:
                loss, sums = self._graph_step(items)
            self.train_scores.update(sums)
        return loss

    def _run_step(self, batch: Sequence[Any]) -> tuple[Tensor, MetricSums]:
        optimizer = self.trainer.optimizers[0]
        optimizer.zero_grad()
        if self._global_norms:
            has_images = cast(Tensor, Batch(*batch).loss_weights)[0] > 0
            for layer in self._global_norms:
                layer.has_images = has_images
        loss, sums = self._compute_step_loss(batch)
        with torch.autocast(self.device.type, enabled=False):
            if self._reducer is None:
                loss.backward()
            else:
                (loss / self.trainer.world_size).backward()
                self._reducer.all_reduce()
            self._clip_gradient_norm()
            optimizer.step()
        return loss.detach(), sums

    def optimizer_step(self, *args: Any, **_: Any) -> None:
        args[-1]()  # the closure, which calls `training_step`

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        pass

    def backward(self, *_: Any, **__: Any) -> None:
        pass
