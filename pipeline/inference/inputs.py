"""The inputs of `predict` and `explain`: image files, and whatever a data source reads."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.config.schema import Data
from pipeline.data.image_files import is_image_name
from pipeline.data.mirrors.archives import find_archive
from pipeline.data.records import DataSource, InputRow
from pipeline.data.sources import open_source
from pipeline.errors import InputError, format_items


def resolve_location(path: str | Path) -> str:
    """Return a URI unchanged, and any other `path` as an absolute path."""
    return str(path) if "://" in str(path) else str(Path(path).expanduser().absolute())


def restore_typed_prefix(name: str, location: str, typed_path: str) -> str:
    """Replace `location` at the start of `name` with `typed_path`, which resolves to it."""
    if name == location:
        return typed_path
    suffix = name.removeprefix(location)
    if suffix == name or not suffix.startswith(("/", "[")):
        return name
    return typed_path.rstrip("/") + suffix


def check_paths(paths: Sequence[str | Path]) -> None:
    """Raise InputError if none of `paths` exists. Otherwise a missing one gets an error row."""
    if not paths:
        raise InputError("Pass at least one image file, directory or dataset file.")
    if not any(_is_mirrored(path) or Path(path).exists() for path in map(resolve_location, paths)):
        raise InputError(f"There is no file or directory {format_items(paths)}.")


class Inputs:
    """An iterable of the rows of `paths`, in order. Each iteration reads them again.

    Attributes:
        first_rows: The first row of each path, which has that path's columns.

    Raises:
        InputError: A source is invalid, or has no rows.
    """

    def __init__(self, paths: Sequence[str | Path], data: Data | None = None) -> None:
        data = data or Data()
        self._sources = [(str(path), _open_path(str(path), data)) for path in paths]
        self.first_rows: list[InputRow] = []
        for path, source in self._sources:
            if (row := next(_iter_rows(path, source), None)) is None:
                raise InputError(f"{path} has no images.")
            self.first_rows.append(row)

    def __iter__(self) -> Iterator[InputRow]:
        for path, source in self._sources:
            yield from _iter_rows(path, source)


def _is_mirrored(location: str) -> bool:
    """Return whether `location` is a URI or in a zip file, so that only its source can find it."""
    return "://" in location or find_archive(Path(location)) is not None


def _open_path(path: str, data: Data) -> DataSource | InputRow:
    """Return the source that reads `path`, or else the row of a single image file."""
    location = resolve_location(path)
    file = Path(location)
    if _is_mirrored(location) or file.is_dir():
        return open_source("The input", location, data, strict=False)
    if not file.exists():
        return InputRow(path, InputError(f"There is no file or directory {path}."))
    if is_image_name(path):
        return InputRow(path, file)
    try:
        return open_source("The input", location, data, strict=False)
    except InputError:  # an image file needs no extension
        return InputRow(path, file)


def _iter_rows(path: str, source: DataSource | InputRow) -> Iterator[InputRow]:
    if isinstance(source, InputRow):
        yield source
        return
    location = resolve_location(path)
    for row in source.iter_inputs():
        yield row._replace(name=restore_typed_prefix(row.name, location, path))
