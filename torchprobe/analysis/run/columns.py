"""Turns batches of rows into columns. Each function raises on a row that makes no sense, and changes nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from torchprobe.events import MAX_SPAN_NAMES, OTHER_SPANS, PHASES
from torchprobe.rundir.schema import PAUSE_KINDS, DeviceRow, LoaderSettings, Pauses, Spans, StepRow

from .records import MAX_NUMBER

Array = NDArray[Any]
Columns = dict[str, Array]

PARTS = (*PHASES, "other", "gap")
"""Where a step's time can be. `other` is in the step and in no phase, and `gap` is between it and the step before."""
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER, GAP = range(len(PARTS))
EVENTS = ("gc_ns", "compile", "alloc_retry", "checkpoint", "epoch_start", "nested", "window", "watched", "error")
COUNTS = ("samples", "tokens", "flops")
MEMORY = {
    "peak_bytes": "GPU peak",
    "allocated_bytes": "GPU allocated",
    "reserved_bytes": "GPU reserved",
    "rss_bytes": "host resident",
    "main_bytes": "host, not from files",
    "workers_bytes": "loader workers",
}
MAX_TRIALS = 200
"""Later trials of a sweep are reported together."""

_MAX_STEP = 2**53
_NUMBER_FIELDS = slice(StepRow.__struct_fields__.index("step"), StepRow.__struct_fields__.index("host_ns"))


@dataclass
class SpanTotal:
    count: float = 0
    total_ns: float = 0
    worst_ns: float = 0
    """The most that it took in one step."""
    worst_step: int | None = None

    def add(self, other: SpanTotal) -> None:
        self.count += other.count
        self.total_ns += other.total_ns
        if other.worst_ns > self.worst_ns:
            self.worst_ns, self.worst_step = other.worst_ns, other.worst_step


@dataclass
class StageRows:
    """The steps of one stage, in one trial, on one rank.

    Beside the table's own columns there are `attempt`, `line`, and `age`, which counts the stage's steps from the
    start of the attempt or trial. The event `watched` marks the steps that are in the table of syncs.
    """

    stage: str
    trial: int
    columns: Columns
    spans: dict[str, SpanTotal]
    loader: LoaderSettings | None = None
    """Of the latest epoch."""

    def __len__(self) -> int:
        return len(self.columns["step"])

    def __getitem__(self, name: str) -> Array:
        """A column, with 0 for the rows that lack it."""
        if name not in self.columns:
            return np.broadcast_to(0.0, len(self))
        column = self.columns[name]
        return np.fmax(column, 0) if np.isnan(column.min()) else column

    def had(self, event: str) -> Array:
        return self.columns[name] > 0 if (name := f"events.{event}") in self.columns else np.zeros(len(self), bool)

    @property
    def label(self) -> str:
        """Its key in the report's `stages`."""
        later = " and later" if self.trial == MAX_TRIALS else ""
        return f"{self.stage} (trial {self.trial}{later})" if self.trial else self.stage


def step_batch(replaced: dict[tuple[str, int], Array], rows: list[StepRow]) -> tuple[int, list[StageRows]]:
    """The number of rows, and their columns by stage and trial. `replaced` has the step numbers to leave out."""
    parts = []
    for stage, lines, own in _by_stage(rows):
        columns = _columns([astuple(row)[_NUMBER_FIELDS] for row in own], StepRow.__struct_fields__[_NUMBER_FIELDS])
        if columns["step"].max() > _MAX_STEP:
            raise OverflowError("step")
        columns |= _nested(own, "host_ns") | _nested(own, "events") | _pauses([row.pauses_ns for row in own])
        columns["line"] = lines
        trials = np.fmin(np.fmax(columns.get("trial", np.zeros(len(own))), 0), MAX_TRIALS).astype(int)
        for trial in np.flatnonzero(np.bincount(trials)).tolist():
            kept = trials == trial
            if (stage, trial) in replaced:
                kept &= positions_in(replaced[stage, trial], columns["step"]) < 0
            if kept.all():
                parts.append(_stage_rows(stage, trial, columns, own))
            elif len(at := np.flatnonzero(kept)):
                chosen = {name: column[at] for name, column in columns.items()}
                parts.append(_stage_rows(stage, trial, chosen, [own[row] for row in at]))
    return len(rows), parts


def _stage_rows(stage: str, trial: int, columns: Columns, rows: list[StepRow]) -> StageRows:
    loader = next((row.loader for row in reversed(rows) if row.loader), None)
    return StageRows(stage, trial, columns, span_totals([row.spans for row in rows], columns["step"]), loader)


def device_batch(rows: list[DeviceRow]) -> dict[str, Columns]:
    return {
        stage: _columns([(row.step,) for row in own], ("step",)) | _nested(own, "device_ns") | _nested(own, "queue_ns")
        for stage, _, own in _by_stage(rows)
    }


