"""Accumulates an epoch's metric sums and predictions on the device, and gathers all ranks'."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, distributed
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from .labels import Predictions
from .objective import LOSS_NAMES, BatchResult, MetricSums


class Scores(Metric):
    """Accumulates `MetricSums`, and computes the mean losses, accuracies and recorded values."""

    full_state_update = False
    losses: Tensor
    image_counts: Tensor
    class_counts: Tensor

    def __init__(self, class_count: int, several_labels: bool = False) -> None:
        super().__init__()
        self.several_labels = several_labels
        self.add_state("losses", torch.zeros(len(LOSS_NAMES)), "sum")
        self.add_state("image_counts", torch.zeros(2, dtype=torch.long), "sum")
        self.add_state("class_counts", torch.zeros(3, class_count, dtype=torch.long), "sum")
        self.recorded_means = RecordedMeans()

    def update(self, sums: MetricSums) -> None:
        self.losses += sums.losses
        self.image_counts += sums.image_counts
        self.class_counts += sums.class_counts
        self.recorded_means.update(sums.recorded)

    def compute(self) -> dict[str, float]:
        sums = MetricSums(self.losses, self.image_counts, self.class_counts, {})
        return sums.compute_metrics(self.several_labels) | self.recorded_means.compute()

    def reset(self) -> None:
        super().reset()
        self.recorded_means = RecordedMeans()


class RecordedMeans:
    """Accumulates the losses and metrics that routings report, and computes their means.

    This is not a torchmetrics `Metric`, whose states would have to be known before the first step.
    """

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}

    def update(self, sums: Mapping[str, Tensor]) -> None:
        """Add `MetricSums.recorded`, without keeping tensors that a CUDA graph overwrites."""
        for name, value in sums.items():
            self.totals[name] = self.totals.get(name, 0) + value

    def compute(self) -> dict[str, float]:
        """Return each name's mean over the images of all ranks. Every rank must call this."""
        local_totals = {name: total.tolist() for name, total in self.totals.items()}
        rank_totals = [local_totals]
        if distributed.is_initialized():
            rank_totals *= distributed.get_world_size()
            distributed.all_gather_object(rank_totals, local_totals)
        means = {}
        for name in sorted(set().union(*rank_totals)):
            pairs = [totals[name] for totals in rank_totals if name in totals]
            value_sum, image_count = map(sum, zip(*pairs, strict=True))
            if image_count:
                means[name] = value_sum / image_count
        return means


class PredictionMetrics(Metric):
    """Collects each image's prediction, and passes those of all ranks to `metric_function`."""

    full_state_update = False
    rows: list[Tensor]  # [B, 4, J] for each batch: scores, truth, guess and validity

    def __init__(
        self, metric_function: Callable[[Predictions], dict[str, float]], several_labels: bool
    ) -> None:
        super().__init__()
        self.metric_function = metric_function
        self.several_labels = several_labels
        self.add_state("rows", [], "cat")
        self.latest_predictions: Predictions | None = None  # `reset` does not clear it

    def update(self, result: BatchResult, is_valid: Tensor) -> None:
        fields = *result[1:], is_valid.unsqueeze(1).expand_as(result.truth)
        self.rows.append(torch.stack([field.float() for field in fields], 1))

    def compute(self) -> dict[str, float]:
        rows = dim_zero_cat(self.rows).cpu()
        is_valid = rows[:, 3, 0].bool()
        scores, truth, guess, _ = rows[is_valid].unbind(1)
        scores = scores.nan_to_num(0, 1, 0)  # divergence is detected from the loss instead
        self.latest_predictions = Predictions(
            scores, truth.bool(), guess.bool(), self.several_labels
        )
        return self.metric_function(self.latest_predictions)
