"""Primary capsules and capsule layers as parts.

capsnet train digits --plugin my_network.py model.primary=pooled model.layers=recurrent
"""

from typing import Any

from torch import Tensor, nn

from capsnet import CapsuleLayer, Capsules, part, squash
from capsnet.capsules import Task
from capsnet.parts import Size


@part("primary", "pooled")
class PooledPrimary(nn.Module):
    def __init__(self, channels: int, *, primary_types: Size = 8, primary_dim: Size = 8) -> None:
        super().__init__()
        self.dim = primary_dim
        self.pool = nn.AvgPool2d(4)
        self.conv = nn.Conv2d(channels, primary_types * primary_dim, 1)

    def forward(self, features: Tensor) -> Capsules:
        maps = self.conv(self.pool(features))  # [B, types * D, rows, columns]
        poses = maps.permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, self.dim))  # [B, I, D]
        return Capsules(squash(poses), grid=(maps.shape[2], maps.shape[3]))


@part("layers", "recurrent", uses=("routing",))
class RecurrentLayers(nn.Module):
    def __init__(
        self, primary: Capsules, task: Task, routing: dict[str, Any], *, repeats: Size = 2
    ) -> None:
        super().__init__()
        self.repeats = repeats
        _, count, dim = primary.pose.shape
        self.first = CapsuleLayer(count, dim, 16, 8, **routing)
        self.hidden = CapsuleLayer(16, 8, 16, 8, **routing)
        self.last = CapsuleLayer(16, 8, task.classes, 16, **routing)

    def forward(self, primary: Capsules) -> Capsules:
        capsules = self.first(primary)
        for _ in range(self.repeats):
            capsules = self.hidden(capsules)
        return self.last(capsules)
