"""The baseline: the same model in ordinary PyTorch, with the usual optimizations.

It uses PyTorch's convolutions on channels-last tensors, and einsum routing that builds no autograd
graph for its early iterations. The benchmarks add `torch.compile`, fused Adam and autocast.
"""

import torch
from torch import Tensor

from capsnet import CapsNet, length, squash
from capsnet.network import NetworkOutput


def compute_dynamic_routing(
    inputs: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    bias: Tensor | None = None,
    all_gradients: bool = False,
) -> Tensor:
    """Route `inputs` `[B, I, D]` by agreement, and return the output capsules `[B, J, O]`.

    Args:
        inputs: The input capsules.
        weight: The transformation matrices, `[J, I, O, D]`.
        iterations: The number of routing iterations.
        bias: `[J, O]`, added before the squash.
        all_gradients: Whether gradients also flow through the iterations before the last.
    """

    def compute_outputs(votes: Tensor) -> Tensor:
        weighted_sum = torch.einsum("bji,bjio->bjo", logits.softmax(1), votes).float()
        return squash(weighted_sum if bias is None else weighted_sum + bias)

    votes = torch.einsum("jiod,bid->bjio", weight, inputs)
    agreement_votes = votes if all_gradients else votes.detach()
    logits = weight.new_zeros(votes.shape[:3])
    for _ in range(iterations - 1):
        outputs = compute_outputs(agreement_votes)
        logits = logits + torch.einsum("bjo,bjio->bji", outputs, agreement_votes)
    return compute_outputs(votes)


class BaselineCapsNet(CapsNet):
    """CapsNet's weights and decoder, with none of its fast paths."""

    def __init__(self, image_shape: tuple[int, int, int], class_count: int) -> None:
        super().__init__(image_shape, class_count)
        # The convolutions' weights are channels-last already. einsum needs the contiguous layout.
        weight = self.get_parameter("routed.0.weight")
        weight.data = weight.data.contiguous()

    def forward(self, images: Tensor) -> NetworkOutput:
        features = self.conv(images.contiguous(memory_format=torch.channels_last))
        grid = self.primary.conv(features).permute(0, 2, 3, 1)
        primary = squash(grid.reshape(len(images), -1, self.primary.dim).float())
        capsules = compute_dynamic_routing(primary, self.get_parameter("routed.0.weight"))
        return NetworkOutput(capsules, length(capsules))
