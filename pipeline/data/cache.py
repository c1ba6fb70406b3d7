"""The cache in CAPSNET_HOME, of snapshots, a backbone's features, and S3 and zip data.

    snapshots/SOURCE-STATE-PREPROCESSING.bin    pixels, then metadata; written once, then renamed
    snapshots/SOURCE-STATE.json                 the paths in mirrors/ that the source reads
    features/BACKBONE/VIEW/PIXEL_HASH           one image's features, with a checksum
    mirrors/                                    see `mirrors/store.py`

SOURCE hashes the settings that select the data, and STATE the names, sizes and times of its files.
Readers keep their files open, so a snapshot or a feature may be deleted at any time.
"""

import hashlib
import json
import os
import struct
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from pipeline.data.mapped_arrays import map_array
from pipeline.data.serialization import deserialize_fields, serialize_fields
from pipeline.data.snapshot import Snapshot
from pipeline.environment import get_home_directory
from pipeline.errors import InputError
from pipeline.files import write_file_atomically

CACHE_FORMAT = 3
SNAPSHOTS, FEATURES, MIRRORS = "snapshots", "features", "mirrors"
SEALED_MTIME = 1_000_000_000  # of a complete snapshot; any later write changes it
READ_ERRORS = (OSError, ValueError, KeyError, EOFError, struct.error, zipfile.BadZipFile)
_METADATA_SIZE = struct.Struct("<Q")
_FEATURE_SHAPE = struct.Struct("<3I")


def get_cache_directory(*names: str) -> Path:
    """Return the cache's root, or the subdirectory with the path components `names`."""
    return get_home_directory().joinpath("cache", *names)


def compute_key(*values: object) -> str:
    """Hash JSON values and dataclasses."""
    text = json.dumps([CACHE_FORMAT, *values], sort_keys=True, default=asdict)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def compute_state_key(files: Iterable[Path]) -> str:
    """Hash the paths, sizes and timestamps of `files`. Raise `InputError` if one is missing."""
    states = []
    for file in files:
        try:
            stat = file.stat()
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from None
        states.append((str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return compute_key(states)


def get_or_create_snapshot(
    source_key: str, state_key: str, request_key: str, create: Callable[[IO[bytes]], Snapshot]
) -> Snapshot:
    """Return the cached snapshot, or the one whose pixels `create` writes to the given file.

    `request_key` is the key of a `Preprocessing`, or of the settings from which one is learned.
    A new snapshot replaces those of the same source in an earlier state.
    """
    directory, prefix = get_cache_directory(SNAPSHOTS), f"{source_key}-{state_key}"
    requested_path = directory / f"{prefix}-{request_key}.bin"
    with suppress(*READ_ERRORS):
        return read_snapshot(requested_path)
    with FileLock(directory / f"{source_key}.lock"):
        with suppress(*READ_ERRORS):  # another process may have created it meanwhile
            return read_snapshot(requested_path)
        for path in directory.glob(f"{source_key}-*"):
            if not path.name.startswith(prefix) or path == requested_path:
                path.unlink(missing_ok=True)
        partial_path = directory / f"{source_key}-{uuid.uuid4().hex}.partial"
        file = partial_path.open("w+b")
        try:
            snapshot = create(file)
            _append_metadata(file, snapshot)
            path = directory / f"{prefix}-{compute_key(snapshot.preprocessing)}.bin"
            with suppress(FileNotFoundError, FileExistsError):  # the cache was deleted meanwhile
                partial_path.replace(path)
                if path != requested_path:
                    requested_path.symlink_to(path.name)
            return snapshot
        finally:
            partial_path.unlink(missing_ok=True)


def record_mirror_paths(source_key: str, state_key: str, paths: Iterable[Path]) -> None:
    """Store `paths`, which pruning then keeps as long as a run uses `source_key`."""
    prefix = f"{get_cache_directory()}/"
    if names := [str(path).removeprefix(prefix) for path in paths]:
        file = get_cache_directory(SNAPSHOTS, f"{source_key}-{state_key}.json")
        write_file_atomically(file, json.dumps(names).encode())


def read_mirror_paths(file: Path) -> list[Path]:
    """Return the paths that `record_mirror_paths` wrote to `file`, or raise one of READ_ERRORS."""
    return list(map(get_cache_directory().joinpath, json.loads(file.read_bytes())))


def _append_metadata(file: IO[bytes], snapshot: Snapshot) -> None:
    metadata = serialize_fields({k: v for k, v in vars(snapshot).items() if k != "images"})
    file.seek(0, os.SEEK_END)
    file.write(metadata + _METADATA_SIZE.pack(len(metadata)))
    file.flush()
    os.fsync(file.fileno())
    os.utime(file.fileno(), (SEALED_MTIME, SEALED_MTIME))


def read_snapshot(path: Path) -> Snapshot:
    """Map the snapshot at `path`. Raise one of READ_ERRORS if it is missing or corrupt."""
    file = path.open("rb")
    if os.fstat(file.fileno()).st_mtime != SEALED_MTIME:
        raise ValueError(f"{path} was modified")
    end = file.seek(-_METADATA_SIZE.size, os.SEEK_END)
    (size,) = _METADATA_SIZE.unpack(file.read())
    file.seek(end - size)
    fields = deserialize_fields(file.read(size))
    images = map_array(file, (len(fields["ids"]), *fields["preprocessing"].shape), np.uint8)
    return Snapshot(images, **fields)


def read_features(path: Path) -> np.ndarray | None:
    """Return float32 [C, H, W], or None if the file is missing, incomplete or corrupt."""
    with suppress(*READ_ERRORS):
        content = memoryview(path.read_bytes())
        if zlib.crc32(content[4:]).to_bytes(4) == content[:4]:
            shape = _FEATURE_SHAPE.unpack_from(content, 4)
            return np.frombuffer(content[4 + _FEATURE_SHAPE.size :], np.float32).reshape(shape)
    return None


def write_features(path: Path, features: np.ndarray) -> None:
    """Write one image's float32 `features` [C, H, W] to `path`, with a checksum."""
    content = _FEATURE_SHAPE.pack(*features.shape) + features.tobytes()
    with suppress(FileNotFoundError):  # the cache was deleted meanwhile
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.crc32(content).to_bytes(4) + content)
