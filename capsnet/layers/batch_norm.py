"""Batch normalization for a batch with one value per channel, and for a batch that spans ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm


class BatchNorm(_BatchNorm):
    """Normalizes [B, C, ...], and accepts one value per channel in training.

    PyTorch's layers reject that case, which the last batch of an epoch can produce.
    """

    def _check_input_dim(self, values: Tensor) -> None:
        """Accept any number of axes after the channels."""

    def forward(self, values: Tensor) -> Tensor:
        if self.training and values[:, 0].numel() == 1:
            return super().forward(torch.cat([values, values]))[:1]
        return super().forward(values)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local_values: Tensor) -> Tensor:
        total = local_values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllReduceSum.apply(grad)


class GlobalBatchNorm(_BatchNorm):
    """Normalizes [B, C, ...] in training with the statistics of the batches of all ranks.

    PyTorch's SyncBatchNorm runs only on GPUs, and would count the padding of a rank without images.
    Submodules are applied to the result in order, as timm's `BatchNormAct2d` applies its own.
    """

    has_images: Tensor  # set before each step; false if this rank's batch is padding

    def _check_input_dim(self, features: Tensor) -> None:
        """Accept any number of axes after the channels."""

    def forward(self, features: Tensor) -> Tensor:
        features = self._normalize_features(features)
        for layer in self.children():
            features = layer(features)
        return features

    def _normalize_features(self, features: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(features)
        values = features.float()
        reduced_axes = (0, *range(2, features.ndim))
        local_sums = [values.sum(reduced_axes), values.square().sum(reduced_axes)]
        local_sums.append(torch.full_like(local_sums[0], values[:, 0].numel()))
        total, square_sum, count = _AllReduceSum.apply(torch.stack(local_sums) * self.has_images)
        mean = total / count
        variance = (square_sum / count - mean.square()).relu()
        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = self.weight * scale
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        channel_shape = (-1, *[1] * (features.ndim - 2))
        normalized = torch.addcmul(shift.view(channel_shape), values, scale.view(channel_shape))
        return normalized.to(features.dtype)
