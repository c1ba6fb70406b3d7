"""A CSV file of labels, with the images' paths, their ids or their pixels."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.data import groups
from pipeline.data.axes import SIGNAL_HINT, has_bands_first
from pipeline.data.image_files import TABLE_EXTENSIONS, compile_exclusions, is_image_name
from pipeline.data.records import (
    SPLIT_NAMES,
    DataSource,
    InputRow,
    RawImage,
    Record,
    SourceIndex,
    Split,
)
from pipeline.data.sources import register_source
from pipeline.data.tables.cells import TableHeader, read_cells, read_header
from pipeline.data.tables.label_columns import FALSE_CELLS, TRUE_CELLS, read_labels
from pipeline.data.tables.paths import PathResolver
from pipeline.data.tables.raw_rows import RawRows
from pipeline.errors import InputError, format_items, format_suggestion

if TYPE_CHECKING:
    import pandas as pd

SPLIT_CELLS = SPLIT_NAMES | {"publictest": Split.VAL, "privatetest": Split.TEST}
VALIDATION_FLAGS = dict.fromkeys(TRUE_CELLS, "val") | dict.fromkeys(FALSE_CELLS, "train")
PIXEL_SEPARATORS = re.compile(r"[\[\],;]")
SAMPLE_ROW_COUNT = 1000  # of a streamed table, to find its image column


@register_source
class TableSource(DataSource):
    """An image gets several labels from several rows, several columns, or a list in one cell."""

    @staticmethod
    def accepts(location: str) -> bool:
        return location.lower().endswith(TABLE_EXTENSIONS) and Path(location).is_file()

    def list_files(self) -> list[Path]:
        records = () if self._header.has_pixels else self.read_index().records
        return [Path(self.location), *(Path(record.id) for record in records)]

    def read_index(self) -> SourceIndex:
        return self._content[0]

    def iter_images(self) -> Iterator[RawImage]:
        return iter(self._content[1])

    def iter_inputs(self) -> Iterator[InputRow]:
        rows, image_columns = self._raw_rows
        has_pixels = rows.header.has_pixels
        is_8_bit = has_pixels and self._has_8_bit_rows
        pixel_columns = set(image_columns if has_pixels else ())
        columns = {name: i for i, name in enumerate(rows.names) if i not in pixel_columns}
        directory = Path(self.data.image_folder or rows.header.file.parent)
        resolver = PathResolver(directory, "put the table in their directory")
        for index, (line, cells) in enumerate(rows):
            name = f"{self.location}[{index}]" if has_pixels else cells[image_columns[0]]
            context = self._describe_row(line)
            image: RawImage | InputError
            try:
                if any(map(str.strip, cells[len(rows.names) :])):
                    raise InputError(f"{context} has more cells than there are column names.")
                if has_pixels:
                    values = _parse_pixel_row([cells[i] for i in image_columns])
                    (image,) = self._reshape_pixels(values[None], is_8_bit)
                else:
                    image = resolver.resolve_cell(name.strip().replace("\\", "/"), context)
            except InputError as error:
                image = InputError(str(error))  # a traceback would keep its frames in memory
            except (OSError, ValueError) as error:
                image = InputError(f"{context}: {error}")
            yield InputRow(name, image, {name: cells[i] for name, i in columns.items()})

    @cached_property
    def _raw_rows(self) -> tuple[RawRows, list[int]]:
        """The rows of a table that need not have labels, and its image columns."""
        import pandas as pd

        header = read_header(Path(self.location), requires_labels=False)
        rows = RawRows(header)
        sample_rows = islice(rows, 1 if header.has_pixels else SAMPLE_ROW_COUNT)
        sample = [list(map(str.strip, cells)) for _, cells in sample_rows]
        if not sample:
            raise InputError(f"{self.location} lists no images.")
        return rows, _find_image_columns(header, pd.DataFrame(sample))

    @cached_property
    def _has_8_bit_rows(self) -> bool:
        """`_is_8_bit` for all valid rows together, since a dark row alone would pass for 0..1."""
        rows, pixel_columns = self._raw_rows
        extremes = np.zeros(3, np.float32)  # the minimum, the maximum and the largest fraction
        for _, cells in rows:
            with suppress(ValueError):
                values = _parse_pixel_row([cells[i] for i in pixel_columns])
                low, high, fraction = extremes
                extremes[:] = (
                    values.min(initial=low),
                    values.max(initial=high),
                    (values % 1).max(initial=fraction),
                )
        return _is_8_bit(extremes)

    @cached_property
    def _header(self) -> TableHeader:
        return read_header(Path(self.location))

    @cached_property
    def _content(self) -> tuple[SourceIndex, Sequence[RawImage] | np.ndarray]:
        header = self._header
        table = read_cells(header)
        image_columns = _find_image_columns(header, table)
        paths = {line: f"line {line}" for line in table.index}
        if not header.has_pixels:
            paths = table[image_columns[0]].str.replace("\\", "/").to_dict()
        index, keys = self._index_rows(table, image_columns, paths, {})
        if header.has_pixels:
            return index, self._read_pixels(table.loc[keys, image_columns])
        return index, [Path(record.id) for record in index.records]

    def _index_rows(
        self,
        table: "pd.DataFrame",
        image_columns: list[int],
        paths: dict[int, str],
        file_splits: dict[int, str],
    ) -> tuple[SourceIndex, list[Path | int]]:
        """Return the index, and each record's file or line. `file_splits` override a column's."""
        header = self._header
        notes = []
        if self.data.exclude:
            is_excluded = compile_exclusions(self.data.exclude)
            table = table[[not is_excluded(path) for path in paths.values()]]
            notes.append(
                f"data.exclude leaves out {len(paths) - len(table):,} rows of {self.location}"
            )
        split_columns = _find_split_columns(header, table)
        split_cells = table[split_columns[0]].to_dict() if split_columns else {}
        if split_columns and _is_validation_flag(header.names[split_columns[0]]):
            split_cells = {n: VALIDATION_FLAGS.get(c.lower(), c) for n, c in split_cells.items()}
        split_cells |= file_splits
        group_column = self._find_group_column()
        used_columns = {*image_columns, *split_columns}
        used_columns |= {*header.find_columns("id"), *header.find_columns("path")}
        for column, name in enumerate(header.names):
            if name == group_column or groups.is_group_column(name):
                used_columns.add(column)
        labels, label_notes = read_labels(header, table, used_columns, self.data)
        group_names, group_origin = self._read_groups(table, group_column)

        rows = {
            line: (paths[line], names, split_cells.get(line, "train"), group_names.get(line, ""))
            for line, names in labels.items()
        }
        records, row_notes = self._merge_rows(rows)
        if dropped_count := len(table) - len(labels):
            notes.append(f"data.label_map drops {dropped_count:,} rows")
        notes += label_notes + row_notes
        return SourceIndex(list(records.values()), (), group_origin, notes), list(records)

    def _describe_row(self, line: int) -> str:
        return f"{self.location}, line {line}"

    def _merge_rows(
        self, rows: dict[int, tuple[str, set[str] | None, str, str]]
    ) -> tuple[dict[Path | int, Record], list[str]]:
        """Return one record per file, or per line for a table of pixels, and notes."""
        resolver = PathResolver(Path(self.data.image_folder or Path(self.location).parent))
        records: dict[Path | int, Record] = {}
        unlabeled_count = 0
        repeated_paths = []
        for line, (path, labels, split_cell, group) in rows.items():
            context = self._describe_row(line)
            try:
                if (split := SPLIT_CELLS.get(split_cell.lower())) is None:
                    hint = format_suggestion(split_cell, SPLIT_NAMES)
                    raise InputError(f"{context}: the split cannot be {split_cell!r}. {hint}")
                if labels is None and split == Split.TEST:
                    unlabeled_count += 1
                    continue
                key = line if self._header.has_pixels else resolver.resolve_cell(path, context)
                if labels is None:
                    raise InputError(
                        f"{context}: {path} has no label. In data.label_map, add '\"\": null' "
                        "to drop such rows, or '\"\": 0' if blank cells mean 0."
                    )
                record_id = (
                    str(key) if isinstance(key, Path) else f"{self.location}[{len(records)}]"
                )
                if key in records:
                    repeated_paths.append(path)
                record = records.get(key) or Record(record_id, (), split, group, path)
                if (record.split, record.group) != (split, group):
                    conflict = "groups" if record.split == split else "splits"
                    raise InputError(f"{context}: {path} is in two {conflict}.")
                records[key] = record._replace(labels=tuple(sorted({*record.labels, *labels})))
            except InputError:
                if self.strict:
                    raise
        if not records:
            raise InputError(f"{self.location} lists no images with labels.")
        notes = {
            "test rows have no label and are not used": unlabeled_count,
            "row(s) repeat an image, which gets the labels of all its rows and so may have "
            f"several: {format_items(repeated_paths, 3)}": len(repeated_paths),
        }
        return records, [f"{count:,} {text}" for text, count in notes.items() if count]

    def _find_group_column(self) -> str | None:
        setting, names = self.data.group, self._header.names
        if groups.is_regex(setting) and setting not in names:
            return None
        candidates = [
            name for name in names if name and name not in (self.data.label_columns or ())
        ]
        return groups.find_group_column(candidates, setting, self.location)

    def _read_groups(self, table: "pd.DataFrame", column: str | None) -> tuple[dict[int, str], str]:
        """Return the group by line number, and a description of the columns that were used."""
        if column is None:
            return {}, ""
        names = self._header.names
        origin = f"the column {column}"
        values = groups.unify_spellings(table[names.index(column)])
        other_names = [name for name in names if name != column]
        fallback = groups.find_group_column(other_names, "auto", self.location)
        if self.data.group == "auto" and fallback:
            subgroups = groups.unify_spellings(table[names.index(fallback)])
            if (filled := groups.fill_missing_groups(values, subgroups)) != values:
                values, origin = filled, f"{origin} or else {fallback}"
        return dict(zip(table.index, values, strict=True)), origin

    def _read_pixels(self, cells: "pd.DataFrame") -> np.ndarray:
        """Read one column per pixel, or one cell with all pixels of an image."""
        file = self.location
        try:
            if cells.shape[1] == 1:
                rows = cells.iloc[:, 0].str.replace(PIXEL_SEPARATORS, " ", regex=True)
                values = np.stack([np.array(row.split(), np.float32) for row in rows])
            else:
                values = cells.to_numpy(np.float32)
        except ValueError as error:
            message = f"{file} needs the same number of numeric pixel values in each row: {error}"
            raise InputError(message) from None
        if (is_incomplete := np.isnan(values).any(1)).any():
            raise InputError(f"{file}, line {cells.index[is_incomplete][0]} has empty pixel cells.")
        return self._reshape_pixels(values, _is_8_bit(values))

    def _reshape_pixels(self, values: np.ndarray, is_8_bit: bool) -> np.ndarray:
        """Return the rows `values` as images [N, H, W] or [N, H, W, C]."""
        file = self.location
        pixel_count = values.shape[1]
        shape = self.data.table_shape or (math.isqrt(pixel_count),) * 2
        if math.prod(shape) != pixel_count:
            raise InputError(
                f"{file} has {pixel_count:,} pixels in a row. Set data.table_shape=[H,W], "
                f"[H,W,C] for interleaved colours, or [C,H,W]. The network is 2-D. {SIGNAL_HINT}."
            )
        if is_8_bit:
            values = values.astype(np.uint8)
        images = values.reshape(-1, *shape)
        return np.moveaxis(images, 1, 3) if has_bands_first(shape, self.data.axes, file) else images


def _is_8_bit(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and 1 < values.max() <= 255 and not (values % 1).any())


def _parse_pixel_row(cells: list[str]) -> np.ndarray:
    """Parse one cell per pixel, or one cell with all pixels. Raise ValueError if one is invalid."""
    numbers = PIXEL_SEPARATORS.sub(" ", cells[0]).split() if len(cells) == 1 else cells
    if not numbers or not all(map(str.strip, numbers)):
        raise ValueError("the row has empty pixel cells.")
    values = np.array(numbers, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("the row has pixels that are NaN or infinite.")
    return values


def _find_image_columns(header: TableHeader, table: "pd.DataFrame") -> list[int]:
    if header.has_pixels:
        return header.find_columns("pixel")
    columns = header.find_columns("path") or header.find_columns("id")
    if len(columns) > 1:  # such as a name beside a path
        columns = [column for column in columns if table[column].map(is_image_name).any()]
    if len(columns) != 1:
        raise InputError(
            f"{header.file} has several columns that could name the images. Name one of them "
            "`path`, and rename the others."
        )
    return columns


def _is_validation_flag(column_name: str) -> bool:
    return groups.normalize_column_name(column_name) in ("isval", "isvalid", "isvalidation")


def _find_split_columns(header: TableHeader, table: "pd.DataFrame") -> list[int]:
    """Find them by name, or else by cells that name two or more splits and nothing else."""
    if columns := header.find_columns("split"):
        return columns
    if columns := [i for i, name in enumerate(header.names) if _is_validation_flag(name)]:
        return columns
    other_roles = {*header.find_columns("pixel"), *header.find_columns("label")}
    for column in set(range(len(header.names))) - other_roles:
        splits = {SPLIT_CELLS.get(cell.lower()) for cell in table[column].unique()}
        if None not in splits and len(splits) > 1:
            columns.append(column)
    return columns
