"""Reads the JSON files of a run that may be live, killed or damaged."""

import codecs
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import orjson

from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT

Row = dict[str, Any]
Converted = TypeVar("Converted")

MAX_LINE_BYTES = 16 * 2**20
MAX_DAMAGED_LINES = 1000
MAX_NUMBER = 1e24

_BATCH_BYTES = 2**17  # small enough for the parsed rows to stay in the processor's cache
_NOT_A_RECORD = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass
class Reader:
    tail_bytes: int | None = None
    """Read only so much of the end of each table."""
    on_read: Callable[[int], object] = lambda size: None
    damaged: dict[Path, int] = field(default_factory=dict)
    """The lines skipped in each file. A last line that was cut short is not among them."""

    def skipped_bytes(self, path: Path) -> int:
        return max(path.stat().st_size - self.tail_bytes, 0) if self.tail_bytes and path.is_file() else 0

    def table(self, path: Path, convert: Callable[[list[Row]], Converted]) -> Iterator[Converted]:
        """Convert a table in batches of rows. A line is damaged if it is not JSON or if `convert` raises for it."""
        for lines in self._batches(path):
            try:
                converted = convert(_parse(lines, path))
            except _NOT_A_RECORD:
                converted = convert(_parse([line for line in lines if self._is_sound(line, path, convert)], path))
            yield converted

    def about(self, path: Path) -> Row:
        """An attempt file, with null for whatever is missing or of the wrong type."""
        about: Row = {}
        if path.is_file():
            with path.open("rb") as file:
                content = file.read(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8)
            try:
                [about] = _parse([content], path)
            except _NOT_A_RECORD:
                self.damaged[path] = 1
        numbers: Row = {key: about.get(key) for key in ("world_size", "device_bytes", "peak_flops", "span_ns")}
        versions = about.get("versions")
        return {
            **{key: value if is_number(value) and value >= 1 else None for key, value in numbers.items()},
            **{key: about[key] if isinstance(about.get(key), str) else None for key in ("host", "device")},
            "versions": {name: str(value) for name, value in versions.items()} if isinstance(versions, dict) else {},
            "profiler_attached": about.get("profiler_attached") is True,
        }

    def _batches(self, path: Path) -> Iterator[list[bytes]]:
        if not path.is_file():
            return
        with path.open("rb") as file:
            if file.seek(self.skipped_bytes(path)):
                file.readline(MAX_LINE_BYTES)
            elif file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                file.seek(0)
            while batch := file.read(_BATCH_BYTES):
                rest = file.readline(MAX_LINE_BYTES)
                if len(rest) == MAX_LINE_BYTES:
                    raise InputError(f"{path} has a line longer than the limit of {MAX_LINE_BYTES // 2**20} MiB.")
                batch += rest
                self.on_read(len(batch))
                yield list(filter(None, batch.splitlines()))
                if not batch.endswith(b"\n"):
                    return  # a live job may finish this line, and its second half is no row

    def _is_sound(self, line: bytes, path: Path, convert: Callable[[list[Row]], object]) -> bool:
        try:
            convert(_parse([line], path))
        except _NOT_A_RECORD:
            if line.strip() and not _is_cut_short(line, path):
                self.damaged[path] = self.damaged.get(path, 0) + 1
            if self.damaged.get(path, 0) > MAX_DAMAGED_LINES:
                raise InputError(f"{path} has more than {MAX_DAMAGED_LINES:,} lines that are not records.") from None
            return False
        return True


def _is_cut_short(line: bytes, path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(line), 0))
        return line.startswith((b"{", b"\0")) and file.read() == line


def _parse(lines: list[bytes], path: Path) -> list[Row]:
    rows: list[Row] = list(map(orjson.loads, lines))
    for version in {row["format"] for row in rows} - {FORMAT}:
        if type(version) is int and version > FORMAT:
            raise InputError(f"{path} is in format {version}, and this torchprobe reads format {FORMAT}. Upgrade it.")
        raise ValueError(version)
    return rows


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.fabs(value) <= MAX_NUMBER
