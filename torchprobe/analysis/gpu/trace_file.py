"""Decodes a Chrome trace about a megabyte at a time, so that memory does not grow with the file.

The list of events is cut between two events, and each piece is decoded as a list of its own. Only the fields that
are declared here become Python objects.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from torchprobe.analysis.kinds import GZIP_ERRORS
from torchprobe.errors import InputError

from .blocks import OnRead, read_blocks

PIECE_BYTES = 2**20
MAX_EVENT_BYTES = 16 * 2**20
"""The limit on one event, and on what comes before the first or after the last."""
MAX_DAMAGED_EVENTS = 1000
"""Past this many, a file in which most events are damaged is refused."""

# Every event has the key "ph". It follows "args", which holds braces, in files whose keys were sorted.
_BEFORE_AN_EVENT = rb'\s*(?=\{(?:[^{}]*"ph"\s*:|\s*"args"\s*:))'
_BETWEEN_EVENTS = re.compile(rb"\}\s*," + _BEFORE_AN_EVENT)
_START_OF_A_BARE_LIST = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[" + _BEFORE_AN_EVENT)
_START_OF_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_OPENING = b'{"traceEvents":['

# Kineto builds its JSON by pasting strings together, and these are the mistakes that its versions make.
_CONTROL_TO_SPACE = bytes.maketrans(bytes(range(32)), b" " * 32)
_BACKSLASH = re.compile(rb'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_NOT_A_VALUE = re.compile(rb'":\s*(?:-?(?i:nan|inf|infinity)\s*|N/A\s*)?(?=[,}])')
_COMMA_BEFORE_CLOSE = re.compile(rb",\s*(?=[]}])")
_END_OF_A_NAME = re.compile(rb'",\s+"pid"')


class Arguments(msgspec.Struct, gc=False):
    correlation: Any = None
    device: Any = None
    size: Any = msgspec.field(default=None, name="bytes")
    shapes: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input Dims")
    old_shapes: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input dims")
    called_from: Any = msgspec.field(default=None, name="CallFrom")
    call_stack: Any = msgspec.field(default=None, name="Call stack")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Decimal | None = None
    """In microseconds. A float would lose the nanoseconds of a time since 1970."""
    dur: float | None = None
    args: Arguments | None = None


class _Document(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    device_properties: Any = None
    distributed_info: Any = None


_decode = msgspec.json.Decoder(_Document, strict=False).decode


class TraceFile:
    """The attributes are known once `events` has been read to its end."""

    def __init__(self, path: Path, on_read: OnRead | None = None) -> None:
        self._path = path
        self._blocks = read_blocks(path, on_read)
        self._buffer = bytearray()
        self._decoded_events = 0
        self.device_properties: Any = None
        self.distributed_info: Any = None
        self.damaged_events = 0
        self.is_cut_short = False

    def events(self) -> Iterator[list[Event]]:
        closing = self._read_header()
        # Reading one piece ahead keeps the cut away from whatever follows the list.
        while self._fill(2 * PIECE_BYTES):
            while not (cut := _BETWEEN_EVENTS.search(self._buffer, PIECE_BYTES)) and self._read_further():
                pass
            if not cut:
                break
            piece = bytes(self._buffer[: cut.start() + 1])
            del self._buffer[: cut.end()]
            yield self._events_of(piece)
        rest = bytes(self._buffer)
        events = self._try(_OPENING + rest + closing)
        yield self._events_of_damaged_end(rest, closing) if events is None else events

    def _fill(self, size: int) -> bool:
        """Returns whether the file had enough left to bring the buffer to `size`."""
        try:
            while len(self._buffer) < size and (block := next(self._blocks, None)):
                self._buffer += block
        except GZIP_ERRORS:
            self.is_cut_short = True
        return len(self._buffer) >= size

    def _read_further(self) -> bool:
        size = len(self._buffer)
        if size > MAX_EVENT_BYTES:
            raise InputError(
                f"{self._path} is JSON, but not a trace of torch.profiler: it goes on for more than the limit of "
                f"{MAX_EVENT_BYTES // 2**20} MiB without a new event."
            )
        self._fill(min(2 * size, MAX_EVENT_BYTES) + PIECE_BYTES)
        return len(self._buffer) > size

    def _read_header(self) -> bytes:
        """Reads up to the first event. Returns what the file's end lacks to close a document."""
        while not (found := _START_OF_A_BARE_LIST.match(self._buffer) or _START_OF_EVENTS.search(self._buffer)):
            if self._read_further():
                continue
            if self.is_cut_short or (b'"schemaVersion"' in self._buffer and not self._buffer.rstrip().endswith(b"}")):
                raise InputError(f"{self._path} was cut short before its first event.")
            raise InputError(
                f"{self._path} is JSON, but not a trace of torch.profiler: it has no traceEvents. "
                "For a run's table, give the run's folder. Perfetto opens other tools' traces."
            )
        header = bytes(self._buffer[: found.end()]).removeprefix(b"\xef\xbb\xbf")
        del self._buffer[: found.end()]
        if found.re is _START_OF_A_BARE_LIST:
            return b"}"
        self._try(header + b"]}")
        return b""

    def _try(self, document: bytes) -> list[Event] | None:
        for attempt in (bytes, _mended):
            try:
                decoded = _decode(attempt(document))
            except ValueError, ArithmeticError, msgspec.DecodeError:
                continue
            except RecursionError:
                raise InputError(f"{self._path} is nested too deeply to be a trace.") from None
            self.device_properties = self.device_properties or decoded.device_properties
            self.distributed_info = self.distributed_info or decoded.distributed_info
            self._decoded_events += len(decoded.trace_events)
            return decoded.trace_events
        return None

    def _events_of(self, piece: bytes) -> list[Event]:
        events = self._try(_OPENING + piece + b"]}")
        return self._one_by_one(_BETWEEN_EVENTS.split(piece[:-1])) if events is None else events

    def _one_by_one(self, unclosed_events: list[bytes]) -> list[Event]:
        events: list[Event] = []
        for text in unclosed_events:
            document = _OPENING + text + b"}]}"
            decoded = self._try(document) or self._try(_without_quotes_in_name(document))
            events += decoded or []
            self.damaged_events += not decoded
            if self.damaged_events > max(MAX_DAMAGED_EVENTS, self._decoded_events):
                raise InputError(f"{self._path} is too damaged to read: most of its events are not valid.")
        return events

    def _events_of_damaged_end(self, rest: bytes, closing: bytes) -> list[Event]:
        *others, last = _BETWEEN_EVENTS.split(rest)
        events = self._events_of(b"},".join(others) + b"}") if others else []
        if (final := self._try(_OPENING + last + closing)) is None:
            self.is_cut_short = True
            final = self._try(_OPENING + last[: last.rfind(b"}") + 1] + b"]}")
        return events + (final or [])


def _mended(document: bytes) -> bytes:
    document = document.translate(_CONTROL_TO_SPACE).decode(errors="replace").encode()
    document = _BACKSLASH.sub(lambda found: found[1] or b"/", document)
    return _COMMA_BEFORE_CLOSE.sub(b"", _NOT_A_VALUE.sub(b'":null', document))


def _without_quotes_in_name(event: bytes) -> bytes:
    before, key, rest = event.partition(b'"name": "')
    length = end.start() if (end := _END_OF_A_NAME.search(rest)) else 0
    return before + key + rest[:length].replace(b'"', b"'") + rest[length:]
