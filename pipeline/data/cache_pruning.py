"""The size of the cache, and the deletion of entries that no run needs."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.data.cache import (
    FEATURES,
    MIRRORS,
    READ_ERRORS,
    SNAPSHOTS,
    get_cache_directory,
    read_mirror_paths,
    read_snapshot,
)
from pipeline.data.mirrors import store


@dataclass(frozen=True)
class CacheUsage:
    """After pruning, `unused_bytes` is what was deleted, and the other sizes are what is left."""

    directory: str
    snapshot_bytes: int
    feature_bytes: int
    mirror_bytes: int  # of downloaded S3 objects and unpacked zip files
    unused_bytes: int  # of entries that no run needs, which includes those of older releases
    is_pruned: bool


def inspect_cache(used_keys: Collection[str], prune: bool) -> CacheUsage:
    """Measure the cache and, if `prune`, delete the entries that no run needs.

    Args:
        used_keys: The source keys and backbone keys of all runs. A used backbone keeps the
            features of the images in the used snapshots.
    """
    root = get_cache_directory()
    with store.try_excluding_readers() as is_exclusive:
        unused_paths = list(_iter_unused_paths(root, used_keys, includes_mirrors=is_exclusive))
        unused_bytes = sum(map(_measure_size, unused_paths))
        for path in unused_paths if prune else ():
            store.delete_path(path)
    snapshot_bytes, feature_bytes, mirror_bytes = (
        _measure_size(root / name) for name in (SNAPSHOTS, FEATURES, MIRRORS)
    )
    return CacheUsage(str(root), snapshot_bytes, feature_bytes, mirror_bytes, unused_bytes, prune)


def _iter_unused_paths(
    root: Path, used_keys: Collection[str], includes_mirrors: bool
) -> Iterator[Path]:
    known_names = SNAPSHOTS, FEATURES, MIRRORS, store.USAGE_LOCK_NAME
    yield from (path for path in root.glob("*") if path.name not in known_names)
    pixel_hashes: set[str] = set()
    mirror_paths: set[Path] = set()
    for path in root.glob(f"{SNAPSHOTS}/*-*"):
        is_used = path.name.partition("-")[0] in used_keys
        with suppress(*READ_ERRORS):
            if is_used and path.suffix == ".bin":
                pixel_hashes.update(row.tobytes().hex() for row in read_snapshot(path).pixel_hashes)
                continue
            if is_used and path.suffix == ".json":
                mirror_paths.update(read_mirror_paths(path))
                continue
        yield path
    if includes_mirrors:
        yield from store.list_unused_paths(root / MIRRORS, mirror_paths)
    for directory in root.glob(f"{FEATURES}/*"):
        if directory.name in used_keys:
            yield from (path for path in directory.glob("*/*") if path.name not in pixel_hashes)
        else:
            yield directory


def _measure_size(path: Path) -> int:
    files = [path] if not path.is_dir() else path.rglob("*")
    size = 0
    for file in files:
        with suppress(FileNotFoundError):
            size += 0 if file.is_dir() else os.lstat(file).st_size
    return size
