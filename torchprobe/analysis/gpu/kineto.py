"""Reads one trace of torch.profiler, which Kineto writes, into the model."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from torchprobe.common.units import counted
from torchprobe.errors import InputError

from . import model
from .blocks import OnRead
from .intervals import NOTHING
from .model import NO_NAME, Calls, Gpu, HostRows, Operators, Process, Ranges, Recording, Rows, Work
from .python_frames import UsersFrames
from .trace_file import Arguments, Event, TraceFile

MAX_FOREIGN_EVENTS = 100_000
"""A trace with this many events, none of them PyTorch's, is some other program's."""

_MAX_DURATION_US = 10**12
_MAX_START_US = model.TIME_LIMIT // 1000 - _MAX_DURATION_US
_HOUR_NS = 3600 * 10**9
_NO_ARGUMENTS = Arguments()
_COPY_KINDS = {
    model.HOST_TO_DEVICE: re.compile(r"[HM](to|2)[DA]|HostToDevice"),
    model.DEVICE_TO_HOST: re.compile(r"[DA](to|2)[HM]|DeviceToHost"),
    model.DEVICE_TO_DEVICE: re.compile(r"[DAP](to|2)[DAP]|DeviceToDevice"),
}
# Before torch 1.12, the ranges of `record_function` had the category of operators.
_OLD_RANGE = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|nccl:|gloo:|## ")
_OUR_FILE = re.compile(r"trace-.+?-([0-9]{1,15})(?:-([0-9]{1,15}))?(\.[0-9]+)?\.json(\.gz)?")


def read_trace(path: Path, recording: Recording, on_read: OnRead | None = None) -> Process:
    """The process that the file describes. Its names and notes go into `recording`."""
    file, tables, seen = TraceFile(path, on_read), _Tables(recording), 0
    for events in file.events():
        tables.add(events)
        seen += len(events)
        if seen > model.MAX_ROWS:
            raise InputError(f"{path} has more than the limit of {model.MAX_ROWS:,} events. Trace fewer steps.")
        if seen > MAX_FOREIGN_EVENTS and not tables.recognised:
            break
    if not tables.recognised:
        if file.is_cut_short:
            raise InputError(f"{path} was cut short or damaged before its first operator or kernel.")
        raise InputError(f"{path} is JSON, but not a trace of torch.profiler: it has no operator, range or kernel.")

    ranges, calls, work = tables.finished(Ranges), tables.finished(Calls), tables.finished(Work)
    operators, lines = tables.finished(Operators), tables.finished(HostRows)
    _number_our_steps(path, ranges, recording)
    damaged = file.damaged_events + tables.damaged_events
    if file.is_cut_short:
        recording.notes.append(
            f"{path.name} was cut short after {counted(seen, 'event')}. GPU work is written last, so some may be lost."
        )
    if damaged:
        recording.notes.append(f"Left out {counted(damaged, 'damaged event')} of {path.name}.")
    recording.is_whole &= not (file.is_cut_short or damaged)
    ranks = file.distributed_info if isinstance(file.distributed_info, dict) else {}
    recording.world_size = _whole_number(ranks.get("world_size"), recording.world_size)
    rank, launched = _whole_number(ranks.get("rank"), None), model.with_launches(work, calls)
    return Process(tables.pid(), rank, path, ranges, operators, lines, calls, launched, _gpus(file.device_properties))


class _Tables:
    """Collects rows as plain 64-bit numbers, one after another, in the order of the model's columns."""

    def __init__(self, recording: Recording) -> None:
        self._number = recording.names.number
        self._frames = UsersFrames(recording)
        self._rows: dict[type[Rows], array[int]] = defaultdict(lambda: array("q"))
        self._threads: dict[tuple[Any, Any], int] = {}
        self.recognised = False
        self.damaged_events = 0
        adders: dict[tuple[str, ...], Callable[[Event, int, int], None]] = {
            ("cpu_op", "Operator", "CPU functions"): self._add_operator,
            ("user_annotation",): self._add_range,
            ("python_function",): self._add_python_call,
            ("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "Runtime"): self._add_call,
            ("kernel", "Kernel"): partial(self._add_work, model.KERNEL),
            ("gpu_memset", "Memset"): partial(self._add_work, model.OTHER_WORK),
            ("gpu_memcpy", "Memcpy"): partial(self._add_work, None),
        }
        self._adders: dict[object, Callable[[Event, int, int], None]] = {
            category: add for categories, add in adders.items() for category in categories
        }

    def add(self, events: list[Event]) -> None:
        for event in events:
            # The profiler that came before Kineto has no categories, and calls its process "CPU functions".
            if event.ph == "X" and (add := self._adders.get(event.cat or event.pid)):
                self.recognised = True
                start, duration = event.ts, event.dur
                if (
                    start is not None
                    and duration is not None
                    and start.is_finite()
                    and start.copy_abs() < _MAX_START_US
                    and abs(duration) < _MAX_DURATION_US
                ):
                    start_ns = round(start * 1000)
                    add(event, start_ns, start_ns + max(round(duration * 1000), 0))
                else:
                    self.damaged_events += 1

    def _thread(self, event: Event) -> int:
        return self._threads.setdefault((event.pid, event.tid), len(self._threads))

    def _add_range(self, event: Event, start: int, end: int) -> None:
        self._rows[Ranges].extend((start, end, self._number(event.name), self._thread(event), NO_NAME, NOTHING))

    def _add_operator(self, event: Event, start: int, end: int) -> None:
        if _OLD_RANGE.match(event.name):
            self._add_range(event, start, end)
            return
        arguments, thread = event.args or _NO_ARGUMENTS, self._thread(event)
        shapes = arguments.shapes or arguments.old_shapes
        shapes_name = self._number(_tidy_shapes(bytes(shapes)[: model.MAX_NAME_CHARACTERS])) if shapes else NO_NAME
        self._rows[Operators].extend((start, end, self._number(event.name), thread, shapes_name))
        if arguments.call_stack and (line := self._frames.of_stack(arguments.call_stack)):
            self._rows[HostRows].extend((start, end, line, thread))

    def _add_python_call(self, event: Event, start: int, end: int) -> None:
        call_site = self._frames.of_call_site((event.args or _NO_ARGUMENTS).called_from)
        if line := self._frames.of_function(event.name) or call_site:
            self._rows[HostRows].extend((start, end, line, self._thread(event)))

    def _add_call(self, event: Event, start: int, end: int) -> None:
        correlation = _whole_number((event.args or _NO_ARGUMENTS).correlation, NOTHING)
        self._rows[Calls].extend((start, end, self._number(event.name), self._thread(event), correlation))

    def _add_work(self, kind: int | None, event: Event, start: int, end: int) -> None:
        """A copy comes with no `kind`, since its name says which way it went."""
        arguments, name = event.args or _NO_ARGUMENTS, self._number(event.name)
        kind, memory = _copy_kind(event.name) if kind is None else (kind, model.UNKNOWN_MEMORY)
        device = _whole_number(arguments.device, _whole_number(event.pid, 0))
        correlation, size = _whole_number(arguments.correlation, NOTHING), _whole_number(arguments.size, 0)
        self._rows[Work].extend((start, end, name, device, kind, correlation, name, size, memory))

    def finished[Table: Rows](self, table: type[Table]) -> Table:
        numbers = np.frombuffer(self._rows.pop(table, b""), np.int64).reshape(-1, len(fields(table)))
        rows = table(*(column.copy() for column in numbers.T))
        # Kineto writes 0 for a time that CUPTI did not give it.
        timed = rows.start != 0
        if timed.any() and not timed.all() and rows.start[timed].min() > _HOUR_NS:
            self.damaged_events += len(rows) - int(timed.sum())
            return rows.take(timed)
        return rows

    def pid(self) -> int:
        pids = Counter(pid for pid, _ in self._threads)
        return _whole_number(max(pids, key=pids.__getitem__, default=0), 0)


def _whole_number[Otherwise: int | None](value: object, otherwise: Otherwise) -> int | Otherwise:
    if isinstance(value, str) and value.isdecimal() and len(value) < 18:
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 <= value < model.TIME_LIMIT else otherwise


@lru_cache(maxsize=64)
def _copy_kind(name: str) -> tuple[int, int]:
    """From such a name as "Memcpy HtoD (Pageable -> Device)". ROCm does not say what the host's memory was."""
    kind = next((kind for kind, pattern in _COPY_KINDS.items() if pattern.search(name)), model.OTHER_WORK)
    return kind, model.PAGEABLE if "Pageable" in name else model.PINNED if "Pinned" in name else model.UNKNOWN_MEMORY


@lru_cache(maxsize=4096)
def _tidy_shapes(text: bytes) -> str:
    """The shapes in one spelling, or no text if no input has one."""
    packed = b"".join(text.split()).decode(errors="replace")
    return packed.replace(",", ", ") if re.search("[0-9]", packed) else ""


def _gpus(properties: object) -> dict[int, Gpu]:
    return {
        _whole_number(gpu.get("id"), position): Gpu(name, _whole_number(gpu.get("computeMajor"), None))
        for position, gpu in enumerate(properties if isinstance(properties, list) else ())
        if isinstance(gpu, dict) and isinstance(name := gpu.get("name"), str)
    }


def _number_our_steps(path: Path, ranges: Ranges, recording: Recording) -> None:
    """A range of `record_function` carries no number, but the name of a run's trace has those of its steps."""
    steps = np.flatnonzero(ranges.name == recording.names.number("step"))
    if (named := _OUR_FILE.fullmatch(path.name)) and len(steps) == int(named[2] or named[1]) - int(named[1]) + 1:
        ranges.payload[steps[np.argsort(ranges.start[steps])]] = int(named[1]) + np.arange(len(steps))
