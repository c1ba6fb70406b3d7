"""A batch's losses and predictions, and their sums. Avoids the slow import of Lightning.

Shapes: B images [C, H, W], J classes, K overlaid objects in an image.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .capsules import to_multi_hot
from .labels import Predictions, predict_labels, reconstruct_objects
from .losses.margin import compute_margin_losses, margin_loss
from .losses.reconstruction import reconstruction_loss
from .network import CapsNet
from .settings import PartSelection, flatten_sections

LOSS_NAMES = ("loss", "margin_loss", "reconstruction_loss")


class Batch(NamedTuple):
    """The input of a step. A plain `(images, labels)` pair is accepted too."""

    images: Tensor  # [B, C, H, W] in 0..1
    labels: Tensor  # [B] class indices, or [B, J] multi-hot
    loss_weights: Tensor | None = None  # [B], each image's weight in the loss; 0 marks padding
    objects: Tensor | None = None  # [B, K, C, H, W], each label's image, in class order


class BatchResult(NamedTuple):
    """Each image's losses, scores, true labels and predicted labels (`guess`)."""

    losses: Tensor  # [3, B], in the order of LOSS_NAMES; the reconstruction loss is weighted
    scores: Tensor  # [B, J]
    truth: Tensor  # [B, J] booleans
    guess: Tensor  # [B, J] booleans


class Objective:
    """The losses and the metrics of a network.

    Args:
        model, loss: The settings of those sections of a config.
        metrics: The settings of each metric, by name.
        labels_per_image: None if the number varies.
    """

    def __init__(
        self,
        model: Mapping[str, Any],
        loss: Mapping[str, Any] | None,
        metrics: Mapping[str, Mapping[str, Any]],
        labels_per_image: int | None,
    ) -> None:
        metric_settings = {
            key: value for settings in metrics.values() for key, value in settings.items()
        }
        self._selection = PartSelection(
            flatten_sections(model=model, loss=loss, metric=metric_settings)
        )
        self._metrics = metrics
        self.settings = self._selection.get_section("loss")
        self.labels_per_image = labels_per_image
        self.loss = self._selection.bind_part("loss")
        self.is_margin = self.loss.func is compute_margin_losses

    def __call__(self, net: CapsNet, batch: Batch, progress: Tensor | float = 1.0) -> BatchResult:
        """Run `net` on `batch`. `progress` is the completed fraction of training.

        In eval mode the decoder gets the predicted labels, never the true ones. The margin loss of
        the scores is reported with every loss.
        """
        classes = net.compute_class_capsules(batch.images)
        truth = to_multi_hot(batch.labels, net.classes)
        scores = classes.scores
        guess = predict_labels(scores, self.labels_per_image)
        task = net.task._replace(progress=progress) if net.training else net.task
        class_losses = self.loss(classes._replace(activation=scores), truth, task)
        if class_losses.shape != truth.shape[:1]:
            raise ValueError(
                f"a loss must return one value per image, of shape [{len(truth)}], "
                f"not {list(class_losses.shape)}"
            )
        margin_losses = class_losses if self.is_margin else margin_loss(scores, truth, reduce=False)
        reconstruction_losses = torch.zeros_like(class_losses)
        if net.decoder is not None:
            targets = batch.images.unsqueeze(1) if batch.objects is None else batch.objects
            decoder_labels = truth if net.training else guess
            decoded = reconstruct_objects(net, classes.pose, decoder_labels, targets.shape[1])
            max_values = self.settings["reconstruction_values"]
            errors = reconstruction_loss(decoded, targets, max_values, reduce=False)
            reconstruction_losses = self.settings["reconstruction_weight"] * errors
        total_losses = class_losses + reconstruction_losses
        losses = torch.stack([total_losses, margin_losses, reconstruction_losses])
        return BatchResult(losses, scores, truth, guess)

    def compute_metrics(self, predictions: Predictions) -> dict[str, float]:
        """Return the metrics that need the `predictions` of an entire split, if defined."""
        metrics = self._selection.iter_bound_parts("metric")
        values = {name: metric(predictions) for name, metric in metrics if name in self._metrics}
        return {name: float(value) for name, value in values.items() if value is not None}


class MetricSums(NamedTuple):
    """Sums over images, which can be added across batches and ranks."""

    losses: Tensor  # [3], in the order of LOSS_NAMES
    image_counts: Tensor  # [2]: all images, and those with every label correct
    class_counts: Tensor  # [3, J]: how often each class was present, predicted, and both
    recorded: dict[str, Tensor]  # [2] for each of the routings' values: its sum and image count

    def compute_metrics(self, several_labels: bool) -> dict[str, float]:
        """Return the mean losses and the accuracies. `several_labels` adds `label_accuracy`."""
        image_count, correct_count = self.image_counts.tolist()
        positives, predicted_positives, true_positives = self.class_counts.cpu().double()
        metrics = dict(zip(LOSS_NAMES, (self.losses / image_count).tolist(), strict=True))
        class_accuracies = true_positives / positives
        if several_labels:
            metrics["label_accuracy"] = (true_positives.sum() / positives.sum()).item()
            # Predicting every class gives a recall of 1, so average it with the specificity.
            negatives = (image_count - positives).clamp_min(1)
            false_positive_rates = (predicted_positives - true_positives) / negatives
            class_accuracies = (class_accuracies + 1 - false_positive_rates) / 2
        metrics["accuracy"] = correct_count / image_count
        metrics["balanced_accuracy"] = class_accuracies.nanmean().item()
        return metrics


def compute_metric_sums(
    result: BatchResult, is_valid: Tensor, recorded: Mapping[str, Tensor] | None = None
) -> MetricSums:
    """Sum `result` and `recorded` [B] over the images where `is_valid` [B], excluding padding."""
    losses, _, truth, guess = result
    return MetricSums(
        (losses.detach() * is_valid).sum(1),
        torch.stack([is_valid, is_valid & (truth == guess).all(1)]).sum(1),
        (torch.stack([truth, guess, truth & guess]) & is_valid.unsqueeze(1)).sum(1),
        {
            name: torch.stack([value.detach().where(is_valid, 0), is_valid.to(value.dtype)]).sum(1)
            for name, value in (recorded or {}).items()
        },
    )
