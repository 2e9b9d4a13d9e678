"""Says what a process's threads were doing at given moments: in which range, operator and line."""

from functools import cached_property
from typing import Any

import numpy as np

from .intervals import NOTHING, Array, groups, innermost, last_at_or_before, pick
from .known_names import ATEN_OPERATOR, STEP
from .model import KERNEL, NO_NAME, HostRows, Process, Recording
from .steps import find_steps

LONG_CALL_NS = 200_000


class Nesting:
    """Which of a table's rows is the innermost, on each thread and at each moment."""

    def __init__(self, rows: HostRows) -> None:
        self.rows = rows
        self._threads: dict[int, tuple[Array, Array]] = {}
        for thread, own in groups(rows.thread):
            moments, owners = innermost(rows.start[own], rows.end[own])
            self._threads[thread] = moments, pick(own, owners, NOTHING)

    def row_at(self, threads: Array, moments: Array) -> Array:
        found = np.full(len(moments), NOTHING)
        for thread, asked in groups(threads) if self._threads else ():
            if thread in self._threads:
                changes, owners = self._threads[thread]
                found[asked] = pick(owners, last_at_or_before(changes, moments[asked]), NOTHING)
        return found

    def name_at(self, threads: Array, moments: Array) -> Array:
        return pick(self.rows.name, self.row_at(threads, moments), NO_NAME)

    def changes(self) -> list[Array]:
        return [moments for moments, _ in self._threads.values()]

    def own_time(self) -> Array:
        """For each row, the time for which it was the innermost."""
        time = np.zeros(len(self.rows) + 1, np.int64)  # NOTHING is the last position
        for moments, owners in self._threads.values():
            np.add.at(time, owners[:-1], np.diff(moments))
        return time[:-1]


class Host:
    """One process, with what has been worked out about its threads."""

    def __init__(self, process: Process, recording: Recording) -> None:
        self.process, self.names = process, recording.names
        self.steps = find_steps(process, self.names)

    @cached_property
    def main_thread(self) -> int:
        """The thread of the steps, or else the one that came first."""
        process = self.process
        for rows in (self.steps.ranges, process.operators, process.ranges, process.calls):
            if len(rows):
                return int(rows.thread[rows.start.argmin()])
        return NOTHING

    @cached_property
    def training_threads(self) -> Array:
        """Those that keep the GPU waiting when they wait. A thread that only fetches or copies batches does not."""
        return np.union1d(self.process.launching_thread[self.process.work.kind == KERNEL], [self.main_thread])

    @cached_property
    def ranges(self) -> Nesting:
        """Steps are left out, since they hold everything, and so are the operators among a capture's ranges."""
        ranges = self.process.ranges
        is_operator = np.isin(ranges.name, self.process.operators.name)
        return Nesting(ranges.take(~is_operator & ~self.names.match(STEP, ranges.name)))

    @cached_property
    def operators(self) -> Nesting:
        return Nesting(self.process.operators)

    @cached_property
    def called_operators(self) -> Nesting:
        """The operators that the user's code called: `aten::item`, rather than what that calls in turn."""
        operators = self.process.operators
        return Nesting(operators.take(self.names.match(ATEN_OPERATOR, operators.name)).outermost())

    @cached_property
    def long_calls(self) -> Nesting:
        """Such as a cudaMalloc, or the loading of a library of kernels."""
        return Nesting(self.process.calls.take(self.process.calls.duration >= LONG_CALL_NS))

    @cached_property
    def lines(self) -> Nesting:
        return Nesting(self.process.lines)

    def place_at(self, threads: Array, moments: Array) -> list[Array]:
        """The names of the range, the operator and the line."""
        in_range, line = self.range_and_line_at(threads, moments)
        return [in_range, self.operator_at(threads, moments), line]

    def range_and_line_at(self, threads: Array, moments: Array) -> list[Array]:
        """The autograd thread has no range or line of the user's, so it borrows those of the main thread."""
        main = np.full(len(moments), self.main_thread)
        return [_first_name(moments, (rows, threads), (rows, main)) for rows in (self.ranges, self.lines)]

    def operator_at(self, threads: Array, moments: Array) -> Array:
        return _first_name(moments, (self.called_operators, threads), (self.operators, threads))


def _first_name(moments: Array, *choices: tuple[Nesting, Array]) -> Array:
    """For each moment, the name from the first of these tables that has one on its thread."""
    name = np.full(len(moments), NO_NAME)
    for nesting, threads in choices:
        unnamed = name == NO_NAME
        name[unnamed] = nesting.name_at(threads[unnamed], moments[unnamed])
    return name


def place_keys(recording: Recording, call: int, in_range: int, operator: int, line: int) -> dict[str, Any]:
    """A place as JSON. With a `function`, the line is where that function begins."""
    names = recording.names
    keys: dict[str, Any] = {"call": names[call], "range": names[in_range], "operator": names[operator]}
    if frame := recording.frames.get(line):
        keys |= frame._asdict()
    return {key: value for key, value in keys.items() if value != ""}


def describe_line(place: dict[str, Any]) -> str:
    line = f"{place['file']}:{place['line']}" if "file" in place else ""
    return f"{place['function']} ({line})" if "function" in place else line


def describe_place(place: dict[str, Any]) -> str:
    """Such as "cudaMalloc from aten::add at train.py:40, in `forward`", or no text where nothing is known."""
    callers = " from ".join(place[key] for key in ("call", "operator") if key in place)
    code = (" in " if "function" in place else " at ").join(filter(None, [callers, describe_line(place)]))
    return ", in ".join(filter(None, [code, f"`{place['range']}`" if "range" in place else ""]))
