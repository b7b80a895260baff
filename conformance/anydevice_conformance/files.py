"""Reads files with clear errors, and writes them so that none is ever left half written."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

from .errors import ConformanceError


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConformanceError(f"cannot write {path}: {error.strerror}. Name another place.") from None


def read_text(path: Path, max_bytes: int) -> str:
    """Accept a file as an editor or PowerShell saves it too: with a byte order mark, or in UTF-16."""
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            is_oversized = os.fstat(file.fileno()).st_size > max_bytes
            content = b"" if is_oversized else file.read(max_bytes + 1)
    except OSError as error:
        raise ConformanceError(f"cannot read {path}: {error.strerror}. Check the name.") from None
    if is_oversized or len(content) > max_bytes:
        raise ConformanceError(f"{path} is larger than the limit of {max_bytes >> 20} MiB. Check the name.")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise ConformanceError(f"{path} is not text, or is cut short. Unpack it or copy it again.") from None
