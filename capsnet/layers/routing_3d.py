"""The 3-D convolutional routing of DeepCaps (Rajasegaran et al., 2019).

Shapes: B images, P = rows × columns positions, T capsule types of size D in the input, and J = T
types of size O = D in the output.

    û  votes         [B, T, J, O, P]   one 3×3 convolution, applied to each input type
    b  logits        [B, T, J, 1, P]   zero at first, then b += û · v
    c  couplings     [B, T, J, 1, P]   the softmax of b over J and P together
    s  total_input   [B, 1, J, O, P]   s = Σₜ c û + bias
    v  outputs       [B, 1, J, O, P]   v = squash(s)

The softmax couples the positions, so this is a layer, not a routing of one window's `Votes`.
"""

import torch
from torch import Tensor, nn

from ..capsules import squash
from .convolution import Conv


class Routing3d(nn.Module):
    """Maps capsule maps [B, T * D, rows, columns] to maps of the same shape.

    Args:
        types, dim: T and D.
        iterations: The number of routing iterations. Gradients pass through all of them.
        is_authors_variant: Reproduce two properties of the authors' code. It reshapes the
            channels-last input to channels-first without transposing it, which mixes positions and
            channels, and it squashes all positions of an output type as one vector.
    """

    def __init__(self, types: int, dim: int, iterations: int, is_authors_variant: bool) -> None:
        super().__init__()
        self.iterations = iterations
        self.is_authors_variant = is_authors_variant
        # The authors' 3-D convolution has a depth and a depth stride of D, so it equals this one.
        self.conv = Conv(dim, types * dim, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(self.conv.weight)
        self.bias = nn.Parameter(torch.full((types, dim, 1), 0.1))

    def forward(self, maps: Tensor) -> Tensor:
        type_count, dim, _ = self.bias.shape
        grid = maps.shape[2:]
        inputs = maps.permute(0, 2, 3, 1) if self.is_authors_variant else maps
        votes = self.conv(inputs.reshape(-1, dim, *grid)).to(self.bias.dtype)
        votes = votes.reshape(-1, type_count, type_count, dim, grid[0] * grid[1])
        logits = torch.zeros_like(votes[:, :, :, :1])
        outputs = self._compute_outputs(votes, logits)
        for _ in range(self.iterations - 1):
            logits = logits + (votes * outputs).sum(3, keepdim=True)
            outputs = self._compute_outputs(votes, logits)
        return outputs.reshape(maps.shape)

    def _compute_outputs(self, votes: Tensor, logits: Tensor) -> Tensor:
        couplings = logits.flatten(2).softmax(2).view_as(logits)
        total_input = (couplings * votes).sum(1, keepdim=True) + self.bias
        if self.is_authors_variant:
            return squash(total_input.flatten(3)).view_as(total_input)
        return squash(total_input.mT).mT
