"""Reference implementations that follow the paper's formulas and materialize the votes.

Shapes: B images, I input capsules of size D, J output capsules of size O.
"""

from types import SimpleNamespace

import torch
from torch.nn import functional as F


def squash(s):
    squared_norm = (s * s).sum(-1, keepdim=True)
    return squared_norm / (1 + squared_norm) * s / torch.sqrt(squared_norm + 1e-7)


def compute_dynamic_routing(inputs, weight, iterations, bias=None, leak=False, all_gradients=False):
    """Route `inputs` [B, I, D] through `weight` [J, I, O, D] to [B, J, O], by agreement."""
    votes = torch.einsum("jiod,bid->bjio", weight, inputs)
    logits = votes.new_zeros(votes.shape[:3])
    for _ in range(iterations):
        if leak:
            odds = logits.exp()
            couplings = odds / (1 + odds.sum(1, keepdim=True))
        else:
            couplings = logits.softmax(1)
        if not all_gradients:
            couplings = couplings.detach()
        outputs = squash((couplings.unsqueeze(3) * votes).sum(2) + (0 if bias is None else bias))
        logits = logits + (outputs.unsqueeze(2) * votes).sum(3)
    return outputs


def compute_class_capsules(net, images):
    """Return the class capsules [B, J, O] that the weights of `net` give for `images`."""
    settings = SimpleNamespace(**net.settings)
    primary = net.primary.conv
    features = F.conv2d(images, net.conv.weight, net.conv.bias, settings.conv_stride).relu()
    grid = F.conv2d(features, primary.weight, None, settings.primary_stride).permute(0, 2, 3, 1)
    grid = grid * settings.primary_scale + primary.bias
    poses = squash(grid.reshape(len(images), -1, settings.primary_dim))
    for layer in net.routed:
        variants = layer.routing.bias, settings.routing_leak, settings.routing_gradient == "all"
        poses = compute_dynamic_routing(poses, layer.weight, settings.routing_iterations, *variants)
    return poses


def compute_relative_error(actual, expected):
    """Return ‖actual − expected‖ / ‖expected‖, computed in float64."""
    expected = torch.as_tensor(expected).double()
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def compute_votes(inputs, weight):
    """Return [B, J, I, O]: each pose row times the matrix of its type in `weight` [J, T, P, Q]."""
    matrices = weight[:, torch.arange(inputs.shape[1]) % weight.shape[1]]
    rows = inputs.unflatten(2, (-1, weight.shape[3]))
    return torch.einsum("jipq,birq->bjirp", matrices, rows).flatten(3)


def compute_vote_sums(inputs, weight, couplings, outputs, center):
    """Return the weighted sum, the weighted squares, the agreement and the distance."""
    votes = compute_votes(inputs, weight)
    squares = (votes - center.unsqueeze(2)).square()
    input_sums = [(couplings.unsqueeze(3) * terms).sum(2) for terms in (votes, squares)]
    pose_sums = [(outputs.unsqueeze(2) * terms).sum(3) for terms in (votes, squares)]
    return *input_sums, *pose_sums
