"""Each routing as its paper writes it, with the votes built: a baseline and a test oracle.

Legend: B samples, I inputs of size D, J outputs of size O. `inputs` is `[B, I, D]`, `activations`
`[B, I]`, `weight` `[J, I, O, D]`, the votes v `[B, J, I, O]` and the couplings c `[B, J, I]`.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, digamma, einsum
from torch.nn import functional as F

import capsnet
from benchmarks import baseline

PosesAndScores = tuple[Tensor, Tensor]
EPSILON = 1e-12


def build_votes(inputs: Tensor, weight: Tensor) -> Tensor:
    return einsum("jiod,bid->bjio", weight, inputs)


def attention_routing(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    v = build_votes(inputs, weight)
    c = (einsum("bjio,bjo->bji", v, v.sum(2)) / math.sqrt(v.shape[3])).softmax(1) + bias
    s = einsum("bji,bjio->bjo", c, v)
    n = s.norm(dim=2, keepdim=True)
    return (1 - (-n).exp()) * s / n


def inverted_attention_routing(inputs: Tensor, weight: Tensor, iterations: int) -> Tensor:
    v = build_votes(inputs, weight)
    pose = F.layer_norm(v.sum(2) / v.shape[1], v.shape[3:])
    for _ in range(iterations - 1):
        c = (einsum("bjio,bjo->bji", v, pose) / math.sqrt(v.shape[3])).softmax(1)
        pose = F.layer_norm(einsum("bji,bjio->bjo", c, v), v.shape[3:])
    return pose


def self_routing(
    inputs: Tensor, activations: Tensor, weight: Tensor, gate: Tensor, gate_bias: Tensor
) -> PosesAndScores:
    r = (einsum("jid,bid->bji", gate, inputs) + gate_bias).softmax(1) * activations[:, None]
    pose = einsum("bji,bjio->bjo", r, build_votes(inputs, weight)) / r.sum(2, keepdim=True)
    return pose, r.sum(2) / activations.sum(1, keepdim=True)


def em_routing(
    inputs: Tensor,
    activations: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int,
) -> PosesAndScores:
    v = build_votes(inputs, weight)
    c = torch.ones_like(v[..., 0])
    for t in range(1, iterations + 1):
        r = c * activations[:, None]
        normalized = (r / (r.sum(2, keepdim=True) + EPSILON))[..., None]
        pose = (normalized * v).sum(2)
        squares = (v - pose[:, :, None]).square()
        var = (normalized * squares).sum(2) + EPSILON
        cost = r.sum(2) * (beta_u[:, None] + var.log() / 2).sum(2)
        score = (0.01 * (1 - 0.95**t) * (beta_a - cost)).sigmoid()
        if t < iterations:
            density = -(var.log()[:, :, None] / 2 + squares / (2 * var[:, :, None])).sum(3)
            c = (score.log()[..., None] + density).softmax(1)
    return pose, score


def variational_routing(
    inputs: Tensor,
    activations: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int,
) -> PosesAndScores:
    v = build_votes(inputs, weight)
    c = torch.full_like(v[..., 0], 1 / v.shape[1])
    dim = v.shape[3]
    for t in range(1, iterations + 1):
        r = (c * activations[:, None])[..., None]
        total = r.sum(2)
        mu = (r * v).sum(2) / total
        kappa = 1 + total
        nu = dim + 1 + total
        pose = total * mu / kappa
        s = 1 + (r * (v - mu[:, :, None]).square()).sum(2) + total * mu.square() / kappa
        terms = digamma((nu - torch.arange(dim, device=v.device)) / 2) - s.log()
        log_det = dim * math.log(2) + terms.sum(2, keepdim=True)
        p = digamma(kappa) - digamma(kappa.sum(1, keepdim=True))
        if t < iterations:
            distance = ((v - pose[:, :, None]).square() / s[:, :, None]).sum(3)
            c = (p + log_det / 2 - dim / (2 * kappa) - nu / 2 * distance).softmax(1)
    entropy = (dim * math.log(2 * math.pi * math.e) - log_det) / 2
    return pose, beta_a - beta_u - (p.exp() * entropy).squeeze(2)


# By the routing's name: the implementation in `capsnet`, and the plain formula.
METHODS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "dynamic": (capsnet.dynamic_routing, baseline.compute_dynamic_routing),
    "attention": (capsnet.attention_routing, attention_routing),
    "inverted": (capsnet.inverted_attention_routing, inverted_attention_routing),
    "self": (capsnet.self_routing, self_routing),
    "em": (capsnet.em_routing, em_routing),
    "variational": (capsnet.variational_routing, variational_routing),
}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select the routing backend `name` inside the block, and the default after it."""
    capsnet.set_routing_backend(name)
    try:
        yield
    finally:
        capsnet.set_routing_backend(None)


def create_routing_arguments(
    method: str,
    shape: tuple[int, ...],
    types: int | None = None,
    matrix_poses: bool = False,
    **tensor_options: Any,
) -> dict[str, Any]:
    """Random keyword arguments for a routing. All the tensors require gradients.

    Args:
        method: A key of `METHODS`.
        shape: B, I, D, J and O.
        types: As in `CapsuleLayer`: the number of input types, if positions share the weight.
        matrix_poses: As in `CapsuleLayer`: whether the weight multiplies square matrices.
        **tensor_options: The `dtype` and `device` of the tensors.
    """
    b, i, d, j, o = shape
    matrix_shape = (math.isqrt(d),) * 2 if matrix_poses else (o, d)
    tensors = {
        "inputs": capsnet.squash(torch.randn(b, i, d, **tensor_options)),
        "activations": torch.rand(b, i, **tensor_options),
        "weight": torch.randn(j, types or i, *matrix_shape, **tensor_options) / math.sqrt(i),
        "bias": torch.randn(j, i, **tensor_options) / 10,
        "gate": torch.randn(j, i, d, **tensor_options),
        "gate_bias": torch.randn(j, i, **tensor_options),
        "beta_u": torch.randn(j, **tensor_options),
        "beta_a": torch.randn(j, **tensor_options),
    }
    values = {name: tensor.requires_grad_() for name, tensor in tensors.items()} | {"iterations": 3}
    _, formula = METHODS[method]
    return {name: values[name] for name in inspect.getfullargspec(formula).args}
