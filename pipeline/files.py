"""Atomic file writes, and CSV output that is safe from formula injection."""

import csv
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# A spreadsheet does not evaluate a signed number, or a sign alone.
SIGNED_NUMBER = re.compile(r"[+-](\d*[.,]?\d+([eE][+-]?\d+)?)?")


def write_file_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to a temporary file, fsync it, and rename it to `path`.

    Creates the parent directories. An OSError names `path`, not the temporary file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_csv(rows: Iterable[Sequence[Any]], file: TextIO) -> None:
    """Write `rows` to `file`, with an apostrophe before text that a spreadsheet would evaluate."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: Any) -> Any:
    has_prefix = isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES)
    return f"'{cell}" if has_prefix and not SIGNED_NUMBER.fullmatch(cell) else cell
