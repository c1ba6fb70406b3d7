"""Finding image files on disk, and `data.exclude`."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from capsnet.serving.dicom import SLICES_HINT, is_dicom
from pipeline.console import print_notice_once
from pipeline.errors import InputError, format_items

# Includes formats that cannot be decoded, so that those are rejected and not skipped.
IMAGE_EXTENSION = re.compile(
    r"\.(png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|p[pgbn]m|avif|jp2"
    r"|hei[cf]|jxl|dcm|dicom|dng|cr2|nef|arw|psd|svg|tga)\Z",
    re.IGNORECASE,
)
DICOM_EXTENSIONS = (".dcm", ".dicom")
NIFTI_EXTENSIONS = (".nii", ".nii.gz")
HEADER_BYTES = 256  # enough for a DICOM file's preamble and its SOP class
# The tag (0002,0002) with the SOP class of a DICOMDIR, or of spectra, waveforms, presentation
# states, raw data and segmentations, measurements, reports, documents or radiotherapy objects.
NON_IMAGE_SOP_CLASS = re.compile(
    rb"\x02\0\x02\0UI.\x001\.2\.840\.10008\."
    rb"(1\.3\.10|5\.1\.4\.1\.1\.(4\.2|9|11|66|67|78|88|104|481\.(?!1\0)\d+))(?!\d)",
    re.DOTALL,
)
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")
SYSTEM_NAMES = frozenset(["thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"])


def is_image_name(name: str) -> bool:
    """Return whether `name` ends in the extension of an image format."""
    return bool(IMAGE_EXTENSION.search(name))


def _is_image_file(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is an image. A DICOM file may have any name, so its header decides."""
    has_dicom_extension = entry.name.lower().endswith(DICOM_EXTENSIONS)
    if is_image_name(entry.name) and not has_dicom_extension:
        return True
    header = _read_file_header(entry)
    return (has_dicom_extension or is_dicom(header)) and not NON_IMAGE_SOP_CLASS.search(header)


def check_no_nifti_files(names: Iterable[str]) -> None:
    """Raise `InputError` if one of `names` has a NIfTI extension."""
    for name in names:
        if name.lower().endswith(NIFTI_EXTENSIONS):
            raise InputError(f"{name} is a NIfTI volume. {SLICES_HINT}.")


def _read_file_header(entry: os.DirEntry[str]) -> bytes:
    """Return no bytes for an unreadable file, or for a pipe, which would block."""
    with suppress(OSError):
        if entry.is_file():
            with open(entry, "rb", buffering=0) as file:  # noqa: PTH123
                return file.read(HEADER_BYTES)
    return b""


def compile_exclusions(patterns: Sequence[str] | None) -> Callable[[str], bool]:
    """Return a predicate for relative paths. A pattern matches a file or directory at any depth."""
    if not patterns:
        return lambda _: False
    stripped = (unicodedata.normalize("NFC", p).removeprefix("./").strip("/") for p in patterns)
    globs = [glob for p in stripped for glob in (p, f"*/{p}", f"*/{p}/*")]
    regex = re.compile("|".join(map(fnmatch.translate, globs)), re.IGNORECASE)
    return lambda path: bool(regex.match(unicodedata.normalize("NFC", f"/{path}")))


@dataclass
class DirectoryTree:
    """The visible content of a directory, sorted by name."""

    path: Path
    images: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    children: list["DirectoryTree"] = field(default_factory=list)
    excluded_count: int = 0  # of images, at any depth

    def iter_directories(self) -> Iterator["DirectoryTree"]:
        yield self
        for child in self.children:
            yield from child.iter_directories()

    def list_images(self) -> list[Path]:
        """Return the images at any depth."""
        return [image for directory in self.iter_directories() for image in directory.images]

    def report_other_files(self) -> None:
        files = [file for directory in self.iter_directories() for file in directory.other_files]
        if files:
            names = format_items((f"{file.parent.name}/{file.name}" for file in files), 3)
            print_notice_once(f"Leaving out files that are not named as images: {names}")


def scan_directory(root: Path, exclude: Sequence[str] | None = None) -> DirectoryTree:
    """Scan `root` recursively. A directory whose images all match `exclude` is omitted."""
    is_excluded = compile_exclusions(exclude)

    def scan_subtree(path: Path, prefix: str, ancestors: tuple[Path, ...]) -> DirectoryTree:
        if (real_path := path.resolve()) in ancestors:
            raise InputError(f"{path} is a link to a directory that contains it.")
        tree = DirectoryTree(path)
        with os.scandir(path) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in SYSTEM_NAMES:
                continue
            if entry.is_dir():
                child = scan_subtree(
                    path / entry.name, f"{prefix}{entry.name}/", (*ancestors, real_path)
                )
                tree.excluded_count += child.excluded_count
                is_omitted = child.excluded_count or is_excluded(f"{prefix}{entry.name}/")
                if not is_omitted or child.list_images():
                    tree.children.append(child)
            elif not _is_image_file(entry):
                tree.other_files.append(path / entry.name)
            elif is_excluded(prefix + entry.name):
                tree.excluded_count += 1
            else:
                tree.images.append(path / entry.name)
        return tree

    tree = scan_subtree(root, "", ())
    if not tree.list_images():  # volumes beside their exported slices are only left out
        check_no_nifti_files(str(f) for child in tree.iter_directories() for f in child.other_files)
    return tree
