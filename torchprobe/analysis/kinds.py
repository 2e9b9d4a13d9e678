"""Tells what a file is from its first bytes, since names mislead."""

import gzip
import re
import zlib
from pathlib import Path

from torchprobe.errors import InputError

_SIGNATURES = {
    "sqlite": (b"SQLite format 3\0",),
    "nsys-rep": (b"NVIDIA Tegra Profiler Report",),
    "pickle": (b"\x80",),
}
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{[]")
_HEAD_BYTES = 256

GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def kind_of_file(path: Path) -> str | None:
    """One of "sqlite", "nsys-rep", "json" and "pickle", compressed or not."""
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except GZIP_ERRORS as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    if not head:
        raise InputError(f"{path} is empty. It may still be being written.")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{path} is text in UTF-16. Save it as UTF-8.")
    if _JSON.match(head):
        return "json"
    return next((kind for kind, signatures in _SIGNATURES.items() if head.startswith(signatures)), None)
