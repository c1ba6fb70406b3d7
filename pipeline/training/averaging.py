"""An exponential moving average of the weights, used for validation, checkpoints and models."""

import torch
from pytorch_lightning.callbacks import WeightAveraging
from torch import Tensor


def create_averaging_callback(max_decay: float, device: torch.device) -> WeightAveraging:
    """Return a callback that keeps the average on `device`.

    The decay ramps up to `max_decay`, so that the random initialization loses its weight quickly.
    """

    def update_averages(averages: list[Tensor], weights: list[Tensor], step_count: Tensor) -> None:
        decay = min(max_decay, (1 + int(step_count)) / (10 + int(step_count)))
        torch._foreach_lerp_(averages, weights, 1 - decay)

    return WeightAveraging(device, use_buffers=False, multi_avg_fn=update_averages)
