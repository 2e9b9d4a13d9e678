"""The objects that `tp.span` returns: plain spans, phases and checkpoints.

A span is on every hot path, so each class's `__enter__` and `__exit__` are swapped for the cheapest pair that does all
that is needed now. A `with` block binds both on entry, so a swap never unbalances one.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from torchprobe.common.tape import add_span
from torchprobe.common.torch_private import never_compiled
from torchprobe.events import Event
from torchprobe.recording import ranges
from torchprobe.recording.blocks import Block
from torchprobe.recording.pauses import CHECKPOINT
from torchprobe.recording.ranges import DEFAULT_DOMAIN, Category, Color, Payload
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline

RangeCalls = tuple[Callable[[], None], Callable[[], None]]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Callable[[], None] | None, Timeline | None]] = []
        self.phases_outside_steps: list[str] = []


_per_thread = _PerThread()


class Span(Block):
    """A named stretch of work: a context manager and a decorator."""

    __slots__ = ("_calls", "_pop", "_push", "_starts", "category", "color", "domain", "name", "payload")

    def __init__(self, name: str, domain: str | None, color: Color, category: Category) -> None:
        self.name = name
        self.domain = domain
        self.color = color
        self.category = category
        self.payload: Payload = None
        self._starts: list[int] = []
        self._calls: dict[object, Any] | None = None
        if ranges.profiler_attached():
            self._push, self._pop = self.range_calls(domain or DEFAULT_DOMAIN)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.domain, self.color, self.category)

    def __repr__(self) -> str:
        return f"span({self.name!r})"

    def range_calls(self, domain: str) -> RangeCalls:
        """The C functions that push and pop this span's range."""
        known = self._calls = self._calls or {}
        key = domain, self.payload is None
        if key not in known:
            handle = ranges.nvtx_domain(domain)
            look = ranges.attributes(domain, self.name, self.color, self.category)
            known[key] = partial(handle.push_range, look), handle.pop_range
        push, pop = known[key]
        if self.payload is None:
            return push, pop
        if type(self.payload) is int and -(2**63) <= self.payload < 2**63:  # this spares making new attributes
            return partial(push, payload=self.payload), pop
        look = ranges.attributes(domain, self.name, self.color, self.category, self.payload)
        return partial(ranges.nvtx_domain(domain).push_range, look), pop

    def with_payload(self, payload: Payload) -> Span:
        if self._calls is None:  # a payload only ever reaches a profiler
            return self
        twin = object.__new__(type(self))
        twin.name, twin.domain, twin.color, twin.category = self.name, self.domain, self.color, self.category
        twin.payload, twin._starts, twin._calls = payload, self._starts, self._calls
        twin._push, twin._pop = twin.range_calls(self.domain or DEFAULT_DOMAIN)
        return twin

    def mark(self, payload: Payload) -> None:
        domain = self.domain or now.domain
        if payload is not None:
            ranges.marker(domain, self.name, self.color, self.category, payload)()
            return
        known = self._calls = self._calls or {}
        if (domain,) not in known:
            known[domain,] = ranges.marker(domain, self.name, self.color, self.category, None)
        known[domain,]()

    @never_compiled
    def _exit_nvtx(self, kind: object, error: object, traceback: object) -> None:
        self._pop()

    @never_compiled
    def _enter_timed(self) -> None:
        if get_ident() == now.active.thread:
            self._starts.append(perf_counter_ns())

    @never_compiled
    def _exit_timed(self, kind: object, error: object, traceback: object) -> None:
        timeline = now.active
        if get_ident() == timeline.thread and self._starts:
            if total := timeline.spans.get(self.name):
                total[1] += perf_counter_ns() - self._starts.pop()
                total[0] += 1
            else:
                add_span(timeline.spans, self.name, perf_counter_ns() - self._starts.pop())

    @never_compiled
    def _enter_fully(self) -> None:
        pop = None
        if now.emitting:
            push, pop = self.range_calls(self.domain or now.domain)
            push()
        timeline = now.active if get_ident() == now.active.thread else None
        _per_thread.open.append((pop, timeline))
        if timeline:
            timeline.listeners.span_started(self)
            self._starts.append(perf_counter_ns())

    @never_compiled
    def _exit_fully(self, kind: object, error: object, traceback: object) -> None:
        # The stack is empty if a generator that opened the span is finished by another thread.
        pop, timeline = _per_thread.open.pop() if _per_thread.open else (None, None)
        if timeline:
            Span._exit_timed(self, kind, error, traceback)
            timeline.listeners.span_ended(self.name)
        if pop:
            pop()

    holds_only_stretches = True

    @contextmanager
    def across_awaits(self) -> Iterator[None]:
        end_range = now.emitting and self.start_range(now.domain)
        start = perf_counter_ns()
        try:
            yield
        finally:
            if get_ident() == now.active.thread:
                add_span(now.active.spans, self.name, perf_counter_ns() - start)
            if end_range:
                end_range()

    def start_range(self, stage: str) -> Callable[[], None]:
        return ranges.start_range(self.domain or stage, self.name, self.color, self.category, self.payload)


