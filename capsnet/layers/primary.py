"""Primary capsules: a convolution whose output channels are grouped into poses.

Shapes: B images, C channels, I = rows × columns × types capsules (in that order) of size D.
"""

import math
from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn

from ..builtin_parts import return_input
from ..capsules import Capsules, exponential_squash, layer_norm, squash
from .convolution import Conv, init_glorot

POSE_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "squash": squash,
    "exponential_squash": exponential_squash,
    "layer_norm": layer_norm,
    "linear": return_input,
}


class PrimaryCapsules(nn.Module):
    """Maps features [B, C, H, W] to squashed poses [B, I, D].

    The convolution's channels at one position form `types` capsules of size `dim`. `scale`
    multiplies its output before the bias is added. `kernel`, `stride` and `groups` are its own.
    """

    def __init__(
        self,
        channels: int = 256,
        types: int = 32,
        dim: int = 8,
        kernel: int = 9,
        stride: int = 2,
        scale: float = 1.0,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.scale = scale
        self.conv = init_glorot(Conv(channels, types * dim, kernel, stride, groups=groups))

    def forward(self, features: Tensor) -> Tensor:
        return squash(self._group_channels(self.conv(features)))

    def _group_channels(self, maps: Tensor) -> Tensor:
        """Scale the output of `conv`, and reshape it to vectors [B, I, D]."""
        vectors = maps.permute(0, 2, 3, 1)
        if self.scale != 1:
            vectors = vectors * self.scale + self.conv.get_parameter("bias") * (1 - self.scale)
        vectors = vectors.flatten(1).unflatten(1, (-1, self.dim))
        # Sums over D vectorize only if it is not the last axis in memory.
        return vectors.mT.contiguous().mT


class Primary(PrimaryCapsules):
    """`PrimaryCapsules` inside a `CapsNet`: returns `Capsules` with their grid.

    With `primary_activation="sigmoid"`, one extra channel per capsule gives its activation.
    """

    def __init__(
        self,
        channels: int,
        *,
        primary_types: int,
        primary_dim: int,
        primary_kernel: int,
        primary_stride: int,
        primary_scale: float,
        primary_depthwise: bool,
        primary_pose: Literal["squash", "exponential_squash", "layer_norm", "linear"],
        primary_activation: Literal["length", "sigmoid"],
    ) -> None:
        self.has_activation_channel = primary_activation == "sigmoid"
        dim = primary_dim + self.has_activation_channel
        groups = math.gcd(channels, primary_types * dim) if primary_depthwise else 1
        super().__init__(
            channels, primary_types, dim, primary_kernel, primary_stride, primary_scale, groups
        )
        self.pose = POSE_FUNCTIONS[primary_pose]

    def forward(self, features: Tensor) -> Capsules:  # type: ignore[override]
        return self.convert_conv_output(self.conv(features))

    def convert_conv_output(self, maps: Tensor) -> Capsules:
        """Map the output of `conv` to capsules. The fused convolution kernel calls this too."""
        vectors = self._group_channels(maps)
        grid = maps.shape[2], maps.shape[3]
        if self.has_activation_channel:
            return Capsules(self.pose(vectors[..., :-1]), vectors[..., -1].sigmoid(), grid)
        return Capsules(self.pose(vectors), grid=grid)
