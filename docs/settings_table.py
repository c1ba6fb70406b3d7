"""Rewrite the table of settings in configuration.md: python docs/settings_table.py

The keys, defaults and choices come from the schema and the parts. Each meaning stays as it is
written in the table, and a new key gets an empty one to fill in.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from capsnet.builtin_parts import BUILTIN_PARTS
from capsnet.settings import PartSelection, get_declared_settings
from capsnet.slots import SLOTS
from pipeline.config.keys import get_defaults
from pipeline.config.schema import Config

PAGE = Path(__file__).with_name("configuration.md")
HEADER = "| Key | Default | Choices | Meaning |\n|---|---|---|---|\n"
TABLE = re.compile(r"^\| Key \| Default \|.*\n(\|.*\n)+", re.MULTILINE)


def update_table(page: str) -> str:
    """Return `page` with a current table. A new row follows the last row of its section."""
    meanings = dict(re.findall(r"^\| `([\w.]+)` \|.*\|(.*)\|$", page, re.MULTILINE))
    defaults = get_defaults()
    keys = [key for key in meanings if key in defaults]
    for key in (key for key in defaults if key not in meanings):
        section = key.rpartition(".")[0]
        indices = [i for i, other in enumerate(keys, 1) if other.rpartition(".")[0] == section]
        keys.insert(max(indices, default=len(keys)), key)
    part_defaults = _describe_part_defaults()
    rows = []
    for key in keys:
        default = "; ".join(part_defaults.get(key) or [_format_value(defaults[key])])
        choices = _list_choices(key)
        choices_cell = ", ".join(choices) if len(choices) > 1 else ""
        rows.append(f"| `{key}` | {default} | {choices_cell} | {meanings.get(key, '').strip()} |\n")
    return TABLE.sub(lambda _: HEADER + "".join(rows), page)


def _describe_part_defaults() -> dict[str, list[str]]:
    """Return each key's default, followed by its other defaults with the parts that set them."""
    base_values = PartSelection({}, BUILTIN_PARTS).values
    part_names: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for slot, name in BUILTIN_PARTS:
        if selector_key := SLOTS[slot].key:
            for key, value in PartSelection({selector_key: name}, BUILTIN_PARTS).values.items():
                if key != selector_key and value != base_values.get(key, ...):
                    part_names[key][_format_value(value)].append(name)
    descriptions = {key: [_format_value(value)] for key, value in base_values.items()}
    for key, names_by_value in part_names.items():
        for value, names in names_by_value.items():
            descriptions.setdefault(key, []).append(f"{value} with {', '.join(names)}")
    return descriptions


def _list_choices(key: str) -> list[str]:
    if names := [name for slot, name in BUILTIN_PARTS if SLOTS[slot].key == key]:
        return names
    if setting := get_declared_settings(BUILTIN_PARTS).get(key):
        return _list_literals(setting.annotation)
    annotation: Any = Config
    for name in key.split("."):
        section_type = (get_args(annotation) or [annotation])[0]  # unwraps `Augment | None`
        annotation = get_type_hints(section_type)[name]
    return _list_literals(annotation)


def _list_literals(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    return [name for argument in get_args(annotation) for name in _list_literals(argument)]


def _format_value(value: Any) -> str:
    if value in (None, "", {}):
        return "unset"
    text = value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
    return f"`{text}`" if text.startswith("[") else text


if __name__ == "__main__":
    PAGE.write_text(update_table(PAGE.read_text()))
