"""Detects a CSV file's header and delimiter, and reads its cells by line number."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.data.groups import normalize_column_name
from pipeline.data.image_files import is_image_name
from pipeline.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20  # a title may precede the header
IMAGE_ROLES = ("path", "id", "pixel")
ROLES = {
    "path": re.compile(r"(image|img)?(file)?(path|name)?s?"),
    "id": re.compile(r"(image|img|file|photo|picture)?(id|idcode|uid)|imageindex"),
    "label": re.compile(r"(label|class|classe|category|categorie|tag|target)(name)?s?\d*"),
    "split": re.compile(r"split|set|subset|partition"),
    "pixel": re.compile(r"(pixel|px|pix)s?\d*|\d+x\d+"),
}


@dataclass(frozen=True)
class TableHeader:
    """The column names and the dialect of a CSV file."""

    file: Path
    line_count: int  # before the data
    delimiter: str
    names: list[str]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # declared, by column

    def find_columns(self, role: str) -> list[int]:
        """Return the indices of the columns whose name matches `role`, a key of ROLES."""
        names = map(normalize_column_name, self.names)
        return [i for i, name in enumerate(names) if name and ROLES[role].fullmatch(name)]

    @property
    def has_pixels(self) -> bool:
        return bool(self.find_columns("pixel")) and not self.find_columns("path")


def read_header(file: Path, requires_labels: bool = True) -> TableHeader:
    """Find the header in the first MAX_HEADER_LINE lines of `file`.

    A file whose first cell is an image name has the implicit header `path,label`.

    Raises:
        InputError: The file is not UTF-8, or has no header with an image column and, if
            `requires_labels`, a second column.
    """
    with file.open(encoding="utf-8-sig") as text:
        try:
            lines = list(islice(text, MAX_HEADER_LINE))
        except UnicodeDecodeError:
            raise _make_encoding_error(file) from None
    candidates = []
    min_columns = 2 if requires_labels else 1
    for line_index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            cells = [cell.strip() for cell in cells]
            is_first_row = not "".join(lines[:line_index]).strip()
            if is_first_row and cells and is_image_name(cells[0]) and len(cells) >= min_columns:
                return TableHeader(file, line_index, delimiter, ["path", "label"])
            header = TableHeader(file, line_index + 1, delimiter, cells)
            if header.find_columns("path") and header.find_columns("label"):
                return header
            if sum(map(bool, cells)) >= min_columns and any(map(header.find_columns, IMAGE_ROLES)):
                candidates.append(header)
    if not candidates:
        label = " and a `label` column" if requires_labels else ""
        raise InputError(f"{file} needs a header with a `path` column{label}.")
    return max(candidates, key=lambda header: sum(map(bool, header.names)))


def read_cells(header: TableHeader) -> "pd.DataFrame":
    """Return the non-empty rows by line number. Cells are text, except for single pixels."""
    import pandas as pd

    file = header.file
    pixels = header.find_columns("pixel")
    numeric = set(pixels if header.has_pixels and len(pixels) > 1 else ())
    try:
        with file.open(encoding="utf-8-sig") as text:
            lines = islice(text, header.line_count, None)
            width = max([len(header.names), *(line.count(header.delimiter) + 1 for line in lines)])
            text.seek(0)
            for _ in range(header.line_count):
                text.readline()
            table = pd.read_csv(
                text,
                sep=header.delimiter,
                names=range(width),
                dtype={column: "float32" if column in numeric else str for column in range(width)},
                keep_default_na=False,  # a class may be called "NA" or "None"
                na_values={column: [""] for column in numeric},
                skipinitialspace=True,
                skip_blank_lines=False,
            )
    except UnicodeDecodeError:
        raise _make_encoding_error(file) from None
    except ValueError as error:
        raise InputError(f"{file} is not a valid CSV file: {error}") from None
    table.index += header.line_count + 1
    text_columns = [column for column in table if column not in numeric]
    table[text_columns] = table[text_columns].fillna("").map(str.strip)
    filled = table[text_columns] != ""
    column_count = max(i for i, name in enumerate(header.names) if name) + 1
    unnamed_columns = [column for column in text_columns if column >= column_count]
    long_rows = table[filled[unnamed_columns].any(axis=1)]
    if len(long_rows):
        raise InputError(
            f"{file}, line {long_rows.index[0]} has more cells than there are column names. "
            'Put several labels into one quoted cell, as in "cat;dog".'
        )
    table = table[filled.any(axis=1) | table[sorted(numeric)[:1]].notna().any(axis=1)]
    if table.empty:
        raise InputError(f"{file} lists no images.")
    return table


def _make_encoding_error(file: Path) -> InputError:
    return InputError(f"{file} is not UTF-8 text. Save it as “CSV UTF-8”.")
