"""Chooses the inspected steps: the few that pay for dear evidence, such as lines and allocation stacks."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from time import perf_counter_ns

from torchprobe.events import NEVER, Event, Listener, Step
from torchprobe.recording.windows import DueSteps
from torchprobe.schedule import Schedule

BUDGET = 0.006
"""The share of the run's time that all inspectors may take. It leaves room for error below the promised 1%."""

_ASSUMED_SLOWDOWN = 0.25  # of a step, until ordinary steps of its stage have been seen
_MAX_SLOWDOWN = 3  # in ordinary steps; one that takes longer still has stalled for another reason


class Inspections:
    """After each of its steps, an inspector waits until the measured cost is a small enough share of the time."""

    def __init__(self, schedule: Schedule | None) -> None:
        self._chosen = None if schedule is None else DueSteps("inspect", schedule)
        self._ready_ns: defaultdict[int, int] = defaultdict(int)
        self._turns_taken: Counter[tuple[int, str]] = Counter()
        self._usual_ns: dict[str, float] = {}
        self._start_cost_ns: dict[int, int] = {}
        """For each inspector that is at work."""
        self._sharers = 1

    def choose(self, inspectors: Sequence[Listener], stage: str, number: int) -> tuple[Sequence[Listener], int]:
        """Those who inspect this step. If nobody does, the number of the step at which to ask again follows."""
        if not inspectors:
            return (), NEVER
        if self._start_cost_ns:  # this step is nested in an inspected one
            return (), number + 1
        if self._chosen:
            wanted = self._chosen.wants(Step(stage, number))
            return inspectors if wanted else (), self._chosen.next_step(stage, number + 1)
        self._sharers = len(inspectors)
        for inspector in sorted(inspectors, key=lambda one: one.early_inspections):  # the modest ones first
            if self._turns_taken[id(inspector), stage] < inspector.early_inspections:
                return (inspector,), number + 1
        first = min(inspectors, key=lambda inspector: self._ready_ns[id(inspector)])
        wait_ns = self._ready_ns[id(first)] - perf_counter_ns()
        if wait_ns <= 0:
            return (first,), number + 1
        return (), number + 1 + int(wait_ns / self._usual_ns.get(stage, wait_ns))

    def start(self, inspector: Listener, step: Step) -> None:
        step.events[Event.INSPECTED] = 1
        called_ns = perf_counter_ns()
        try:
            inspector.on_inspect_start(step)
        finally:
            self._start_cost_ns[id(inspector)] = perf_counter_ns() - called_ns

    def end(self, inspector: Listener, step: Step) -> None:
        called_ns, start_cost_ns = perf_counter_ns(), self._start_cost_ns.pop(id(inspector), 0)
        inspector.on_inspect_end(step)
        if step.empty:
            del step.events[Event.INSPECTED]  # the next step inherits an empty one's events
            return
        self._turns_taken[id(inspector), step.stage] += 1
        usual_ns = self._usual_ns.get(step.stage, step.duration_ns * (1 - _ASSUMED_SLOWDOWN))
        slowdown_ns = min(max(step.duration_ns - usual_ns, 0), usual_ns * _MAX_SLOWDOWN)
        ended_ns = perf_counter_ns()
        cost_ns = start_cost_ns + slowdown_ns + ended_ns - called_ns
        self._ready_ns[id(inspector)] = ended_ns + int(cost_ns * self._sharers / BUDGET)

    def learn_pace(self, steps: Sequence[Step]) -> None:
        """Take the usual length of a step from a batch of finished ones."""
        stage = steps[-1].stage
        ordinary = [step.duration_ns for step in steps[-9:] if step.stage == stage and not step.events]
        ordinary = ordinary or [step.duration_ns for step in steps[-1:] if Event.INSPECTED not in step.events]
        if ordinary:
            self._usual_ns[stage] = max(statistics.median(ordinary), 1)
