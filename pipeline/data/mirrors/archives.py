"""Unpacks a zip file into the mirror directory, after validating its members."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pipeline.data.image_files import is_image_name
from pipeline.data.mirrors import store
from pipeline.errors import InputError

GIB = 2**30
MAX_MEMBER_BYTES = 4 * GIB
MAX_TOTAL_BYTES = 256 * GIB
ENCRYPTED_FLAG, UTF8_FLAG = 0x1, 0x800
# zipfile bounds the memory of decompression only for these.
COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
ESCAPING_NAME = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|$)")
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)


def find_archive(path: Path) -> Path | None:
    """Return the zip file that `path` names, or that it is inside, as in `photos.zip/train`."""
    candidates = (path, *path.parents) if path.is_absolute() else ()
    return next((file for file in candidates if is_zip_name(file) and file.is_file()), None)


def is_zip_name(path: Path) -> bool:
    """Return whether `path` has the extension of a zip file."""
    return path.suffix.lower() == ".zip"


def get_unpacked_path(path: Path) -> Path:
    """Return where `path`, a zip file or a path inside one, is unpacked."""
    return store.get_zip_root() / path.relative_to("/")


def unpack_archive(file: Path) -> Path:
    """Make the copy of the zip `file` match its members, and return the copy's directory.

    Raises:
        InputError: The file is corrupt, or a member is invalid or exceeds a limit.
    """
    root = get_unpacked_path(file)
    with _translate_errors(file), zipfile.ZipFile(file) as archive:
        members, directories = _list_members(archive, root)

        def write_member(path: Path, output: IO[bytes]) -> None:
            with archive.open(members[path]) as member:
                shutil.copyfileobj(member, output)

        originals = {
            path: store.Original(member.file_size, member.CRC >> 1)
            for path, member in members.items()
        }
        store.delete_stale_copies(root, members, directories)
        for directory in root, *directories:
            store.create_directory(directory)
        store.update_copies(
            store.create_name_restorer()(str(file)), originals, write_member, thread_count=1
        )
    return root


def skip_wrapper_directories(directory: Path) -> Path:
    """Descend while the only visible entry is a directory, unless that is a class of images."""
    while len(children := _list_visible_entries(directory)) == 1 and children[0].is_dir():
        entries = _list_visible_entries(children[0])
        has_images = any(is_image_name(entry.name) for entry in entries)
        if has_images and not any(entry.is_dir() for entry in entries):
            break
        directory = children[0]
    return directory


def _list_visible_entries(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if store.is_visible_name(path.name)]


@contextmanager
def _translate_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        cause = str(error) or "unexpected end of file"
        raise InputError(f"{file} is truncated, corrupt or not a zip file: {cause}.") from None
    except OSError as error:
        raise InputError(f"Cannot unpack {file}: {error}.") from None


def _list_members(
    archive: zipfile.ZipFile, root: Path
) -> tuple[dict[Path, zipfile.ZipInfo], set[Path]]:
    """Return the file members by their paths in `root`, and the directory members' paths."""
    members: dict[Path, zipfile.ZipInfo] = {}
    directories = set()
    for member in archive.infolist():
        name = _decode_name(member)
        if problem := _describe_problem(member, name):
            raise InputError(f"{archive.filename}: the member {name!r} {problem}.")
        if name.startswith("__MACOSX/"):
            continue
        if name.endswith("/"):
            directories.add(root / name)
        elif members.setdefault(root / name, member).CRC != member.CRC:
            raise InputError(f"{archive.filename} has two different members named {name!r}.")
    if (total_bytes := sum(member.file_size for member in members.values())) > MAX_TOTAL_BYTES:
        raise InputError(
            f"{archive.filename} unpacks to {total_bytes / GIB:,.1f} GiB, and the limit is "
            f"{MAX_TOTAL_BYTES // GIB} GiB. Unpack it yourself, and pass the directory."
        )
    return members, directories


def _decode_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & UTF8_FLAG:
        # zipfile assumes code page 437, but macOS and Linux write UTF-8 without the flag.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _describe_problem(member: zipfile.ZipInfo, name: str) -> str | None:
    remedy = "Unpack the archive yourself, and pass the directory"
    if ESCAPING_NAME.search(name) or name in ("", "."):
        return "has a path outside the archive"
    if member.flag_bits & ENCRYPTED_FLAG:
        return f"is encrypted. {remedy}"
    if member.compress_type not in COMPRESSION_METHODS:
        return f"uses compression method {member.compress_type} instead of Deflate. {remedy}"
    if member.file_size > MAX_MEMBER_BYTES:
        return (
            f"unpacks to {member.file_size / GIB:,.1f} GiB, and the limit is "
            f"{MAX_MEMBER_BYTES // GIB} GiB. {remedy}"
        )
    return None
