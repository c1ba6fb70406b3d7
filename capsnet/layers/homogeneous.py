"""Homogeneous vector capsules (Byerly, Kalganova and Dear, 2021), which need no routing.

Shapes: B images, I positions of a feature map with D channels, J classes, R branches.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..capsules import Capsules, Task, convert_to_maps, length, to_probabilities
from ..stems.unpadded import (
    KERNEL_SIZE,
    WEIGHT_STD,
    UnscaledBatchNorm,
    build_unpadded_convolutions,
)


class HomogeneousCapsules(nn.Module):
    """Maps feature maps [B, D, H, W] with I positions to class capsules [B, J, D].

    A vote is the element-wise product of a position's channels and a weight vector. A class
    capsule is the sum of its votes, followed by BatchNorm and a ReLU.
    """

    def __init__(self, position_count: int, dim: int, class_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(WEIGHT_STD * torch.randn(class_count, position_count, dim))
        self.norm = UnscaledBatchNorm(dim)

    def forward(self, maps: Tensor) -> Tensor:
        # With I last in memory, the product for each channel needs no strided copy.
        inputs, weight = maps.flatten(2).contiguous(), self.weight.mT.contiguous()
        sums = torch.einsum("bdi,jdi->bdj", inputs, weight)
        normalized: Tensor = self.norm(sums.to(self.weight.dtype).contiguous())
        return normalized.relu().mT


class HomogeneousBranches(nn.Module):
    """A chain of convolutions, from which branches of homogeneous capsules score the classes.

    The logits are the sum of the branches' weighted and normalized capsule lengths. The poses are
    those of the last branch.

    Args:
        primary: The primary capsules of one image. All types at a position form its channels.
        branch_channels: For each branch, the channel counts of the unpadded convolutions between
            the previous branch, or the primary capsules, and it.

    Raises:
        ValueError: The grid of `primary` is too small for the convolutions.
    """

    def __init__(
        self,
        primary: Capsules,
        task: Task,
        _: Any,
        *,
        branch_channels: tuple[tuple[int, ...], ...],
    ) -> None:
        super().__init__()
        self.task = task
        channels, rows, columns = convert_to_maps(primary).shape[1:]
        min_side = 1 + (KERNEL_SIZE - 1) * sum(map(len, branch_channels))
        if min(rows, columns) < min_side:
            raise ValueError(
                f"the convolutions of model.branch_channels need a grid of at least {min_side}×"
                f"{min_side} primary capsules, not {rows}×{columns}. Enlarge the images, or "
                "remove convolutions"
            )
        self.blocks = nn.ModuleList()
        self.branches = nn.ModuleList()
        for widths in branch_channels:
            self.blocks.append(build_unpadded_convolutions(channels, widths))
            channels = widths[-1] if widths else channels
            rows, columns = (side - (KERNEL_SIZE - 1) * len(widths) for side in (rows, columns))
            self.branches.append(HomogeneousCapsules(rows * columns, channels, task.classes))
        self.branch_weights = nn.Parameter(torch.ones(len(branch_channels)))
        self.norm = UnscaledBatchNorm(len(branch_channels))

    def forward(self, primary: Capsules) -> Capsules:
        maps = convert_to_maps(primary)
        poses = []
        for block, branch in zip(self.blocks, self.branches, strict=True):
            maps = block(maps)
            poses.append(branch(maps))
        lengths = torch.stack([length(pose) for pose in poses], 1)  # [B, R, J]
        logits = self.norm(lengths * self.branch_weights.unsqueeze(1)).sum(1)
        return Capsules(poses[-1], to_probabilities(logits, self.task), logits=logits)
