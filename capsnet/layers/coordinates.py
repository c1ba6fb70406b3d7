"""Coordinate addition: Hinton, Sabour and Frosst, "Matrix Capsules with EM Routing" (2018).

Weights that all positions share discard where an input capsule is. Adding its row and column to
the first two values of its votes restores that.

Shapes: I = rows × columns × types input capsules (in that order), and votes of size O.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..capsules import Capsules


def compute_coordinate_offsets(inputs: Capsules, output_dim: int, weight: Tensor) -> Tensor:
    """Return the offsets [I, O] of the votes of `inputs`, with the dtype and device of `weight`.

    A coordinate is the center of a cell, in a grid that spans -0.5 to 0.5 on each axis.

    Raises:
        ValueError: `inputs` have no grid, or `output_dim` is below 2.
    """
    if inputs.grid is None:
        raise ValueError(
            "coordinate_addition needs a fully connected layer whose inputs are Capsules with "
            "grid=(rows, columns)"
        )
    if output_dim < 2:
        raise ValueError(
            f"coordinate_addition needs output capsules of size 2 or more, not {output_dim}"
        )
    centers = [
        (torch.arange(side, dtype=weight.dtype, device=weight.device) + 0.5) / side - 0.5
        for side in inputs.grid
    ]
    coordinates = torch.stack(torch.meshgrid(centers, indexing="ij"), 2).view(-1, 1, 2)
    type_count = inputs.pose.shape[1] // coordinates.shape[0]
    return F.pad(coordinates.expand(-1, type_count, -1).flatten(0, 1), (0, output_dim - 2))
