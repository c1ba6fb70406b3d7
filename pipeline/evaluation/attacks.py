"""FGSM and PGD in the L∞ norm, with the gradient of the whole network.

Shapes: B images [C, H, W] in 0..1, J classes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from capsnet.capsules import Capsules
from capsnet.serving.predictor import Predictor
from pipeline.console import print_notice_once
from pipeline.evaluation.corruptions import create_image_generator
from pipeline.evaluation.perturbations import Attack

# The sum of PGD's step sizes in units of epsilon. Above 2, every corner is reachable from a start.
PGD_PATH_LENGTH = 2.5
# The bounds within which a float32 score has finite log-odds.
MIN_SCORE, MAX_SCORE = 1e-30, 1 - 1e-6

DETACH_FUNCTIONS = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class FullGradientMode(TorchFunctionMode):
    """Within this context, `detach()`, `.data` and `torch.no_grad()` do not stop gradients.

    A routing that trains with constant couplings would otherwise hide their part of the gradient
    from an attack, and appear more robust than it is. The values are unchanged. The mode has no
    effect inside an `autograd.Function`, where autograd itself disables gradients.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.is_grad_enabled():
            if func in DETACH_FUNCTIONS and args:
                return args[0]
            if func is torch._C._set_grad_enabled:
                return None
            if func is Tensor.numpy:  # it refuses a tensor that is still attached
                args = args[0].detach(), *args[1:]
        return func(*args, **(kwargs or {}))


def compute_attack_losses(classes: Capsules, truth: Tensor, labels_per_image: int | None) -> Tensor:
    """Return the logit margins [B] by which the labels `truth` [B, J] are lost; negative if not.

    Unlike the gradient of a training loss, that of this margin does not vanish for a confident
    prediction, and its sign does not depend on the scale of the logits.
    """
    logits = classes.logits
    if logits is None:
        scores = classes.scores
        # Clamp the value but not its gradient, which `Capsules.log_odds` would set to zero.
        logits = (scores.detach().clamp(MIN_SCORE, MAX_SCORE) + (scores - scores.detach())).logit()
    max_absent = logits.masked_fill(truth, -math.inf).amax(1)
    min_present = logits.masked_fill(~truth, math.inf).amin(1)
    if labels_per_image is None:  # each class has its own threshold, at a logit of 0
        return torch.maximum(max_absent, -min_present)
    return max_absent - min_present


@torch.no_grad()
def attack_images(model: Predictor, images: Tensor, truth: Tensor, attack: Attack) -> Tensor:
    """Return an adversarial example for each of `images`, whose labels are `truth` [B, J].

    The candidates are the clean image and every iterate. One that the model's decision rule
    misclassifies is preferred, and then the highest loss, so an attack never corrects a prediction.
    """
    lower_bound = (images - attack.epsilon).clamp_min(0)
    upper_bound = (images + attack.epsilon).clamp_max(1)
    best_images = images.clone()
    best_losses = images.new_full((len(images),), -math.inf)
    is_best_wrong = torch.zeros_like(best_losses, dtype=torch.bool)

    def score_candidates(candidates: Tensor) -> Tensor:
        """Return the losses of `candidates`, and keep those that are the best so far."""
        with FullGradientMode():
            classes = model.net.compute_class_capsules(candidates)
        losses = compute_attack_losses(classes, truth, model.labels_per_image)
        with torch.no_grad():
            is_wrong = (model.decide_labels(classes.scores) != truth).any(1)
            is_better = torch.where(is_wrong == is_best_wrong, losses > best_losses, is_wrong)
            best_images[is_better] = candidates[is_better]
            best_losses[is_better] = losses[is_better].to(best_losses.dtype)
            is_best_wrong.logical_or_(is_wrong)
        return losses

    candidates, step_size = images, attack.epsilon
    if attack.name == "pgd":
        score_candidates(images)
        draws = [torch.rand(x.shape, generator=create_image_generator(x)) for x in images]
        offsets = attack.epsilon * (2 * torch.stack(draws).to(images) - 1)
        candidates = (images + offsets).clamp(lower_bound, upper_bound)
        step_size = PGD_PATH_LENGTH * attack.epsilon / attack.step_count
    has_gradient = torch.zeros_like(is_best_wrong)
    for _ in range(attack.step_count):
        with torch.enable_grad():
            inputs = candidates.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(score_candidates(inputs).sum(), inputs)
        direction = gradient.nan_to_num().sign()
        has_gradient |= direction.flatten(1).any(1)
        candidates = (candidates + step_size * direction).clamp(lower_bound, upper_bound)
    score_candidates(candidates)
    if not (has_gradient | is_best_wrong).all():
        print_notice_once(
            f"The gradient is zero or NaN for some correctly classified images, so {attack.name} "
            "cannot attack them, and its scores overstate the model's robustness."
        )
    return best_images
