"""The part of a report that describes one rank: its ledger, its lines and what `compare` needs of them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchprobe.common.frames import USER, Frame

from .account import TimeAccount
from .columns import COUNTS, Array
from .gpu_waits import GpuUse
from .ledger import ENTRY_OF_PART
from .line_times import StackTime, top_place
from .pauses import pause_lengths, recompile_ms
from .places import Frames, SampledLine, owner_of

MAX_LINES = 100


@dataclass
class Breakdown:
    keys: dict[str, Any]
    """For the report."""
    stacks: dict[tuple[str, Frames], float]
    """For the flame graph: the share of each stack, by its entry in the ledger."""
    started_us: float | None


def make_breakdown(account: TimeAccount, gpu: GpuUse | None, rank: int, started_us: float | None) -> Breakdown:
    ledger, evidence = account.ledger, account.evidence
    stacks: dict[tuple[str, Frames], float] = defaultdict(float)
    for time in account.times:
        stack = evidence.stacks[time.stack]
        # The frames above the user's script are those of whatever launched it.
        first = next((at for at, frame in enumerate(stack) if owner_of(frame.file) == USER), 0)
        stacks[time.pause or time.phase, stack[first:]] += ledger.share(time.ms)
    wall = ledger.seconds()
    keys = {
        "wall_rank": rank,
        "wall_seconds": sum(wall.values()),
        "wall": wall,
        "lines": _lines(account),
        "worker_lines": _worker_lines(account),
        "gpu": gpu.figures() if gpu else None,
        "per_step": _per_step(account) if account.main else None,
    }
    return Breakdown(keys, dict(stacks), started_us)


def _lines(account: TimeAccount) -> list[dict[str, Any]]:
    groups: dict[tuple[Frame, str], list[StackTime]] = defaultdict(list)
    for time in account.times:
        groups[time.place.frame, time.phase].append(time)
    lines = []
    for (_, phase), times in sorted(groups.items(), key=lambda group: -sum(time.ms for time in group[1]))[:MAX_LINES]:
        ms, largest = sum(time.ms for time in times), max(times, key=lambda time: time.ms)
        place = top_place((time.place, time.ms) for time in times) or largest.place
        is_paused = sum(time.ms for time in times if time.pause == largest.pause) >= ms / 2
        figures = {"phase": phase, "share": account.ledger.share(ms), "seconds": ms / 1e3}
        lines.append(place.keys() | figures | ({"pause": largest.pause} if largest.pause and is_paused else {}))
    return lines


def _worker_lines(account: TimeAccount) -> list[dict[str, Any]]:
    """Their shares are of the time in which the workers were at work."""
    groups: dict[Frame, list[tuple[SampledLine, float]]] = defaultdict(list)
    for stack, ms in account.evidence.worker_ms.items():
        groups[account.evidence.places[stack].frame].append((account.evidence.places[stack], ms))
    total_ms = max(sum(account.evidence.worker_ms.values()), 1e-6)
    lines = [
        (top_place(places) or places[0][0]).keys() | {"share": sum(ms for _, ms in places) / total_ms}
        for places in groups.values()
    ]
    return sorted(lines, key=lambda line: -line["share"])[:MAX_LINES]


def _per_step(account: TimeAccount) -> dict[str, Any]:
    """What one more step would cost on average: the ledger without start-up, warm-up, our windows and one stall."""
    ledger = account.ledger
    counted = [~(timing.warm_up | timing.steps.had("window")) | timing.steady for timing in account.main]
    steps = sum(int(own.sum()) for own in counted)
    ms: dict[str, float] = defaultdict(float)
    for part, entry in enumerate(ENTRY_OF_PART):
        times = np.concatenate([timing.work[part][own] for timing, own in zip(account.main, counted, strict=True)])
        ms[entry] += _sum_without_stall(times) / steps
    ms["evaluation"], ms["checkpoint"] = (ledger.ms[entry] / ledger.steps for entry in ("evaluation", "checkpoint"))
    ms["other"] += ledger.before_evaluation_ms / ledger.steps
    ms["compile"] = recompile_ms(account) / ledger.steps
    ms["gc"] = _sum_without_stall(pause_lengths(account, "gc")) / ledger.steps
    counts = {
        name: sum(float(timing.steps[name] @ own) for timing, own in zip(account.main, counted, strict=True)) / steps
        for name in COUNTS
    }
    return {"steps": ledger.steps, "ms": dict(ms)} | {name: count for name, count in counts.items() if count}


def _sum_without_stall(times: Array) -> float:
    """The longest counts as the second longest."""
    if len(times) < 2:
        return 0.0
    longest = int(times.argmax())
    second = max(times[:longest].max(initial=0), times[longest + 1 :].max(initial=0))
    return float(times.sum() - times[longest] + second)
