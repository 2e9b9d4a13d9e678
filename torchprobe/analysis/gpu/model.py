"""What a capture or a trace holds, in the same tables whichever tool wrote it. Times are in nanoseconds."""

import re
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.errors import InputError

from .intervals import NOTHING, Array, groups, last_at_or_before, not_nested, pick

MAX_ROWS = 50_000_000
MAX_NAMES = 1_000_000
MAX_NAME_CHARACTERS = 1000
MAX_GPUS = 4096
TIME_LIMIT = 4 * 10**18
"""Readers keep every time closer to zero than this, so that the difference of any two fits in 64 bits."""

KERNEL, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, OTHER_WORK = range(5)
"""The kinds of GPU work. The last is a memset, a whole CUDA graph, or a copy of no known direction."""
DIRECTIONS = {HOST_TO_DEVICE: "host_to_device", DEVICE_TO_HOST: "device_to_host", DEVICE_TO_DEVICE: "device_to_device"}
UNKNOWN_MEMORY, PAGEABLE, PINNED = range(3)

NO_NAME = 0


class Names:
    """The tables hold numbers in place of text. This is the text that each stands for."""

    def __init__(self) -> None:
        self._texts = [""]
        self._numbers = {"": NO_NAME}
        self._matches: dict[re.Pattern[str], Array] = {}

    def __getitem__(self, number: int) -> str:
        return self._texts[number]

    def number(self, text: str) -> int:
        number = self._numbers.get(text := text[:MAX_NAME_CHARACTERS])
        if number is None:
            if len(self._texts) > MAX_NAMES:
                raise InputError(f"there are more than the limit of {MAX_NAMES:,} range names and other names.")
            number = self._numbers[text] = len(self._texts)
            self._texts.append(text)
            self._matches.clear()
        return number

    def match(self, pattern: re.Pattern[str], numbers: Array) -> Array:
        """Whether `pattern` is found in each of these names."""
        if pattern not in self._matches:
            self._matches[pattern] = np.array([bool(pattern.search(text)) for text in self._texts])
        return np.take(self._matches[pattern], numbers)


@dataclass
class Rows:
    """A table, as columns of equal length. No row ends before it starts."""

    start: Array
    end: Array
    name: Array

    def __len__(self) -> int:
        return len(self.start)

    @classmethod
    def empty(cls) -> Self:
        return cls(*(np.zeros(0, np.int64) for _ in fields(cls)))

    def take(self, which: Array) -> Self:
        return type(self)(*(getattr(self, column.name)[which] for column in fields(self)))

    @property
    def duration(self) -> Array:
        return np.subtract(self.end, self.start)


@dataclass
class HostRows(Rows):
    thread: Array

    def is_outermost(self) -> Array:
        """For each row, whether no other row of its thread holds it."""
        kept = np.zeros(len(self), bool)
        for _, own in groups(self.thread):
            kept[own[not_nested(self.start[own], self.end[own])]] = True
        return kept

    def outermost(self) -> Self:
        return self.take(self.is_outermost())


@dataclass
class Ranges(HostRows):
    """NVTX ranges, or those of `record_function`."""

    domain: Array
    payload: Array
    """The whole number that the range carries, or NOTHING."""


@dataclass
class Operators(HostRows):
    shapes: Array
    """The name that spells the shapes of the inputs."""


@dataclass
class Calls(HostRows):
    """Calls of CUDA or HIP. The launches and the syncs are among them."""

    correlation: Array


@dataclass
class Work(Rows):
    """Whatever ran on a GPU."""

    device: Array
    kind: Array
    correlation: Array
    """That of the call which launched it, or NOTHING."""
    full_name: Array
    """Nsight's short name of a kernel leaves out the template arguments, which tell its number format."""
    bytes: Array
    host_memory: Array


@dataclass
class LaunchedWork(Work):
    call: Array
    """The row of the call that launched it, or NOTHING where that was not recorded."""
    launched: Array


def with_launches(work: Work, calls: Calls) -> LaunchedWork:
    """The work of one process in order of start. Each process counts its correlation ids from the same number."""
    if np.any(work.start[1:] < work.start[:-1]):
        work = work.take(np.argsort(work.start, kind="stable"))
    # A runtime call shares its id with the driver call inside it. The outer one sorts last, and so is found.
    order = np.lexsort((-calls.start, calls.correlation))
    call = pick(order, last_at_or_before(calls.correlation[order], work.correlation), NOTHING)
    call[(pick(calls.correlation, call, NOTHING) != work.correlation) | (work.correlation == NOTHING)] = NOTHING
    known = call != NOTHING
    launched = np.where(known, pick(calls.start, call, 0), work.start)
    if known.any():
        launched[~known & (work.correlation >= 0) & (work.correlation < work.correlation[known].min())] = -TIME_LIMIT
    return LaunchedWork(**vars(work), call=call, launched=launched)


@dataclass
class Gpu:
    name: str
    compute_major: int | None


@dataclass
class Process:
    pid: int
    rank: int | None
    file: Path
    ranges: Ranges
    operators: Operators
    lines: HostRows
    """The times for which each of the user's functions and lines ran. `Recording.frames` explains their names."""
    calls: Calls
    work: LaunchedWork
    gpus: dict[int, Gpu] = field(default_factory=dict)

    @cached_property
    def launching_thread(self) -> Array:
        """For each row of `work`, or NOTHING."""
        return pick(self.calls.thread, self.work.call, NOTHING)

    def host_span(self) -> tuple[int, int]:
        """From the start of the first range or operator to the end of the last."""
        times = np.concatenate([self.ranges.start, self.ranges.end, self.operators.start, self.operators.end])
        return (int(times.min()), int(times.max())) if len(times) else (0, 0)

    def identity(self) -> dict[str, Any]:
        return {"pid": self.pid, "rank": self.rank}


@dataclass
class Recording:
    kind: str
    """Either "nsys" or "trace"."""
    path: Path
    names: Names = field(default_factory=Names)
    frames: dict[int, Frame] = field(default_factory=dict)
    processes: list[Process] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    nsys_version: str | None = None
    world_size: int | None = None
    is_whole: bool = True
    """False if some of it could not be read."""