class Phase(Span):
    """Inside a step it suspends the open phase, and goes onto the step's tape. Elsewhere it is a plain span.

    Hooks that cannot use `with` call `open` and `close`. A step that ends closes the phases that are still open.
    """

    __slots__ = ("_end_code",)

    def __init__(self, name: str, domain: str | None, color: Color, category: Category) -> None:
        super().__init__(name, domain, color, category)
        self._end_code = (name,)

    def with_payload(self, payload: Payload) -> Span:
        twin: Any = super().with_payload(payload)
        twin._end_code = self._end_code
        return twin  # type: ignore[no-any-return]

    @never_compiled
    def open(self) -> None:
        timeline = now.active
        step: Any = timeline.step
        if get_ident() != timeline.taping_thread or step is None:
            self._open_fully()
            return
        step.codes += self.name, perf_counter_ns()
        for listener, hook in step.audience.edges:
            try:
                hook(step)
            except Exception as failure:
                timeline.listeners.drop(listener, failure)

    @never_compiled
    def close(self, kind: object = None, error: object = None, traceback: object = None, then: bool = False) -> None:
        """With `then`, another phase opens at once, so nobody is told of the moment in between."""
        timeline = now.active
        step: Any = timeline.step
        if get_ident() != timeline.taping_thread or step is None or error is not None:
            self._close_fully(error, then)
            return
        step.codes += self._end_code, perf_counter_ns()
        for listener, hook in step.audience.edges:
            try:
                hook(step)
            except Exception as failure:
                timeline.listeners.drop(listener, failure)

    def _open_fully(self) -> None:
        timeline = now.active
        if (step := timeline.step) and get_ident() == timeline.thread:
            timeline.change_phase(step, self, opens=True)
        else:
            _per_thread.phases_outside_steps.append(self.name)
            self._enter_fully()

    def _close_fully(self, error: object, then: bool) -> None:
        timeline = now.active
        step = timeline.step if get_ident() == timeline.thread else None
        if step and any(name == self.name for name, _ in step.open_phases()):
            if error is not None and not isinstance(error, StopIteration):
                ends_after_another = type(step.codes[-2]) is not str and len(step.codes) > 2
                step.failed_phase = step.failed_phase if ends_after_another and step.failed_phase else self.name
            timeline.change_phase(step, self, opens=False, is_announced=not then)
        elif _per_thread.phases_outside_steps[-1:] == [self.name]:  # else its step has ended, and has closed it
            _per_thread.phases_outside_steps.pop()
            self._exit_fully(None, None, None)


class Checkpoint(Span):
    """A span in the `checkpoint` domain. Its time is also booked as a pause of that kind."""

    __slots__ = ()

    @never_compiled
    def __enter__(self) -> None:
        note_checkpoint()
        now.active.open_checkpoints += get_ident() == now.active.thread
        self._enter_fully()

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if get_ident() == now.active.thread and self._starts:
            now.active.open_checkpoints = max(now.active.open_checkpoints - 1, 0)
            now.active.pauses.waiting.append((CHECKPOINT, self._starts[-1], perf_counter_ns()))
        self._exit_fully(kind, error, traceback)


def note_checkpoint() -> None:
    if get_ident() == now.active.thread:
        now.active.note(Event.CHECKPOINT)


def cost_of_a_span(repeats: int = 100) -> int:
    """In nanoseconds, on the running Probe's thread. The report prices a job's spans with it."""
    sample, start_ns = object.__new__(Span), perf_counter_ns()
    sample.name, sample._starts = "calibration", []
    for _ in range(repeats):
        sample._enter_timed()
        sample._exit_timed(None, None, None)
    now.active.spans.pop(sample.name, None)
    return (perf_counter_ns() - start_ns) // repeats


class _StoredCall(property):
    """A method that is a C function kept on each span. `ExitStack` looks it up on the class, so this is callable."""

    def __call__(self, span: Span) -> None:
        self.__get__(span)()


_PUSH = _StoredCall(attrgetter("_push"))
_DO_NOTHING = "".format
"""A C function that takes any arguments and returns something false."""


def _choose_methods() -> None:
    plain: tuple[Any, Any]
    if now.timeline:
        in_full = now.emitting or now.timeline.listeners.want_spans
        plain = (Span._enter_fully, Span._exit_fully) if in_full else (Span._enter_timed, Span._exit_timed)
    elif now.emitting:
        plain = _PUSH, Span._exit_nvtx
    else:
        plain = _DO_NOTHING, _DO_NOTHING
    kind: Any
    for kind, methods in ((Span, plain), (Phase, (Phase.open, Phase.close) if now.timeline else plain)):
        kind.__enter__, kind.__exit__ = methods


now.watch(_choose_methods)
