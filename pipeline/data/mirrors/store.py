"""The mirror directory in the cache. A copy's path encodes the name of its original.

    mirrors/s3/BUCKET/KEY              the object s3://BUCKET/KEY
    mirrors/zip/ARCHIVE_PATH/MEMBER    a member of the zip file /ARCHIVE_PATH
    mirrors/partial/                   copies in progress, and their locks

A copy is written in `partial/`, gets its original's version as its mtime, and is then renamed.
So an interrupted update leaves only complete copies, and needs no index.
"""

import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from filelock import FileLock
from rich.filesize import decimal

from pipeline.config.locations import S3_SCHEME
from pipeline.console import track_progress
from pipeline.data.cache import MIRRORS, compute_key, get_cache_directory
from pipeline.data.image_files import SYSTEM_NAMES
from pipeline.errors import InputError

USAGE_LOCK_NAME = f"{MIRRORS}.lock"
OWNER_ONLY_MODE = 0o700
BATCH_SIZE = 4096  # bounds the number of futures


class Original(NamedTuple):
    """The state of an object or a member."""

    size: int
    version: int  # below 2**31, so that any file system can store it as an mtime


def get_s3_root() -> Path:
    """Return the directory whose children mirror buckets."""
    return get_cache_directory(MIRRORS, "s3")


def get_zip_root() -> Path:
    """Return the directory below which each zip file is unpacked, at its own absolute path."""
    return get_cache_directory(MIRRORS, "zip")


def create_name_restorer() -> Callable[[str], str]:
    """Return a function that replaces each copy's path in a text by its original's name."""
    zip_prefix, s3_prefix = f"{get_zip_root()}/", f"{get_s3_root()}/"
    # Twice, since the replacements overlap for an archive inside another.
    return lambda text: (
        text.replace(zip_prefix, "/").replace(zip_prefix, "/").replace(s3_prefix, S3_SCHEME)
    )


def is_visible_name(name: str) -> bool:
    """Return whether a directory scan would list an entry called `name`."""
    return not name.startswith(".") and name.lower() not in SYSTEM_NAMES


def update_copies(
    name: str,
    originals: Mapping[Path, Original],
    write_copy: Callable[[Path, IO[bytes]], None],
    thread_count: int,
) -> None:
    """Write each copy that is missing or outdated.

    Args:
        name: The location, for messages. Updates with the same name run one at a time.
        originals: By the path of the copy.
        write_copy: Writes the original of the given path to the given file.
        thread_count: The number of concurrent calls of `write_copy`.
    """
    partial_directory = get_cache_directory(MIRRORS, "partial", compute_key(name))

    def update_copy(path: Path) -> None:
        partial_path = partial_directory / str(threading.get_ident())
        with partial_path.open("wb") as file:
            write_copy(path, file)
        version = originals[path].version
        os.utime(partial_path, (version, version))
        try:
            partial_path.replace(path)
        except IsADirectoryError:  # the original was a directory at the last update
            shutil.rmtree(path)
            partial_path.replace(path)

    with FileLock(partial_directory.with_suffix(".lock")):
        paths = [path for path, original in originals.items() if not _is_current(path, original)]
        if not paths:
            return
        shutil.rmtree(partial_directory, ignore_errors=True)  # left by a killed process
        partial_directory.mkdir()
        _check_disk_space(name, sum(originals[path].size for path in paths))
        for directory in {path.parent for path in paths}:
            if not originals.keys().isdisjoint(conflicts := [directory, *directory.parents]):
                conflict = next(path for path in conflicts if path in originals)
                raise InputError(f"{conflict} is both a file and a directory. Rename one of them.")
            create_directory(directory)
        results = _map_in_threads(update_copy, paths, thread_count)
        for _ in track_progress(results, f"Reading {name}", len(paths)):
            pass


def create_directory(directory: Path) -> None:
    """Create `directory` in the mirror, replacing any outdated file on its path."""
    if directory.is_dir():
        return
    create_directory(directory.parent)
    if directory.is_file():
        directory.unlink(missing_ok=True)
    directory.mkdir(exist_ok=True)


def delete_stale_copies(
    root: Path, files: Collection[Path], directories: Collection[Path] = ()
) -> None:
    """Delete everything in `root` except `files`, `directories` and their ancestors."""
    for path in list_unused_paths(root, files, directories):
        delete_path(path)


def list_unused_paths(
    root: Path, used_paths: Collection[Path], directories: Collection[Path] = ()
) -> list[Path]:
    """Return the outermost unused paths in `root`.

    Args:
        used_paths: Files, or directories with all their content.
        directories: Directories that are used even if they are empty.
    """
    parents = {path.parent for path in used_paths}.union(directories)
    ancestors = parents.union(*(parent.parents for parent in parents))

    def iter_unused(directory: Path) -> Iterator[Path]:
        with suppress(FileNotFoundError, NotADirectoryError):
            for path in directory.iterdir():
                if path not in used_paths:
                    yield from iter_unused(path) if path in ancestors else [path]

    return list(iter_unused(root))


def delete_path(path: Path) -> None:
    """Delete the file or directory `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def acquire_reader_lock() -> int:
    """Create the mirror directory, and return a descriptor that prevents pruning until closed."""
    # Unlike a snapshot, a copy has all of a file's metadata, such as a patient's name.
    get_cache_directory(MIRRORS).mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
    descriptor = os.open(get_cache_directory(USAGE_LOCK_NAME), os.O_RDWR | os.O_CREAT, 0o666)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@contextmanager
def try_excluding_readers() -> Iterator[bool]:
    """Yield whether no command reads the mirrors. If so, block readers meanwhile."""
    with ExitStack() as stack:
        is_exclusive = False
        with suppress(FileNotFoundError, BlockingIOError):
            file = stack.enter_context(get_cache_directory(USAGE_LOCK_NAME).open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_exclusive = True
        yield is_exclusive


def _is_current(path: Path, original: Original) -> bool:
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return (stat.st_size, stat.st_mtime) == original


def _check_disk_space(name: str, byte_count: int) -> None:
    directory = get_cache_directory()
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"A local copy of {name} needs {decimal(byte_count)}, but {directory} has "
            f"{decimal(free_bytes)} free. Set CAPSNET_HOME to a directory on a larger disk."
        )


def _map_in_threads(
    function: Callable[[Path], None], paths: list[Path], thread_count: int
) -> Iterator[None]:
    if thread_count == 1:
        yield from map(function, paths)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        for start in range(0, len(paths), BATCH_SIZE):
            yield from executor.map(function, paths[start : start + BATCH_SIZE])
