"""Finds the Parquet or Arrow files of a table, and reads them in batches."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from pipeline.data.image_files import scan_directory
from pipeline.data.labels import normalize_class_name
from pipeline.data.records import SPLIT_NAMES, Split
from pipeline.errors import InputError, format_items

if TYPE_CHECKING:
    import pyarrow as pa

# The second form is that of `datasets.Dataset.save_to_disk`, which also leaves cache-*.arrow files.
SHARD_NAME = re.compile(r"(?i)[^._].*\.(parquet|pq)|data-\d+-of-\d+\.arrow")
SHARD_NUMBER = re.compile(r"(?P<prefix>.*)-\d{5}-of-(?P<count>\d{5})")
METADATA_NAME = re.compile(r"(?i)_.*|license|.*\.(md|json|txt|csv|ya?ml|py|arrow)")
FILE_SPLIT_NAMES = SPLIT_NAMES | {"dev": Split.VAL}
MAX_SHARD_DEPTH = 3
READ_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class Shard:
    """One file of a table. `name` is its path relative to the table's directory."""

    path: Path
    name: str

    @property
    def split(self) -> Split | None:
        """The split that a word of the file's name, or else a directory's name, denotes."""
        *directories, file_name = self.name.lower().split("/")
        for words in re.findall("[a-z]+", file_name), directories:
            splits = {FILE_SPLIT_NAMES[word] for word in words if word in FILE_SPLIT_NAMES}
            if len(splits) == 1:
                return splits.pop()
        return None

    @property
    def config_name(self) -> str:
        """The directory of the file, without split and partition directories."""
        names = self.name.split("/")[:-1]
        return "/".join(n for n in names if "=" not in n and n.lower() not in FILE_SPLIT_NAMES)

    @property
    def partition_cells(self) -> dict[str, str]:
        """The columns that a partitioned table stores as `COLUMN=VALUE` directories."""
        pairs = (name.split("=", 1) for name in self.name.split("/")[:-1] if "=" in name)
        return {
            column: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for column, value in pairs
        }

    @cached_property
    def schema(self) -> "pa.Schema":
        with self._open_reader() as reader:
            return reader.schema if self._is_arrow else reader.schema_arrow

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        """The names for each column that Hugging Face's metadata declares as class indices."""
        metadata = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        class_names = {}
        for column, feature in metadata.get("info", {}).get("features", {}).items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel":
                class_names[column] = [normalize_class_name(name) for name in item["names"]]
        return class_names

    @cached_property
    def byte_columns(self) -> list[str]:
        """The columns that can hold image files: binary, or struct<bytes, path>."""
        import pyarrow as pa

        binary_types = pa.binary(), pa.large_binary(), pa.binary_view()
        return [
            field.name
            for field in self.schema
            if field.type in binary_types or field.name in self.struct_columns
        ]

    @cached_property
    def struct_columns(self) -> list[str]:
        """The columns of type struct<bytes, path>."""
        import pyarrow as pa

        return [
            field.name
            for field in self.schema
            if pa.types.is_struct(field.type) and sorted(field.type.names) == ["bytes", "path"]
        ]

    def iter_rows(
        self, columns: Sequence[str], batch_size: int, image_column: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the values of those `columns` that the file has, reading `batch_size` rows at once.

        Of a struct<bytes, path> other than `image_column`, only the path is read and returned.
        """
        stored = [name for name in self.schema.names if name in columns]
        path_only = set(self.struct_columns) - {image_column}
        partition_cells = self.partition_cells
        with self._open_reader() as reader:
            batches = reader
            if not self._is_arrow:
                fields = [f"{name}.path" if name in path_only else name for name in stored]
                batches = reader.iter_batches(batch_size, columns=fields, use_threads=False)
            for batch in batches:
                for start in range(0, batch.num_rows, batch_size):
                    rows = batch.slice(start, batch_size)
                    values = {
                        name: (rows[name].field("path") if name in path_only else rows[name])
                        for name in stored
                    }
                    lists = {name: array.to_pylist() for name, array in values.items()}
                    for index in range(rows.num_rows):
                        yield {name: lists[name][index] for name in stored} | partition_cells

    @property
    def _is_arrow(self) -> bool:
        return self.path.suffix == ".arrow"

    @contextmanager
    def _open_reader(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            if self._is_arrow:
                with pa.memory_map(str(self.path)) as file:
                    yield pa.ipc.open_stream(file)
            else:
                options = {"buffer_size": READ_BUFFER_BYTES, "pre_buffer": False}
                with pq.ParquetFile(self.path, **options) as reader:
                    yield reader
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"Cannot read {self.path}: {str(error).strip().rstrip('.')}. If it is an "
                "incomplete download or a Git LFS pointer, download it again."
            ) from None


def is_parquet_file(path: Path) -> bool:
    """Return whether `path` is a shard. The Hugging Face cache stores files without extensions."""
    if not path.is_file():
        return False
    if path.suffix:
        return path.suffix.lower() in (".parquet", ".pq") or bool(SHARD_NAME.fullmatch(path.name))
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def is_shard_directory(directory: Path) -> bool:
    """Return whether `directory` is a table, as opposed to image files with a table beside them."""
    shards = find_shards(directory)
    if not shards:
        return False
    tree = scan_directory(directory)
    has_images = bool(tree.list_images())
    names = [file.name for subtree in tree.iter_directories() for file in subtree.other_files]
    if not has_images and all(SHARD_NAME.fullmatch(n) or METADATA_NAME.fullmatch(n) for n in names):
        return True
    # A dataset card may have illustrations.
    has_readme = (directory / "README.md").is_file()
    is_hub_layout = has_readme and all(SHARD_NUMBER.match(shard.name) for shard in shards)
    with suppress(InputError):
        return (is_hub_layout or not has_images) and bool(shards[0].byte_columns)
    return False


def find_shards(directory: Path) -> list[Shard]:
    """Return the shards at most MAX_SHARD_DEPTH directories below `directory`, sorted by name."""
    shards = []
    for parent, children, file_names in os.walk(directory, followlinks=True):
        relative_parent = Path(parent).relative_to(directory)
        is_deepest = len(relative_parent.parts) == MAX_SHARD_DEPTH
        children[:] = [] if is_deepest else [n for n in children if not n.startswith((".", "_"))]
        for name in filter(SHARD_NAME.fullmatch, file_names):
            shards.append(Shard(Path(parent, name), (relative_parent / name).as_posix()))
    return sorted(shards, key=lambda shard: shard.name)


def check_shard_counts(shards: Sequence[Shard], directory: Path) -> None:
    """Raise InputError if files named `PREFIX-00000-of-COUNT` are not exactly COUNT."""
    declared_counts = defaultdict(list)
    for shard in shards:
        if match := SHARD_NUMBER.match(shard.name):
            declared_counts[match["prefix"]].append(int(match["count"]))
    for prefix, counts in declared_counts.items():
        if set(counts) != {len(counts)}:
            raise InputError(
                f"{directory} has {len(counts)} file(s) named {prefix}-*, but their names declare "
                f"{format_items(sorted(set(counts)))}. Download the missing files or delete "
                "outdated ones. To use one file alone, set data.path to it."
            )
