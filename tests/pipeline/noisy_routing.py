"""A plug-in that draws from every global RNG in training, and can fail in its third step."""

import os
import random
from typing import Literal

import numpy as np
import torch
from torch import nn

from capsnet import part, squash


@part("routing", "noisy")
class NoisyRouting(nn.Module):
    def __init__(self, shape, *, fault: Literal["never", "raise", "exit", "kernel"] = "never"):
        super().__init__()
        self.fault = fault
        self.step_count = 0

    def forward(self, votes):
        outputs = votes.weighted_sum(votes.zeros().softmax(dim=1))
        if not self.training or outputs.is_meta:
            return squash(outputs)
        self.step_count += 1
        if self.step_count == 3 and self.fault == "raise":
            raise ValueError("the routing failed")
        if self.step_count == 3 and self.fault == "exit":
            os._exit(9)
        if self.step_count == 3 and self.fault == "kernel":  # a device-side assertion
            outputs = outputs[torch.full([len(outputs)], len(outputs), device=outputs.device)]
        # A CUDA graph would replay the value that the host drew during its capture.
        scale = 1 if outputs.is_cuda else random.random() + np.random.rand()
        return squash(outputs + 0.05 * scale * torch.randn_like(outputs))
