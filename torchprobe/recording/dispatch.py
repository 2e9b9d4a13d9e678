"""Calls listeners, and keeps their failures away from the job."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchprobe.events import ALWAYS, NEVER, Listener, NamedSpan
from torchprobe.log import warn_of_failure
from torchprobe.recording.inspections import Inspections
from torchprobe.schedule import Schedule

Hooks = tuple[tuple[Listener, Callable[..., Any]], ...]

_CLOSING_HOOKS = ("on_step_end", "on_span_end", "on_close")
_MAX_AUDIENCES = 1000


def _overrides(listener: Listener, name: str) -> bool:
    return getattr(getattr(listener, name), "__func__", None) is not getattr(Listener, name)


def _hooks(listeners: Sequence[Listener], name: str) -> Hooks:
    ordered = listeners[::-1] if name in _CLOSING_HOOKS else listeners
    return tuple((listener, getattr(listener, name)) for listener in ordered if _overrides(listener, name))


class Audience:
    """The hooks that one step calls."""

    __slots__ = ("edges", "ends", "is_users", "phases", "starts")

    def __init__(self, listeners: Sequence[Listener] = (), users: Sequence[Listener] = ()) -> None:
        self.starts, self.ends = _hooks(listeners, "on_step_start"), _hooks(listeners, "on_step_end")
        self.edges, self.phases = _hooks(listeners, "on_edge"), _hooks(listeners, "on_phase")
        self.is_users = any(listener is user for listener, _ in self.phases for user in users)
        """Whether a user's listener hears of phases. Its time is then kept off the step's clock."""


NOBODY = Audience()


class Listeners:
    """Opening hooks run in the order in which listeners were added, and closing hooks in reverse.

    Every collection here is replaced and never changed, so that any thread may add, drop or call a listener.
    """

    def __init__(self, inspect: Schedule | None = None) -> None:
        self.plans: dict[str, tuple[int, int, Audience]] = {}
        """For each stage, the steps from one number to before another, and the audience that all of them have."""
        self.want_spans = False
        self.on_change: Callable[[], None] = lambda: None
        self.inspections = Inspections(inspect)
        self._all: tuple[Listener, ...] = ()
        self._users: tuple[Listener, ...] = ()
        self._broken: frozenset[int] = frozenset()
        self._open_spans: list[NamedSpan] = []
        self._index()

    def add(self, *listeners: Listener, users: bool = False) -> None:
        self._all += listeners
        self._users += listeners * users
        self._index()

    def remove(self, *listeners: Listener) -> None:
        self._all = tuple(kept for kept in self._all if not any(kept is gone for gone in listeners))
        self._index()

    def remove_all(self) -> None:
        self.remove(*self._all)

    def reschedule(self) -> None:
        self.plans = {}

    def _index(self) -> None:
        self._working = working = tuple(listener for listener in self._all if id(listener) not in self._broken)
        self._by_name: dict[str, Hooks] = {}
        self._audiences: dict[tuple[int, ...], Audience] = {}
        step_hooks = ("on_step_start", "on_phase", "on_edge", "on_step_end")
        self._hearing = tuple(one for one in working if any(_overrides(one, name) for name in step_hooks))
        self._inspectors = tuple(one for one in working if _overrides(one, "on_inspect_start"))
        self.reschedule()
        wanted = any(_overrides(one, "on_span_start") or _overrides(one, "on_span_end") for one in working)
        if wanted != self.want_spans:
            self.want_spans = wanted
            self.on_change()

    def audience_of(self, stage: str, number: int) -> Audience:
        """Ask who wants this step, and plan the quiet ones that follow it."""
        plans, regular, due, quiet_until = self.plans, [], [], NEVER
        for listener in self._hearing:
            try:
                wanted = listener.next_step(stage, number)
                if wanted == ALWAYS:
                    regular.append(listener)
                elif wanted <= number:
                    due.append(listener)
                else:
                    quiet_until = min(quiet_until, wanted)
            except Exception as error:
                self.drop(listener, error)
        inspectors, next_inspection = self.inspections.choose(self._inspectors, stage, number)
        if due or inspectors:
            return self._audience([*regular, *due], inspectors)
        plans[stage] = number, min(quiet_until, next_inspection), self._audience(regular, ())
        return plans[stage][2]

    def _audience(self, listeners: Sequence[Listener], inspectors: Sequence[Listener]) -> Audience:
        if not (listeners or inspectors):
            return NOBODY
        known, key = self._audiences, (*map(id, listeners), 0, *map(id, inspectors))
        if not (audience := known.get(key)):
            audience = Audience([one for one in self._working if id(one) in key], self._users)
            # Outside all other hooks, so that the GPU's timer does not count an inspector's own work.
            audience.starts = (*((one, partial(self.inspections.start, one)) for one in inspectors), *audience.starts)
            audience.ends += tuple((one, partial(self.inspections.end, one)) for one in inspectors)
            if len(known) < _MAX_AUDIENCES:
                known[key] = audience
        return audience

    def call(self, name: str, *arguments: Any) -> None:
        """Call a hook that does not belong to a step's audience."""
        known = self._by_name
        if (hooks := known.get(name)) is None:
            hooks = known[name] = _hooks(self._all if name == "on_close" else self._working, name)
        self.call_each(hooks, *arguments)

    def call_each(self, hooks: Hooks, *arguments: Any) -> None:
        for listener, hook in hooks:
            try:
                hook(*arguments)
            except Exception as error:
                self.drop(listener, error)

    def drop(self, listener: Listener, error: Exception) -> None:
        if id(listener) not in self._broken:
            warn_of_failure(f"listener {type(listener).__name__}", error)
            self._broken |= {id(listener)}
            self._index()

    def span_started(self, span: NamedSpan) -> None:
        if self.want_spans:
            self._open_spans.append(span)
            self.call("on_span_start", span)

    def span_ended(self, name: str) -> None:
        """End the innermost open span of that name."""
        for span in reversed(self._open_spans):
            if span.name == name:
                self._open_spans.reverse()
                self._open_spans.remove(span)
                self._open_spans.reverse()
                self.call("on_span_end", span)
                return

    def close(self) -> None:
        while self._open_spans:
            self.span_ended(self._open_spans[-1].name)
        self.call("on_close")
        self.remove_all()
