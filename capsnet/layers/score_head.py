"""Score heads, which turn class capsules into class scores. `model.class_scores` selects one.

Shapes: B images, J classes, O values in a pose. Poses are [B, J, O], and scores are [B, J].
"""

from typing import NamedTuple

import torch
from torch import nn

from ..capsules import Capsules, Task, to_probabilities
from ..parts import get_catalog
from .convolution import init_glorot

LOG_SCALE_GAIN = 10  # lets the logit scale grow tenfold in a few hundred Adam steps


class ScoreSource(NamedTuple):
    """The capsule layers that a score head follows."""

    layers: nn.Sequential
    example_input: Capsules  # the primary capsules of one image
    routing_name: str
    class_dim: int  # O


class ScoreHead(nn.Module):
    """Maps class capsules to capsules with the same poses and new scores."""

    @classmethod
    def build(cls, source: ScoreSource, task: Task) -> "ScoreHead":
        """Return the head that scores the output of `source` for `task`."""
        return cls()


class LengthScores(ScoreHead):
    """Scores each class by the length of its pose, and discards the routing's activations."""

    def forward(self, classes: Capsules) -> Capsules:
        return Capsules(classes.pose)


class LinearScores(ScoreHead):
    """Computes each class's logit from its pose, with one linear map that all classes share."""

    def __init__(self, class_dim: int, task: Task) -> None:
        super().__init__()
        self.task = task
        self.linear = init_glorot(nn.Linear(class_dim, 1))

    @classmethod
    def build(cls, source: ScoreSource, task: Task) -> ScoreHead:
        return cls(source.class_dim, task)

    def forward(self, classes: Capsules) -> Capsules:
        # Not a matrix product, which autocast would round to bf16.
        logits = (classes.pose * self.linear.weight).sum(2) + self.linear.bias
        return Capsules(classes.pose, to_probabilities(logits, self.task), logits=logits)


class SoftmaxScores(ScoreHead):
    """Applies a softmax to the log-odds of the routing's scores, as cross-entropy does.

    That loss does not constrain the sum of the lengths, so one length alone ranks images poorly.
    With `learns_scale`, a learned factor multiplies the logits: with few input capsules, those of
    EM routing stay too close to zero.
    """

    def __init__(self, task: Task, learns_scale: bool) -> None:
        super().__init__()
        self.task = task
        self.log_scale = nn.Parameter(torch.zeros(1)) if learns_scale else None

    @classmethod
    def build(cls, source: ScoreSource, task: Task) -> ScoreHead:
        """Return a head that learns a scale if the routing returns logits.

        A routing that defaults to the linear head has no scores to normalize. It gets that head,
        which ends in a softmax too.
        """
        routing_defaults = get_catalog()["routing", source.routing_name].defaults
        if routing_defaults.get("model.class_scores") == "linear":
            return LinearScores.build(source, task)
        _check_multilabel_support(source, task)
        with torch.no_grad():
            classes = source.layers.eval()(source.example_input)
        source.layers.train()
        return cls(task, learns_scale=classes.logits is not None)

    def forward(self, classes: Capsules) -> Capsules:
        logits = classes.log_odds
        if self.log_scale is not None:
            logits = logits * (LOG_SCALE_GAIN * self.log_scale).exp()
        return Capsules(classes.pose, to_probabilities(logits, self.task), logits=logits)


SCORE_HEADS: dict[str, type[ScoreHead]] = {
    "length": LengthScores,
    "linear": LinearScores,
    "softmax": SoftmaxScores,
}


def build_score_head(name: str, source: ScoreSource, task: Task) -> ScoreHead | None:
    """Return the head for `model.class_scores=name`, or None to keep the routing's scores.

    Raises:
        ValueError: The task is multi-label, and the routing's scores are used and sum to 1.
    """
    if name == "routing":
        _check_multilabel_support(source, task)
        return None
    return SCORE_HEADS[name].build(source, task)


def _check_multilabel_support(source: ScoreSource, task: Task) -> None:
    if task.several_labels and getattr(source.layers[-1].routing, "scores_add_up_to_one", False):
        raise ValueError(
            f"the scores of model.routing={source.routing_name} add up to 1, so they cannot "
            "represent multi-label data. Choose another routing, or set model.class_scores=linear"
        )
