"""Joins the digests of a run's ranks into its report."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchprobe.common.units import counted
from torchprobe.errors import InputError
from torchprobe.events import TRAIN
from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.layout import RankFolder

from .breakdown import Breakdown
from .columns import SpanTotal
from .digest import RankDigest, StageDigest, digest_rank, digest_ranks
from .figures import Figures, elapsed_ms, job_figures, keep_largest_spans, span_figures
from .finding import Finding
from .gpu_waits import limited_by
from .input_bound import MIN_MEDIAN_MS
from .job_findings import job_findings
from .rank_tables import check_stage_count
from .records import Reader
from .series import Series
from .timing import MIN_STEADY_STEPS

_STAGE_ORDER = ("train", "validation", "test", "predict")
_CLEARLY_MORE = 0.05
"""The ledger is the first rank's, unless another has this much more of its time outside the model."""
_MAX_LISTED = 5


@dataclass
class RunAnalysis:
    report: dict[str, Any]
    series: dict[int, Series]
    """Of the main stage, by rank."""
    breakdown: Breakdown
    timelines: list[Any] = field(default_factory=list)
    """For the page, one for each of the report's `captures`."""


def analyse_steps(directory: Path, folders: list[RankFolder], reader: Reader) -> RunAnalysis:
    """Everything that the tables of `folders` tell."""
    ranks: list[RankDigest] = []
    by_stage: dict[str, dict[int, StageDigest]] = defaultdict(dict)
    spans: dict[str | None, dict[str, SpanTotal]] = defaultdict(dict)
    for digest in digest_ranks(folders, reader):
        ranks.append(digest)
        keep_largest_spans(spans[None], digest.outside_spans)
        for label, stage in digest.stages.items():
            by_stage[label][digest.rank] = stage
            keep_largest_spans(spans[label], stage.spans)
            stage.spans = digest.outside_spans = {}
        check_stage_count(len(by_stage), directory)
    if reader.damaged and not by_stage:
        raise InputError(f"{next(iter(reader.damaged))} holds no record of format {FORMAT}, as UTF-8 JSON.")

    firsts = {label: next(iter(digests.values())) for label, digests in by_stage.items()}
    labels = sorted(firsts, key=lambda label: _order(firsts[label]))
    stages = {label: job_figures([own.figures for own in by_stage[label].values()], spans[label]) for label in labels}
    longest = max(labels, key=lambda label: (firsts[label].stage == TRAIN, stages[label]["seconds"]), default=None)
    trials = [label for label in labels if longest and firsts[label].stage == firsts[longest].stage]
    main = trials[0] if trials else None
    about = ranks[0].about
    world_size = int(min(about["world_size"] or len(folders), 2**31))
    findings = job_findings(ranks, {label: by_stage[label] for label in trials}, world_size)

    shown = _rank_to_show(ranks, findings)
    breakdown = shown.breakdown or digest_rank(folders[ranks.index(shown)], Reader(reader.tail_bytes), True).breakdown
    assert breakdown
    for label, figures in stages.items():
        syncs = breakdown.keys["gpu"]["syncs"] if breakdown.keys["gpu"] and label in trials else []
        for name, phase in figures["phases"].items():
            phase["limited_by"] = limited_by(name, phase, syncs)
    report = {
        "format": FORMAT,
        "input": "run",
        "path": str(directory),
        "findings": findings,
        "notes": _reading_notes(reader) + _stage_notes(stages.get(main or ""), world_size, breakdown) + shown.notes,
        "ranks": len(folders),
        "world_size": world_size,
        "attempts": max(rank.attempts for rank in ranks),
        **{key: about[key] for key in ("device", "device_bytes", "versions")},
        **breakdown.keys,
        "main_stage": main,
        "stages": stages,
        "outside_spans": span_figures(spans[None]),
    }
    series = {rank: own.series for rank, own in by_stage.get(main or "", {}).items() if own.series}
    return RunAnalysis(report, series, breakdown)


def _order(digest: StageDigest) -> tuple[int, int, str]:
    return digest.trial, (*_STAGE_ORDER, digest.stage).index(digest.stage), digest.stage


def _rank_to_show(ranks: list[RankDigest], findings: list[Finding]) -> RankDigest:
    """The rank that holds the others up, if one does. The rest would show mostly their wait for it."""
    blamed = next((found["rank"] for found in findings if "share" in found and "rank" in found), None)
    worst = max(ranks, key=lambda rank: (rank.rank == blamed, rank.outside_model_share))
    stands_out = worst.rank == blamed or worst.outside_model_share >= ranks[0].outside_model_share + _CLEARLY_MORE
    return worst if stands_out else ranks[0]


def _reading_notes(reader: Reader) -> list[str]:
    damaged = list(reader.damaged.items())
    notes = [f"Skipped {counted(count, 'damaged line')} in {path}." for path, count in damaged[:_MAX_LISTED]]
    return notes + [f"{len(damaged) - len(notes):,} more files have damaged lines."] * (len(damaged) > len(notes))


NO_STEPS = (
    "No step has been recorded. To time steps, loop over probe.steps(batches), or put @tp.step on the function "
    "that does one."
)


def _stage_notes(main: Figures | None, world_size: int, breakdown: Breakdown) -> list[str]:
    if main is None:
        return [NO_STEPS]
    notes = []
    if len(main["ranks"]) < world_size:
        notes.append(
            f"These are the steps of {len(main['ranks']):,} of the job's {world_size:,} ranks. If the others wrote "
            "elsewhere, set `output` to a folder that all of them share."
        )
    if main["steady_steps"] < MIN_STEADY_STEPS:
        notes.append(f"With fewer than {MIN_STEADY_STEPS} steps after warm-up, the steady state is not judged.")
    elif main["window_steps"] + main["steady_steps"] > main["steps"]:
        notes.append("Every step was captured or traced, so the times include the profiler's cost.")
    mostly_unmarked = elapsed_ms(main["phases"]["other"]) >= max(MIN_MEDIAN_MS, main["step_ms"]["p50"] / 2)
    if mostly_unmarked and "forward" in main["phases"] and not breakdown.keys["lines"]:
        notes.append("Most of a step is in no phase, and this run has no samples of lines to say where.")
    if "flops_per_second" in main["throughput"] and "mfu" not in main["throughput"]:
        notes.append("For MFU, set the option peak_flops to one device's peak, such as 989e12.")
    return notes
