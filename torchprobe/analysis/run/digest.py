"""What is kept of one rank once it has been read, so that memory does not grow with ranks times steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torchprobe.rundir.layout import RankFolder

from .account import make_account
from .breakdown import Breakdown, make_breakdown
from .columns import SpanTotal
from .figures import Figures, rank_figures
from .memory_growth import Growth, memory_growth
from .outliers import Outliers, find_outliers
from .rank_findings import RankCosts, find_costs
from .rank_tables import RankProcess, read_rank, table_bytes
from .records import Reader, Row
from .series import Series, make_series
from .stragglers import RankProfile, rank_profile
from .timing import MIN_STEADY_STEPS

_MAX_KEPT_BREAKDOWNS = 8


@dataclass
class StageDigest:
    """One stage in one trial. Only the main stage has more than figures and spans."""

    stage: str
    trial: int
    figures: Figures
    spans: dict[str, SpanTotal]
    series: Series | None = None
    outliers: Outliers | None = None
    profile: RankProfile | None = None
    growth: Growth | None = None


@dataclass
class RankDigest:
    rank: int
    about: Row
    """Of the latest attempt."""
    attempts: int
    costs: RankCosts
    outside_model_share: float
    outside_spans: dict[str, SpanTotal]
    notes: list[str]
    damaged: dict[Path, int]
    breakdown: Breakdown | None
    stages: dict[str, StageDigest] = field(default_factory=dict)


def digest_ranks(folders: list[RankFolder], reader: Reader) -> Iterator[RankDigest]:
    """In a large job they come without their breakdowns, of which the report needs only one."""
    with_breakdown = len(folders) <= _MAX_KEPT_BREAKDOWNS
    if not reader.processes or len(folders) == 1:
        yield from (digest_rank(folder, reader, with_breakdown) for folder in folders)
        return
    digests = reader.processes.map(partial(digest_rank, reader=None, with_breakdown=with_breakdown), folders)
    for folder, digest in zip(folders, digests, strict=True):
        reader.on_read(table_bytes(folder))
        reader.damaged |= digest.damaged
        yield digest


def digest_rank(folder: RankFolder, reader: Reader | None, with_breakdown: bool) -> RankDigest:
    reader = reader or Reader()
    tables, rank = read_rank(folder, reader), folder.rank
    account, about = make_account(folder, tables, reader), tables.processes[-1].about
    stages = {
        timing.steps.label: StageDigest(
            timing.steps.stage, timing.steps.trial, rank_figures(timing, about, rank), timing.steps.spans
        )
        for timing in (*account.main, *account.side)
    }
    outliers = []
    for timing, located in zip(account.main, account.located, strict=True):
        stage = stages[timing.steps.label]
        stage.series, stage.growth = make_series(timing), memory_growth(timing)
        stage.outliers = find_outliers(timing, rank, located, account.evidence.places)
        outliers.append(stage.outliers)
        if timing.steady.sum() >= MIN_STEADY_STEPS:
            stage.profile = rank_profile(timing, account)
    costs, ledger = find_costs(account, outliers, about), account.ledger
    outside_model_ms = sum(ledger.ms[entry] for entry in ("data", "other", "evaluation", "checkpoint", "gc"))
    return RankDigest(
        rank=rank,
        about=about,
        attempts=len(tables.processes),
        costs=costs,
        outside_model_share=ledger.share(outside_model_ms) if ledger.steps else -1,
        outside_spans=tables.outside_spans,
        notes=_notes_on(tables.processes) + costs.notes,
        damaged=reader.damaged,
        breakdown=make_breakdown(account, costs.gpu, rank, about["start_us"]) if with_breakdown else None,
        stages=stages,
    )


def _notes_on(processes: list[RankProcess]) -> list[str]:
    stepping = [process for process in processes if process.steps_start_us is not None]
    notes = []
    if concurrent := sum(any(own.overlaps(other) for other in stepping if other is not own) for own in stepping):
        notes.append(f"{concurrent} processes of one rank ran side by side. All of their steps are counted.")
    if (jobs := len({process.about["job"] for process in stepping})) > 1:
        notes.append(
            f"{jobs} jobs wrote into this directory, and their steps are counted together. To report them apart, "
            "give each its own `output`."
        )
    if any(process.repeated_ns for process in stepping):
        notes.append("Steps that a restart ran again count once. The time of their first run is in start-up.")
    return notes
