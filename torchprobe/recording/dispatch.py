"""Calls listeners, and keeps their failures away from the job."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torchprobe.events import Listener, Step
from torchprobe.log import warn_of_failure
from torchprobe.recording.state import now
from torchprobe.recording.watchdog import Watchdog

if TYPE_CHECKING:
    from torchprobe.recording.spans import Span

_OPENING_HOOKS = ("on_start", "on_step_start", "on_span_start", "on_phase", "on_error")
_CLOSING_HOOKS = ("on_step_end", "on_span_end", "on_close")


class Listeners:
    """Opening hooks run in the order in which listeners were added, and closing hooks in reverse."""

    def __init__(self) -> None:
        self.watchdog = Watchdog()
        self._listeners: list[tuple[Listener, bool]] = []
        self._broken: set[int] = set()
        self._asleep: set[int] = set()
        self._indexing = threading.RLock()
        self._open_spans: list[Span] = []
        self.want_spans = False
        self._index()

    def add(self, listener: Listener, may_hang: bool = False) -> None:
        self._listeners.append((listener, may_hang))
        if may_hang:
            self.watchdog.arm()
        self._index()

    def remove(self, listener: Listener) -> None:
        self._listeners = [entry for entry in self._listeners if entry[0] is not listener]
        self._index()

    def set_asleep(self, listener: Listener, asleep: bool) -> None:
        """One that is asleep keeps its place, hears only `on_close`, and costs nothing. Any thread may wake it."""
        (self._asleep.add if asleep else self._asleep.discard)(id(listener))
        self._index()

    def _index(self) -> None:
        with self._indexing:
            index: dict[str, list[tuple[Listener, Callable[..., None]]]] = {}
            for name in (*_OPENING_HOOKS, *_CLOSING_HOOKS):
                hooks = index[name] = []
                for listener, may_hang in self._listeners[:: -1 if name in _CLOSING_HOOKS else 1]:
                    hook = getattr(listener, name)
                    # A broken listener still gets to close what it opened.
                    alive = id(listener) not in self._broken | self._asleep or name == "on_close"
                    if alive and getattr(hook, "__func__", None) is not getattr(Listener, name):
                        hooks.append((listener, partial(self.watchdog.call, hook) if may_hang else hook))
            self._hooks = index
            self.want_phases = bool(index["on_phase"])
            if self.want_spans != bool(index["on_span_start"] or index["on_span_end"]):
                self.want_spans = not self.want_spans
                now.changed()

    def call(self, name: str, argument: object) -> None:
        for listener, hook in self._hooks[name]:
            try:
                hook() if argument is None else hook(argument)
            except Exception as error:
                self._drop(listener, error)

    def phase_changed(self, step: Step) -> None:
        for listener, hook in self._hooks["on_phase"]:
            try:
                hook(step, step.phase)
            except Exception as error:
                self._drop(listener, error)

    def _drop(self, listener: Listener, error: Exception) -> None:
        if id(listener) not in self._broken:
            warn_of_failure(f"listener {type(listener).__name__}", error)
        self._broken.add(id(listener))
        if isinstance(error, TimeoutError):
            self.remove(listener)
        self._index()

    def span_started(self, span: Span) -> None:
        if self.want_spans:
            self._open_spans.append(span)
            self.call("on_span_start", span)

    def span_ended(self, span: Span) -> None:
        if span in self._open_spans:
            self._open_spans.reverse()
            self._open_spans.remove(span)
            self._open_spans.reverse()
            self.call("on_span_end", span)

    def close(self) -> None:
        while self._open_spans:
            self.span_ended(self._open_spans[-1])
        self.call("on_close", None)
        self._listeners = []
        self._index()
