"""Reads a run one rank at a time and keeps only a digest of each, so that memory does not grow with their product."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchprobe.common.units import counted
from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.layout import RankFolder

from .columns import Array, SpanTotal, StageRows
from .figures import Figures, elapsed_ms, job_figures, keep_largest_spans, rank_figures, span_figures
from .finding import Finding
from .input_bound import MIN_MEDIAN_MS, DataWait, data_wait, find_input_bound
from .memory_growth import Growth, find_memory_growth, memory_growth
from .outliers import Outliers, find_outliers
from .rank_tables import check_stage_count, read_rank, table_bytes
from .records import Reader, Row
from .series import Series, make_series
from .stalls import find_stalls
from .stragglers import find_stragglers, rank_profile
from .timing import MIN_STEADY_STEPS, time_steps

_STAGE_ORDER = ("train", "validation", "test", "predict")


@dataclass
class RunAnalysis:
    report: dict[str, Any]
    series: dict[int, Series]
    """Of the main stage, by rank."""


@dataclass
class _StageDigest:
    figures: list[Figures] = field(default_factory=list)
    spans: dict[str, SpanTotal] = field(default_factory=dict)
    series: dict[int, Series] = field(default_factory=dict)
    slow_steps: dict[int, Outliers] = field(default_factory=dict)
    waits: list[DataWait] = field(default_factory=list)
    profiles: dict[int, Array] = field(default_factory=dict)
    growths: dict[int, Growth] = field(default_factory=dict)

    def add(self, rank: int, steps: StageRows, about: Row, may_be_main: bool) -> None:
        timing = time_steps(steps)
        self.figures.append(rank_figures(timing, about, rank))
        keep_largest_spans(self.spans, steps.spans)
        if not may_be_main:
            return
        self.series[rank] = make_series(timing)
        self.slow_steps[rank] = find_outliers(timing, rank)
        if timing.steady.sum() >= MIN_STEADY_STEPS:
            self.waits.append(data_wait(timing))
            self.profiles[rank] = rank_profile(timing)
        if growth := memory_growth(timing):
            self.growths[rank] = growth

    def merge(self, other: "_StageDigest") -> None:
        self.figures += other.figures
        self.waits += other.waits
        keep_largest_spans(self.spans, other.spans)
        for name in ("series", "slow_steps", "profiles", "growths"):
            getattr(self, name).update(getattr(other, name))

    def findings(self, abouts: dict[int, Row], world_size: int) -> list[Finding]:
        device_bytes = min(filter(None, (about["device_bytes"] for about in abouts.values())), default=None)
        return [
            *find_input_bound(self.waits),
            *find_stragglers(self.profiles, {rank: about["host"] for rank, about in abouts.items()}),
            *find_memory_growth(self.growths, device_bytes, world_size > 1),
            *find_stalls(self.slow_steps, world_size),
        ]


def _digest(folder: RankFolder, reader: Reader | None = None) -> Any:
    reader = reader or Reader()
    tables = read_rank(folder, reader)
    about, trains = tables.processes[-1].about, any(rows.stage == "train" for rows in tables.stages)
    digests: dict[str, _StageDigest] = defaultdict(_StageDigest)
    for rows in tables.stages:
        digests[rows.label].add(folder.rank, rows, about, rows.stage == "train" or not trains)
    return about, len(tables.processes), tables.outside_spans, digests, reader.damaged


def _digests(folders: list[RankFolder], reader: Reader) -> Iterator[Any]:
    if not reader.processes or len(folders) == 1:
        yield from (_digest(folder, reader) for folder in folders)
        return
    for folder, digest in zip(folders, reader.processes.map(_digest, folders), strict=True):
        reader.on_read(table_bytes(folder))
        yield digest


def analyse_steps(directory: Path, folders: list[RankFolder], reader: Reader) -> RunAnalysis:
    """Everything that the tables of `folders` tell."""
    digests: dict[str, _StageDigest] = defaultdict(_StageDigest)
    abouts: dict[int, Row] = {}
    outside_spans: dict[str, SpanTotal] = {}
    attempts = 0
    for folder, (about, own_attempts, own_spans, own, damaged) in zip(folders, _digests(folders, reader), strict=True):
        abouts[folder.rank], attempts = about, max(attempts, own_attempts)
        keep_largest_spans(outside_spans, own_spans)
        reader.damaged |= damaged
        for label, digest in own.items():
            digests[label].merge(digest)
        check_stage_count(len(digests), directory)
    if reader.damaged and not digests:
        raise InputError(f"{next(iter(reader.damaged))} holds no record of format {FORMAT}, as UTF-8 JSON.")

    names = sorted(digests, key=lambda name: ((*_STAGE_ORDER, name).index(name), name))
    stages = {name: job_figures(digests[name].figures, digests[name].spans) for name in names}
    main = max(stages, key=lambda name: (name == "train", stages[name]["seconds"]), default=None)
    about = abouts[folders[0].rank]
    world_size = int(min(about["world_size"] or len(folders), 2**31))
    digest = _StageDigest() if main is None else digests[main]
    report = {
        "format": FORMAT,
        "input": "run",
        "path": str(directory),
        "findings": [finding | {"stage": main} for finding in digest.findings(abouts, world_size)],
        "notes": _notes(None if main is None else stages[main], world_size, reader),
        "ranks": len(folders),
        "world_size": world_size,
        "attempts": attempts,
        "device": about["device"],
        "device_bytes": about["device_bytes"],
        "versions": about["versions"],
        "main_stage": main,
        "stages": stages,
        "outside_spans": span_figures(outside_spans),
    }
    return RunAnalysis(report, digest.series)


def _notes(main: Figures | None, world_size: int, reader: Reader) -> list[str]:
    notes = [f"Skipped {counted(count, 'damaged line')} in {path}." for path, count in list(reader.damaged.items())[:5]]
    if len(reader.damaged) > len(notes):
        notes.append(f"{len(reader.damaged) - len(notes):,} more files have damaged lines.")
    if main is None:
        return [*notes, "No step has been recorded."]
    if len(main["ranks"]) < world_size:
        notes.append(f"These are the steps of {len(main['ranks']):,} of the job's {world_size:,} ranks.")
    if main["steady_steps"] < MIN_STEADY_STEPS:
        notes.append(f"With fewer than {MIN_STEADY_STEPS} steps after warm-up, the steady state is not judged.")
    elif main["window_steps"] + main["steady_steps"] > main["steps"]:
        notes.append("Every step was captured or traced, so the times include the profiler's cost.")
    mostly_unmarked = elapsed_ms(main["phases"]["other"]) >= max(MIN_MEDIAN_MS, main["step_ms"]["p50"] / 2)
    if mostly_unmarked and "forward" in main["phases"] and "data" not in main["phases"]:
        notes.append('Most of a step is in no phase. If it fetches the batch, put tp.span("data") around that.')
    if "flops_per_second" in main["throughput"] and "mfu" not in main["throughput"]:
        notes.append("For MFU, set the option peak_flops to one device's peak, such as 989e12.")
    return notes
