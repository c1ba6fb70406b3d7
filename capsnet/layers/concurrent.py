"""Concurrent routing (Tsai et al., 2020), in which all capsule layers iterate together.

With `p[n,t]` the output of layer n in iteration t, and `p[0,t]` the primary capsules:

    p[n,1] = routing of the votes of p[n−1,1], with uniform couplings
    p[n,t] = routing of the votes of p[n−1,t−1], with couplings from their agreement with p[n,t−1]

An update rises by one layer in each iteration. So of T iterations, only the first T − k of the
layer k below the classes affect the result, and the others are not computed.

Shapes: B images, J output types, K × K windows of T input types, poses of R rows. The weight maps
each row from Q values to P. R is 1 except for matrix poses.
"""

from functools import wraps
from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional as F

from ..capsules import Capsules, Task
from ..kernels.cpu import has_hooks
from ..routing.inverted import InvertedRouting, update_pose
from .convolutional import ConvCapsuleLayer
from .dense import CapsuleLayer
from .stack import build_capsule_layers
from .votes import Votes


class ConcurrentLayers(nn.Sequential):
    """Capsule layers, each with an `InvertedRouting` of its own iteration count, and a head."""

    def forward(self, primary: Capsules) -> Capsules:
        iterates = [primary]  # the output of the previous layer in each of its iterations
        for layer in self:
            if isinstance(layer, CapsuleLayer):
                iterates = _iterate_layer(layer, iterates)
            else:
                iterates = [layer(iterates[-1])]
        return iterates[-1]


@wraps(build_capsule_layers, assigned=())  # the signature declares the same settings
def build_concurrent_layers(
    primary: Capsules, task: Task, routing: dict[str, Any], **settings: Any
) -> nn.Module:
    """Return the layers of `build_capsule_layers`, with the same weight names, routed concurrently.

    Raises:
        ValueError: The routing is not `inverted`.
    """
    if routing["routing"] != "inverted":
        raise ValueError(
            f"model.layers=concurrent needs model.routing=inverted, not {routing['routing']}. "
            "Set model.layers=dense to route one layer after another"
        )
    layers = ConcurrentLayers(*build_capsule_layers(primary, task, routing, **settings).children())
    routings = [module for module in layers.modules() if isinstance(module, InvertedRouting)]
    for depth, layer_routing in enumerate(reversed(routings)):
        layer_routing.iterations = max(layer_routing.iterations - depth, 1)
    return layers


def _iterate_layer(layer: CapsuleLayer, inputs: list[Capsules]) -> list[Capsules]:
    """Return `p[n,t]` for each iteration t of `layer`, given `p[n−1,t]` for each as `inputs`."""
    routing = cast(InvertedRouting, layer.routing)
    if (
        routing.iterations == 1
        and isinstance(layer, ConvCapsuleLayer)
        and not layer.residual
        and not has_hooks(layer)
    ):
        sums = _convolve_uniformly(layer, inputs[0])
        return [sums._replace(pose=routing.norm(sums.pose))]
    pose: Tensor | None = None

    def run_iteration(votes: Votes) -> Tensor:
        nonlocal pose
        pose = update_pose(votes.exact(), pose, routing.norm)
        return pose

    # The primary capsules have one entry in `inputs`, which every iteration reads.
    indices = [0, *(min(index, len(inputs) - 1) for index in range(routing.iterations - 1))]
    return [layer(inputs[index], routing=run_iteration) for index in indices]


def _convolve_uniformly(layer: ConvCapsuleLayer, inputs: Capsules) -> Capsules:
    """Return the sum of each window's votes under uniform couplings, as one plain convolution."""
    assert inputs.grid is not None
    out_types, _, out_width, in_width = layer.weight.shape
    filters = layer.weight.unflatten(1, (layer.kernel_size, layer.kernel_size, -1))
    filters = filters.permute(0, 4, 3, 5, 1, 2).flatten(2, 3).flatten(0, 1)  # [J·P, T·Q, K, K]
    poses = inputs.pose.unflatten(2, (-1, in_width)).movedim(2, 1)  # [B, R, rows·columns·T, Q]
    maps = poses.flatten(2).unflatten(2, (*inputs.grid, -1)).flatten(0, 1).movedim(3, 1)
    sums = F.conv2d(maps, filters / out_types, stride=layer.stride, padding=layer.padding)
    grid = sums.shape[2], sums.shape[3]
    sums = sums.movedim(1, 3).flatten(1).unflatten(1, (-1, out_width))  # [B·R, rows·columns·J, P]
    pose = sums.unflatten(0, (-1, poses.shape[1])).movedim(1, 2).flatten(2)
    return Capsules(pose.to(layer.weight.dtype), grid=grid)
