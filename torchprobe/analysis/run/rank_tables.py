"""One rank's tables, with its attempts merged."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from torchprobe.errors import InputError
from torchprobe.rundir.layout import RankFolder

from . import columns
from .columns import Array, Columns, SpanTotal
from .records import Reader, Row

MAX_RANK_BYTES = 8 * 2**30
MAX_STAGES = 1000
MAX_SPAN_NAMES = 20_000
OTHER_SPANS = "(other spans)"


@dataclass
class Steps:
    """One stage on one rank. Beside the table's own columns there are `attempt`, `line` and `age`, which counts
    the stage's steps from the start of the attempt."""

    columns: Columns
    spans: dict[str, SpanTotal]

    def __len__(self) -> int:
        return len(self.columns["step"])

    def __getitem__(self, name: str) -> Array:
        """A column, with 0 for the rows that lack it."""
        if name not in self.columns:
            return np.broadcast_to(0.0, len(self))
        return np.fmax(self.columns[name], 0)

    def had(self, event: str) -> Array:
        return self[f"events.{event}"] > 0


@dataclass
class RankTables:
    about: Row
    """Of the latest attempt."""
    attempts: int
    stages: dict[str, Steps] = field(default_factory=dict)
    outside_spans: dict[str, SpanTotal] = field(default_factory=dict)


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
    attempts = folder.attempts()[-1 if reader.tail_bytes else 0 :]
    tables = RankTables(reader.about(folder.path / f"attempt.{max(attempts, default=0)}.json"), len(attempts))
    parts: dict[str, list[Columns]] = defaultdict(list)
    spans: dict[str, dict[str, SpanTotal]] = defaultdict(dict)
    superseded: dict[str, Array] = {}
    for attempt in reversed(attempts):
        device = _read_device(folder.table("device", attempt), reader)
        for stage, part in _read_steps(folder.table("steps", attempt), reader, superseded, spans).items():
            part["attempt"] = np.full(len(part["step"]), attempt, np.int32)
            parts[stage].insert(0, part | _aligned(device.pop(stage, {}), part["step"]))
            if attempt != attempts[0]:
                superseded[stage] = np.union1d(superseded.get(stage, []), part["step"])
        check_stage_count(len(parts), folder.path)
        for totals in reader.table(folder.table("outside", attempt), columns.span_totals):
            add_spans(tables.outside_spans, totals)
    tables.stages = {stage: Steps(_joined(parts[stage]), spans[stage]) for stage in parts}
    return tables


def span_slot(totals: dict[str, SpanTotal], name: str) -> SpanTotal:
    """The total to which `name` counts. Names that never repeat must not fill the memory."""
    if name not in totals and len(totals) >= MAX_SPAN_NAMES:
        name = OTHER_SPANS
    return totals.get(name) or totals.setdefault(name, SpanTotal())


def add_spans(totals: dict[str, SpanTotal], more: dict[str, SpanTotal]) -> None:
    for name, total in more.items():
        span_slot(totals, name).add(total)


def _read_steps(
    path: Path, reader: Reader, superseded: dict[str, Array], spans: dict[str, dict[str, SpanTotal]]
) -> dict[str, Columns]:
    def convert(rows: list[Row]) -> tuple[int, dict[str, tuple[Columns, dict[str, SpanTotal]]]]:
        converted = {}
        for stage, positions in columns.positions_by_stage(rows).items():
            own = list(map(rows.__getitem__, positions))
            part = {"step": columns.step_numbers(own), "line": np.array(positions, np.int32)}
            if stage in superseded:
                counts = _positions_in(superseded[stage], part["step"]) < 0
                own, part = list(compress(own, counts)), {name: column[counts] for name, column in part.items()}
            if own:
                converted[stage] = part | columns.step_columns(own), columns.span_totals(own)
        return len(rows), converted

    parts, lines_read = defaultdict(list), 0
    for line_count, converted in reader.table(path, convert):
        for stage, (part, totals) in converted.items():
            part["line"] += lines_read
            parts[stage].append(part)
            add_spans(spans[stage], totals)
        lines_read += line_count
        check_stage_count(len(parts), path)
    stages = {stage: _joined(batches) for stage, batches in parts.items()}
    for part in stages.values():
        part["age"] = np.arange(len(part["step"]), dtype=np.int32)
    return stages


def _read_device(path: Path, reader: Reader) -> dict[str, Columns]:
    def convert(rows: list[Row]) -> dict[str, Columns]:
        stages = {stage: list(map(rows.__getitem__, at)) for stage, at in columns.positions_by_stage(rows).items()}
        return {
            stage: {"step": columns.step_numbers(own)} | columns.device_columns(own) for stage, own in stages.items()
        }

    parts = defaultdict(list)
    for converted in reader.table(path, convert):
        for stage, part in converted.items():
            parts[stage].append(part)
        check_stage_count(len(parts), path)
    return {stage: _joined(batches) for stage, batches in parts.items()}


def _aligned(table: Columns, steps: Array) -> Columns:
    """The rows of `table` for `steps`, with NaN where it has none."""
    if not table:
        return {}
    numbers = table.pop("step")
    order = np.argsort(numbers, kind="stable")
    found = _positions_in(numbers[order], steps)
    return {name: np.where(found < 0, np.nan, table.pop(name)[order[found]]) for name in list(table)}


def _positions_in(ascending: Array, wanted: Array) -> Array:
    """Where each of `wanted` last stands, or -1."""
    positions = np.searchsorted(ascending, wanted, side="right") - 1
    return np.where(ascending[positions] == wanted, positions, -1)


def _joined(parts: list[Columns]) -> Columns:
    """Empties `parts` a column at a time, so that a long run is never in memory twice."""
    lengths = [len(part["step"]) for part in parts]
    return {
        name: np.concatenate(
            [part.pop(name) if name in part else np.full(n, np.nan) for part, n in zip(parts, lengths, strict=True)]
        )
        for name in set().union(*parts)
    }
