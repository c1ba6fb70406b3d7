"""The result type of `register`. Imports neither torch nor MLflow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Registration:
    """A registered model version, and whether it became the champion."""

    name: str
    version: int
    model_uri: str
    promoted: bool
    reason: str  # why the alias was or was not moved
    metrics: dict[str, float]
    metric: str  # the metric that versions are compared by
