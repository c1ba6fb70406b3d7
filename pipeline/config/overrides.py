"""Parse overrides: `key=value` pairs from the command line, or a mapping from Python."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.devices import DEVICE_SETTING, resolve_device_name
from pipeline.config.keys import flatten, is_run_metadata
from pipeline.config.resolve import Layer
from pipeline.config.schema import LOCATION_FIELDS
from pipeline.errors import InputError

Overrides = Sequence[str] | Mapping[str, Any]

# Their values are taken literally, not parsed as YAML.
TEXT_KEYS = (
    *(f"data.{name}" for name in (*LOCATION_FIELDS, "group", "label_separator")),
    *("train.init_from", "train.positive", "storage", "experiment", "model.backbone"),
)


def parse_overrides(overrides: Overrides) -> list[Layer]:
    """Return one layer for a mapping, or one for each pair. Raise InputError for a bad pair."""
    if not isinstance(overrides, Mapping):
        return [Layer("user", _parse_pair(pair)) for pair in overrides]
    values = {
        key: str(value) if isinstance(value, Path) else value
        for key, value in flatten(overrides).items()
    }
    return [Layer("user", values)]


def add_overrides(overrides: Overrides, values: Mapping[str, Any]) -> Overrides:
    """Return `overrides`, in the same form, followed by `values`."""
    if isinstance(overrides, Mapping):
        return {**overrides, **values}
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
    return [*overrides, *pairs]


def add_plugin_override(overrides: Overrides, files: Sequence[str | Path]) -> Overrides:
    """Return `overrides` with `plugins` set to `files`, if there are any."""
    return add_overrides(overrides, {"plugins": list_plugin_entries(files)} if files else {})


def add_device_override(overrides: Overrides, device: str | None) -> Overrides:
    """Return `overrides` with `train.device` set to `device`, unless that is None."""
    if device is None:
        return overrides
    return add_overrides(overrides, {DEVICE_SETTING: resolve_device_name(device)})


def get_device_override(overrides: Overrides) -> str | None:
    """Return the last `train.device` in `overrides`, if there is one."""
    for layer in reversed(parse_overrides(overrides)):
        if DEVICE_SETTING in layer.values:
            device: str = layer.values[DEVICE_SETTING]
            return device
    return None


def list_plugin_entries(value: Any) -> list[str]:
    """Return the value of `plugins`, which may be one entry or several, as a list."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [str(entry) for entry in entries if entry]


def _parse_pair(pair: str) -> dict[str, Any]:
    key, _, text = pair.partition("=")
    key = key.strip()
    if not (key and text):
        raise InputError(f"Write settings as key=value, such as train.epochs=5, not {pair!r}.")
    is_text = key in TEXT_KEYS or is_run_metadata(key)
    parse_value = VALUE_PARSERS.get(key, str if is_text else _parse_yaml_value)
    try:
        return flatten({key: None if text == "null" else parse_value(text)})
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"The value in {pair!r} is not valid YAML: {error}") from None


def _add_colon_spaces(text: str) -> str:
    """YAML requires a space after each colon of a mapping, which people omit in a shell."""
    return re.sub(r":(?! )", ": ", text)


def _parse_yaml_value(text: str) -> Any:
    if text.lstrip().startswith("{"):
        text = _add_colon_spaces(text)
    parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]), resolve=False)
    return parsed["value"]


def _parse_globs(text: str) -> list[str]:
    """Parse `[*_mask.png, masks]` or one pattern. YAML would read a leading `*` as an alias."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    items = re.findall(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]+))\s*,?""", text[1:-1].strip())
    return ["".join(item).strip() for item in items]


def _parse_text_mapping(text: str) -> Any:
    """Keep names such as `no` and `010` as text, which YAML would convert."""
    mapping = yaml.load(_add_colon_spaces(text), yaml.BaseLoader)
    if not isinstance(mapping, dict):
        return mapping
    return {key: None if value == "null" else value for key, value in mapping.items()}


VALUE_PARSERS: dict[str, Callable[[str], Any]] = {
    "data.exclude": _parse_globs,
    "data.label_map": _parse_text_mapping,
    "model.conv_capsules": lambda text: _parse_yaml_value(_add_colon_spaces(text)),
    "tags": _parse_text_mapping,
}
