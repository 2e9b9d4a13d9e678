"""Turns batches of rows into columns. Each function raises on a row of the wrong shape, and changes nothing."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .records import MAX_NUMBER, Row, is_number

Array = NDArray[Any]
Columns = dict[str, Array]

PHASES = ("data", "forward", "backward", "optimizer")
EVENTS = ("gc_ns", "compile", "alloc_retry", "checkpoint", "epoch_start", "nested", "window", "error")
COUNTS = ("samples", "tokens", "flops")
MEMORY = {
    "peak_bytes": "GPU peak",
    "allocated_bytes": "GPU allocated",
    "reserved_bytes": "GPU reserved",
    "rss_bytes": "host resident",
}

_MAX_STEP = 2**53
_OPTIONAL = {"gap_ns", "probe_ns", *COUNTS, *MEMORY}
_NOTHING: Row = {}


@dataclass
class SpanTotal:
    count: float = 0
    total_ns: float = 0
    worst_ns: float = 0
    """The most that it took in one step."""
    worst_step: int | None = None

    def add(self, other: "SpanTotal") -> None:
        self.count += other.count
        self.total_ns += other.total_ns
        if other.worst_ns > self.worst_ns:
            self.worst_ns, self.worst_step = other.worst_ns, other.worst_step


def positions_by_stage(rows: list[Row]) -> dict[str, list[int]]:
    stages = list(map(itemgetter("stage"), rows))
    names = set(stages)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("stage")
    if len(names) == 1:
        return {stages[0]: list(range(len(rows)))}
    positions = defaultdict(list)
    for position, stage in enumerate(stages):
        positions[stage].append(position)
    return positions


def step_numbers(rows: list[Row]) -> Array:
    numbers = _required(rows, "step")
    if numbers.max(initial=0) > _MAX_STEP:
        raise OverflowError("step")
    return numbers


def step_columns(rows: list[Row]) -> Columns:
    """A column for each key that any of `rows` has, with NaN where a row lacks it."""
    keys = set().union(*rows)
    columns = {key: _required(rows, key) for key in ("start_us", "duration_ns")}
    columns |= _optional(rows, keys & _OPTIONAL)
    columns |= _nested(rows, "host_ns", PHASES)
    return columns | (_nested(rows, "events", EVENTS) if "events" in keys else {})


def device_columns(rows: list[Row]) -> Columns:
    return _nested(rows, "device_ns", (*PHASES, "other"))


def span_totals(rows: list[Row]) -> dict[str, SpanTotal]:
    totals: dict[str, list[Any]] = {}
    for row in rows:
        for name, (count, elapsed) in row.get("spans", _NOTHING).items():
            if name not in totals:
                totals[name] = [0, 0, 0, None]
            total = totals[name]
            total[0] += count
            total[1] += elapsed
            if elapsed > total[2]:
                total[2:] = elapsed, int(row["step"]) if "step" in row else None
    # Testing the worst row, not the sum, keeps a batch sound when each of its rows is.
    if not all(
        is_number(total[2]) and abs(total[0]) + abs(total[1]) <= MAX_NUMBER * len(rows) for total in totals.values()
    ):
        raise OverflowError("spans")
    return {name: SpanTotal(*total) for name, total in totals.items()}


def _nested(rows: list[Row], key: str, names: tuple[str, ...]) -> Columns:
    inner = list(map(dict.get, rows, repeat(key), repeat(_NOTHING)))
    if set(map(type, inner)) - {dict}:
        raise TypeError(key)
    present = set().union(*inner).intersection(names)
    return {f"{key}.{name}": column for name, column in _optional(inner, present).items()}


def _required(rows: list[Row], key: str) -> Array:
    column = _numbers(map(itemgetter(key), rows), len(rows))
    if np.isnan(column).any():
        raise ValueError(key)
    return column


def _optional(rows: list[Row], keys: set[str]) -> Columns:
    return {key: _numbers(map(dict.get, rows, repeat(key), repeat(np.nan)), len(rows)) for key in keys}


def _numbers(values: Iterable[Any], count: int) -> Array:
    column = np.fromiter(values, np.float64, count)
    if (np.abs(column) > MAX_NUMBER).any():
        raise OverflowError
    return np.maximum(column, 0, out=column)
