"""Settings by dotted key, such as `train.epochs`: conversion, defaults and spelling checks."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from capsnet.builtin_parts import BUILTIN_PARTS
from capsnet.settings import PartSelection, get_declared_settings
from capsnet.slots import Catalog
from pipeline.config.schema import Config
from pipeline.errors import InputError, format_suggestion

# Settings whose value is itself a mapping, and so is not flattened.
MAPPING_KEYS = ("sweep.space", "data.label_map", "tags")
# Names from other tools, for the suggestion after an unknown key.
KEY_SYNONYMS = {"optimizer": "optim.name", "optimiser": "optim.name", "ema": "optim.average"}
OPTIONS_BY_KEY = {"seeds": "--seeds N", "folds": "--folds K"}


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Convert `{"a": {"b": 1}}` to `{"a.b": 1}`. Each of `MAPPING_KEYS` stays one value."""
    values = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in MAPPING_KEYS:
            values.update(flatten(value, f"{key}."))
        else:
            values[key] = value
    return values


def unflatten(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers` of dotted keys into one nested mapping. Later values replace earlier ones.

    A value can replace a whole section, as `data.augment=none` does, and the reverse.
    """
    nested: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            *section_names, name = key.split(".")
            section = nested
            for section_name in section_names:
                if not isinstance(section.get(section_name), dict):
                    section[section_name] = {}
                section = section[section_name]
            section[name] = value
    return nested


def get_settings(config: Config) -> dict[str, Any]:
    """Return every setting of `config` by its dotted key, as JSON values."""
    return flatten(config.to_nested_dict())


def get_defaults(catalog: Catalog = BUILTIN_PARTS) -> dict[str, Any]:
    """Return every valid key, those of the parts in `catalog` included, with its default."""
    declared_settings = get_declared_settings(catalog)
    part_defaults = {key: setting.default for key, setting in declared_settings.items()}
    return part_defaults | _get_default_config_settings()


@cache
def _get_default_config_settings() -> dict[str, Any]:
    part_settings = PartSelection({}, BUILTIN_PARTS).values
    return get_settings(Config.model_validate(unflatten(part_settings)))


def check_key(key: str, defaults: Mapping[str, Any]) -> None:
    """Raise InputError, with the nearest valid key, unless `key` is among `defaults`."""
    if key in defaults or key == "data.augment":
        return
    if child_keys := [other for other in defaults if other.startswith(f"{key}.")]:
        raise InputError(
            f"{key} is a section, and takes no single value. Set one of its keys (in YAML, with a "
            f"space after the colon): {', '.join(child_keys)}."
        )
    parent_key, _, name = key.rpartition(".")
    if parent_key in defaults:
        raise InputError(f"{parent_key} takes one value, and has no key {key}.")
    if key == "data.version":
        raise InputError("data.version no longer exists. Remove it; stored runs keep their splits.")
    if key in OPTIONS_BY_KEY:
        raise InputError(f"Unknown setting {key}. Use the option {OPTIONS_BY_KEY[key]}.")
    raise InputError(
        f"Unknown setting {key}. {format_suggestion(KEY_SYNONYMS.get(name, key), defaults)}"
    )


def is_in_section(key: str, section: str) -> bool:
    """Return whether the dotted `key` is `section` itself or lies under it."""
    return f"{key}.".startswith(f"{section}.")


def is_run_metadata(key: str) -> bool:
    """Return whether `key` is the top run's name or a tag. These are text, and affect no trial."""
    return key == "name" or is_in_section(key, "tags")
