"""BatchNorm whose results depend neither on the number of ranks nor on the last few batches."""

import math
from typing import Any, TypeGuard

from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from capsnet.layers.batch_norm import GlobalBatchNorm
from capsnet.network import CapsNet
from capsnet.serving.predictor import get_inference_batch_size
from pipeline.data.batches import Batches

CALIBRATION_IMAGE_COUNT = 1000


def has_batch_norm(net: nn.Module) -> bool:
    """Return whether `net` has a BatchNorm layer in training mode."""
    return any(map(_uses_batch_statistics, net.modules()))


def _uses_batch_statistics(layer: nn.Module) -> TypeGuard[_BatchNorm]:
    """A backbone's BatchNorm layers stay in evaluation mode and keep their statistics."""
    return isinstance(layer, _BatchNorm) and layer.training


def _synchronize_batch_norm(net: CapsNet) -> None:
    """Replace the BatchNorm layers of `net` by ones that reduce their statistics over all ranks."""
    for name, layer in list(net.named_modules()):
        if _uses_batch_statistics(layer):
            replacement = GlobalBatchNorm(
                layer.num_features,
                layer.eps,
                layer.momentum,
                layer.affine,
                layer.track_running_stats,
            )
            for child_name, child in layer.named_children():
                replacement.add_module(child_name, child)
            replacement.load_state_dict(layer.state_dict())
            net.set_submodule(name, replacement)


class _FullForwardPass(nn.Module):
    """Runs every layer of a network, including its decoder."""

    def __init__(self, net: CapsNet) -> None:
        super().__init__()
        self.net = net
        self.training = False  # `update_bn` restores this mode, which validation needs

    def forward(self, images: Tensor) -> None:
        output = self.net(images)
        if self.net.decoder is not None:
            self.net.reconstruct(output.capsules, output.lengths.argmax(1))


class BatchNormCallback(Callback):
    """Recomputes the BatchNorm statistics of `net` from `train_batches` before each validation.

    Running averages lag in a short run, and match neither averaged weights nor unaugmented images.
    With several ranks, the constructor also replaces the layers by synchronized ones.
    """

    def __init__(self, net: CapsNet, train_batches: Batches) -> None:
        rows = train_batches.rows[:CALIBRATION_IMAGE_COUNT]
        rank_batch_size = train_batches.batch_size // train_batches.world_size
        max_batch_size = max(get_inference_batch_size(net.image_shape), min(rank_batch_size, 100))
        # `update_bn` gives each batch the same weight, so the batches must be of similar size.
        batch_count = math.ceil(len(rows) / max_batch_size)
        self.batches = Batches(train_batches.data, rows, math.ceil(len(rows) / batch_count))
        needs_full_pass = any(
            has_batch_norm(child) for child in net.children() if child is not net.conv
        )
        self.calibrated_module: nn.Module = _FullForwardPass(net) if needs_full_pass else net.conv
        if train_batches.world_size > 1:
            _synchronize_batch_norm(net)

    def on_validation_epoch_start(self, trainer: Trainer, module: Any) -> None:
        with trainer.precision_plugin.forward_context():
            update_bn(self.batches, self.calibrated_module)
