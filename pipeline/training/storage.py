"""A trial's files, in a directory or an S3 bucket. Writes are atomic."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.errors import MachineError
from pipeline.files import write_file_atomically

WEIGHTS_SUFFIX = ".ckpt"
RESUME_SUFFIX = ".resume"
# These files are in the sweep's directory, the parent of its trials' directories.
INITIAL_CHECKPOINT_NAME = "initial.ckpt"  # the model that the sweep fine-tunes
BACKBONE_PREFIX = "backbone-"  # pretrained weights
MANIFEST_PREFIX = "manifest-"  # split manifests
ARRAYS_DIRECTORY = "arrays"  # images and features that exceed a cluster's object store


def format_checkpoint_name(epoch_number: int) -> str:
    """Return the name, without a suffix, of the checkpoint of `epoch_number`."""
    return f"epoch-{epoch_number:04d}"


def format_reconstruction_filename(epoch_number: int) -> str:
    """Return the filename of the reconstruction image of `epoch_number`."""
    return f"reconstructions-{epoch_number:04d}.png"


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Re-raise an `OSError` as a `MachineError`, so that the attempt is retried."""
    try:
        yield
    except OSError as error:
        raise MachineError(f"The checkpoint storage failed: {error}") from error


@cache
def _open_filesystem(root: str) -> tuple[Any, str]:
    """Return the pyarrow filesystem of `root`, and the path of `root` in it."""
    from pyarrow import fs

    if "://" not in root:
        return fs.LocalFileSystem(), root.rstrip("/")
    filesystem, path = fs.FileSystem.from_uri(root)
    return filesystem, path.rstrip("/")


@dataclass(frozen=True)
class TrialFiles:
    """A directory in the checkpoint storage. Its methods raise `OSError` if the storage fails."""

    root: str  # an absolute path or an s3:// URI
    directory: str  # relative to `root`

    @property
    def _filesystem(self) -> Any:
        return _open_filesystem(self.root)[0]

    @property
    def is_remote(self) -> bool:
        """Whether `root` is a URI instead of a directory."""
        return "://" in self.root

    @property
    def parent(self) -> "TrialFiles":
        """The parent directory, which for a trial is that of its sweep."""
        return replace(self, directory=self.directory.rpartition("/")[0])

    def get_path(self, name: str = "") -> str:
        """Return the path, without a URI scheme, of the file `name` or of the directory itself."""
        _, root_path = _open_filesystem(self.root)
        return "/".join(filter(None, (root_path, self.directory, name)))

    def list_names(self) -> list[str]:
        """Return the names of the directory's entries; a missing directory has none."""
        return list(self.list_sizes())

    def list_sizes(self) -> dict[str, int | None]:
        """Return the size in bytes of each entry by name, or None for a subdirectory."""
        from pyarrow import fs

        selector = fs.FileSelector(self.get_path(), allow_not_found=True)
        return {info.base_name: info.size for info in self._filesystem.get_file_info(selector)}

    def get_modification_time(self, name: str) -> float:
        """Return the Unix time at which the file `name` was written, by the storage's clock."""
        time_ns = self._filesystem.get_file_info(self.get_path(name)).mtime_ns
        if time_ns is None:
            raise FileNotFoundError(self.get_path(name))
        return float(time_ns / 1e9)

    def read(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        with self._filesystem.open_input_stream(self.get_path(name)) as file:
            return bytes(file.read())

    def write(self, name: str, content: bytes | memoryview) -> None:
        """Create or replace the file `name` atomically."""
        if self.is_remote:  # an S3 object becomes visible only when its upload is complete
            with self._filesystem.open_output_stream(self.get_path(name)) as file:
                file.write(content)
        else:
            write_file_atomically(Path(self.get_path(name)), content)

    def delete(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self.get_path(name))

    def delete_all(self) -> None:
        """Delete the directory recursively, if it exists."""
        with suppress(FileNotFoundError):
            self._filesystem.delete_dir(self.get_path())
