"""Streams a CSV file's rows with their cells as typed, in constant memory."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from pipeline.data.tables.cells import TableHeader
from pipeline.errors import InputError

CHUNK_CELL_COUNT = 50_000


class RawRows:
    """An iterable of the non-empty rows, each with its line number.

    Attributes:
        names: The unique column names. A row has at least this many cells.
    """

    def __init__(self, header: TableHeader) -> None:
        self.header = header
        self._width = len(header.names)
        self._has_padded_quotes = False  # as in `a.png, "cat, dog"`
        padding = re.compile(f"{re.escape(header.delimiter)} +$")
        quote_count = 0
        first_line = ""
        try:
            with header.file.open(encoding="utf-8-sig") as text:
                has_header = bool("".join(islice(text, header.line_count)).strip())
                for line in text:
                    first_line = first_line or line
                    self._width = max(self._width, line.count(header.delimiter) + 1)
                    segments = line.split('"')[:-1]  # each ends before a quote
                    unquoted_segments = segments[quote_count % 2 :: 2]
                    self._has_padded_quotes |= any(map(padding.search, unquoted_segments))
                    quote_count += len(segments)
        except UnicodeDecodeError:
            raise InputError(f"{header.file} is not UTF-8 text. Save it as “CSV UTF-8”.") from None
        if not first_line:
            raise InputError(f"{header.file} lists no images.")
        column_count = max(index for index, name in enumerate(header.names) if name) + 1
        if not has_header:
            column_count = len(next(csv.reader([first_line], delimiter=header.delimiter)))
        self.names: list[str] = []
        for index in range(column_count):
            name = header.names[index] if index < len(header.names) else f"column_{index + 1}"
            unique_name, repeat_count = name, 0
            while unique_name in self.names or (repeat_count and unique_name in header.names):
                repeat_count += 1
                unique_name = f"{name}.{repeat_count}"
            self.names.append(unique_name)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        import pandas as pd

        header = self.header
        with header.file.open(encoding="utf-8-sig", newline="") as text:
            for _ in range(header.line_count):
                text.readline()
            try:
                chunks = pd.read_csv(
                    text,
                    sep=header.delimiter,
                    names=range(self._width),
                    dtype=object,
                    na_filter=False,
                    skipinitialspace=self._has_padded_quotes,
                    skip_blank_lines=False,
                    chunksize=max(CHUNK_CELL_COUNT // self._width, 1),
                )
                rows = (cells for chunk in chunks for cells in chunk.to_numpy().tolist())
                for line, cells in enumerate(rows, header.line_count + 1):
                    if any(map(str.strip, cells)):
                        yield line, cells
            except ValueError as error:
                raise InputError(f"{header.file} is not a valid CSV file: {error}") from None
