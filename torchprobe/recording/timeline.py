"""The steps that are open, and their clocks. Adapters drive it, and listeners hear from it.

An ordinary step only reads the clock: each change of phase goes onto its tape, and finished steps wait in a queue until
a batch of them is folded into rows.
"""

import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns

from torchprobe.common.tape import PAUSE, RESUME, SpanTotals
from torchprobe.common.torch_private import frames_compiled, never_compiled
from torchprobe.events import TRAIN, Event, Step
from torchprobe.recording.dispatch import NOBODY, Audience, Listeners
from torchprobe.recording.errors_seen import ErrorsSeen
from torchprobe.recording.open_step import OpenStep, PhaseSpan
from torchprobe.recording.pauses import GC, Pauses
from torchprobe.recording.ranges import start_range

STEPS_PER_BATCH = 64
_MAX_TAPE = 8192
_UNPLANNED = 0, 0, NOBODY


class Timeline:
    def __init__(self, listeners: Listeners, next_numbers: dict[str, int]) -> None:
        self.listeners = listeners
        self.next_numbers = next_numbers
        self.first_numbers: dict[str, int] = {}
        self.step: OpenStep | None = None
        self.thread: int | None = None
        """The thread whose spans are timed. It is None while this is not the running Probe's timeline."""
        self.taping_thread: int | None = None
        """The same, while a phase has only to go onto the open step's tape. Otherwise it calls `change_phase`."""
        self.outside_spans: SpanTotals = {}
        self.spans = self.outside_spans
        """Where a span that ends now is counted."""
        self.emitting = self._is_watched = False
        self.takes_steps = False
        """True from when the listeners have started until the Probe closes."""
        self.pauses = Pauses()
        self.finished: deque[OpenStep] = deque()
        self.on_batch: Callable[[], None] = self.finished.clear
        self.on_facts: Callable[[Step], None] | None = None
        self.on_only_inferring: Callable[[str], None] = lambda stage: None
        """Called with the stage that stands for training in the schedules, when a guess about that changes."""
        self.batch_size = 0
        """How many finished steps call for `on_batch`. The very first one does, so that the run appears at once."""
        self.trial = self.open_checkpoints = 0
        self._model: weakref.ref[object] | None = None
        self.stop_guessing: Callable[[], None] | None = None
        """Set by whatever has a guessed step open. Only it knows whether that step counts."""
        self.training_is_marked = False
        self.delegated = False
        """The steps run in child processes, so having none here is no fault."""
        self.idle_since_ns = self.handed_over_ns = perf_counter_ns()
        """Where the gap before the next step begins."""
        self.probe_ns = 0
        """What the next row will carry."""
        self._events: dict[str, int] = {}
        self._frames_compiled = frames_compiled()
        self._phase_spans: dict[str, PhaseSpan] = {}
        self._errors = ErrorsSeen()

    def set_emitting(self, emitting: bool) -> None:
        self.emitting, self.taping_thread = emitting, None
        self._is_watched = emitting or self.listeners.want_spans

    def watch_tape_length(self) -> None:
        """Any thread may call this. The training thread then shortens a long tape at its next change of phase."""
        if (step := self.step) and len(step.codes) > _MAX_TAPE:
            self.taping_thread = None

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
        if not (guessed or (self.training_is_marked and not self.stop_guessing)):
            if self.step and thread != self.thread:
                return None
            self.end_guessed_steps()
            self.training_is_marked |= stage == TRAIN
        parent = self.step
        if not (self.takes_steps and self.thread) or (parent and (thread != self.thread or self.find(stage))):
            return None
        if number is None:
            number = self.next_numbers.get(stage, 0)
        step = OpenStep(stage, number)
        step.opened_by, step.start_ns = by, perf_counter_ns()
        first, due, audience = self.listeners.plans.get(stage, _UNPLANNED)
        if not first <= number < due:
            audience = self.listeners.audience_of(stage, number)
        if self.step is not parent:  # another thread came first; from here to the next call, none can
            return None
        self.step = step
        self.thread = self.taping_thread = thread
        self.spans = step.other_spans
        if parent:
            step.parent = parent
            parent.paused_ns -= step.start_ns
            self._record(parent, PAUSE, step.start_ns)
            parent.end_range_of_phase()
        else:
            step.gap_ns = step.start_ns - self.idle_since_ns
            if self._events:
                step.events, self._events = self._events, {}
        if audience is not NOBODY or self._is_watched:
            self._announce_start(step, audience)
        return step

    def _announce_start(self, step: OpenStep, audience: Audience) -> None:
        step.audience, called_ns = audience, step.start_ns
        try:
            for listener, hook in audience.starts:
                try:
                    hook(step)
                except Exception as error:
                    self.listeners.drop(listener, error)
        finally:
            if self._is_watched or audience.phases:
                self.taping_thread = None
                if self.emitting:
                    step.end_step_range = start_range(step.stage, "step", payload=step.number)
            step.start_ns = perf_counter_ns()
            self.probe_ns += step.start_ns - called_ns

    @never_compiled
    def end(self, step: OpenStep | None, empty: bool = False, next_follows: bool = False) -> None:
        """Close `step`, and any steps and phases that are open inside it."""
        if step is None:
            return
        while (inner := self.step) is not step and inner and not (inner.end_ns or step.end_ns):
            self.end(inner)
        end_ns = perf_counter_ns()
        if step.end_ns:  # from here to the next call, no other thread can end it too
            return
        step.end_ns = self.idle_since_ns = end_ns
        self.step, self.taping_thread, self.spans = step.parent, None, self.outside_spans
        step.duration_ns = end_ns - step.start_ns - step.paused_ns
        if self._is_watched or step.end_step_range or step.end_phase_range:
            self._end_ranges(step)
        if empty:
            self._give_back(step)
        else:
            self.next_numbers[step.stage] = step.number + 1
            if self.probe_ns:
                step.probe_ns, self.probe_ns = self.probe_ns, 0
            if self.trial or step.stage not in self.first_numbers:
                self.first_numbers.setdefault(step.stage, step.number)
                step.trial = self.trial
            if self.pauses.waiting or frames_compiled() != self._frames_compiled:
                self._add_interruptions(step)
        if step.audience is not NOBODY or step.parent or empty or len(self.finished) >= self.batch_size:
            step.next_follows = next_follows
            self._hand_over(step)
        else:
            self.finished.append(step)

    def _end_ranges(self, step: OpenStep) -> None:
        for name, _ in reversed(step.open_phases()):
            self.listeners.span_ended(name)
        step.end_range_of_phase()
        if step.end_step_range:
            step.end_step_range()

    def _give_back(self, step: OpenStep) -> None:
        """The time and the events of an empty step go to what surrounds it."""
        step.empty = True
        if step.parent:
            step.parent.paused_ns -= step.duration_ns
        else:
            self._events = step.events

    def _add_interruptions(self, step: OpenStep) -> None:
        step.pauses = self.pauses.take(since_ns=step.start_ns if step.parent else 0)
        if collecting_ns := sum([end_ns - start_ns for kind, start_ns, end_ns in step.pauses if kind == GC]):
            step.events[Event.GC_NS] = collecting_ns
        if (compiled := frames_compiled()) != self._frames_compiled:
            step.events[Event.COMPILE] = max(compiled - self._frames_compiled, 1)
            self._frames_compiled = compiled

    def _hand_over(self, step: OpenStep) -> None:
        parent = step.parent
        if parent:
            self.spans = parent.other_spans
            if not step.empty:
                self.note(Event.NESTED)
        try:
            for listener, hook in step.audience.ends:
                try:
                    hook(step)
                except Exception as error:
                    self.listeners.drop(listener, error)
        finally:
            if not step.empty:
                if self.on_facts and step.facts:
                    self.on_facts(step)
                self.finished.append(step)
            if len(self.finished) > self.batch_size:
                self.batch_size = STEPS_PER_BATCH
                self.on_batch()
            self.handed_over_ns = idle_ns = perf_counter_ns()
            self.probe_ns += idle_ns - step.end_ns
            # An empty step's time counts towards the gap before the next.
            self.idle_since_ns = idle_ns - (step.gap_ns + step.duration_ns) * step.empty
            if parent:
                parent.paused_ns += idle_ns
                self._record(parent, RESUME, idle_ns)
                self._announce_phase(parent)

    def note_model(self, model: object) -> None:
        """Say which model trains from now on. Another one than before begins a new trial, as in a sweep."""
        if model is not None:
            self.trial += bool(self._model and self._model() is not model)
            self._model = weakref.ref(model)

    def restage(self, step: OpenStep, stage: str) -> None:
        """Give an open step to another stage, since a guess about it has proved wrong."""
        step.stage, step.number = stage, self.next_numbers.get(stage, 0)

    def _record(self, step: OpenStep, code: object, clock_ns: int) -> None:
        step.codes += code, clock_ns
        self.listeners.call_each(step.audience.edges, step)

    def change_phase(self, step: OpenStep, phase: PhaseSpan, opens: bool, is_announced: bool = True) -> None:
        """The full way to open or close a phase, for a step that a listener or a profiler is watching."""
        if len(step.codes) > _MAX_TAPE:
            step.shorten_tape()
        self._record(step, phase.name if opens else (phase.name,), perf_counter_ns())
        if opens:
            self._phase_spans[phase.name] = phase
            self.listeners.span_started(phase)
        else:
            self.listeners.span_ended(phase.name)
        if is_announced:
            self._announce_phase(step)

    def _announce_phase(self, step: OpenStep) -> None:
        audience, phase = step.audience, step.phase
        step.end_range_of_phase()
        if self.emitting and phase in self._phase_spans:
            step.end_phase_range = self._phase_spans[phase].start_range(step.stage)
        if audience.is_users:
            self._record(step, PAUSE, paused_ns := perf_counter_ns())
            self.listeners.call_each(audience.phases, step, phase)
            self._record(step, RESUME, resumed_ns := perf_counter_ns())
            step.paused_ns += resumed_ns - paused_ns
            self.probe_ns += resumed_ns - paused_ns
        else:
            self.listeners.call_each(audience.phases, step, phase)
        if not (self._is_watched or audience.phases or step.end_phase_range):
            self.taping_thread = self.thread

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
        self.thread = self.taping_thread = self.stop_guessing = None
        self.listeners.call("on_fork")
        self.listeners.remove_all()
        while self.step:
            self.step.end_ns, self.step = perf_counter_ns(), self.step.parent

    def report(self, error: BaseException) -> None:
        """Tell the listeners of an exception, once however many steps it leaves."""
        if self._errors.is_new(error, self.step.start_ns if self.step else 0):
            self.note(Event.ERROR)
            self.listeners.call("on_error", error)

    def note(self, event: str, amount: int = 1) -> None:
        """Add to the events of the open step, or else of the next."""
        step = self.step
        events = step.events if step else self._events
        events[event] = events.get(event, 0) + amount
