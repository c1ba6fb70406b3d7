"""The dimensions of a search space."""

import math
import random
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from capsnet.validation import SECTION_CONFIG
from pipeline.errors import format_suggestion

MAX_BOUNDARY_POINTS = 2000


class Dimension(BaseModel):
    """The distribution of one setting's values. Exactly one field is set; ranges are inclusive."""

    model_config = SECTION_CONFIG

    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    integer: tuple[int, int] | None = None
    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_distribution(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for name in fields.keys() - cls.model_fields.keys():
                suggestion = format_suggestion(str(name), cls.model_fields)
                raise ValueError(f"unknown distribution {name}. {suggestion}")
            if sum(value is not None for value in fields.values()) == 1:
                return fields
        raise ValueError(
            "write one distribution, as in {choice: [1, 2]} or {loguniform: [1e-4, 1e-2]}, "
            f"not {fields}"
        )

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.choice is None:
            low, high = self.bounds
            if low >= high:
                raise ValueError(f"low ({low}) must be less than high ({high})")
            if self.loguniform and low <= 0:
                raise ValueError(f"low ({low}) must be above 0 for loguniform")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        """The low and high ends of a range. A `choice` has none."""
        bounds = self.integer or self.uniform or self.loguniform
        assert bounds is not None
        return bounds

    @property
    def values(self) -> list[Any] | range | None:
        """Every value, or None if the range is continuous."""
        return range(self.integer[0], self.integer[1] + 1) if self.integer else self.choice

    def __str__(self) -> str:
        ((distribution, values),) = self.model_dump(mode="json", exclude_none=True).items()
        return f"{distribution} {values}"


def iter_boundary_points(space: Mapping[str, Dimension]) -> Iterator[dict[str, Any]]:
    """Yield every combination of the choices and range bounds of `space`.

    Above `MAX_BOUNDARY_POINTS` combinations, yield a fixed sample that contains each value.
    """
    boundaries = {
        key: dimension.choice or list(dimension.bounds) for key, dimension in space.items()
    }
    if math.prod(map(len, boundaries.values())) <= MAX_BOUNDARY_POINTS:
        for combination in product(*boundaries.values()):
            yield dict(zip(boundaries, combination, strict=True))
        return
    generator = random.Random(0)
    for key, values in boundaries.items():
        repeat_count = max(1, MAX_BOUNDARY_POINTS // len(boundaries) // len(values))
        for value in values * repeat_count:
            point = {other: generator.choice(boundaries[other]) for other in boundaries}
            yield point | {key: value}
