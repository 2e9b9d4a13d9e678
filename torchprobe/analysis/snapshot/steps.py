"""Where steps and phases begin in a trace: as the Probe marked them, or else as the allocations suggest."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchprobe.rundir.memory_context import Moment

from .history import History
from .loops import find_loop
from .oom import Oom
from .stacks import BACKWARD, FORWARD, OPTIMIZER

LOOP = "(loop)"
_TRAINING = "(training)"


class Start(NamedTuple):
    position: int
    stage: str | None
    """None for the stretch after the last marked step."""
    number: int | None = None


class TraceSteps:
    """`starts` has one item per step in the trace. The last was still running, and the first may be cut short."""

    def __init__(
        self, history: History, moments: Sequence[Moment], annotations: Sequence[Any], oom: Oom | None
    ) -> None:
        self._moments = moments
        self._positions = [history.position_at(moment.time_us) for moment in moments]
        self.marked = any(moment.stage for moment in moments)
        self.starts = self._marked_starts() if self.marked else _inferred_starts(history, annotations, oom)
        self.undecided_loop = None
        """A loop that kept memory, where the trace cannot show whether its rounds were steps."""
        if not (self.marked and moments[-1].stage):
            grad_enabled = oom.failure.grad_enabled if oom and oom.failure else None
            loop = find_loop(history, [start.position for start in self.starts], grad_enabled)
            if loop and loop.runs_steps:
                earlier = [start for start in self.starts if start.position < loop.rounds[0]]
                self.starts = earlier + [Start(position, LOOP) for position in loop.rounds]
            elif loop:
                self.undecided_loop = loop if loop.runs_steps is None else None
                self.starts = self.starts or [Start(loop.rounds[0], _TRAINING)]

    @property
    def current(self) -> int:
        """Where the running step began."""
        return self.starts[-1].position if self.starts else 0

    def start_before(self, position: int) -> int:
        """Where the step began that was running just before `position`."""
        return max((start.position for start in self.starts if start.position < position), default=0)

    def edges_outside(self, phase: str) -> list[int]:
        """The positions at which the Probe marked the start of anything but `phase`."""
        return [at for at, moment in zip(self._positions, self._moments, strict=True) if moment.phase != phase]

    def phase_at(self, position: int) -> str | None:
        at = bisect_right(self._positions, position)
        return self._moments[at - 1].phase if at else None

    def _marked_starts(self) -> list[Start]:
        starts: list[Start] = []
        seen: set[tuple[str | None, int]] = set()
        for position, (_, stage, step, _) in zip(self._positions, self._moments, strict=True):
            if step is None:
                seen.clear()
            elif (stage, step) not in seen:  # a step comes back after one that was nested in it
                seen.add((stage, step))
                # Of the steps that began before the trace did, only the last is in it.
                starts = starts if position else []
                starts.append(Start(position, stage, step))
        if self._moments[-1].stage is None:
            starts.append(Start(self._positions[-1], None))
        return starts


def _inferred_starts(history: History, annotations: Sequence[Any], oom: Oom | None) -> list[Start]:
    """A step starts with the first ordinary allocation after a weight update or, without those, a backward pass."""
    updates = [allocation.born for allocation in history.allocations if allocation.phase == OPTIMIZER]
    updates += [
        history.position_at(annotation["time_us"]) - 1
        for annotation in annotations
        if annotation["stage"] == "END" and annotation["name"].startswith("Optimizer.step#")
    ]
    ordinary = [allocation for allocation in history.allocations if allocation.phase not in (BACKWARD, OPTIMIZER)]
    births = [allocation.born for allocation in ordinary]
    if oom and oom.phase not in (BACKWARD, OPTIMIZER):
        births.append(len(history.entries))  # the request that failed may be the first of a step

    def next_after(ends: list[int]) -> list[int]:
        following = {bisect_right(births, end) for end in ends if end >= 0}
        return sorted(at for at in following if 0 < at < len(births))

    by_update = next_after(updates)
    by_backward = next_after([allocation.born for allocation in history.allocations if allocation.phase == BACKWARD])
    later = by_update if len(by_update) >= min(3, len(by_backward)) else by_backward
    # What comes before the first step is never done again, or is no part of a model's forward.
    repeated = {allocation.stack for allocation in ordinary[later[0] :]} if later else set()
    first_step = ordinary[: later[0]] if later else ordinary
    first = next((item.born for item in first_step if item.phase == FORWARD or item.stack in repeated), None)
    positions = [births[at] for at in later]
    return [Start(position, _TRAINING) for position in ([] if first is None else [first]) + positions]
