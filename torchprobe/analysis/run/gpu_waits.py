"""Whether the GPU waits: for a host that has stopped to read a result, or for one that launches too slowly."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.common.units import counted, format_ms, format_share
from torchprobe.events import PHASES
from torchprobe.rundir.schema import SyncsRow

from .account import TimeAccount
from .columns import BACKWARD, FORWARD, OPTIMIZER, PARTS
from .finding import Finding, amount, cost_keys, finding
from .line_times import place_in
from .places import SampledLine
from .slow_lines import SlowLine
from .timing import MIN_STEADY_STEPS, Timing

EMPTY_QUEUE_MS = 0.25
"""A GPU that is less than this behind the host has run out of work, or is about to."""
MIN_RETRIES = 5
MIN_RETRIES_A_STEP = 0.1

_MODEL_PARTS = (FORWARD, BACKWARD, OPTIMIZER)


@dataclass
class SyncLine:
    """Its figures are for one step."""

    place: SampledLine
    phase: str
    count: float = 0
    wait_ms: float = 0


@dataclass
class GpuUse:
    """A steady step, in milliseconds."""

    step_ms: float
    busy_ms: float
    idle_in_model_ms: float
    syncs: list[SyncLine]
    """The longest wait first."""

    @property
    def idle_ms(self) -> float:
        return max(self.step_ms - self.busy_ms, 0)

    def saving_ms(self, wait_ms: float) -> float:
        """Without its waits the host would run ahead, until the GPU's own work limits the step."""
        return min(wait_ms, self.idle_ms)

    def figures(self) -> dict[str, Any]:
        syncs = [
            line.place.keys()
            | {"phase": line.phase, "count_per_step": line.count, "wait_ms": line.wait_ms}
            | {"saving_ms": self.saving_ms(line.wait_ms)}
            for line in self.syncs
        ]
        return {"busy_share": 1 - self.idle_ms / max(self.step_ms, 1e-6), "syncs": syncs}


def gpu_use(account: TimeAccount) -> GpuUse | None:
    """From the steps that were watched for syncs. Watching slows the host, so their idle time is not taken as it is."""
    timing = max(account.main, key=lambda timing: len(timing.steps), default=None)
    if not timing or not timing.on_device or timing.steady.sum() < MIN_STEADY_STEPS:
        return None
    ordinary = timing.steps.had("watched") & ~timing.warm_up & ~timing.steps.had("window")
    numbers = set(timing.steps["step"][ordinary].tolist())
    if not (rows := [row for row in account.evidence.syncs if row.stage == timing.steps.stage and row.step in numbers]):
        return None
    lines: dict[tuple[Frame, str], SyncLine] = {}
    waits: dict[tuple[Frame, str], list[float]] = defaultdict(lambda: [0.0] * len(rows))
    for number, row in enumerate(rows):
        for sync in row.syncs:
            place = account.evidence.places[sync.stack]
            lines.setdefault((place.frame, sync.part), SyncLine(place, sync.part)).count += sync.count / len(rows)
            waits[place.frame, sync.part][number] += sync.wait_ns / 1e6
    for key, line in lines.items():
        line.wait_ms = median(waits[key])
    busy_ms = median(_busy_ms(row, timing) for row in rows)
    idle_in_model_ms = median(
        sum(timing.usual[part] for part in _MODEL_PARTS) * _idle_fraction(row, PHASES[FORWARD:]) for row in rows
    )
    syncs = sorted(lines.values(), key=lambda line: (-line.wait_ms, -line.count))
    return GpuUse(float(timing.usual.sum()), busy_ms, float(idle_in_model_ms), syncs)


def _idle_fraction(row: SyncsRow, phases: tuple[str, ...]) -> float:
    idle_ns = sum(row.idle_ns.get(phase, 0) for phase in phases)
    return idle_ns / max(idle_ns + sum(row.busy_ns.get(phase, 0) for phase in phases), 1)


def _busy_ms(row: SyncsRow, timing: Timing) -> float:
    busy_ns = sum(row.busy_ns.values())
    # The stream cannot be asked during backward, which runs on another thread. If it was idle at both ends, then
    # it was about as busy in between as it was during forward.
    busy_ns += row.idle_ns.get("backward", 0) * (1 - _idle_fraction(row, ("forward",))) * timing.ran(FORWARD)
    # A GPU that had work all through a step may have had more than the host could see in it.
    return float(max(busy_ns / 1e6, timing.usual.sum() * (1 - _idle_fraction(row, PARTS))))


