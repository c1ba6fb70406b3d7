"""The paper's decoder: dense layers from the masked class capsules to the pixels."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from ..capsules import Task
from ..layers.convolution import init_glorot


class Decoder(nn.Sequential):
    """Maps masked capsules [B, `inputs`] to images [B, *`image_shape`] in 0..1.

    `hidden` has the width of each hidden layer.
    """

    def __init__(self, inputs: int, hidden: Sequence[int], image_shape: Sequence[int]) -> None:
        layers: list[nn.Module] = []
        for widths in pairwise([inputs, *hidden, math.prod(image_shape)]):
            layers += [init_glorot(nn.Linear(*widths)), nn.ReLU()]
        super().__init__(*layers[:-1], nn.Sigmoid(), nn.Unflatten(1, tuple(image_shape)))


def build_dense_decoder(
    in_features: int, task: Task, *, decoder_hidden: tuple[int, ...]
) -> nn.Module:
    """Return a `Decoder` from `in_features` = J * O values to the task's images."""
    return Decoder(in_features, decoder_hidden, task.image_shape)
