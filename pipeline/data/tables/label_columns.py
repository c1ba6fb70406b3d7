"""Each row's class names: from label columns, or from one indicator column per class."""

import ast
import json
import re
import shlex
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.schema import Data
from pipeline.data.groups import normalize_column_name
from pipeline.data.labels import apply_label_map, normalize_class_name, normalize_number
from pipeline.data.tables.cells import TableHeader
from pipeline.errors import InputError, format_items, format_suggestion

if TYPE_CHECKING:
    import pandas as pd

TRUE_CELLS = ("1", "1.0", "1,0", "true", "yes")
FALSE_CELLS = ("0", "0.0", "0,0", "false", "no", "")
COLLECTION_CELL = re.compile(r"""(?s)\[\s*(["'\d{].*)?\]|[{(]\s*["'].*[})]""")
JSON_CELL = re.compile(r"""[\[{]\s*"[^']*\Z""")


def read_labels(
    header: TableHeader, table: "pd.DataFrame", used_columns: Collection[int], data: Data
) -> tuple[dict[int, set[str] | None], list[str]]:
    """Return the class names by line number, and notes on how they were read.

    A row whose label cells are all empty has None, and one that `data.label_map` drops is
    absent. `used_columns` have another role.
    """
    columns = _find_label_columns(header, table, used_columns, data)
    names = [header.names[column] for column in columns]
    cells = table[columns]
    distinct_cells = {cell for column in columns for cell in cells[column].unique()}
    cell_map = apply_label_map(distinct_cells, data)
    values = {value for value in cell_map.values() if value is not None}
    invalid_values = sorted(v for v in values if v.lower() not in TRUE_CELLS + FALSE_CELLS)
    if len(columns) > 1 and not invalid_values:
        return _read_indicator_columns(cells, names, cell_map)
    if len({normalize_column_name(name).rstrip("0123456789") for name in names}) > 1:
        if not data.label_columns:
            raise _make_column_error(header, columns)
        if any(value.lower() in TRUE_CELLS for value in values):
            keys = [*map(normalize_number, invalid_values[:5]), *distinct_cells & {""}]
            setting = shlex.quote(f"data.label_map={json.dumps(dict.fromkeys(keys, 0))}")
            raise InputError(
                f"{header.file}: a column for each class must hold 0 or 1, not "
                f"{format_items(invalid_values)}. Give each other cell the value 0 or 1, or null "
                f"to drop its row, as in {setting}."
            )
    is_tag_column = normalize_column_name(names[0]) == "tags"
    # A declared class name is one label, whatever separators it contains.
    declared = {label for name in names for label in header.class_names.get(name, ())}
    parsed, notes = _parse_cells(distinct_cells - declared, data, header.file, is_tag_column)
    parsed |= {label: [label] for label in declared if label} | {"": []}
    if columns != header.find_columns("label"):
        notes.insert(0, f"The labels are in the column {format_items(names)}")
    labels: dict[int, set[str] | None] = {}
    for line, row in zip(cells.index, cells.to_numpy().tolist(), strict=True):
        labels[line] = {name for cell in row for name in parsed[cell]}
        if not labels[line] and not any(map(COLLECTION_CELL.fullmatch, row)):
            labels[line] = {""} if "" in dict(data.label_map or ()) else None
    return labels, notes


def _read_indicator_columns(
    cells: "pd.DataFrame", names: list[str], cell_map: dict[str, str | None]
) -> tuple[dict[int, set[str] | None], list[str]]:
    labels: dict[int, set[str] | None] = {}
    classes = list(map(normalize_class_name, names))
    for line, row in zip(cells.index, cells.to_numpy().tolist(), strict=True):
        values = [value for cell in row if (value := cell_map[cell]) is not None]
        if len(values) == len(row):
            pairs = zip(classes, values, strict=True)
            present = {name for name, value in pairs if value.lower() in TRUE_CELLS}
            labels[line] = present if any(values) else None
    used_classes = {name for present in labels.values() for name in present or ()}
    column_names = [name for name in classes if name in used_classes]
    return labels, [f"The classes are the columns {format_items(column_names, 10)}"]


def _find_label_columns(
    header: TableHeader, table: "pd.DataFrame", used_columns: Collection[int], data: Data
) -> list[int]:
    if data.label_columns:
        indices = {normalize_column_name(name): index for index, name in enumerate(header.names)}
        for name in data.label_columns:
            if normalize_column_name(name) not in indices:
                hint = format_suggestion(name, header.names)
                raise InputError(f"{header.file} has no column {name}. {hint}")
        return [indices[normalize_column_name(name)] for name in data.label_columns]
    if columns := header.find_columns("label"):
        return columns
    remaining = [
        column
        for column, name in enumerate(header.names)
        if name and column not in used_columns and not name.startswith("Unnamed:")  # pandas index
    ]
    if len(remaining) == 1:
        return remaining
    lowercase = {column: table[column].str.lower() for column in remaining}
    columns = [c for c in remaining if lowercase[c].isin(TRUE_CELLS + FALSE_CELLS).all()]
    if len(columns) > 1:
        indicators = [lowercase[column].isin(TRUE_CELLS).to_numpy(int) for column in columns]
        label_counts: Any = sum(indicators)
        # If all columns but one are one-hot, that one may be metadata, such as a patient's sex.
        has_extra_column = any((label_counts - column == 1).all() for column in indicators)
        if (label_counts == 1).all() or (columns == remaining and not has_extra_column):
            return columns
    raise _make_column_error(header, remaining)


