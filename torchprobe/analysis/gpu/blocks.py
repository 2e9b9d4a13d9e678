"""Reads a file, gzipped or not, a block at a time and within limits."""

import gzip
import os
from collections.abc import Callable, Generator
from pathlib import Path

from torchprobe.analysis.kinds import is_gzip
from torchprobe.errors import InputError

BLOCK_BYTES = 2**20
MAX_BYTES = 16 * 2**30
MAX_PACKING_RATIO = 200
_UNCHECKED_BYTES = 16 * 2**20
"""A small file may unpack to this much, whatever its ratio."""
_GZIP_SIZE_BYTES = 4

OnRead = Callable[[int], None]
"""Is told each amount that has been read. The amounts of a file add up to its `unpacked_size`."""


def unpacked_size(path: Path) -> int:
    """A gzip file ends with its size. Where that cannot be right, this is the size on the disk."""
    size = path.stat().st_size
    if size < _GZIP_SIZE_BYTES or not is_gzip(path):
        return size
    with path.open("rb") as file:
        file.seek(-_GZIP_SIZE_BYTES, os.SEEK_END)
        stated = int.from_bytes(file.read(), "little")
    return stated if size <= stated <= size * MAX_PACKING_RATIO else size


def read_blocks(path: Path, on_read: OnRead | None = None) -> Generator[bytes]:
    """A damaged gzip file gives the blocks before the damage, and then raises one of `kinds.GZIP_ERRORS`."""
    size, whole = path.stat().st_size, unpacked_size(path)
    if size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 2**30} GiB. Record fewer steps.")
    unpacked = announced = 0
    with path.open("rb") as raw, gzip.GzipFile(fileobj=raw) if is_gzip(path) else raw as source:
        while block := source.read1(BLOCK_BYTES):
            unpacked += len(block)
            if unpacked > min(MAX_BYTES, raw.tell() * MAX_PACKING_RATIO + _UNCHECKED_BYTES):
                limits = f"{MAX_BYTES // 2**30} GiB or {MAX_PACKING_RATIO} times its size"
                raise InputError(f"{path} unpacks to more than the limit of {limits}. Unpack it first.")
            if on_read:
                reached = whole * raw.tell() // max(size, 1)
                on_read(reached - announced)
                announced = reached
            yield block