def span_totals(by_row: Sequence[Spans | None], steps: Array | None = None) -> dict[str, SpanTotal]:
    names: list[str] = []
    pairs: list[tuple[float, float]] = []
    ends = []
    for spans in by_row:
        if spans:
            names += spans
            pairs += spans.values()
        ends.append(len(pairs))
    # Most steps have the same spans in the same order, and then no name has to be looked up.
    repeats = len(by_row) if by_row and names == names[: ends[0]] * len(by_row) else 1
    pattern = names[: len(names) // repeats]
    codes_by_name = {name: code for code, name in enumerate(dict.fromkeys(pattern))}
    codes = np.tile(np.array([codes_by_name[name] for name in pattern], np.intp), repeats)
    counts, elapsed = _floats(pairs, 2)
    worst = np.zeros(len(codes_by_name))
    np.maximum.at(worst, codes, elapsed)
    worst_steps: dict[int, int] = {}
    if steps is not None:
        at = np.flatnonzero((elapsed == worst[codes]) & (elapsed > 0))[::-1]
        rows = np.searchsorted(ends, at, "right")
        worst_steps = dict(zip(codes[at].tolist(), steps[rows].astype(int).tolist(), strict=True))
    totals = zip(np.bincount(codes, counts).tolist(), np.bincount(codes, elapsed).tolist(), worst.tolist(), strict=True)
    return {
        name: SpanTotal(*total, worst_steps.get(code))
        for (name, code), total in zip(codes_by_name.items(), totals, strict=True)
    }


def span_slot(totals: dict[str, SpanTotal], name: str) -> SpanTotal:
    """The total to which `name` counts. Names that never repeat must not fill the memory."""
    if name not in totals and len(totals) >= MAX_SPAN_NAMES:
        name = OTHER_SPANS
    return totals.get(name) or totals.setdefault(name, SpanTotal())


def add_spans(totals: dict[str, SpanTotal], more: dict[str, SpanTotal]) -> None:
    for name, total in more.items():
        span_slot(totals, name).add(total)


def positions_in(ascending: Array, wanted: Array) -> Array:
    """Where each of `wanted` last stands, or -1."""
    positions = np.searchsorted(ascending, wanted, side="right") - 1
    return np.where(ascending[positions] == wanted, positions, -1)


def _by_stage(rows: list[Any]) -> list[tuple[str, Array, list[Any]]]:
    """Each stage, the positions of its rows, and those rows."""
    if len({row.stage for row in rows}) == 1:
        return [(rows[0].stage, np.arange(len(rows), dtype=np.int32), rows)]
    positions = defaultdict(list)
    for position, row in enumerate(rows):
        positions[row.stage].append(position)
    return [(stage, np.array(at, np.int32), [rows[row] for row in at]) for stage, at in positions.items()]


def _nested(rows: list[Any], key: str) -> Columns:
    inner = list(map(attrgetter(key), rows))
    if (first := next(filter(None, inner), None)) is None:
        return {}
    blank = type(first)()
    columns = _columns([astuple(row or blank) for row in inner], first.__struct_fields__)
    return {f"{key}.{name}": column for name, column in columns.items()}


def _pauses(by_row: list[Pauses | None]) -> Columns:
    columns: Columns = defaultdict(lambda: np.zeros(len(by_row)))
    for position, pauses in enumerate(by_row if any(by_row) else ()):
        for kind, parts in (pauses or {}).items():
            for part, elapsed in parts.items():
                if kind in PAUSE_KINDS and part in PARTS and 0 <= elapsed <= MAX_NUMBER:
                    columns[f"pauses_ns.{kind}.{part}"][position] = elapsed
    return dict(columns)


def _columns(tuples: list[Any], names: tuple[str, ...]) -> Columns:
    """A column for each of `names` that is a number in any of the tuples."""
    table = _floats(tuples, len(names))
    absent = np.asarray(np.isnan(table).all(axis=1))
    return {name: table[at].copy() for at, name in enumerate(names) if not absent[at]}


def _floats(tuples: list[Any], width: int) -> Array:
    """Tuples of up to 15 floats as an array, with a column for each tuple.

    This is several times quicker than any way that numpy has of taking Python's floats. In MessagePack each of the
    tuples has the same size: one byte, and then a tag and eight bytes for each float.
    """
    layout = np.dtype([("header", "u1"), ("items", [("tag", "u1"), ("value", ">f8")], (width,))])
    packed = msgspec.msgpack.encode(tuples)
    records = np.frombuffer(packed, layout, offset=len(packed) - len(tuples) * layout.itemsize)
    table = records["items"]["value"].reshape(-1, width).T.astype(float, order="C")
    if np.fmax.reduce(table, axis=None, initial=0) > MAX_NUMBER:
        raise OverflowError
    return np.asarray(np.maximum(table, 0, out=table))
