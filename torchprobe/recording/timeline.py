"""The steps that are open, and their clocks. Adapters drive it, and listeners hear from it.

An ordinary step only reads the clock: each change of phase goes onto its tape, and finished steps wait in a queue until
a batch of them is folded into rows.
"""

from __future__ import annotations

import traceback
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import Any, Protocol

from torchprobe.common.torch_private import frames_compiled, never_compiled
from torchprobe.events import TRAIN, Edge, Event, SpanTotals, Step
from torchprobe.recording.dispatch import Audience, Listeners
from torchprobe.recording.pauses import GC, Pause, Pauses
from torchprobe.recording.ranges import start_range

STEPS_PER_BATCH = 64
NOBODY = Audience()
_UNPLANNED = 0, 0, NOBODY


class PhaseSpan(Protocol):
    name: str

    def start_range(self, stage: str) -> Callable[[], None]: ...


class OpenStep(Step):
    """A step with the bookkeeping that listeners have no use for. `Timeline.begin` fills it in."""

    __slots__ = (
        "audience", "batch_has_tokens", "end_ns", "end_phase_range", "end_step_range", "is_observed", "is_open",
        "open_phases", "opened_by", "paused_ns", "pauses", "trial",
    )  # fmt: skip

    parent: OpenStep | None
    is_open: bool
    opened_by: object
    audience: Audience
    is_observed: bool
    """Whether a listener or a profiler has to hear of each phase."""
    open_phases: list[Edge]
    """The edge at which each began, innermost last."""
    paused_ns: int
    """The time of nested steps and of the user's listeners. A pause subtracts its start and adds its end."""
    end_phase_range: Callable[[], None] | None
    end_step_range: Callable[[], None] | None
    batch_has_tokens: bool
    end_ns: int
    pauses: list[Pause] | None
    trial: int

    def __reduce__(self) -> tuple[Any, ...]:
        """A listener that keeps its steps can still be copied: the copies leave the running Probe behind."""
        return Step, (self.stage, self.number), (None, {name: getattr(self, name) for name in Step.__slots__})


