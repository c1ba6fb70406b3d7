"""The `optim` section of a config, and its learning rate schedule. Imports no torch."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ValidationError, model_validator

from .validation import SECTION_CONFIG, Fraction, NonNegative, Positive, Rule, convert_error

DEFAULT_LEARNING_RATES = {"adam": 1e-3, "muon": 1e-2, "sgd": 0.1}
DEFAULT_STEP_DECAY = 0.1

DecayFactor = Annotated[float, Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")]


class OptimizerSettings(BaseModel):
    """The optimizer and its learning rate schedule."""

    model_config = SECTION_CONFIG

    lr: Positive = DEFAULT_LEARNING_RATES["adam"]
    schedule: Literal["exponential", "linear", "cosine", "step"] = "exponential"
    lr_decay: DecayFactor = 0.9  # the factor per epoch (exponential) or per milestone (step)
    milestones: tuple[Fraction, ...] = (0.5, 0.75)  # the step schedule's, as fractions of the run
    warmup: Fraction = 0.0  # the fraction of the run over which the learning rate rises from zero
    weight_decay: NonNegative = 0.0  # decoupled, except for SGD's, which is an L2 penalty
    name: Literal["adam", "muon", "sgd"] = "adam"
    momentum: Fraction = 0.9  # of SGD
    clip_norm: Positive | None = None  # the maximum 2-norm of all gradients together
    average: Fraction = 0.0  # the per-step decay of the weights' moving average; 0 disables it
    muon_routing: bool = False  # whether Muon updates the routing matrices as well as the filters
    backbone_lr: Positive = 3e-5  # replaces `lr` for the trained stages of a pretrained stem

    @model_validator(mode="before")
    @classmethod
    def _add_dependent_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = {}
        if learning_rate := DEFAULT_LEARNING_RATES.get(str(values.get("name"))):
            defaults["lr"] = learning_rate
        if values.get("schedule") == "step":
            defaults["lr_decay"] = DEFAULT_STEP_DECAY
        return defaults | values

    def get_learning_rate(self, epoch_index: int, progress: float | None) -> float:
        """Return the learning rate in the zero-based epoch `epoch_index`.

        `progress` is the completed fraction of the run, or None if the run has no fixed length.

        Raises:
            ValueError: The schedule needs the run's length, and `progress` is None.
        """
        if progress is None:
            if self.warmup or self.schedule != "exponential":
                raise ValueError(
                    f"optim.schedule={self.schedule} with optim.warmup={self.warmup} needs the "
                    "run's length. Set the Trainer's max_epochs or max_steps."
                )
            progress = 1
        if progress < self.warmup:
            return self.lr * progress / self.warmup
        if self.schedule == "exponential":
            return self.lr * self.lr_decay**epoch_index
        if self.schedule == "step":
            return self.lr * self.lr_decay ** sum(progress >= start for start in self.milestones)
        remaining = (1 - progress) / (1 - self.warmup)
        if self.schedule == "linear":
            return self.lr * remaining
        return self.lr * math.sin(remaining * math.pi / 2) ** 2


def parse_optimizer_settings(values: Mapping[str, Any]) -> OptimizerSettings:
    """Validate `values`, named as under `optim.` in a config. Raise SettingError if invalid."""
    try:
        return OptimizerSettings(**values)
    except ValidationError as error:
        details = error.errors()[0]
        raise convert_error(details, f"optim.{details['loc'][0]}") from None
