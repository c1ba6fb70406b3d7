"""Resolving a table's cell to an image file."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from pipeline.data.image_files import scan_directory
from pipeline.data.mirrors.s3 import open_remote_directory
from pipeline.errors import InputError, format_items

ABSOLUTE_PATH = re.compile(r"/|\w+:/")  # also a drive letter or a URL


class PathResolver:
    """Resolves paths relative to `directory`. Error messages end in `remedy`.

    A relative path may omit leading directories and the extension. An absolute path that does
    not exist, since it is from another machine, resolves by its longest unique suffix.

    If `directory` mirrors an S3 prefix, cells resolve among its objects, and each result is
    requested for download; see `RemoteDirectory`.
    """

    def __init__(self, directory: Path, remedy: str = "set data.image_folder=DIR") -> None:
        self.directory, self.remedy = directory, remedy
        self._foreign_paths: dict[Path, str] = {}
        self._remote = open_remote_directory(directory)

    def find_exact_file(self, cell: str) -> Path | None:
        """Return the file whose relative or absolute path is exactly `cell`, if it exists."""
        if self._remote:
            return self._remote.request_file(cell)
        path = self.directory / cell
        return path if path.is_file() else None

    def resolve_cell(self, cell: str, context: str) -> Path:
        """Return the file for `cell`. `context` names the table and line in an `InputError`."""
        if not cell:
            raise InputError(f"{context}: the path cell is empty.")
        if path := self.find_exact_file(cell):
            return path
        parts = _split_path(cell)
        is_foreign = bool(ABSOLUTE_PATH.match(cell))
        matches = self._files_by_suffix.get(parts, [])
        if is_foreign:
            matches = self._match_longest_suffix(parts)
        if len(matches) > 1:
            names = format_items(file.relative_to(self.directory) for file in matches)
            raise InputError(
                f"{context}: {cell} could be {names}. Write full paths, or {self.remedy}."
            )
        if not matches:
            raise InputError(
                f"{context}: there is no file {self.directory / cell}. "
                f"If the images are in another directory, {self.remedy}."
            )
        if is_foreign and (other := self._foreign_paths.setdefault(matches[0], cell)) != cell:
            raise InputError(
                f"{context}: both {cell} and {other} would be {matches[0]}. Write paths relative "
                f"to {self.directory}."
            )
        if self._remote:
            self._remote.request_file(str(matches[0]))
        return matches[0]

    def _match_longest_suffix(self, parts: tuple[str, ...]) -> list[Path]:
        for start in range(len(parts)):
            if matches := self._files_by_suffix.get(parts[start:]):
                # `/x/cat/1.png` is not `dog/1.png` if a directory `cat` exists here as well.
                return [] if start and parts[start - 1] in self._directory_names else matches
        return []

    @cached_property
    def _files(self) -> list[Path]:
        if self._remote:
            return self._remote.list_images()
        return scan_directory(self.directory).list_images() if self.directory.is_dir() else []

    @cached_property
    def _directory_names(self) -> set[str]:
        depth = len(self.directory.parts)
        return {name for file in self._files for name in _split_path(str(file))[depth:-1]}

    @cached_property
    def _files_by_suffix(self) -> dict[tuple[str, ...], list[Path]]:
        files = defaultdict(list)
        for file in self._files:
            *directories, name = _split_path(str(file))
            for start in range(len(directories) + 1):
                for last in name, name.rpartition(".")[0]:
                    files[*directories[start:], last].append(file)
        return files


def _split_path(path: str) -> tuple[str, ...]:
    """Compose accents (NFC), since macOS stores file names decomposed."""
    return Path(unicodedata.normalize("NFC", path)).parts
