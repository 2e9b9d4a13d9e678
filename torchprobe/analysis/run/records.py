"""Reads the JSON files of a run that may be live, killed or damaged."""

import codecs
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.schema import Attempt, Record

Row = dict[str, Any]
type Convert[Converted] = Callable[[list[Any]], Converted]

MAX_LINE_BYTES = 16 * 2**20
MAX_DAMAGED_LINES = 1000
MAX_NUMBER = 1e24

_BATCH_BYTES = 2**19  # small enough for the parsed rows to stay in the processor's cache
_PIECE_BYTES = 2**23
_NOT_A_RECORD = (msgspec.MsgspecError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError)


@dataclass
class Reader:
    tail_bytes: int | None = None
    """Read only so much of the end of each table."""
    on_read: Callable[[int], object] = lambda size: None
    processes: Executor | None = None
    """They share the pieces of a long table. A `convert` function and its results then have to pickle."""
    damaged: dict[Path, int] = field(default_factory=dict)
    """The lines skipped in each file. A last line that was cut short is not among them."""

    def skipped_bytes(self, path: Path) -> int:
        return max(path.stat().st_size - self.tail_bytes, 0) if self.tail_bytes and path.is_file() else 0

    def table[Converted](self, path: Path, convert: Convert[Converted], row_type: type = dict) -> Iterator[Converted]:
        """Convert a table in batches of rows. A line is damaged if it is no `row_type` or if `convert` raises on it."""
        if not path.is_file():
            return
        self.damaged.pop(path, None)
        size = path.stat().st_size
        pieces = [range(at, min(at + _PIECE_BYTES, size)) for at in range(self.skipped_bytes(path), size, _PIECE_BYTES)]
        read = partial(_read_piece, path, convert, row_type)
        results = self.processes.map(read, pieces) if self.processes and len(pieces) > 1 else map(read, pieces)
        for piece, (batches, damaged) in zip(pieces, results, strict=True):
            if damaged:
                self.damaged[path] = _within_limit(self.damaged.get(path, 0) + damaged, path)
            self.on_read(len(piece))
            yield from batches

    def rows[Converted](self, path: Path, row_type: type[Converted]) -> list[Converted]:
        """The whole of a table that is known to be short."""
        return [row for batch in self.table(path, list, row_type) for row in batch]

    def about(self, path: Path) -> Row:
        """An attempt file, with null for whatever is missing or of the wrong type."""
        attempt = Attempt(FORMAT)
        if path.is_file():
            with path.open("rb") as file:
                content = file.read(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8)
            try:
                attempt = _parse_leniently(content, Attempt, path)
            except _NOT_A_RECORD:
                self.damaged[path] = 1
        about = msgspec.structs.asdict(attempt)
        unusable = {key: None for key, value in about.items() if type(value) is float and not 1 <= value <= MAX_NUMBER}
        return about | unusable | {"versions": {name: str(value) for name, value in attempt.versions.items()}}


def _read_piece[Converted](
    path: Path, convert: Convert[Converted], row_type: type, piece: range
) -> tuple[list[Converted], int]:
    """The converted batches of the lines that start in `piece`, and the number of damaged lines."""
    batches, damaged = [], 0
    for text in _whole_lines(path, piece):
        try:
            batches.append(convert(_checked(_decoder(row_type).decode_lines(text), path)))
        except _NOT_A_RECORD:
            sound = []
            for line in filter(bytes.strip, text.splitlines()):
                try:
                    row = _parse_leniently(line, row_type, path)
                    convert([row])
                    sound.append(row)
                except _NOT_A_RECORD:
                    cut_short = line.startswith((b"{", b"\0")) and text.endswith(line)
                    damaged = _within_limit(damaged + (not cut_short), path)
            batches.append(convert(sound))
    return batches, damaged


def _within_limit(damaged: int, path: Path) -> int:
    if damaged > MAX_DAMAGED_LINES:
        raise InputError(f"{path} has more than {MAX_DAMAGED_LINES:,} lines that are not records.") from None
    return damaged


def _whole_lines(path: Path, piece: range) -> Iterator[bytes]:
    def rest_of_line() -> bytes:
        if len(rest := file.readline(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
            raise InputError(f"{path} has a line longer than the limit of {MAX_LINE_BYTES // 2**20} MiB.")
        return rest

    with path.open("rb") as file:
        if piece.start:
            file.seek(piece.start - 1)
            if not rest_of_line().endswith(b"\n"):
                return
        elif file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        while (left := piece.stop - file.tell()) > 0:
            text = file.read(min(left, _BATCH_BYTES) - 1) + rest_of_line()
            yield text
            if not text.endswith(b"\n"):
                return  # a live job may finish this line, and its second half is no row


@cache
def _decoder(row_type: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(row_type)


def _parse_leniently(line: bytes, row_type: type, path: Path) -> Any:
    """Leaves out optional keys of the wrong type, since a user's listener may have used one of our names."""
    with suppress(msgspec.ValidationError):
        return _checked([_decoder(row_type).decode(line)], path)[0]
    [row] = _checked([_decoder(dict).decode(line)], path)
    for key in _fields(row_type):
        try:
            msgspec.convert(row.get(key.name), key.type)
        except msgspec.ValidationError:
            row.pop(key.name, None)
    return msgspec.convert(row, row_type)


_fields = cache(msgspec.structs.fields)


def _checked(rows: list[Any], path: Path) -> list[Any]:
    typed = bool(rows) and isinstance(rows[0], Record)
    for version in ({row.format for row in rows} if typed else {row["format"] for row in rows}) - {FORMAT}:
        if is_number(version) and version > FORMAT:
            raise InputError(f"{path} is in format {version:g}, and this torchprobe reads format {FORMAT}. Upgrade it.")
        raise ValueError(version)
    return rows


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.fabs(value) <= MAX_NUMBER
