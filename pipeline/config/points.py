"""The points of a discrete search space, and which of them train the same model."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any

from pipeline.config.effects import get_effective_settings
from pipeline.config.resolve import apply_params, replace_sweep_fields
from pipeline.config.schema import MAX_TRIALS, Config


def get_point_key(config: Config, params: Mapping[str, Any]) -> str:
    """Return a string that is equal for all `params` that train the same model."""
    return json.dumps(get_effective_settings(apply_params(config, params)), sort_keys=True)


def iter_grid_points(config: Config) -> Iterator[dict[str, Any]]:
    """Yield every combination of the search space's values, by dotted key."""
    space = config.sweep.space
    for values in product(*(dimension.values or () for dimension in space.values())):
        yield dict(zip(space, values, strict=True))


def iter_distinct_points(config: Config) -> Iterator[dict[str, Any]]:
    """Yield the grid's points, except those that train the same model as an earlier one."""
    seen_keys = set()
    for params in iter_grid_points(config):
        point_key = get_point_key(config, params)
        if point_key not in seen_keys:
            seen_keys.add(point_key)
            yield params


def set_distinct_count(config: Config) -> Config:
    """Return `config` with `sweep.distinct` set if its trials would exhaust the distinct points."""
    config = replace_sweep_fields(config, distinct=None)
    sweep = config.sweep
    if not (sweep.space and 0 < sweep.grid_size <= MAX_TRIALS) or sweep.scheduler == "pbt":
        return config
    point_count = sum(1 for _ in islice(iter_distinct_points(config), sweep.point_count + 1))
    if point_count > sweep.point_count:
        return config
    return replace_sweep_fields(config, distinct=point_count)
