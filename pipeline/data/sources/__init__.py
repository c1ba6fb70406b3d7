"""The registry of data sources. Every module of this package is imported into it."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from pipeline.config.locations import URI_PATTERN, normalize_location
from pipeline.config.schema import Data
from pipeline.data.records import DataSource
from pipeline.environment import strip_credentials
from pipeline.errors import InputError

SourceClass = TypeVar("SourceClass", bound=type[DataSource])

_SOURCE_CLASSES: list[type[DataSource]] = []


def register_source(source_class: SourceClass) -> SourceClass:
    """Class decorator that makes `source_class` a candidate for `open_source`."""
    _SOURCE_CLASSES.append(source_class)
    return source_class


def open_source(key: str, location: str, data: Data, strict: bool = True) -> DataSource:
    """Return the source that accepts `location`, which is the value of the setting `key`."""
    from pipeline.data.sources.mirrored import MirroredSource

    if URI_PATTERN.match(location):
        try:
            location = normalize_location(location)
        except ValueError as error:
            raise InputError(f"{key} is {strip_credentials(location)}: {error}.") from None
    if any(map(MirroredSource.accepts, filter(None, (location, data.image_folder)))):
        return MirroredSource(location, data, strict, key)
    return open_local_source(key, location, data, strict)


def open_local_source(key: str, location: str, data: Data, strict: bool) -> DataSource:
    """Return the registered source for `location`, a local path or a built-in dataset's name."""
    if Path(location).is_absolute() and not Path(location).exists():
        raise InputError(f"{key} is {location}, which does not exist.")
    if source_class := find_source_class(location):
        return source_class(location, data, strict)
    raise InputError(
        f"{key} must be a directory, or a .csv, .npz, .parquet or .zip file, not {location}."
    )


def find_source_class(location: str) -> type[DataSource] | None:
    """Return the first registered class that accepts `location`."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return next((candidate for candidate in _SOURCE_CLASSES if candidate.accepts(location)), None)
