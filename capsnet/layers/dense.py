"""The fully connected capsule layer: each input capsule votes for each output capsule.

Shapes: B images, I input capsules of size D, J output capsules of size O.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..capsules import Capsules
from ..parts import get_catalog
from ..settings import PartSelection, flatten_sections
from .convolution import store_channels_last
from .coordinates import compute_coordinate_offsets
from .votes import Votes, VoteShape

CapsulesT = TypeVar("CapsulesT", Tensor, Capsules)
Routing = Callable[[Votes], Tensor | Capsules]


class CapsuleLayer(nn.Module):
    """Maps poses [B, I, D] to [B, J, O], as tensors or as `Capsules`, which keep activations.

    Args:
        in_capsules, in_dim, out_capsules, out_dim: I, D, J and O.
        iterations: Short for the setting `routing_iterations`.
        types: If given, the inputs are this many capsule types at each of several positions, and
            the positions share their weights.
        coordinate_addition: Add each input's row and column in `Capsules.grid` to its votes.
        settings: `matrix_poses`, `vote_gain`, and `routing` with its settings, named as under
            `model.` in a config.

    Raises:
        ValueError: A setting is unknown or invalid, or does not fit the sizes.
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        iterations: int | None = None,
        *,
        types: int | None = None,
        coordinate_addition: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        if iterations is not None:
            settings["routing_iterations"] = iterations
        _check_setting_names(settings)
        selection = PartSelection(flatten_sections(model=settings))
        types = types or in_capsules
        if in_capsules % types:
            raise ValueError(f"in_capsules={in_capsules} must be a multiple of types={types}")
        self.shape = VoteShape(in_capsules, in_dim, out_capsules, out_dim, types)
        self.coordinate_addition = coordinate_addition
        self.vote_gain: float | None = selection.values["model.vote_gain"]
        matrix_shape = out_dim, in_dim
        if selection.values["model.matrix_poses"]:
            matrix_shape = (math.isqrt(in_dim),) * 2
            if not in_dim == out_dim == math.prod(matrix_shape):
                raise ValueError(
                    "matrix_poses needs equal in_dim and out_dim that are a square number (16 for "
                    f"4×4), not {in_dim} and {out_dim}. Set model.primary_dim and model.class_dim"
                )
        self.weight = nn.Parameter(torch.empty(out_capsules, types, *matrix_shape))
        if self.vote_gain:
            nn.init.normal_(self.weight, std=self.vote_gain / math.sqrt(matrix_shape[1]))
        else:  # Glorot-uniform with Keras's fans, which count the leading axes as a receptive field
            bound = math.sqrt(6 / (out_capsules * in_capsules * sum(matrix_shape)))
            nn.init.uniform_(self.weight, -bound, bound)
        store_channels_last(self.weight)
        method = selection.bind_part("routing")
        self.routing: Routing = method
        if isinstance(method.func, type):  # a class, which may have parameters
            self.routing = method(self.shape)

    def forward(
        self, inputs: CapsulesT, trace: list[Tensor] | None = None, routing: Routing | None = None
    ) -> CapsulesT:
        """Route `inputs`. `trace` collects the couplings [B, J, I] of each weighted sum.

        `routing` replaces the layer's own for this call.
        """
        capsules = Capsules(inputs) if isinstance(inputs, Tensor) else inputs
        if capsules.pose.shape[1:] != (self.shape.inputs, self.shape.input_dim):
            raise ValueError(
                f"inputs [B, I, D] of {list(capsules.pose.shape)} do not fit a layer "
                f"with I={self.shape.inputs} and D={self.shape.input_dim}"
            )
        offsets = None
        if self.coordinate_addition:
            offsets = compute_coordinate_offsets(capsules, self.shape.output_dim, self.weight)
        votes = Votes(capsules.pose, self.weight, capsules.activation, trace, offsets=offsets)
        outputs = (routing or self.routing)(votes)
        if isinstance(outputs, Tensor):
            outputs = Capsules(outputs)
        expected_shape = capsules.pose.shape[0], self.shape.outputs, self.shape.output_dim
        if outputs.pose.shape != expected_shape:
            raise ValueError(
                f"a routing must return poses [B, J, O], here {list(expected_shape)}, "
                f"not {list(outputs.pose.shape)}"
            )
        return outputs.pose if isinstance(inputs, Tensor) else outputs

    def resample_weight(self, gain: float) -> None:
        """Resample the weight so that an output is initially `gain` times as long as an input."""
        term_count = self.shape.inputs * self.weight.shape[2]
        nn.init.normal_(self.weight, std=gain * self.shape.outputs / math.sqrt(term_count))


def _check_setting_names(settings: dict[str, Any]) -> None:
    routing_settings = [part.settings for part in get_catalog().values() if part.slot == "routing"]
    unknown = set(settings).difference(["routing", "matrix_poses", "vote_gain"], *routing_settings)
    if unknown:
        hint = ". To share weights, pass `types`" if "shared_weights" in unknown else ""
        raise ValueError(f"a capsule layer has no setting {', '.join(sorted(unknown))}{hint}")
