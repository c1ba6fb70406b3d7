"""A Parquet file that is built from parts, so that an interrupted job can resume.

Each batch is written atomically to `OUTPUT.partial/`, under a name with the job's key. `OUTPUT`
appears only when all parts are merged, and has the key in its metadata.
"""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from pipeline.errors import InputError
from pipeline.inference.inputs import resolve_location
from pipeline.training.storage import TrialFiles

METADATA_KEY = b"capsnet.job"
# Also matches the temporary file of an interrupted write.
PART_PATTERN = re.compile(
    r"capsnet-(?P<key>[0-9a-f]{16}-[0-9a-f]{16})-"
    r"(?:(?P<index>\d+)\.part|(?:\d+\.part|merged)\.[0-9a-f]{8}\.partial)"
)
ROW_GROUP_BYTES = 2**23


class JobKey(NamedTuple):
    """Hashes of all that determines the output, with 16 hexadecimal digits each."""

    model: str
    inputs: str

    def __str__(self) -> str:
        return f"{self.model}-{self.inputs}"


class ParquetOutput:
    """The output at `path`, a local file or an s3:// URI.

    Raises:
        InputError: `path` is invalid, or exists and was not written by this class.
    """

    def __init__(self, path: str | Path) -> None:
        self.location = resolve_location(path)
        self._parts = TrialFiles(f"{self.location}.partial", "")
        self._filesystem, self._path = fs.LocalFileSystem(), self.location
        if self._parts.is_remote:
            if not re.fullmatch(r"s3://[^/]+/[^?]*[^/?]", self.location):
                raise InputError(f"--output must be a file or s3://BUCKET/KEY, not {path}.")
            try:
                self._filesystem, self._path = fs.FileSystem.from_uri(self.location)
            except pa.ArrowInvalid as error:
                raise InputError(f"--output {path} is not a valid URI: {error}") from None
        if self._filesystem.get_file_info(self._parts.get_path()).is_file:
            raise InputError(f"{self._parts.root} is a file, but --output needs that directory.")
        self._read_key()

    def is_complete(self, key: JobKey) -> bool:
        """Return whether the file exists. Raise InputError if it is not the result of `key`."""
        if stored_key := self._read_key():
            _check_key(stored_key, key, self.location)
        return bool(stored_key)

    def list_parts(self, key: JobKey) -> set[int]:
        """Return the stored parts' indices. Raise InputError if one is not a result of `key`."""
        matches = self._match_parts()
        for match in matches:
            _check_key(match["key"], key, self._parts.root)
        return {int(match["index"]) for match in matches if match["index"]}

    def write_part(self, key: JobKey, index: int, table: pa.Table) -> None:
        """Store `table` as the part `index`."""
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer)
        self._parts.write(_format_part_name(key, index), memoryview(buffer.getvalue()))

    def merge_parts(self, key: JobKey, part_count: int, schema: pa.Schema) -> None:
        """Concatenate the parts in the order of their indices, and move the result into place."""
        merged_path = self._parts.get_path(f"capsnet-{key}-merged.{uuid.uuid4().hex[:8]}.partial")
        schema = schema.with_metadata({METADATA_KEY: str(key)})
        with (
            self._filesystem.open_output_stream(merged_path) as file,
            pq.ParquetWriter(file, schema) as writer,
        ):
            tables, byte_count = [], 0
            for index in range(part_count):
                content = self._parts.read(_format_part_name(key, index))
                tables.append(pq.ParquetFile(pa.BufferReader(content)).read().cast(schema))
                byte_count += tables[-1].nbytes
                if byte_count >= ROW_GROUP_BYTES or index == part_count - 1:
                    writer.write_table(pa.concat_tables(tables))
                    tables, byte_count = [], 0
        if not self._parts.is_remote:
            with Path(merged_path).open("rb") as merged_file:
                os.fsync(merged_file.fileno())
        if not self.is_complete(key):  # raises if another program has created the file meanwhile
            self._filesystem.move(merged_path, self._path)

    def delete_parts(self, key: JobKey) -> None:
        """Delete the parts of `key`, and their directory if it has no other entries."""
        for match in self._match_parts():
            if match["key"] == str(key):
                self._parts.delete(match.string)
        if not self._parts.list_names():
            self._parts.delete_all()

    def iter_errors(self) -> Iterator[str]:
        """Yield the messages in the complete file's `error` column."""
        with self._filesystem.open_input_file(self._path) as file:
            for batch in pq.ParquetFile(file).iter_batches(columns=["error"]):
                yield from batch["error"].drop_null().to_pylist()

    def _match_parts(self) -> list[re.Match[str]]:
        return list(filter(None, map(PART_PATTERN.fullmatch, self._parts.list_names())))

    def _read_key(self) -> str | None:
        """Return the key of the complete file, or None if there is no file."""
        info = self._filesystem.get_file_info(self._path)
        if info.type == fs.FileType.NotFound:
            return None
        if info.is_file:
            with suppress(pa.ArrowInvalid), self._filesystem.open_input_file(self._path) as file:
                if key := (pq.read_schema(file).metadata or {}).get(METADATA_KEY):
                    return str(key.decode())
        raise InputError(
            f"{self.location} exists, and is not an output of `capsnet predict`. "
            "Set --output to a new file."
        )


def _format_part_name(key: JobKey, index: int) -> str:
    return f"capsnet-{key}-{index:06d}.part"


def _check_key(stored_key: str, key: JobKey, location: str) -> None:
    if stored_key != str(key):
        has_same_model = stored_key.startswith(key.model)
        cause = "for other inputs" if has_same_model else "of another model or --capsules setting"
        raise InputError(f"{location} has predictions {cause}. Delete it, or set another --output.")