class Timeline:
    def __init__(self, listeners: Listeners, next_numbers: dict[str, int]) -> None:
        self.listeners = listeners
        self.next_numbers = next_numbers
        self.first_numbers: dict[str, int] = {}
        self.step: OpenStep | None = None
        self.thread: int | None = None
        """The thread whose spans are timed. It is None while this is not the running Probe's timeline."""
        self.outside_spans: SpanTotals = {}
        self.spans = self.outside_spans
        """Where a span that ends now is counted."""
        self.emitting = False
        self.takes_steps = False
        """True from when the listeners have started until the Probe closes."""
        self.pauses = Pauses()
        self.finished: deque[OpenStep] = deque()
        self.on_batch: Callable[[], None] = self.finished.clear
        self.on_facts: Callable[[Step], None] | None = None
        self.on_only_inferring: Callable[[str], None] = lambda stage: None
        """Called with the stage that stands for training in the schedules, when a guess about that changes."""
        self.batch_size = 1
        """How many finished steps call for `on_batch`. The very first one does, so that the run appears at once."""
        self.trial = self.open_checkpoints = 0
        self._model: weakref.ref[object] | None = None
        self.stop_guessing: Callable[[], None] | None = None
        """Set by whatever has a guessed step open. Only it knows whether that step counts."""
        self.training_is_marked = False
        self.delegated = False
        """The steps run in child processes, so having none here is no fault."""
        self.idle_since_ns = perf_counter_ns()
        self.gap_ns = self.probe_ns = 0
        """What the next row will carry."""
        self._events: dict[str, int] = {}
        self._frames_compiled = frames_compiled()
        self._phase_spans: dict[str, PhaseSpan] = {}
        self._reported: tuple[int, list[tuple[Any, int]]] | None = None

    def set_emitting(self, emitting: bool) -> None:
        self.emitting = emitting
        step = self.step
        while step:
            step.is_observed, step = True, step.parent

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
        if not guessed:
            if self.stop_guessing and (thread == self.thread or not self.training_is_marked):
                self.end_guessed_steps()
            if stage == TRAIN:
                self.training_is_marked = True
        parent = self.step
        if self.thread is None or not self.takes_steps or (parent and (thread != self.thread or self.find(stage))):
            return None
        if number is None:
            number = self.next_numbers.get(stage, 0)
        called_ns = perf_counter_ns()
        listeners = self.listeners
        first, due, audience = listeners.plans.get(stage, _UNPLANNED)
        if not first <= number < due:
            audience = listeners.audience_of(stage, number)
        step = OpenStep(stage, number, parent)
        step.is_open, step.opened_by, step.audience = True, by, audience
        step.is_observed = audience.hears_phases or self.emitting or listeners.want_spans
        step.open_phases, step.paused_ns, step.start_ns = [], 0, called_ns
        step.end_phase_range = step.end_step_range = step.pauses = None
        if self.step is not parent:  # another thread came first; from here to the next call, none can
            return None
        self.step, self.thread, self.spans, self._reported = step, thread, step.other_spans, None
        if parent:
            parent.paused_ns -= called_ns
            parent.tape.append((None, called_ns, ()))
            self._end_phase_range(parent)
        else:
            step.gap_ns, self.gap_ns = self.gap_ns + called_ns - self.idle_since_ns, 0
            if self._events:
                step.events, self._events = self._events, {}
        if audience.starts or self.emitting:
            try:
                listeners.call_each(audience.starts, step)
            finally:
                if self.emitting:
                    step.end_step_range = start_range(stage, "step", payload=number)
                step.start_ns = perf_counter_ns()
                self.probe_ns += step.start_ns - called_ns
        return step

    @never_compiled
    def end(self, step: OpenStep | None, empty: bool = False, next_follows: bool = False) -> None:
        """Close `step`, and any steps and phases that are open inside it."""
        if step is None or not step.is_open:
            return
        step.is_open = False
        while self.step is not step and self.step and self.step.is_open:
            self.end(self.step)
        step.end_ns = idle_ns = perf_counter_ns()
        while step.open_phases:
            opening = step.open_phases.pop()
            step.tape.append((None, idle_ns, opening))
            self.listeners.span_ended(opening[0] or "")
        step.duration_ns = idle_ns - step.start_ns - step.paused_ns
        step.phase, step.next_follows, step.trial = None, next_follows, self.trial
        if step.is_observed:
            self._end_phase_range(step)
            if step.end_step_range:
                step.end_step_range()
        self.step = parent = step.parent
        self.spans = parent.other_spans if parent else self.outside_spans
        if empty:
            self._give_back(step)
        else:
            if step.stage not in self.first_numbers:
                self.first_numbers[step.stage] = step.number
            self.next_numbers[step.stage] = step.number + 1
            step.probe_ns, self.probe_ns = self.probe_ns, 0
            if parent:
                self.note(Event.NESTED)
            if self.pauses.waiting or frames_compiled() != self._frames_compiled:
                self._add_interruptions(step)
        self.idle_since_ns = idle_ns
        if step.audience.ends or parent or len(self.finished) + 1 >= self.batch_size:
            self._hand_over(step)
        elif not empty:
            self.finished.append(step)

    def _give_back(self, step: OpenStep) -> None:
        """The time and the events of an empty step go to what surrounds it."""
        step.empty = True
        if step.parent:
            step.parent.paused_ns -= step.duration_ns
        else:
            self.gap_ns += step.gap_ns + step.duration_ns
            self._events = step.events

    def _add_interruptions(self, step: OpenStep) -> None:
        step.pauses = self.pauses.take(since_ns=step.start_ns if step.parent else 0)
        if collecting_ns := sum([end_ns - start_ns for kind, start_ns, end_ns in step.pauses if kind == GC]):
            step.events[Event.GC_NS] = collecting_ns
        if (compiled := frames_compiled()) != self._frames_compiled:
            step.events[Event.COMPILE] = max(compiled - self._frames_compiled, 1)
            self._frames_compiled = compiled

    def _hand_over(self, step: OpenStep) -> None:
        try:
            self.listeners.call_each(step.audience.ends, step)
        finally:
            if not step.empty:
                if step.facts and self.on_facts:
                    self.on_facts(step)
                self.finished.append(step)
            if len(self.finished) >= self.batch_size:
                self.batch_size = STEPS_PER_BATCH
                self.on_batch()
            self.idle_since_ns = idle_ns = perf_counter_ns()
            self.probe_ns += idle_ns - step.end_ns
            if parent := step.parent:
                parent.paused_ns += idle_ns
                parent.tape.append((parent.phase, idle_ns, None))
                self.announce_phase(parent)

    def note_model(self, model: object) -> None:
        """Say which model trains from now on. Another one than before begins a new trial, as in a sweep."""
        if model is not None:
            self.trial += bool(self._model and self._model() is not model)
            self._model = weakref.ref(model)

    def restage(self, step: OpenStep, stage: str) -> None:
        """Give an open step to another stage, since a guess about it has proved wrong."""
        step.stage, step.number = stage, self.next_numbers.get(stage, 0)

    def announce_phase(self, step: OpenStep, started: PhaseSpan | None = None, ended: str | None = None) -> None:
        """Tell the profiler and the listeners that `step.phase` has changed."""
        listeners, audience, phase = self.listeners, step.audience, step.phase
        if self.emitting or step.end_phase_range:
            self._end_phase_range(step)
            if started:
                self._phase_spans[started.name] = started
            if self.emitting and phase in self._phase_spans:
                step.end_phase_range = self._phase_spans[phase].start_range(step.stage)
        if listeners.want_spans:
            listeners.span_started(started) if started else listeners.span_ended(ended or "")
        if audience.users_phases:
            listeners.call_each(audience.pauses, step)
            paused_ns = perf_counter_ns()
            listeners.call_each(audience.users_phases, step, phase)
            resumed_ns = perf_counter_ns()
            step.tape += (None, paused_ns, None), (phase, resumed_ns, None)
            step.paused_ns += resumed_ns - paused_ns
            self.probe_ns += resumed_ns - paused_ns
        for listener, hook in audience.phases:
            try:
                hook(step, phase)
            except Exception as error:
                listeners.drop(listener, error)

    @staticmethod
    def _end_phase_range(step: OpenStep) -> None:
        end_range, step.end_phase_range = step.end_phase_range, None
        if end_range:
            end_range()

    def end_guessed_steps(self) -> None:
        stop, self.stop_guessing = self.stop_guessing, None
        if stop:
            stop()

    def end_all(self) -> None:
        self.takes_steps = False
        self.end_guessed_steps()
        while self.step and self.step.is_open:
            self.end(self.step)

    def forget_steps(self) -> None:
        """In a forked child, where the open steps and the listeners are the parent's."""
        self.thread = self.stop_guessing = None
        self.listeners.call("on_fork")
        self.listeners.remove_all()
        while self.step:
            self.step.is_open, self.step = False, self.step.parent

    def report(self, error: BaseException) -> None:
        """Tell the listeners of an exception, once however many steps it leaves."""
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            return
        # Keeping the exception would keep its frames' tensors alive. A new one may get its id, but not its path too.
        path = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
        earlier, self._reported = self._reported, (id(error), path)
        if not (earlier and earlier[0] == id(error) and path[: len(earlier[1])] == earlier[1]):
            self.note(Event.ERROR)
            self.listeners.call("on_error", error)

    def note(self, event: str, amount: int = 1) -> None:
        """Add to the events of the open step, or else of the next."""
        step = self.step
        events = step.events if step else self._events
        events[event] = events.get(event, 0) + amount
