"""One rank's wall time, from the start of its process to its end, in parts that add up to it."""

from dataclasses import dataclass, field

import numpy as np

from torchprobe.events import PHASES
from torchprobe.rundir.schema import PAUSE_KINDS

from .columns import GAP, OTHER, PARTS, Array
from .evidence import LineEvidence
from .rank_tables import RankProcess
from .records import MAX_NUMBER
from .timing import Timing

ENTRIES = ("startup", *PHASES, "other", "evaluation", *PAUSE_KINDS, "probe")
ENTRY_OF_PART = (*PHASES, "other", "other")


@dataclass
class Tail:
    """The time after an attempt's last step. In a job that hung or was killed it holds a step that never ended."""

    ms: dict[str, float]
    """By entry."""
    samples: Array


@dataclass
class Ledger:
    ms: dict[str, float]
    """By entry, and summed over the rank's processes."""
    wall_ms: float = 0
    """It is less than the sum of the entries where processes ran side by side."""
    tails: list[Tail] = field(default_factory=list)
    steps: int = 0
    """Of the main stage."""
    before_evaluation_ms: float = 0
    """The part of `other` that lies between the main stage's steps and those of another."""

    def share(self, ms: float) -> float:
        """Of the time after start-up."""
        return min(ms / max(sum(self.ms.values()) - self.ms["startup"], 1e-6), 1)

    def seconds(self) -> dict[str, float]:
        scale = self.wall_ms / max(sum(self.ms.values()), 1e-6)
        return {entry: self.ms[entry] * scale / 1e3 for entry in ENTRIES}


def keep_ledger(processes: list[RankProcess], main: list[Timing], side: list[Timing], evidence: LineEvidence) -> Ledger:
    """`main` has a timing for each trial of the main stage, and `side` one for each other stage."""
    ms = dict.fromkeys(ENTRIES, 0.0)
    ledger = Ledger(ms, steps=sum(len(timing.steps) for timing in main))
    for timing in (*main, *side):
        steps, is_main = timing.steps, any(timing is own for own in main)
        for part, entry in enumerate(ENTRY_OF_PART):
            ms[entry if is_main else "evaluation"] += float(timing.work[part].sum())
        if not is_main:  # what the loop does before it turns to evaluating is not evaluation
            leading_ms = float(timing.work[GAP] @ timing.after_other_stage)
            ledger.before_evaluation_ms += leading_ms
            ms["other"] += leading_ms
            ms["evaluation"] -= leading_ms
        for (kind, _), paused in timing.pauses.items():
            ms[kind] += float(paused.sum())
        # What comes before an attempt's first row is in its start-up already.
        is_later = steps["line"] > 0
        ms["probe"] += float(steps["probe_ns"] @ is_later) / 1e6
        ms["startup" if is_main else "evaluation"] += float(steps["gap_ns"] @ (is_later & (steps["age"] == 0))) / 1e6

    spans_us: list[tuple[float, float]] = []
    stepping = [process for process in processes if process.steps_start_us is not None]
    for process in stepping or processes:
        began_us = process.steps_start_us or process.about["start_us"]
        if not began_us:
            continue
        start_us = min(filter(None, (process.about["process_start_us"], process.about["start_us"], began_us)))
        # A second Probe in one process starts where the first one ended.
        start_us = max([start_us, *(end for _, end in spans_us if end <= (process.about["start_us"] or began_us))])
        start_us = began_us if process.is_cut else min(start_us, began_us)
        tail = _tail(process, max(process.steps_end_us, began_us), evidence)
        ms["startup"] += (began_us - start_us) / 1e3 + process.repeated_ns / 1e6
        for entry, tail_ms in tail.ms.items():
            ms[entry] += tail_ms
        ledger.tails.append(tail)
        spans_us.append((start_us, max(process.steps_end_us, began_us) + sum(tail.ms.values()) * 1e3))

    # Time of which no row tells, as when lines were damaged, is still part of the run.
    by_clock_ms = sum(end - start for start, end in spans_us) / 1e3
    ms["other"] += max(by_clock_ms - sum(ms.values()), 0)
    ledger.wall_ms = sum(ms.values()) * (_covered(spans_us) / 1e3 / by_clock_ms if by_clock_ms > 0 else 1)
    return ledger


def _tail(process: RankProcess, start_us: float, evidence: LineEvidence) -> Tail:
    samples = evidence.samples
    samples = samples[(samples["attempt"] == process.attempt) & (samples["at_us"] > start_us)]
    if not (ending := process.ending):
        total_ms = (float(samples["at_us"].max(initial=start_us)) - start_us) / 1e3
        weights = np.bincount(samples["part"], samples["ms"], OTHER + 1)
        return Tail(dict(zip(PARTS, (total_ms * weights / max(weights.sum(), 1e-6)).tolist(), strict=False)), samples)
    left_ms, ms = max(ending.end_us - start_us, 0) / 1e3, {}
    paused_ns = {kind: sum((ending.pauses_ns or {}).get(kind, {}).values()) for kind in PAUSE_KINDS}
    for entry, ns in (paused_ns | {"probe": ending.probe_ns}).items():
        ms[entry] = min(ns / 1e6, left_ms) if 0 <= ns <= MAX_NUMBER else 0
        left_ms -= ms[entry]
    samples["part"] = OTHER
    return Tail(ms | {"other": left_ms}, samples)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union."""
    covered = reached = 0.0
    for start, end in sorted(spans):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered
