"""One rank's tables, with its attempts merged."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from torchprobe.errors import InputError
from torchprobe.rundir.layout import RankFolder
from torchprobe.rundir.schema import DeviceRow, OutsideRow, StepRow

from .columns import (
    Array,
    Columns,
    SpanTotal,
    StageRows,
    add_spans,
    device_batch,
    positions_in,
    span_totals,
    step_batch,
)
from .records import Reader, Row, is_number

MAX_RANK_BYTES = 8 * 2**30
MAX_STAGES = 1000

StageKey = tuple[str, int]
"""A stage and a trial."""


@dataclass
class RankProcess:
    """One attempt: a process that wrote into the rank's folder. Times are in microseconds since 1970."""

    attempt: int
    about: Row
    steps_start_us: float | None = None
    """When its first step began, and None if it has no steps."""
    steps_end_us: float = 0
    ending: OutsideRow | None = None
    """The time after its last step, if it lived to close its Probe."""
    repeated_ns: float = 0
    """The time of the steps that a later attempt ran again."""
    is_cut: bool = False
    """Only the end of its table was read."""
    numbers: dict[StageKey, Array] = field(default_factory=dict)
    """Its step numbers, in ascending order."""

    def overlaps(self, other: RankProcess) -> bool:
        """Whether both were making steps at the same time."""
        if self.steps_start_us is None or other.steps_start_us is None:
            return False
        return self.steps_start_us < other.steps_end_us and other.steps_start_us < self.steps_end_us


@dataclass
class RankTables:
    processes: list[RankProcess]
    """Oldest first."""
    stages: list[StageRows]
    outside_spans: dict[str, SpanTotal]


def table_bytes(folder: RankFolder) -> int:
    paths = (folder.table(name, attempt) for attempt in folder.attempts() for name in ("steps", "device", "outside"))
    size = sum(path.stat().st_size for path in paths if path.is_file())
    if size > MAX_RANK_BYTES:
        raise InputError(f"the tables in {folder.path} are over the limit of {MAX_RANK_BYTES // 2**30} GiB a rank.")
    return size


def check_stage_count(count: int, path: Path) -> None:
    if count > MAX_STAGES:
        raise InputError(f"{path} has more than the limit of {MAX_STAGES:,} stages.")


def read_rank(folder: RankFolder, reader: Reader) -> RankTables:
    """A reader of tails reads the latest attempt only."""
    attempts = folder.attempts()[-1 if reader.tail_bytes else 0 :] or [0]
    tables = RankTables([], [], {})
    parts: dict[StageKey, list[StageRows]] = defaultdict(list)
    for attempt in reversed(attempts):
        process = RankProcess(attempt, reader.about(folder.path / f"attempt.{attempt}.json"))
        stages = _steps_that_count(folder.table("steps", attempt), reader, process, tables.processes, len(attempts) > 1)
        device = _read_device(folder.table("device", attempt), reader)
        for key, rows in stages.items():
            rows.columns["attempt"] = np.full(len(rows), attempt, np.int32)
            rows.columns |= _aligned(device.get(rows.stage, {}), rows.columns["step"])
            parts[key].insert(0, rows)
        check_stage_count(len(parts), folder.path)
        for totals, ending in reader.table(folder.table("outside", attempt), _outside_batch, OutsideRow):
            add_spans(tables.outside_spans, totals)
            process.ending = ending or process.ending
        tables.processes.insert(0, process)
    tables.stages = list(map(_merged, parts.values()))
    return tables


def _steps_that_count(
    path: Path, reader: Reader, process: RankProcess, later: list[RankProcess], keep_numbers: bool
) -> dict[StageKey, StageRows]:
    """The steps of `process` that no later attempt ran again. This also fills in what `process` says of its steps."""
    stages = _read_steps(path, reader, {})
    process.is_cut = reader.skipped_bytes(path) > 0
    if not stages:
        return stages
    process.steps_start_us = min(float(rows["start_us"].min()) for rows in stages.values())
    process.steps_end_us = max(float((rows["start_us"] + rows["duration_ns"] / 1e3).max()) for rows in stages.values())
    process.numbers = {key: np.unique(rows["step"]) for key, rows in stages.items() if keep_numbers}
    restarts = [other for other in later if _is_restart(process, other)]
    replaced = {
        key: np.unique(np.concatenate(numbers))
        for key in stages
        if (numbers := [other.numbers[key] for other in restarts if key in other.numbers])
    }
    for key, repeated in replaced.items():
        rows = stages[key]
        spent_ns = rows["duration_ns"] + rows["probe_ns"] + rows["gap_ns"] * (rows["line"] > 0)
        process.repeated_ns += float(spent_ns[positions_in(repeated, rows["step"]) >= 0].sum())
    # The totals of spans cannot be taken apart again, so a table with repeated steps is read a second time.
    return _read_steps(path, reader, replaced) if process.repeated_ns else stages


def _is_restart(earlier: RankProcess, later: RankProcess) -> bool:
    """Whether `later` took over from `earlier`, rather than running beside it or being another job."""
    if earlier.overlaps(later):
        return False
    resumed = any(later.numbers[key][0] > own[0] for key, own in earlier.numbers.items() if key in later.numbers)
    return resumed or earlier.about["job"] == later.about["job"]


def _read_steps(path: Path, reader: Reader, replaced: dict[StageKey, Array]) -> dict[StageKey, StageRows]:
    parts: dict[StageKey, list[StageRows]] = defaultdict(list)
    lines_read = 0
    for line_count, batch in reader.table(path, partial(step_batch, replaced), StepRow):
        for rows in batch:
            rows.columns["line"] += lines_read
            if earlier := parts[rows.stage, rows.trial]:
                add_spans(earlier[0].spans, rows.spans)
                rows.spans = {}
            earlier.append(rows)
        lines_read += line_count
        check_stage_count(len(parts), path)
    stages = {key: _merged(batches) for key, batches in parts.items()}
    for rows in stages.values():
        positions = np.arange(len(rows), dtype=np.int32)
        rows.columns["age"] = positions - np.maximum.accumulate(positions * (np.diff(rows["trial"], prepend=0) != 0))
    return stages


def _read_device(path: Path, reader: Reader) -> dict[str, Columns]:
    parts = defaultdict(list)
    for converted in reader.table(path, device_batch, DeviceRow):
        for stage, part in converted.items():
            parts[stage].append(part)
        check_stage_count(len(parts), path)
    return {stage: _joined(batches) for stage, batches in parts.items()}


def _outside_batch(rows: list[OutsideRow]) -> tuple[dict[str, SpanTotal], OutsideRow | None]:
    ending = next((row for row in reversed(rows) if is_number(row.end_us)), None)
    return span_totals([row.spans for row in rows]), ending


def _aligned(table: Columns, steps: Array) -> Columns:
    """The rows of `table` for `steps`, with NaN where it has none."""
    times = {name: column for name, column in table.items() if name != "step"}
    if not times or np.array_equal(table["step"], steps):
        return times
    order = np.argsort(table["step"], kind="stable")
    found = positions_in(table["step"][order], steps)
    return {name: np.where(found < 0, np.nan, column[order[found]]) for name, column in times.items()}


def _merged(parts: list[StageRows]) -> StageRows:
    spans: dict[str, SpanTotal] = {}
    for part in parts:
        add_spans(spans, part.spans)
    loader = next(filter(None, (part.loader for part in reversed(parts))), None)
    return StageRows(parts[0].stage, parts[0].trial, _joined([part.columns for part in parts]), spans, loader)


def _joined(parts: list[Columns]) -> Columns:
    """Empties `parts` a column at a time, so that a long run is never in memory twice."""
    if len(parts) == 1:
        return parts[0]
    lengths = [len(part["step"]) for part in parts]
    return {
        name: np.concatenate(
            [part.pop(name) if name in part else np.full(n, np.nan) for part, n in zip(parts, lengths, strict=True)]
        )
        for name in set().union(*parts)
    }
