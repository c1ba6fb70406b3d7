"""Data on S3 or in a zip file: another source reads a local copy, under the original names."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path

from pipeline.config.locations import S3_SCHEME
from pipeline.config.schema import LOCATION_FIELDS, Data
from pipeline.data.cache import MIRRORS, get_cache_directory
from pipeline.data.mirrors import archives, s3, store
from pipeline.data.records import DataSource, InputRow, RawImage, Record, SourceIndex
from pipeline.data.sources import find_source_class, open_local_source
from pipeline.errors import InputError

PREFETCH_COUNT = 256  # the rows of a table whose images are downloaded together


class MirroredSource(DataSource):
    """`open_source` tries this before the registered sources, to which it delegates."""

    def __init__(self, location: str, data: Data, strict: bool, key: str) -> None:
        super().__init__(location, data, strict)
        self._key = key
        self._restore_names = store.create_name_restorer()
        self._copies: list[Path] = []

    @staticmethod
    def accepts(location: str) -> bool:
        return location.startswith(S3_SCHEME) or bool(archives.find_archive(Path(location)))

    def list_files(self) -> list[Path]:
        return self._files

    def read_index(self) -> SourceIndex:
        with self._call_delegate():
            index = self._delegate.read_index()
        return index._replace(
            records=[
                record._replace(id=self._restore_names(record.id)) for record in index.records
            ],
            notes=list(map(self._restore_names, index.notes)),
        )

    def iter_images(self) -> Iterator[RawImage]:
        self.list_files()  # downloads the files that a table lists
        with self._call_delegate():
            yield from self._delegate.iter_images()

    def iter_inputs(self) -> Iterator[InputRow]:
        with self._call_delegate():
            rows = self._delegate.iter_inputs()
            while batch := list(islice(rows, PREFETCH_COUNT)):
                s3.download_requested_files(self.location)
                for row in batch:
                    if isinstance(row.image, InputError):
                        row = row._replace(image=InputError(self._restore_names(str(row.image))))
                    yield row._replace(name=self._restore_names(row.name))

    def list_copies(self) -> list[Path]:
        """Return the files and directories in the cache that this source reads."""
        prefix = f"{get_cache_directory(MIRRORS)}/"
        files = [file for file in self.list_files() if str(file).startswith(prefix)]
        return self._copies + files

    @contextmanager
    def _call_delegate(self) -> Iterator[None]:
        """Download the files that the block requests, and restore the names in its errors."""
        try:
            yield
            s3.download_requested_files(self.location)
        except InputError as error:
            s3.cancel_requests()
            raise InputError(self._restore_names(str(error))) from None

    @cached_property
    def _files(self) -> list[Path]:
        with self._call_delegate():
            return list(self._delegate.list_files())

    @cached_property
    def _delegate(self) -> DataSource:
        weakref.finalize(self, os.close, store.acquire_reader_lock())
        path = self._update_copy(self.location)
        paths = self.data.model_dump(include=set(LOCATION_FIELDS), exclude_none=True)
        paths = {name: _get_local_path(location) for name, location in paths.items()}
        # A table requests its images from an S3 prefix, but an archive is needed whole.
        if ".zip/" in f"{self.data.image_folder}/".lower():
            paths["image_folder"] = str(self._update_copy(str(self.data.image_folder)))
        data = self.data.model_copy(update=paths)
        if not self.strict and path.is_file() and not find_source_class(str(path)):
            return _ImageFileSource(str(path), data, self.strict)
        return open_local_source(self._key, str(path), data, self.strict)

    def _update_copy(self, location: str) -> Path:
        """Download and unpack `location` as needed, and return its local path."""
        path = Path(location)
        if location.startswith(S3_SCHEME):
            self._copies.append(s3.download_location(location))
            path = s3.get_copy_path(location)
        while archive := archives.find_archive(path):
            self._copies.append(directory := archives.unpack_archive(archive))
            if path == archive:
                return archives.skip_wrapper_directories(directory)
            path = archives.get_unpacked_path(path)
        return path


class _ImageFileSource(DataSource):
    """One object or member without a label."""

    @staticmethod
    def accepts(location: str) -> bool:
        return Path(location).is_file()

    def list_files(self) -> list[Path]:
        return [Path(self.location)]

    def read_index(self) -> SourceIndex:
        return SourceIndex([Record(self.location, ())])

    def iter_images(self) -> Iterator[Path]:
        return iter(self.list_files())


def list_mirror_paths(sources: Iterable[DataSource]) -> list[Path]:
    """Return the copies in the cache that `sources` read."""
    mirrored = (source for source in sources if isinstance(source, MirroredSource))
    return [path for source in mirrored for path in source.list_copies()]


def _get_local_path(location: str) -> str:
    """Return the path of the copy of `location`, without updating it."""
    path = s3.get_copy_path(location) if location.startswith(S3_SCHEME) else Path(location)
    return str(archives.get_unpacked_path(path) if archives.find_archive(path) else path)
