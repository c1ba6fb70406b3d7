"""Muon (Jordan et al., 2024) for filters and routing matrices, and AdamW for all other weights.

Muon replaces a layer's momentum by the nearest orthogonal matrix, so that all singular directions
get equally large updates. `torch.optim.Muon` supports neither filters nor a second update rule.
"""

import math
from collections.abc import Callable, Sequence, Set
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .kernels.cpu import can_use_cpu_kernels, matmul
from .layers.dense import CapsuleLayer

MOMENTUM = 0.9
ADAM_RMS = 0.2  # of a typical Adam update. Matching it lets both rules share one learning rate.
# AdamW's typical learning rate as a fraction of Muon's. At Muon's full rate, AdamW can permanently
# saturate a decoder's sigmoid or a routing's gates.
ADAM_LR_FRACTION = 0.2
# These iterations drive the singular values into about 0.7..1.2.
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_ITERATIONS = 5
MAX_STACKED_ROWS = 256  # up to this size, a GPU kernel launch costs more than padding a matrix


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, through the CPU fast path where it applies."""
    return matmul(left, right) if left.ndim == 2 and can_use_cpu_kernels(left) else left @ right


def compute_newton_schulz_factor(gram: Tensor) -> Tensor:
    """Return F such that F X is the result of the Newton-Schulz iterations `X ← p(XXᵀ) X`.

    `gram` is XXᵀ [N, N], or a stack of such matrices. F has the same shape.
    """
    squared_norm = gram.diagonal(0, -2, -1).sum(-1)[..., None, None].clamp_min(1e-30)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    # The ridge keeps rounding from making an eigenvalue negative, for which the iteration diverges.
    gram = gram / squared_norm + 1e-6 * identity
    factor = identity * squared_norm.rsqrt()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS  # p(G) = a I + b G + c G²
    constant_term = a * identity
    for iteration in range(1, NEWTON_SCHULZ_ITERATIONS + 1):
        polynomial = constant_term.add(gram, alpha=b).add_(multiply_matrices(gram, gram), alpha=c)
        factor = multiply_matrices(polynomial, factor)
        if iteration < NEWTON_SCHULZ_ITERATIONS:
            gram = multiply_matrices(multiply_matrices(polynomial, gram), polynomial)
    return factor


def orthogonalize_matrices(matrices: Sequence[Tensor], max_stacked_rows: int = 0) -> list[Tensor]:
    """Return an approximation of the nearest orthogonal matrix to each of `matrices`.

    Gram matrices with up to `max_stacked_rows` rows are padded and iterated as one stack, which
    takes far fewer kernel launches.
    """
    wide_matrices = [matrix.T if len(matrix) > len(matrix.T) else matrix for matrix in matrices]
    grams = [multiply_matrices(wide, wide.T) for wide in wide_matrices]
    small_grams = [gram for gram in grams if len(gram) <= max_stacked_rows]
    padded_size = max(map(len, small_grams), default=0)
    padded = [F.pad(gram, (0, padded_size - len(gram)) * 2) for gram in small_grams]
    stacked_factors = iter(compute_newton_schulz_factor(torch.stack(padded)) if padded else ())
    results = []
    for matrix, wide, gram in zip(matrices, wide_matrices, grams, strict=True):
        row_count = len(wide)
        if row_count <= max_stacked_rows:
            factor = next(stacked_factors)[:row_count, :row_count]
        else:
            factor = compute_newton_schulz_factor(gram)
        result = multiply_matrices(factor, wide)
        results.append(result if wide is matrix else result.T)
    return results


def subtract_update(weight: Tensor, update: Tensor, lr: float | Tensor, long_side: int) -> None:
    """Subtract `update` from `weight` in place, scaled to an RMS of `lr` × ADAM_RMS.

    `update` is an orthogonalized matrix, or a shard of one, in the shape of `weight`. `long_side`
    is the larger dimension of the unsharded matrix.
    """
    weight.addcmul_(update, torch.as_tensor(lr), value=-ADAM_RMS * math.sqrt(long_side))


class Muon(torch.optim.AdamW):
    """Updates the first parameter group with Muon, and all other groups with AdamW.

    Args:
        net: Its convolution filters form the first group, and its other parameters the second.
        lr: The learning rate. The decoder and each module with `needs_adam_lr` get
            ADAM_LR_FRACTION of it for their parameters in the second group.
        routing: Put each capsule layer's weight in the first group too, as one matrix from all
            input capsules to all output capsules.
        excluded: The parameters to put in neither group.
    """

    def __init__(
        self, net: nn.Module, lr: float, routing: bool = False, excluded: Set[Tensor] = frozenset()
    ) -> None:
        self._row_counts: dict[Tensor, int] = {}  # each matrix's number of outputs
        self._low_lr_weights: set[Tensor] = set()
        decoder = getattr(net, "decoder", None)
        for layer in net.modules():
            if isinstance(layer, nn.Conv2d):
                self._row_counts[layer.weight] = layer.out_channels
            elif routing and isinstance(layer, CapsuleLayer):
                self._row_counts[layer.weight] = layer.weight.shape[0] * layer.weight.shape[2]
            if layer is decoder or getattr(layer, "needs_adam_lr", False):
                self._low_lr_weights.update(layer.parameters())
        for weight in excluded:
            self._row_counts.pop(weight, None)
        adam_weights = [
            weight
            for weight in net.parameters()
            if weight not in self._row_counts and weight not in excluded
        ]
        groups: list[dict[str, Any]] = [
            {"params": list(self._row_counts)},
            {"params": adam_weights},
        ]
        super().__init__(groups, lr, fused=True)
        self._step_supports_amp_scaling = False  # a GradScaler must skip overflowed steps itself

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        stored_groups = self.param_groups
        muon_group, adam_group, *added_groups = stored_groups
        weights = [weight for weight in muon_group["params"] if weight.grad is not None]
        if weights:
            with torch.no_grad():
                self._update_matrices(weights, muon_group["lr"], muon_group["weight_decay"])
        full_lr = [weight for weight in adam_group["params"] if weight not in self._low_lr_weights]
        low_lr = [weight for weight in adam_group["params"] if weight in self._low_lr_weights]
        self.param_groups = [  # only for AdamW's step; checkpoints keep the stored groups
            adam_group | {"params": full_lr},
            adam_group | {"params": low_lr, "lr": adam_group["lr"] * ADAM_LR_FRACTION},
            *added_groups,
        ]
        try:
            super().step()
        finally:
            self.param_groups = stored_groups
        return loss

    def _get_momentum(self, weight: Tensor) -> Tensor:
        if not self.state[weight]:  # AdamW cannot load a state without `step`
            self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        return cast(Tensor, self.state[weight]["momentum"])

    def _update_matrices(
        self, weights: list[Tensor], lr: float | Tensor, weight_decay: float
    ) -> None:
        momenta = [self._get_momentum(weight) for weight in weights]
        gradients = [cast(Tensor, weight.grad) for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov momentum
        # Move the output axes first, which is their order in memory.
        gradients = [gradient.movedim(1, 3) for gradient in gradients]
        matrices = [
            gradient.reshape(self._row_counts[weight], -1)
            for gradient, weight in zip(gradients, weights, strict=True)
        ]
        updates = orthogonalize_matrices(matrices, MAX_STACKED_ROWS if weights[0].is_cuda else 0)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        for weight, gradient, update in zip(weights, gradients, updates, strict=True):
            long_side = max(update.shape)
            subtract_update(weight, update.view(gradient.shape).movedim(3, 1), lr, long_side)
