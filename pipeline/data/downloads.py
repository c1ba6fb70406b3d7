"""Downloads the files of the built-in datasets through torchvision, with a progress bar."""

import socket
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.console import print_message
from pipeline.errors import PipelineError

TIMEOUT_SECONDS = 15  # for a connection, and for each read
# torchvision raises RuntimeError for a wrong checksum, and AssertionError for a wrong IDX header.
FILE_ERRORS = (
    *(OSError, HTTPException, RuntimeError, AssertionError),
    *(EOFError, ValueError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def handle_download_errors(name: str, urls: Sequence[str], directory: Path) -> Iterator[None]:
    """Time out the block's connections, and report a failure to download or to read a file.

    Raises:
        PipelineError: With the `urls` of the dataset `name`, and the `directory` for those files.
    """
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision has no timeout parameter
    try:
        yield
    except FILE_ERRORS as error:
        lines = [
            f"Could not download or read {name}: {str(error).strip()}",
            *(f"  {url}" for url in urls),
            f"Put the file(s) at these URLs into {directory} and delete any corrupt file there, "
            "or point CAPSNET_DATA at a directory that has them in this layout.",
        ]
        raise PipelineError("\n".join(lines)) from None
    finally:
        socket.setdefaulttimeout(previous_timeout)


def get_or_download_file(
    path: Path, mirrors: Sequence[str], verify: Callable[[Path], object]
) -> Path:
    """Return the extracted file of the archive `path` if it exists, and otherwise `path`.

    A missing archive is downloaded from the first of the base URLs `mirrors` that works. It is
    renamed to `path` only after `verify`, which raises one of FILE_ERRORS for a corrupt file.
    """
    for candidate in path.with_suffix(""), path:
        if candidate.is_file():
            return candidate
    for mirror in mirrors[:-1]:
        with suppress(*FILE_ERRORS):
            return _download_file(mirror + path.name, path, verify)
    return _download_file(mirrors[-1] + path.name, path, verify)


def _download_file(url: str, path: Path, verify: Callable[[Path], object]) -> Path:
    from torchvision.datasets.utils import download_url

    print_message(f"Downloading {url}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", dir=path.parent) as directory:
        download_url(url, directory)
        temporary_path = Path(directory, path.name)
        verify(temporary_path)
        return temporary_path.replace(path)