def _make_column_error(header: TableHeader, columns: list[int]) -> InputError:
    if not columns:
        return InputError(f"{header.file} has no label column. Add one named `label`.")
    return InputError(
        f"{header.file} has several columns that could be the label: "
        f"{format_items((header.names[column] for column in columns), 12)}. "
        "Name it with data.label_columns=NAME, or a column for each class as [A,B,C]."
    )


def _parse_cells(
    cells: Collection[str], data: Data, file: Path, is_tag_column: bool
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the class names in each cell, and notes."""
    parsed: dict[str, list[str]] = {}
    notes: list[str] = []
    if data.label_separator:
        pattern = r"\s" if data.label_separator == "space" else re.escape(data.label_separator)
    else:
        parsed = {c: _parse_collection(c, file) for c in cells if COLLECTION_CELL.fullmatch(c)}
        pattern, notes = _infer_separator(set(cells) - parsed.keys(), file, is_tag_column)
        lengths = {len(names) for names in parsed.values()}
        is_binary = all(name in ("0", "1") for names in parsed.values() for name in names)
        if is_binary and len(lengths) == 1 and min(lengths) > 1:
            notes.append("The lists of 0 and 1 have one entry for each class")
            for cell, flags in parsed.items():
                parsed[cell] = [str(index) for index, flag in enumerate(flags) if flag == "1"]
    parsed = {cell: _split_cell(cell, pattern) for cell in cells} | parsed
    # A spreadsheet writes 1 or 1.0, and #N/A for a failed lookup.
    return {
        cell: [re.sub(r"^(-?\d+)\.0+$", r"\1", name) for name in names if name != "#N/A"]
        for cell, names in parsed.items()
    }, notes


def _parse_collection(cell: str, file: Path) -> list[str]:
    """Parse a JSON or Python list of names, which may be the only value of an object."""
    try:
        # NumPy prints no commas, and Python would concatenate the adjacent strings.
        value = json.loads(cell) if JSON_CELL.match(cell) else ast.literal_eval(_add_commas(cell))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        value = None
    while isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    names = value if isinstance(value, list | tuple | set) else [value]
    if not all(type(name) in (str, int) for name in names):
        raise InputError(
            f"{file}: the cell {cell[:80]!r} is not a list of class names. Write it as "
            '["cat", "dog"], or set data.label_separator=\'|\' to use each cell as one name.'
        )
    return [normalize_class_name(str(name)) for name in names]


def _add_commas(cell: str) -> str:
    return re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", cell)


def _split_cell(text: str, pattern: str) -> list[str]:
    return [normalize_class_name(name) for name in re.split(pattern, text) if name.strip()]


def _infer_separator(
    cells: Collection[str], file: Path, is_tag_column: bool
) -> tuple[str, list[str]]:
    """Return the regular expression that separates labels in `cells`, and notes.

    A comma or a space may be inside one name ("tench, Tinca tinca") or between two.
    """
    pattern = "[;|]"
    names = {name for cell in cells for name in _split_cell(cell, pattern)}
    counts = Counter(token for name in names for token in _split_cell(name, ","))
    label_lists = [
        name
        for name in names
        if "," in name and any(counts[token] > 1 for token in _split_cell(name, ","))
    ]
    if label_lists:
        if not any(token in names for name in label_lists for token in _split_cell(name, ",")):
            raise _make_separator_error(file, min(label_lists), ",")
        return "[;|,]", []
    if not any(re.search(pattern, cell) for cell in cells):
        phrases = [name for name in names if " " in name]
        label_lists = [name for name in phrases if set(name.split()) <= names]
        counts = Counter(word for name in names for word in set(name.split()))
        if label_lists and label_lists == phrases:
            return r"\s", [
                f"Spaces separate labels, as in {min(label_lists)!r} (data.label_separator)"
            ]
        has_repeated_tag = is_tag_column and max(counts.values(), default=0) > 1
        if label_lists or len(names) > len(counts) or has_repeated_tag:
            raise _make_separator_error(file, min(label_lists or phrases), "space")
    return pattern, []


def _make_separator_error(file: Path, example: str, separator: str) -> InputError:
    return InputError(
        f"{file}: is {example!r} one class or several? Set data.label_separator={separator} for "
        "several, or data.label_separator='|' for one."
    )
