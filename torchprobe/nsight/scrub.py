"""Blanks the environments and command lines in an Nsight report.

nsys stores both for every process on the machine that it may read, not only for the job, and has no switch for it.
A report is named sections, then their index. The main section is LZ4 chunks of protobuf: events, then strings.
Only the contents of fields change, so no length inside a chunk does. Any other layout raises ValueError.
"""

import mmap
import struct
from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from typing import BinaryIO

import lz4.block

_TRAILER = struct.Struct("<Q8s")
_MAIN_SECTION, _OFFSETS_SECTION = b"Raw Sampling Data", b"Sampling Data Offsets"
_MAIN_MAGIC = b"QDTEXT00"
_STRINGS = 2
_PROCESS_EVENT, _PROCESS_TAG, _ARGUMENT = 113, b"\x8a\x07", 9
_MAX_CHUNK = 1 << 30

Buffer = bytes | bytearray | mmap.mmap


def _read_varint(data: Buffer, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] > 127:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _fields(data: Buffer, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number of each field of a message, and where its value starts and ends."""
    while at < end:
        tag, start = _read_varint(data, at)
        if tag & 7 == 2:
            size, start = _read_varint(data, start)
            at = start + size
        else:
            at = _read_varint(data, start)[1] if tag & 7 == 0 else start + {1: 8, 5: 4}[tag & 7]
        yield tag >> 3, start, at


def _chunk(data: Buffer, at: int) -> tuple[bytearray, int]:
    packed, at = _read_varint(data, at)
    size, at = _read_varint(data, at)
    raw = lz4.block.decompress(data[at : at + packed], uncompressed_size=min(size, _MAX_CHUNK), return_bytearray=True)
    if len(raw) != size or sum(_read_varint(raw, 0)) != size:
        raise lz4.block.LZ4BlockError("not a chunk")
    return raw, at + packed


def _items(chunk: bytearray) -> Iterator[tuple[int, int]]:
    return ((start, end) for number, start, end in _fields(chunk, _read_varint(chunk, 0)[1], len(chunk)) if number == 1)


def _blank_arguments(events: bytearray) -> None:
    for event_start, event_end in _items(events) if _PROCESS_TAG in events else ():
        if events.find(_PROCESS_TAG, event_start, event_end) < 0:
            continue
        for kind, process_start, process_end in _fields(events, event_start, event_end):
            for number, start, end in _fields(events, process_start, process_end) if kind == _PROCESS_EVENT else ():
                if number == _ARGUMENT:
                    events[start:end] = b"x" * (end - start)


def _blank_environments(strings: bytearray, chunk_number: int) -> None:
    for start, end in _items(strings):
        if strings.find(b"\0", start, end) >= 0:
            # Strings are told apart by value, so each blank has to be different.
            blank = b"BLANK_%d_%d=" % (chunk_number, start)
            strings[start:end] = (
                blank[-max(end - start - 1, 1) :].ljust(end - start - 1, b"x")[: end - start - 1] + b"\0"
            )


def _write_chunk(chunk: bytearray, out: BinaryIO) -> None:
    packed = lz4.block.compress(chunk, store_size=False)
    out.write(_varint(len(packed)) + _varint(len(chunk)) + packed)


def _write_main_section(data: Buffer, start: int, end: int, offsets: dict[int, int], out: BinaryIO) -> dict[int, int]:
    """`offsets` say where its parts start. Returns where they start now."""
    body = at = start + len(_MAIN_MAGIC)
    if data[start:body] != _MAIN_MAGIC:
        raise ValueError("unknown main section")
    for _header in range(2):
        at = sum(_read_varint(data, at))
    new_body = out.tell() + len(_MAIN_MAGIC)
    out.write(data[start:at])
    moved, string_chunks = {}, 0
    while at < body + offsets[_STRINGS]:
        moved[at - body] = out.tell() - new_body
        events, at = _chunk(data, at)
        _blank_arguments(events)
        _write_chunk(events, out)
    while at < end:
        moved[at - body] = out.tell() - new_body
        try:
            strings, at = _chunk(data, at)
        except lz4.block.LZ4BlockError:
            break  # plain tables follow the strings
        _blank_environments(strings, string_chunks)
        _write_chunk(strings, out)
        string_chunks += 1
    if not string_chunks:
        raise ValueError("no string table")
    shift = (out.tell() - new_body) - (at - body)
    out.write(data[at:end])
    return {part: offset + shift if offset >= at - body else moved[offset] for part, offset in offsets.items()}


def _rewrite(data: Buffer, out: BinaryIO) -> None:
    index_start, end_mark = _TRAILER.unpack(data[-_TRAILER.size :])
    sections = {}
    for _, start, end in _fields(data, index_start, len(data) - _TRAILER.size):
        (_, name_start, name_end), (_, offset, _), (_, size, _) = _fields(data, start, end)
        first = _read_varint(data, offset)[0]
        sections[bytes(data[name_start:name_end])] = first, first + _read_varint(data, size)[0]
    (_, codec_start, codec_end), *parts = _fields(data, *sections[_OFFSETS_SECTION])
    offsets = {part: _read_varint(data, at)[0] for part, at, _ in parts}

    index = b""
    out.write(data[: min(sections.values())[0]])
    for name, (start, end) in sorted(sections.items(), key=lambda item: item[1]):
        new_start = out.tell()
        if name == _MAIN_SECTION:
            offsets = _write_main_section(data, start, end, offsets, out)
        elif name == _OFFSETS_SECTION:
            out.write(_field(1, bytes(data[codec_start:codec_end])) + b"".join(starmap(_field, offsets.items())))
        else:
            out.write(data[start:end])
        index += _field(1, _field(1, name) + _field(2, new_start) + _field(3, out.tell() - new_start))
    out.write(index + _TRAILER.pack(out.tell(), end_mark))


def write_scrubbed(report: Path, destination: Path) -> None:
    with report.open("rb") as source, destination.open("wb") as out:
        try:
            with mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as data:
                _rewrite(data, out)
        except (LookupError, OverflowError, struct.error, lz4.block.LZ4BlockError) as error:
            raise ValueError("unknown layout") from error
