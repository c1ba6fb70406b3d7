"""Downloads S3 objects into the mirror directory. Objects are named by their copies' paths."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from pipeline.config.locations import BUCKET_PATTERN, S3_SCHEME, is_normal_key
from pipeline.data.image_files import is_image_name
from pipeline.data.mirrors import store
from pipeline.data.mirrors.archives import is_zip_name
from pipeline.environment import redact_secrets
from pipeline.errors import InputError, PipelineError

THREAD_COUNT = 16
CHUNK_BYTES = 2**24  # of one ranged request
TIMESTAMP_RESOLUTION_SECONDS = 1

# The objects that tables have referred to since the last `download_requested_files`.
_requested_objects: dict[Path, store.Original] = {}


class S3Error(PipelineError):
    """A bucket cannot be read. Callers would treat an `InputError` as invalid or moved data."""

    exit_code = InputError.exit_code


def get_copy_path(uri: str) -> Path:
    """Return where the normalized `uri` is mirrored."""
    return store.get_s3_root() / uri.removeprefix(S3_SCHEME)


def download_location(uri: str) -> Path:
    """Update the copy of an object, a prefix, or the zip file that `uri` is in. Return its path.

    Raises:
        InputError: The bucket or the key does not exist.
        S3Error: A request failed.
    """
    from pyarrow.fs import FileType

    path = get_copy_path(uri)
    key = Path(uri.removeprefix(S3_SCHEME))
    bucket = key.parts[0]
    with _translate_errors(uri):
        filesystem = _open_filesystem(bucket)
        for candidate in key, *filter(is_zip_name, key.parents):
            info = filesystem.get_file_info(str(candidate))
            if info.type == FileType.File:
                copy = store.get_s3_root() / candidate
                _download_objects(uri, {copy: _describe_object(info)})
                return copy
        if objects := _list_objects(path, recursive=True):
            store.delete_stale_copies(path, objects)
            _download_objects(uri, objects)
            return path
        if filesystem.get_file_info(bucket).type == FileType.NotFound:
            raise InputError(f"Cannot read {uri}: the bucket {bucket!r} does not exist.")
    raise InputError(f"{uri} does not exist: no object has that key or that prefix.")


class RemoteDirectory:
    """The objects that a table can refer to. Only the requested ones are downloaded."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._root = store.get_s3_root()
        self._other_listings: dict[Path, dict[Path, store.Original]] = {}

    def list_images(self) -> list[Path]:
        """Return the copies' paths of the visible images at any depth."""
        depth = len(self.directory.parts)
        return [
            path
            for path in sorted(self._objects)
            if is_image_name(path.name) and all(map(store.is_visible_name, path.parts[depth:]))
        ]

    def request_file(self, name: str) -> Path | None:
        """Return the copy's path for a relative path or a URI, or None if there is no such object.

        The copy is current after the next `download_requested_files`.
        """
        is_uri = name.startswith(S3_SCHEME)
        parent = self._root if is_uri else self.directory
        path = Path(os.path.normpath(parent / name.removeprefix(S3_SCHEME)))
        original = self._objects.get(path)
        if not original and not path.is_relative_to(self.directory):
            original = self._list_other_directory(path.parent).get(path)
        if not original:
            return None
        _requested_objects[path] = original
        return path

    @cached_property
    def _objects(self) -> dict[Path, store.Original]:
        return _list_objects(self.directory, recursive=True)

    def _list_other_directory(self, directory: Path) -> dict[Path, store.Original]:
        if directory not in self._other_listings:
            is_in_bucket = self._root in directory.parents and BUCKET_PATTERN.fullmatch(
                directory.relative_to(self._root).parts[0]
            )
            self._other_listings[directory] = _list_objects(directory) if is_in_bucket else {}
        return self._other_listings[directory]


def open_remote_directory(directory: Path) -> RemoteDirectory | None:
    """Return the prefix that `directory` mirrors, or None if it is an ordinary directory."""
    return RemoteDirectory(directory) if store.get_s3_root() in directory.parents else None


def download_requested_files(name: str) -> None:
    """Update the copies that `RemoteDirectory.request_file` has returned for the table `name`."""
    objects = dict(_requested_objects)
    cancel_requests()
    if objects:
        with _translate_errors(name):
            _download_objects(name, objects)


def cancel_requests() -> None:
    """Discard the requests since the last `download_requested_files`."""
    _requested_objects.clear()


@contextmanager
def _translate_errors(uri: str) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (OSError, ArrowException) as error:
        message = f"Cannot read {uri}: {str(error).rstrip('. ')}."
        if getattr(error, "filename", None) is None:  # otherwise a local file has failed
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            message += (
                " Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                f"AWS_PROFILE) and the server (AWS_ENDPOINT_URL: {endpoint or 'unset'})."
            )
        raise S3Error(redact_secrets(message)) from None


def _open_filesystem(bucket: str) -> Any:
    from pyarrow import fs

    return fs.FileSystem.from_uri(S3_SCHEME + bucket)[0]  # without a key, which it would unquote


def _describe_object(info: Any) -> store.Original:
    return store.Original(info.size, info.mtime_ns // 10**9)


def _list_objects(directory: Path, recursive: bool = False) -> dict[Path, store.Original]:
    from pyarrow import fs

    root = store.get_s3_root()
    prefix = directory.relative_to(root)
    with _translate_errors(f"{S3_SCHEME}{prefix}"):
        selector = fs.FileSelector(str(prefix), allow_not_found=True, recursive=recursive)
        infos = _open_filesystem(prefix.parts[0]).get_file_info(selector)
    objects = {}
    for info in infos:
        if not info.is_file:
            continue
        if not is_normal_key(info.path):
            raise S3Error(
                f"The key of {S3_SCHEME}{info.path} has an empty, '.' or '..' component. Rename it."
            )
        objects[root / info.path] = _describe_object(info)
    return objects


def _download_objects(name: str, objects: Mapping[Path, store.Original]) -> None:
    depth = len(store.get_s3_root().parts)
    buckets = {path.parts[depth] for path in objects}
    filesystems = {bucket: _open_filesystem(bucket) for bucket in buckets}
    deadline = time.time() + TIMESTAMP_RESOLUTION_SECONDS

    def write_object(path: Path, output: IO[bytes]) -> None:
        # A new object can be replaced and keep its timestamp, so wait until that second has
        # passed. The factor 2 allows for an offset between the clocks.
        stable_time = min(objects[path].version + 2 * TIMESTAMP_RESOLUTION_SECONDS, deadline)
        if (delay := stable_time - time.time()) > 0:
            time.sleep(delay)
        parts = path.parts[depth:]
        with filesystems[parts[0]].open_input_file("/".join(parts)) as file:
            shutil.copyfileobj(file, output, min(file.size() + 1, CHUNK_BYTES))

    store.update_copies(name, objects, write_object, THREAD_COUNT)
