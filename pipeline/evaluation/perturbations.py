"""The attacks and corruptions that `evaluate` and `compare` apply. Imports no torch."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pipeline.errors import InputError, format_suggestion

ATTACK_NAMES = ("fgsm", "pgd")
DEFAULT_PGD_STEPS = 20
DEFAULT_SEVERITY = 3
# Each corruption's parameter at the severities 1 to 5. `corruptions.py` defines their meaning.
CORRUPTION_LEVELS: dict[str, tuple[float, ...]] = {
    "brightness": (0.1, 0.2, 0.3, 0.4, 0.5),
    "contrast": (0.4, 0.3, 0.2, 0.1, 0.05),
    "gaussian_blur": (0.01, 0.02, 0.03, 0.045, 0.06),
    "gaussian_noise": (0.08, 0.12, 0.18, 0.26, 0.38),
    "impulse_noise": (0.03, 0.06, 0.09, 0.17, 0.27),
    "jpeg": (25, 18, 15, 10, 7),
    "pixelate": (0.6, 0.5, 0.4, 0.3, 0.25),
    "rotation": (10, 20, 30, 45, 60),
    "shot_noise": (60, 25, 12, 5, 3),
}

Names = str | Sequence[str] | None  # each string may hold several names, separated by commas


@dataclass(frozen=True)
class Attack:
    """An untargeted white-box attack that changes each pixel in 0..1 by at most `epsilon`."""

    name: str  # one of ATTACK_NAMES, and the prefix of its metrics
    epsilon: float
    step_count: int
    description: str


@dataclass(frozen=True)
class Corruption:
    """A change of the images that does not depend on the model."""

    name: str  # a key of CORRUPTION_LEVELS, and the prefix of its metrics
    level: float
    description: str


Perturbation = Attack | Corruption


def parse_perturbations(
    attack: Names = None,
    epsilon: float | str | None = None,
    steps: int | None = None,
    corruption: Names = None,
    severity: int | None = None,
) -> list[Perturbation]:
    """Return the attacks and then the corruptions that the arguments of `evaluate` select.

    Raises:
        InputError: A name or a value is invalid, or an argument would have no effect.
    """
    attack_names = _parse_names("attack", attack, ATTACK_NAMES)
    corruption_names = _parse_names("corruption", corruption, CORRUPTION_LEVELS)
    if epsilon is not None and not attack_names:
        raise InputError("--epsilon needs --attack fgsm or --attack pgd.")
    if steps is not None and "pgd" not in attack_names:
        raise InputError("--steps needs --attack pgd.")
    if severity is not None and not corruption_names:
        raise InputError("--severity needs --corruption NAME.")
    steps = DEFAULT_PGD_STEPS if steps is None else steps
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"--steps must be a positive integer, not {steps!r}.")
    severity = DEFAULT_SEVERITY if severity is None else severity
    if not isinstance(severity, int) or not 1 <= severity <= 5:
        raise InputError(f"--severity must be an integer from 1 to 5, not {severity!r}.")

    perturbations: list[Perturbation] = []
    for name in attack_names:
        radius = _parse_epsilon(epsilon)
        radius_text = epsilon.strip() if isinstance(epsilon, str) else f"{radius:.4g}"
        description = f"{name.upper()} at L∞ radius ε = {radius_text}"
        if name == "pgd":
            description += f", {steps} {'step' if steps == 1 else 'steps'}"
        perturbations.append(Attack(name, radius, steps if name == "pgd" else 1, description))
    for name in corruption_names:
        description = f"{name.replace('_', ' ')} at severity {severity}"
        perturbations.append(Corruption(name, CORRUPTION_LEVELS[name][severity - 1], description))
    return perturbations


def describe_perturbations(perturbations: Sequence[Perturbation]) -> dict[str, str]:
    """Return the description of each of `perturbations`, by name."""
    return {perturbation.name: perturbation.description for perturbation in perturbations}


def split_names(names: Names) -> list[str]:
    """Return the distinct names in `names`, in order."""
    text = names if isinstance(names, str) else ",".join(names or ())
    return list(dict.fromkeys(name.strip() for name in text.split(","))) if names else []


def _parse_names(option: str, names: Names, valid_names: Collection[str]) -> list[str]:
    parsed_names = [name.lower().replace("-", "_") for name in split_names(names)]
    for name in parsed_names:
        if name not in valid_names:
            raise InputError(f"Unknown {option} {name!r}. {format_suggestion(name, valid_names)}")
    return list(dict.fromkeys(parsed_names))


def _parse_epsilon(epsilon: float | str | None) -> float:
    if epsilon is None:
        raise InputError("--attack needs --epsilon, such as 0.1 or 8/255 for pixels in 0..1.")
    numerator, separator, denominator = str(epsilon).partition("/")
    try:
        radius = float(numerator) / (float(denominator) if separator else 1)
    except (ValueError, ZeroDivisionError):
        radius = math.nan
    if not 0 <= radius < 1:
        raise InputError(
            f"--epsilon must be at least 0 and less than 1, not {epsilon}. Pixels lie in 0..1, so "
            "write 8 intensity levels as 8/255."
        )
    return radius
