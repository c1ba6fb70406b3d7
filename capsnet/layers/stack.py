"""The list of capsule layers from the primary capsules to the class capsules."""

import math
from typing import Any, Literal

from torch import nn

from ..capsules import Capsules, Task
from ..conv_capsule_settings import ConvCapsuleEntry, parse_conv_capsule_entry
from .convolutional import ConvCapsuleLayer
from .dense import CapsuleLayer
from .score_head import ScoreSource, build_score_head


def build_capsule_layers(
    primary: Capsules,
    task: Task,
    routing: dict[str, Any],
    *,
    conv_capsules: tuple[ConvCapsuleEntry, ...],
    hidden_capsules: tuple[tuple[int, int], ...],
    class_dim: int,
    class_scores: Literal["routing", "length", "linear", "softmax"],
    shared_weights: bool,
    matrix_poses: bool,
    coordinate_addition: bool,
    vote_gain: float | None,
) -> nn.Module:
    """Return the convolutional, hidden and class capsule layers, followed by the score head.

    Args:
        primary: The primary capsules of one image, which size the first layer.
        routing: The routing's name under the key "routing", and its settings.
        conv_capsules: Each convolutional layer's settings, as a list or a mapping.
        hidden_capsules: Each hidden fully connected layer's capsule count and capsule size.
        coordinate_addition: Applies to the first fully connected layer, whose inputs have a grid.
    """
    settings: dict[str, Any] = routing | {"matrix_poses": matrix_poses, "vote_gain": vote_gain}
    layers = nn.Sequential()
    capsule_count, dim = primary.pose.shape[1:]
    grid = primary.grid or (1, 1)
    type_count = capsule_count // math.prod(grid)
    for index, entry in enumerate(conv_capsules):
        conv = parse_conv_capsule_entry(entry)
        sizes = type_count, dim, conv.types, conv.dim, conv.kernel, conv.stride, conv.padding
        try:
            layer = ConvCapsuleLayer(*sizes, residual=conv.residual, **settings)
            grid = layer.compute_output_grid(grid)
        except ValueError as error:
            raise ValueError(f"model.conv_capsules[{index}]: {error}") from error
        layers.append(layer)
        type_count, dim = conv.types, conv.dim
        capsule_count = type_count * math.prod(grid)
    for index, (out_count, out_dim) in enumerate([*hidden_capsules, (task.classes, class_dim)]):
        settings["types"] = type_count if shared_weights else capsule_count
        settings["coordinate_addition"] = coordinate_addition and index == 0
        layers.append(CapsuleLayer(capsule_count, dim, out_count, out_dim, **settings))
        capsule_count = type_count = out_count
        dim = out_dim
    source = ScoreSource(layers, primary, routing["routing"], class_dim)
    head = build_score_head(class_scores, source, task)
    if head is not None:
        layers.append(head)
    return layers
