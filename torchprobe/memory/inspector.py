"""Records stacks in inspected steps, and keeps a profile of one: for the `memory` table, and for a later failure."""

import sys
from collections import Counter
from math import prod
from time import perf_counter_ns, time_ns

import msgspec

from torchprobe.analysis.snapshot.device import Snapshot
from torchprobe.analysis.snapshot.replay import at_batch_ratio, levels
from torchprobe.analysis.snapshot.step_profile import BackwardPass, InspectedStep, profile_step
from torchprobe.common.patches import Handle
from torchprobe.events import NEVER, Event, Listener, Run, Step
from torchprobe.log import harmless
from torchprobe.options import Memory
from torchprobe.rundir.memory_records import MEMORY_TABLE, MemoryRow, StageLimits

from . import allocator
from .backward_passes import watch_backward
from .census import CensusTaker
from .failure import frames_from
from .files import collector_paused
from .history import history
from .journal import Journal, StageRecord, main_shape

_MAX_PROFILES = 6
"""For each stage. A later one is made only if steps have grown."""
_MAX_LIVES = 50_000
_NOTABLE_CHANGE = 0.02


class MemoryInspector(Listener):
    early_inspections = 2

    def __init__(self, run: Run, journal: Journal, settings: Memory) -> None:
        self._run, self._journal, self._settings = run, journal, settings
        self._table = run.table(MEMORY_TABLE)
        self._hooks = Handle()
        self._passes: list[BackwardPass] | None = None
        self._profiles: Counter[str] = Counter()
        self._from_first_step: set[str] = set()
        """Stages whose profile is of their first step, which also makes the optimizer's state and workspaces."""
        self._peaks: dict[str, int] = {}
        self._written: dict[str, StageLimits] = {}
        self.usable = 0

    def next_step(self, stage: str, number: int) -> int:
        return NEVER

    def step_peak(self, stage: str, allocated: int) -> int:
        """The most that a step of this stage allocates, if it starts from `allocated`."""
        profile = self._journal.stages[stage].profile
        inspected = levels(profile, at_batch_ratio(1)) if profile else [0]
        return allocated + max(inspected) - max(inspected[0], inspected[-1])

    def on_inspect_start(self, step: Step) -> None:
        history.want(self, self._settings)
        # The user's own history may be of any length, and C++ frames take minutes to name.
        if self._wants_profile(step.stage) and history.is_recording_for_us and self._settings.stacks != "all":
            if step.stage not in self._journal.trends:
                self._from_first_step.add(step.stage)
            else:
                self._from_first_step.discard(step.stage)
            self._passes = watch_backward(self._hooks)

    def on_inspect_end(self, step: Step) -> None:
        passes, self._passes = self._passes, None
        self._hooks.remove()
        is_ordinary = not (step.empty or Event.ERROR in step.events or Event.NESTED in step.events)
        if passes is not None and is_ordinary and history.reaches_back_to(step.start_ns):
            with harmless(allocator.WATCHING):
                self._profile(step, passes)
        history.release(self)

    def on_close(self) -> None:
        self._hooks.remove()
        history.release(self, patiently=True)

    def write_limits(self) -> None:
        """Add a row for each stage whose limits have changed notably. Any thread may."""
        for stage, peak in list(self._peaks.items()):
            record, written = self._journal.stages[stage], self._written.get(stage)
            limits = StageLimits(stage, self.usable, peak + record.peak_rise, list(record.largest_shape) or None)
            if self.usable and (not written or _are_tighter(limits, written)):
                self._written[stage] = limits
                self._table.append(msgspec.to_builtins(MemoryRow(limits=limits)))

    def _wants_profile(self, stage: str) -> bool:
        record = self._journal.stages[stage]
        if self._profiles[stage] >= _MAX_PROFILES:
            return False
        return not record.profile or stage in self._from_first_step or _has_outgrown(record, self._peaks[stage])

    @collector_paused()
    def _profile(self, step: Step, passes: list[BackwardPass]) -> None:
        index, record, shape = self._run.device, self._journal.stages[step.stage], main_shape(step)
        if index is None:
            return
        self._profiles[step.stage] += 1
        raw = allocator.take_snapshot()
        context = self._journal.context(self._run.rank, self._journal.now(), step=step)
        taker = CensusTaker(raw["segments"], index)
        context.census[index] = taker.of_models(frames_from(sys._getframe(1)))
        start_us = (step.start_ns + time_ns() - perf_counter_ns()) // 1000
        inspected = InspectedStep(step.stage, step.number, start_us, shape, passes, taker.parameter_shapes)
        snapshot = Snapshot(raw, context)
        device = next((device for device in snapshot.devices if device.index == index), None)
        profile = device and profile_step(device, inspected, bool(snapshot.settings.get("expandable_segments")))
        if not profile or len(profile.lives) > _MAX_LIVES:
            self._profiles[step.stage] = _MAX_PROFILES
            return
        peak, before = max(levels(profile, at_batch_ratio(1))), self._peaks.get(step.stage, 0)
        is_late = self._profiles[step.stage] > self.early_inspections
        if is_late and peak <= before:
            return
        record.profile, self._peaks[step.stage] = profile, peak
        record.peak_rise = max(before + record.peak_rise - peak, 0) if is_late else 0
        self._written.pop(step.stage, None)
        self._table.append(msgspec.to_builtins(MemoryRow(profile=profile)))


def _has_outgrown(record: StageRecord, peak: int) -> bool:
    inspected = record.profile.batch_shape if record.profile else None
    has_longer_batches = bool(inspected and prod(record.largest_shape) > prod(inspected) * (1 + _NOTABLE_CHANGE))
    return has_longer_batches or record.peak_rise > peak * _NOTABLE_CHANGE


def _are_tighter(limits: StageLimits, written: StageLimits) -> bool:
    return (
        limits.usable_bytes < written.usable_bytes * (1 - _NOTABLE_CHANGE / 10)
        or limits.peak_bytes > written.peak_bytes * (1 + _NOTABLE_CHANGE)
        or prod(limits.largest_shape or ()) > prod(written.largest_shape or ())
    )
