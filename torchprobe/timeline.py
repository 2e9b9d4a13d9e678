"""The steps and phases that are open, and their clocks. Adapters drive it; listeners hear from it."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING

from torchprobe.dispatch import Listeners
from torchprobe.events import TRAIN, Step
from torchprobe.ranges import DEFAULT_DOMAIN, start_range
from torchprobe.state import now
from torchprobe.torch_private import never_compiled

if TYPE_CHECKING:
    from torchprobe.spans import Span

MAX_SPAN_NAMES = 20_000
OTHER_SPANS = "(other spans)"


def add_span(totals: dict[str, list[int]], name: str, elapsed_ns: int) -> None:
    if total := totals.get(name):
        total[0] += 1
        total[1] += elapsed_ns
    elif len(totals) < MAX_SPAN_NAMES or name == OTHER_SPANS:
        totals[name] = [1, elapsed_ns]
    else:
        add_span(totals, OTHER_SPANS, elapsed_ns)


class OpenStep(Step):
    """A step with the bookkeeping that listeners have no use for."""

    is_open = True
    opened_by: object = None
    phases: list[Span]
    """Innermost last."""
    switched_to: tuple[Span, int] | None = None
    since_ns = 0
    end_phase_range: Callable[[], None] | None = None
    end_step_range: Callable[[], None] | None = None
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
    def begin(self, stage: str, number: int | None = None, guessed: bool = False) -> OpenStep | None:
        """Open a step. Returns None if it joins one that is open, or if another thread has one open."""
        if now.timeline is not self or (self.step and get_ident() != now.thread):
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
        step.phases = []
        if parent:
            self._stop_clock(parent, called_ns)
        else:
            step.gap_ns, self._gap_ns = self._gap_ns + called_ns - self._idle_since_ns, 0
            step.events, self._events = self._events, step.events
        self.step, self._reported_error = step, 0
        now.thread, now.domain, now.spans = get_ident(), stage, step.spans
        try:
            self.listeners.call("on_step_start", step)
        finally:
            if now.emitting:
                step.end_step_range = start_range(stage, "step", payload=step.number)
            step.start_ns = step.since_ns = perf_counter_ns()
            self._probe_ns += step.start_ns - called_ns
        return step

    @never_compiled
    def end(self, step: OpenStep | None, empty: bool = False) -> None:
        """Close `step` and any that are open inside it."""
        if step is None or not step.is_open:
            return
        while self.step is not step:
            self.end(self.step)
        if step.switched_to:
            self.switch_phase(step, None)
        called_ns = perf_counter_ns()
        self._stop_clock(step, called_ns)
        if step.end_step_range:
            step.end_step_range()
        step.is_open, step.phase = False, None
        self.step = parent = step.parent
        if now.timeline is self:
            now.domain, now.spans = (parent.stage, parent.spans) if parent else (DEFAULT_DOMAIN, self.outside_spans)
        if empty:
            step.empty = True
            self._gap_ns += step.gap_ns
            if not parent:
                self._events = step.events
        else:
            self.first_numbers.setdefault(step.stage, step.number)
            self.next_numbers[step.stage] = step.number + 1
            step.probe_ns, self._probe_ns = self._probe_ns, 0
            if parent:
                self.note("nested")
        try:
            self.listeners.call("on_step_end", step)
        finally:
            self._idle_since_ns = perf_counter_ns()
            self._probe_ns += self._idle_since_ns - called_ns
            if parent:
                parent.since_ns = self._idle_since_ns
                self._change_phase(parent)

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

    def push_phase(self, step: OpenStep, phase: Span) -> int:
        step.phases.append(phase)
        return self._change_phase(step)

    def pop_phase(self, step: OpenStep, phase: Span) -> int:
        if step.phases[-1] is phase:
            step.phases.pop()
        else:
            step.phases.remove(phase)
        return self._change_phase(step)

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
        changed_ns = self._change_phase(step)
        step.switched_to = (phase, changed_ns) if phase else None
        if last:
            add_span(step.spans, last[0].name, changed_ns - last[1])
        if self.listeners.want_spans:
            if last:
                self.listeners.span_ended(last[0])
            if phase:
                self.listeners.span_started(phase)

    def _change_phase(self, step: OpenStep) -> int:
        changed_ns = perf_counter_ns()
        if step is self.step:
            self._stop_clock(step, changed_ns)
            innermost = step.phases[-1] if step.phases else None
            step.phase = innermost.name if innermost else None
            if now.emitting and innermost:
                step.end_phase_range = innermost.start_range(step.stage)
            if self.listeners.want_phases:
                self.listeners.call("on_phase", step, step.phase)
        return changed_ns

    @staticmethod
    def _stop_clock(step: OpenStep, now_ns: int) -> None:
        elapsed = now_ns - step.since_ns
        step.since_ns = now_ns
        step.duration_ns += elapsed
        if phase := step.phase:
            step.host_ns[phase] = step.host_ns.get(phase, 0) + elapsed
            if step.end_phase_range:
                step.end_phase_range()
                step.end_phase_range = None