def find_gpu_waits(account: TimeAccount, use: GpuUse, syncing: list[SlowLine], explained_ms: float) -> list[Finding]:
    """`syncing` are the slow lines that sync. Other findings explain `explained_ms` of the GPU's idle time a step."""
    ledger, found = account.ledger, []
    calls_ms = sum(line.ms for line in syncing) / ledger.steps
    idle_ms = max(use.idle_ms - explained_ms, 0)
    saving_ms = min(sum(line.wait_ms for line in use.syncs) + calls_ms, idle_ms)
    if use.syncs and (syncing or account.is_large(saving_ms * ledger.steps)):
        frames = [line.frame for line in syncing]
        worst = max(use.syncs, key=lambda line: line.wait_ms + calls_ms * (line.place.frame in frames))
        saving_ms = max(saving_ms, calls_ms)
        found.append(_sync_finding(account, use, worst, saving_ms * ledger.steps))
        idle_ms -= saving_ms
    if account.is_large(ms := min(idle_ms, use.idle_in_model_ms) * ledger.steps):
        place = place_in(account.times, lambda time: time.part in _MODEL_PARTS and not time.pause)
        message = (
            f"The GPU waits for the host to launch the model's work for {amount(ledger, ms)}. It has work for "
            f"{format_share(1 - use.idle_ms / use.step_ms)} of a step."
        )
        message += f" The host spends the most at {place}." if place else ""
        compiled = bool(account.evidence.compiles)
        fuse = 'pass mode="reduce-overhead" to torch.compile' if compiled else "use torch.compile or CUDA graphs"
        action = f"Give each launch more to do with a larger batch, or {fuse} to launch less."
        found.append(finding("host_bound", message, action, place, **cost_keys(ledger, ms)))
    return found


def _sync_finding(account: TimeAccount, use: GpuUse, worst: SyncLine, ms: float) -> Finding:
    often = {0: "in some steps", 1: "once a step"}.get(round(worst.count), f"{worst.count:,.0f} times a step")
    others = f" (one of {len(use.syncs)} lines that do)" if len(use.syncs) > 1 else ""
    message = (
        f"{worst.place} waits for the GPU {often}{others}, so the host and the GPU work in turns. "
        f"Without that the job would save about {amount(account.ledger, ms)}."
    )
    action = (
        "Keep such values on the GPU, and read them together once in many steps. For a copy to the GPU, use pinned "
        "memory and non_blocking=True."
    )
    evidence = {"phase": worst.phase, "count_per_step": worst.count, **cost_keys(account.ledger, ms)}
    return finding("sync", message, action, worst.place, **evidence)


def find_alloc_retries(account: TimeAccount) -> list[Finding]:
    """A retry is not timed by itself, so its cost is taken as what such steps take beyond the quickest steps."""
    retries = ms = 0.0
    for timing in account.main:
        counts = timing.steps["events.alloc_retry"] * ~timing.warm_up
        if counts.any():
            retries += float(counts.sum())
            quick_ms = np.quantile(timing.total[timing.steady], 0.1)
            ms += float(np.maximum(timing.total[counts > 0] - quick_ms, 0).sum())
    ledger = account.ledger
    if retries < MIN_RETRIES or not (retries >= MIN_RETRIES_A_STEP * ledger.steps or account.is_large(ms)):
        return []
    message = (
        f"The CUDA allocator ran out of memory and emptied its cache {counted(int(retries), 'time')} in "
        f"{counted(ledger.steps, 'step')}. Each time it waits for the GPU and asks the driver for its memory again. "
        f"Those steps took {format_ms(ms)} more than the quickest, in all."
    )
    action = "Use less memory, as with a smaller batch, or add expandable_segments:True to the allocator's settings."
    return [finding("alloc_retry", message, action, count=int(retries), **cost_keys(ledger, ms))]


def limited_by(phase: str, figures: dict[str, Any], syncs: list[dict[str, Any]]) -> str | None:
    """Either "gpu" or "host", by how far the GPU was behind as the phase ended. A wait in it empties the queue."""
    if figures["queue_ms"] is None:
        return None
    waited_ms = sum(sync["wait_ms"] for sync in syncs if sync["phase"] == phase)
    return "gpu" if figures["queue_ms"] >= EMPTY_QUEUE_MS or waited_ms > figures["host_ms"] / 2 else "host"
