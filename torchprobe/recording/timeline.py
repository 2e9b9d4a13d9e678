"""The steps and phases that are open, and their clocks. Adapters drive it; listeners hear from it."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING

from torchprobe.common.torch_private import never_compiled
from torchprobe.events import MAX_SPAN_NAMES, OTHER_SPANS, TRAIN, Step
from torchprobe.recording.dispatch import Listeners
from torchprobe.recording.ranges import DEFAULT_DOMAIN, start_range
from torchprobe.recording.state import now

if TYPE_CHECKING:
    from torchprobe.recording.spans import Span


def add_span(totals: dict[str, list[int]], name: str, elapsed_ns: int) -> None:
    if name in totals:
        total = totals[name]
        total[0] += 1
        total[1] += elapsed_ns
    elif len(totals) < MAX_SPAN_NAMES or name == OTHER_SPANS:
        totals[name] = [1, elapsed_ns]
    else:
        add_span(totals, OTHER_SPANS, elapsed_ns)


class OpenStep(Step):
    """A step with the bookkeeping that listeners have no use for. `Timeline.begin` fills it in."""

    __slots__ = (
        "end_phase_range", "end_step_range", "is_open", "opened_by", "paused_ns", "phases", "since_ns", "switched_to",
    )  # fmt: skip

    is_open: bool
    opened_by: object
    phases: list[Span]
    """Innermost last."""
    switched_to: tuple[Span, int] | None
    since_ns: int
    paused_ns: int
    """The time of nested steps: each pause subtracts its clock reading, and each restart adds its own."""
    end_phase_range: Callable[[], None] | None
    end_step_range: Callable[[], None] | None
    parent: OpenStep | None


class Timeline:
    def __init__(self, listeners: Listeners, next_numbers: dict[str, int]) -> None:
        self.listeners = listeners
        self.next_numbers = next_numbers
        self.step: OpenStep | None = None
        self.first_numbers: dict[str, int] = {}
        self.outside_spans: dict[str, list[int]] = {}
        self.stop_guessing: Callable[[], None] | None = None
        """Set by whatever has a guessed step open. Only it knows whether that step counts."""
        self.training_is_marked = False
        self.delegated = False
        """The steps run in child processes, so having none here is no fault."""
        self._events: dict[str, int] = {}
        self._idle_since_ns = perf_counter_ns()
        self._gap_ns = 0
        self._probe_ns = 0
        self._reported_error = 0

    def make_current(self) -> None:
        now.timeline = self
        now.thread = get_ident()
        now.domain = self.step.stage if self.step else DEFAULT_DOMAIN
        now.spans = self.step.spans if self.step else self.outside_spans

    def steps_run(self) -> dict[str, range]:
        return {stage: range(first, self.next_numbers[stage]) for stage, first in self.first_numbers.items()}

    def find(self, stage: str) -> OpenStep | None:
        step = self.step
        while step and step.stage != stage:
            step = step.parent
        return step

    @never_compiled
    def begin(self, stage: str, number: int | None = None, by: object = None, guessed: bool = False) -> OpenStep | None:
        """Open a step. Returns None if it joins one that is open, or if another thread has one open."""
        thread = get_ident()
        if now.timeline is not self or (self.step and thread != now.thread):
            return None
        if not guessed:
            if self.stop_guessing:
                self.end_guessed_steps()
            if stage == TRAIN:
                self.training_is_marked = now.steps_are_marked = True
        parent = self.step
        if parent and self.find(stage):
            return None
        called_ns = perf_counter_ns()
        step = OpenStep(stage, self.next_numbers.get(stage, 0) if number is None else number, parent)
        step.is_open, step.opened_by, step.phases, step.paused_ns = True, by, [], 0
        step.switched_to = step.end_phase_range = step.end_step_range = None
        if parent:
            parent.paused_ns -= self.change_phase(parent, pausing=True)
        else:
            step.gap_ns, self._gap_ns = self._gap_ns + called_ns - self._idle_since_ns, 0
            if self._events:
                step.events, self._events = self._events, {}
        self.step, self._reported_error = step, 0
        now.thread, now.domain, now.spans = thread, stage, step.spans
        try:
            self.listeners.call("on_step_start", step)
        finally:
            if now.emitting:
                step.end_step_range = start_range(stage, "step", payload=step.number)
            step.start_ns = step.since_ns = started_ns = perf_counter_ns()
            self._probe_ns += started_ns - called_ns
        return step

    @never_compiled
    def end(self, step: OpenStep | None, empty: bool = False, next_follows: bool = False) -> None:
        """Close `step` and any that are open inside it."""
        if step is None or not step.is_open:
            return
        while self.step is not step:
            self.end(self.step)
        if step.switched_to:
            self.switch_phase(step, None)
        called_ns = self.change_phase(step, pausing=True) if step.phase else perf_counter_ns()
        step.duration_ns = called_ns - step.start_ns - step.paused_ns
        if step.end_step_range:
            step.end_step_range()
        step.is_open, step.phase, step.next_follows = False, None, next_follows
        self.step = parent = step.parent
        if now.timeline is self:
            now.domain = parent.stage if parent else DEFAULT_DOMAIN
            now.spans = parent.spans if parent else self.outside_spans
        if empty:
            step.empty = True
            self._gap_ns += step.gap_ns
            if not parent:
                self._events = step.events
        else:
            if step.stage not in self.first_numbers:
                self.first_numbers[step.stage] = step.number
            self.next_numbers[step.stage] = step.number + 1
            step.probe_ns, self._probe_ns = self._probe_ns, 0
            if parent:
                self.note("nested")
        try:
            self.listeners.call("on_step_end", step)
        finally:
            self._idle_since_ns = idle_ns = perf_counter_ns()
            self._probe_ns += idle_ns - called_ns
            if parent:
                parent.since_ns = idle_ns
                parent.paused_ns += idle_ns
                self.change_phase(parent)

    def end_guessed_steps(self) -> None:
        stop, self.stop_guessing = self.stop_guessing, None
        if stop:
            stop()

    def close(self) -> None:
        self.end_guessed_steps()
        while self.step:
            self.end(self.step)
        self.listeners.close()

    def report(self, error: BaseException) -> None:
        """Tell the listeners of an exception, once however many steps it leaves."""
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            return
        # Keeping the exception itself would keep its frames, and the tensors in them, alive.
        if id(error) != self._reported_error:
            self._reported_error = id(error)
            self.note("error")
            self.listeners.call("on_error", error)

    def note(self, event: str, amount: int = 1) -> None:
        """Add to the events of the current step, or else of the next."""
        events = self.step.events if self.step else self._events
        events[event] = events.get(event, 0) + amount

    @never_compiled
    def switch_phase(self, step: OpenStep | None, phase: Span | None) -> None:
        """For hooks that say when a phase starts and not when it ends: end the last such phase, and start `phase`."""
        if step is None or step is not self.step:
            return
        last = step.switched_to
        if last:
            if last[0] is phase:
                return
            step.phases.remove(last[0])
        if phase:
            step.phases.append(phase)
        changed_ns = self.change_phase(step)
        step.switched_to = (phase, changed_ns) if phase else None
        if last:
            add_span(step.spans, last[0].name, changed_ns - last[1])
        if self.listeners.want_spans:
            if last:
                self.listeners.span_ended(last[0])
            if phase:
                self.listeners.span_started(phase)

    def change_phase(self, step: OpenStep, pausing: bool = False) -> int:
        """Call after a change to `step.phases`, or before the step stops running. Returns the time."""
        changed_ns = perf_counter_ns()
        if step is self.step:
            if phase := step.phase:
                host_ns, elapsed = step.host_ns, changed_ns - step.since_ns
                host_ns[phase] = host_ns[phase] + elapsed if phase in host_ns else elapsed
                if step.end_phase_range:
                    step.end_phase_range()
                    step.end_phase_range = None
            if pausing:
                return changed_ns
            step.since_ns = changed_ns
            step.phase = step.phases[-1].name if step.phases else None
            if now.emitting and step.phase:
                step.end_phase_range = step.phases[-1].start_range(step.stage)
            if self.listeners.want_phases:
                self.listeners.phase_changed(step)
        return changed_ns
