"""Presents the typed columns of Parquet and Arrow files as the header and cells of a CSV file."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.data.groups import is_group_column, normalize_column_name
from pipeline.data.tables.cells import ROLES, TableHeader
from pipeline.data.tables.shards import Shard
from pipeline.errors import InputError, format_items, format_suggestion


@dataclass(frozen=True)
class TypedHeader(TableHeader):
    """The first column is the image's, and holds its file's content if `has_bytes`."""

    has_bytes: bool = False

    def find_columns(self, role: str) -> list[int]:
        """A column with class names is a label, unless its name gives it another role."""
        columns = set(super().find_columns(role))
        if role == "label":
            declared = {
                index
                for index, name in enumerate(self.names)
                if name in self.class_names and not is_group_column(name)
            }
            columns |= declared - set(super().find_columns("split"))
        return sorted(columns)

    @property
    def has_pixels(self) -> bool:
        return self.has_bytes


def find_image_column(shards: Sequence[Shard], setting: str | None, location: str) -> str:
    """Return the column of image bytes or else of paths. `setting` is `data.image_column`.

    Raises:
        InputError: There is no such column or several, or a shard lacks it.
    """
    first = shards[0]
    text_columns = _list_text_columns(first)
    if setting and setting not in first.byte_columns + text_columns:
        hint = format_suggestion(setting, first.byte_columns + text_columns)
        raise InputError(
            f"data.image_column is {setting}, but {location} has no such column of image bytes or "
            f"paths. {hint}"
        )
    candidates = [setting] if setting else first.byte_columns
    for role in "path", "id":
        named = [
            name for name in text_columns if ROLES[role].fullmatch(normalize_column_name(name))
        ]
        candidates = candidates or named
    if not candidates:
        raise InputError(
            f"{location} has no column of image files (binary, or struct<bytes, path>) and none "
            f"named `path`, only {format_items(first.schema.names, 12)}. If one has the images' "
            "paths, set data.image_column=NAME."
        )
    if len(candidates) > 1:
        raise InputError(
            f"{location} has several columns that could be the image: {format_items(candidates)}. "
            "Name it with data.image_column=NAME."
        )
    column = candidates[0]
    has_bytes = column in first.byte_columns
    for shard in shards:
        if column not in (shard.byte_columns if has_bytes else _list_text_columns(shard)):
            raise InputError(
                f"{shard.path} has no column {column} of the same type as {first.name}. If it is "
                "another table, leave it out with data.exclude."
            )
    return column


def _list_text_columns(shard: Shard) -> list[str]:
    import pyarrow as pa

    text_types = pa.string(), pa.large_string(), pa.string_view()
    return [
        field.name
        for field in shard.schema
        if (field.type.value_type if pa.types.is_dictionary(field.type) else field.type)
        in text_types
    ]


def format_cell(value: Any, class_names: Sequence[str] | None) -> str:
    """Return `value` as text: a list as JSON, and a class index as its name or, if -1, as "".

    Raises:
        ValueError: A class index is outside `class_names`.
    """
    if isinstance(value, list | dict):
        if isinstance(value, list):
            items = (int(item) if isinstance(item, bool) else item for item in value)
            texts = [format_cell(item, class_names) for item in items]
            if texts and not any(texts):
                return ""
            value = list(filter(None, texts))
        # With an apostrophe, the cell would be parsed as a Python literal.
        return json.dumps(value, default=str).replace("'", r"\u0027")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if class_names is not None and isinstance(value, int):
        if not -1 <= value < len(class_names):
            raise ValueError(
                f"the label is {value}, but the metadata names only {len(class_names)} classes"
            )
        return "" if value == -1 else class_names[value]
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()
