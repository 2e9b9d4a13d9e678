"""`tp.span` and `tp.mark`.

A span is on every hot path, so there is one cached object per name, and the class's `__enter__` and `__exit__` are
swapped for the cheapest pair that does all that is needed now. A `with` block binds both on entry, so a swap never
unbalances one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from threading import get_ident
from time import perf_counter_ns
from typing import Any, overload

from torch.compiler import is_dynamo_compiling

from torchprobe.common.torch_private import never_compiled
from torchprobe.errors import OptionError
from torchprobe.events import PHASES
from torchprobe.recording import ranges
from torchprobe.recording.blocks import Block, Function, Manager
from torchprobe.recording.ranges import DEFAULT_DOMAIN, Category, Color, Payload
from torchprobe.recording.state import now
from torchprobe.recording.timeline import add_span

_MAX_CACHED = 50_000
_cache: dict[Any, Span] = {}
_plain: dict[str, Span] = {}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Any, Any]] = []


_per_thread = _PerThread()


class Span(Block):
    """A named stretch of work: a context manager and a decorator."""

    __slots__ = ("_calls", "_marks", "_pop", "_push", "_starts", "category", "color", "domain", "name", "payload")

    def __init__(self, name: str, domain: str | None, color: Color, category: Category, payload: Payload) -> None:
        self.name = name
        self.domain = domain
        self.color = color
        self.category = category
        self.payload = payload
        self._starts: list[Any] = []
        self._calls: dict[str, tuple[Callable[[], None], Callable[[], None]]] = {}
        self._marks: dict[str, Callable[[], None]] = {}
        if ranges.profiler_attached():
            self._push, self._pop = self._nvtx_calls(domain or DEFAULT_DOMAIN)

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, (self.name, self.domain, self.color, self.category, self.payload)

    def __repr__(self) -> str:
        return f"span({self.name!r})"

    def _nvtx_calls(self, domain: str) -> tuple[Callable[[], None], Callable[[], None]]:
        handle = ranges.nvtx_domain(domain)
        look = ranges.attributes(domain, self.name, self.color, self.category, self.payload)
        self._calls[domain] = calls = partial(handle.push_range, look), handle.pop_range
        return calls

    def _with_payload(self, payload: Payload) -> Span:
        # A payload only ever reaches a profiler.
        if payload is None or not ranges.profiler_attached():
            return self
        return type(self)(self.name, self.domain, self.color, self.category, payload)

    def _mark(self, domain: str, payload: Payload) -> None:
        look = self._marks.get(domain) if payload is None else None
        if not look:
            look = ranges.marker(domain, self.name, self.color, self.category, payload)
            if payload is None:
                self._marks[domain] = look
        look()

    @never_compiled
    def _exit_nvtx(self, kind: object, error: object, traceback: object) -> None:
        self._pop()

    @never_compiled
    def _enter_timed(self) -> None:
        if get_ident() == now.thread:
            self._starts.append(perf_counter_ns())

    @never_compiled
    def _exit_timed(self, kind: object, error: object, traceback: object) -> None:
        if get_ident() == now.thread and self._starts:
            if total := now.spans.get(self.name):
                total[1] += perf_counter_ns() - self._starts.pop()
                total[0] += 1
            else:
                add_span(now.spans, self.name, perf_counter_ns() - self._starts.pop())

    def _has_own_range(self) -> bool:
        return True

    @never_compiled
    def _enter_fully(self) -> None:
        pop = None
        if now.emitting and self._has_own_range():
            domain = self.domain or now.domain
            push, pop = self._calls.get(domain) or self._nvtx_calls(domain)
            push()
        timeline = now.timeline if get_ident() == now.thread else None
        _per_thread.open.append((pop, timeline))
        if timeline:
            timeline.listeners.span_started(self)
            self._enter_timed()

    @never_compiled
    def _exit_fully(self, kind: object, error: object, traceback: object) -> None:
        # The stack is empty if a generator that opened the span is finished by another thread.
        pop, timeline = _per_thread.open.pop() if _per_thread.open else (None, None)
        if timeline:
            self._exit_timed(kind, error, traceback)
            timeline.listeners.span_ended(self)
        if pop:
            pop()

    def around_generator(self) -> tuple[Manager, Manager]:
        return nullcontext(), self

    @contextmanager
    def across_awaits(self) -> Iterator[None]:
        end_range = now.emitting and self.start_range(now.domain)
        start = perf_counter_ns()
        try:
            yield
        finally:
            if get_ident() == now.thread:
                add_span(now.spans, self.name, perf_counter_ns() - start)
            if end_range:
                end_range()

    def start_range(self, stage: str) -> Callable[[], None]:
        return ranges.start_range(self.domain or stage, self.name, self.color, self.category, self.payload)


class _Phase(Span):
    """Inside a step it suspends the open phase, and the timeline draws its range. Elsewhere it is a plain span."""

    __slots__ = ()

    def _has_own_range(self) -> bool:
        return not (get_ident() == now.thread and now.timeline and now.timeline.step)

    @never_compiled
    def _enter_timed(self) -> None:
        if get_ident() == now.thread:
            timeline: Any = now.timeline
            if step := timeline.step:
                step.phases.append(self)
            self._starts.append((timeline, step, timeline.change_phase(step) if step else perf_counter_ns()))

    @never_compiled
    def _exit_timed(self, kind: object, error: object, traceback: object) -> None:
        if get_ident() == now.thread and self._starts:
            timeline, step, start = self._starts.pop()
            if step and step.phases[-1] is self:
                step.phases.pop()
            elif step:
                step.phases.remove(self)
            add_span(now.spans, self.name, (timeline.change_phase(step) if step else perf_counter_ns()) - start)


class _Checkpoint(Span):
    """Excuses the step that it slows."""

    __slots__ = ()

    @never_compiled
    def __enter__(self) -> None:
        _note_checkpoint()
        self._enter_fully()

    __exit__ = Span._exit_fully


def _note_checkpoint() -> None:
    if now.timeline and get_ident() == now.thread:
        now.timeline.note("checkpoint")


def _choose_methods() -> None:
    kind: Any
    for kind in (Span, _Phase):
        if now.timeline and (now.emitting or now.timeline.listeners.want_spans):
            methods = kind._enter_fully, kind._exit_fully
        elif now.timeline:
            methods = kind._enter_timed, kind._exit_timed
        elif now.emitting:
            methods = kind._push, kind._exit_nvtx  # the slot itself, so that entering runs no Python
        else:
            methods = type(None), "".format  # C callables that take what `with` passes and return something false
        kind.__enter__, kind.__exit__ = methods


now.on_change = _choose_methods
_choose_methods()


def _text(value: object) -> str:
    text = str(getattr(value, "value", value))  # an Enum gives its value
    return text.encode(errors="replace").decode()


@never_compiled
def _make(name: object, domain: object, color: Color, category: Category, payload: Payload) -> Span:
    key = name, domain, color, category
    if key in _cache:
        return _cache[key]._with_payload(payload)
    try:
        ranges.color_number(color)
    except (TypeError, ValueError):
        raise OptionError(f"color={color!r} is not a colour. Write one like 'green', '#008000' or 0x008000.") from None
    text, domain_text = _text(name), None if domain is None else _text(domain)
    kind = _Phase if text in PHASES else _Checkpoint if domain_text == "checkpoint" else Span
    if len(_cache) >= _MAX_CACHED:
        _cache.clear()
        _plain.clear()
    made = _cache[key] = kind(text, domain_text, color, category, None)
    if key == (text, None, None, None):
        _plain[text] = made
    return made._with_payload(payload)


@overload
def span(name: Function, /) -> Function: ...
@overload
def span(
    name: str, domain: str | None = None, color: Color = None, category: Category = None, payload: Payload = None
) -> Span: ...
@overload
def span(
    *, domain: str | None = None, color: Color = None, category: Category = None, payload: Payload = None
) -> Callable[[Function], Function]: ...
@never_compiled
def span(name: Any = None, domain: Any = None, color: Any = None, category: Any = None, payload: Any = None) -> Any:
    """An NVTX range, timed while a Probe runs. Without a name it decorates a function and takes the function's.

    `data`, `forward`, `backward` and `optimizer` are the phases of a step. Put numbers in `payload`, not in the name.
    """
    if is_dynamo_compiling():
        return name if callable(name) else nullcontext()
    try:
        if domain is None and color is None and category is None:
            return _plain[name] if payload is None else _plain[name]._with_payload(payload)
        cached = _cache[name, domain, color, category]
        return cached if payload is None else cached._with_payload(payload)
    except KeyError:
        pass
    if name is None:
        return partial(span, domain=domain, color=color, category=category, payload=payload)
    if callable(name) or isinstance(name, classmethod):
        return _make(getattr(name, "__name__", type(name).__name__), domain, color, category, payload)(name)
    return _make(name, domain, color, category, payload)


@never_compiled
def mark(
    name: str, domain: str | None = None, color: Color = None, category: Category = None, payload: Payload = None
) -> None:
    """An instant on the NVTX timeline."""
    if is_dynamo_compiling():
        return
    if domain == "checkpoint":
        _note_checkpoint()
    if now.emitting:
        made = _cache.get((name, domain, color, category)) or _make(name, domain, color, category, None)
        made._mark(made.domain or now.domain, payload)
