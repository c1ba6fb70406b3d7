"""A plug-in routing with a scalar parameter, a loss and a metric."""

import torch
from torch import nn

from capsnet import part, squash


@part("routing", "scaled")
class ScaledRouting(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, votes):
        outputs = squash(self.scale * votes.weighted_sum(votes.zeros().softmax(dim=1)))
        votes.add_loss("pose_loss", outputs.square().mean((1, 2)))
        votes.log_metric("input_activation", votes.activations.mean(1))
        return outputs
