"""A Parquet file, a directory of them, or a Hugging Face dataset directory."""

import json
import re
import shlex
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.data.groups import normalize_column_name
from pipeline.data.image_files import compile_exclusions
from pipeline.data.records import InputRow, RawImage, Record, SourceIndex, Split
from pipeline.data.sources import register_source
from pipeline.data.sources.table import TableSource
from pipeline.data.tables.cells import ROLES
from pipeline.data.tables.paths import PathResolver
from pipeline.data.tables.shards import (
    Shard,
    check_shard_counts,
    find_shards,
    is_parquet_file,
    is_shard_directory,
)
from pipeline.data.tables.typed_cells import TypedHeader, find_image_column, format_cell
from pipeline.errors import InputError, format_items

if TYPE_CHECKING:
    import pandas as pd

INDEX_BATCH_SIZE = 4096
IMAGE_BATCH_SIZE = 32
UNLABELED = ("-1",)


@register_source
class ParquetSource(TableSource):
    """Converts all columns but the image bytes to text, and interprets them as a CSV file's.

    Rows are numbered from 0 across all shards.
    """

    @staticmethod
    def accepts(location: str) -> bool:
        path = Path(location)
        return path.is_absolute() and (is_parquet_file(path) or is_shard_directory(path))

    def list_files(self) -> list[Path]:
        files = [shard.path for shard in self._shards]
        if not self._header.has_pixels:
            return files + [Path(record.id) for record in self.read_index().records]
        # Finding the rows without bytes would read the bytes, so list each path that exists.
        rows = (
            row
            for shard in self._shards
            if self._image_column in shard.struct_columns
            for row in shard.iter_rows([self._image_column], INDEX_BATCH_SIZE)
        )
        names = filter(None, (row[self._image_column] for row in rows))
        return files + list(
            filter(None, map(PathResolver(self._image_directory).find_exact_file, names))
        )

    def read_index(self) -> SourceIndex:
        return self._selection[0]

    def iter_images(self) -> Iterator[RawImage]:
        index, keys = self._selection
        if not self._header.has_pixels:
            yield from (Path(record.id) for record in index.records)
            return
        selected_rows = set(keys)
        for row, (_, image, _) in enumerate(self._iter_rows([self._image_column])):
            if row in selected_rows:
                if isinstance(image, InputError) and self.strict:
                    raise image
                yield b"" if isinstance(image, InputError) else image

    def iter_inputs(self) -> Iterator[InputRow]:
        return self._iter_rows(self._column_names)

    @cached_property
    def _shards(self) -> list[Shard]:
        root = Path(self.location)
        if root.is_file():
            return [Shard(root, root.name)]
        is_excluded = compile_exclusions(self.data.exclude)
        all_shards = find_shards(root)
        shards = [shard for shard in all_shards if not is_excluded(shard.name)]
        if not shards:
            raise InputError(f"data.exclude leaves out every file of {root}.")
        config_names = sorted({shard.config_name for shard in shards})
        if len(config_names) > 1:
            example = shlex.quote(f"data.path={root / config_names[-1]}")
            raise InputError(
                f"{root} has several configurations: {format_items(config_names, 12)}. "
                f"Select one, as in {example}."
            )
        if self.strict:
            check_shard_counts([s for s in all_shards if s.config_name in config_names], root)
        return shards

    @cached_property
    def _column_names(self) -> list[str]:
        names = (n for shard in self._shards for n in (*shard.schema.names, *shard.partition_cells))
        return list(dict.fromkeys(names))

    @cached_property
    def _image_column(self) -> str:
        return find_image_column(self._shards, self.data.image_column, self.location)

    @cached_property
    def _image_directory(self) -> Path:
        return Path(self.data.image_folder or Path(self.location).parent)

    @cached_property
    def _header(self) -> TypedHeader:
        """The columns that can be an image's path, label, split or group."""
        import pyarrow as pa

        class_names: dict[str, list[str]] = {}
        for shard in reversed(self._shards):
            class_names |= shard.class_names
        requested = set(map(normalize_column_name, self.data.label_columns or ()))
        unused = {name for shard in self._shards for name in shard.byte_columns}
        for field in (field for shard in self._shards for field in shard.schema):
            key = normalize_column_name(field.name)
            is_label = (
                field.name in class_names or key in requested or ROLES["label"].fullmatch(key)
            )
            is_pandas_index = field.name.startswith("__index_level_")
            if is_pandas_index or (pa.types.is_nested(field.type) and not is_label):
                unused.add(field.name)
        image_column = self._image_column
        names = [name for name in self._column_names if name not in {*unused, image_column}]
        has_bytes = image_column in self._shards[0].byte_columns
        return TypedHeader(
            Path(self.location), 0, "", [image_column, *names], class_names, has_bytes
        )

    @cached_property
    def _shard_cells(self) -> list[list[list[str]]]:
        """For each row of each shard, the text in the columns of `_header`."""
        names = self._header.names
        shard_cells = []
        for shard in self._shards:
            binary_columns = set(shard.byte_columns) - set(shard.struct_columns)
            columns = [name for name in names if name not in binary_columns]
            rows = []
            for index, row in enumerate(shard.iter_rows(columns, INDEX_BATCH_SIZE)):
                try:
                    rows.append([format_cell(row.get(n), shard.class_names.get(n)) for n in names])
                except ValueError as error:
                    raise InputError(f"{shard.path}[{index}]: {error}.") from None
            shard_cells.append(rows)
        return shard_cells

    @cached_property
    def _shard_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self._shard_cells))]

    @cached_property
    def _selection(self) -> tuple[SourceIndex, Sequence[Path | int]]:
        """The index, and each record's row number or, in a table of paths, its file."""
        import pandas as pd

        table = pd.DataFrame([row for rows in self._shard_cells for row in rows], dtype=str)
        if table.empty:
            raise InputError(f"{self.location} has no rows.")
        if not self.strict:
            return self._index_without_labels(table)
        paths = table[0].str.replace("\\", "/").to_dict()
        if self._header.has_pixels:
            paths = {row: path or "the image" for row, path in paths.items()}
        index, keys = self._index_rows(table, [0], paths, self._read_file_splits())
        records = dict(zip(keys, index.records, strict=True))
        notes = list(index.notes)
        # Without metadata, -1 is a class if any training or validation row has it.
        unlabeled_keys = [key for key, record in records.items() if record.labels == UNLABELED]
        if unlabeled_keys and all(records[key].split == Split.TEST for key in unlabeled_keys):
            notes.append(f"{len(unlabeled_keys):,} test rows have the label -1 and are not used")
            for key in unlabeled_keys:
                del records[key]
        for key, record in records.items():
            if isinstance(key, int):
                records[key] = record._replace(id=self._describe_row(key))
        classes = self._order_classes({name for r in records.values() for name in r.labels})
        index = SourceIndex(list(records.values()), classes, index.group_origin, notes)
        return index, list(records)

    def _index_without_labels(self, table: "pd.DataFrame") -> tuple[SourceIndex, list[int]]:
        rows = list(range(len(table)))
        if self._header.has_pixels:
            return SourceIndex([Record(self._describe_row(row), ()) for row in rows]), rows
        images = (row.image for row in self._iter_rows([self._image_column]))
        return SourceIndex([Record(str(i), ()) for i in images if isinstance(i, Path)]), []

    def _describe_row(self, line: int) -> str:
        shard_index = bisect_right(self._shard_starts, line) - 1
        return f"{self._shards[shard_index].path}[{line - self._shard_starts[shard_index]}]"

    def _read_file_splits(self) -> dict[int, str]:
        """Return the split of each row in a validation or test file, if the files have several."""
        splits = [shard.split for shard in self._shards]
        if len(set(splits)) == 1:
            return {}
        if unknown := [shard.name for shard in self._shards if shard.split is None]:
            patterns = list(dict.fromkeys(re.sub(r"\d{5}.*(?=\.)", "*", n) for n in unknown))
            raise InputError(
                f"{self.location} has files that are not named train, validation or test: "
                f"{format_items(unknown, 3)}. Rename them, or leave them out with "
                f"{shlex.quote(f'data.exclude={json.dumps(patterns)}')}."
            )
        return {
            row: split.name
            for index, split in enumerate(splits)
            if split in (Split.VAL, Split.TEST)
            for row in range(*self._shard_starts[index : index + 2])
        }

    def _order_classes(self, used_names: set[str]) -> list[str]:
        """Return `used_names` in the metadata's order, or nothing if it does not declare them."""
        for column, names in self._header.class_names.items():
            if used_names <= set(names):
                counts = Counter(name for name in names if name in used_names)
                if repeated := [name for name, count in counts.items() if count > 1]:
                    raise InputError(
                        f"{self.location}: the metadata of the column {column} gives several "
                        f"classes the name {format_items(repeated)}. Give each its own name."
                    )
                return list(counts)
        return []

    def _iter_rows(self, columns: Sequence[str]) -> Iterator[InputRow]:
        """Yield each row's name, its image, and its values in `columns` without image bytes."""
        resolver = PathResolver(self._image_directory)
        column, has_bytes = self._image_column, self._header.has_pixels
        for shard in self._shards:
            is_struct = column in shard.struct_columns
            for index, row in enumerate(shard.iter_rows(columns, IMAGE_BATCH_SIZE, column)):
                row_name = f"{shard.path}[{index}]"
                cells = {name: row.get(name) for name in columns}
                if not has_bytes:
                    path = cells[column] or ""
                    image = _resolve_path(resolver, path, row_name)
                    yield InputRow(path or row_name, image, cells)
                    continue
                value = (cells[column] or {}) if is_struct else {"bytes": cells.pop(column)}
                if is_struct:
                    cells[column] = value.get("path")
                yield InputRow(row_name, self._get_image(resolver, value, row_name), cells)

    def _get_image(
        self, resolver: PathResolver, value: dict[str, Any], row_name: str
    ) -> RawImage | InputError:
        """Return the bytes of a struct<bytes, path> or, if it has none, the file."""
        if content := value.get("bytes"):
            return bytes(content)
        if not value.get("path"):
            return InputError(f"{row_name} has no image in the column {self._image_column}.")
        if path := resolver.find_exact_file(value["path"]):
            return path
        path = self._image_directory / value["path"]
        return InputError(
            f"{row_name} has no image bytes, and there is no file {path}. If the images are in "
            "another directory, set data.image_folder=DIR."
        )


def _resolve_path(resolver: PathResolver, path: str, row_name: str) -> Path | InputError:
    try:
        return resolver.resolve_cell(path.strip().replace("\\", "/"), row_name)
    except InputError as error:
        return error
