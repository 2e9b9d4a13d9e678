"""What is running in this process now."""

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from torchprobe.options import disabled_from_outside
from torchprobe.recording.dispatch import Listeners
from torchprobe.recording.ranges import DEFAULT_DOMAIN, profiler_attached
from torchprobe.recording.timeline import Timeline

_IDLE = Timeline(Listeners(), {})


class _Now:
    __slots__ = ("_reactions", "_was_marked", "active", "emitting", "mutes", "probes", "timeline", "windows")

    def __init__(self) -> None:
        self._reactions: dict[Callable[[], None], None] = {}
        self._was_marked = False
        self.active = _IDLE
        """As `timeline`, but with no Probe it is one that times no thread. That spares every span a test."""
        self.reset()

    def reset(self) -> None:
        self.probes: list[Any] = []
        """Those that have started. The last is running, and the others wait for it to close."""
        self.mutes = 0
        """While above zero, NVTX is emitted only inside this process's own windows."""
        self.windows = 0
        self.switch_to(None)

    def switch_to(self, timeline: Timeline | None) -> None:
        """Make this the timeline that steps and spans go to, for the calling thread."""
        self._was_marked |= self.active.training_is_marked
        self.active.thread = self.active.taping_thread = None
        self.timeline, self.active = timeline, timeline or _IDLE
        if timeline:
            timeline.thread = get_ident()
        self.changed()

    def changed(self) -> None:
        """Call after a change to anything that decides how much a span has to do."""
        self.emitting = profiler_attached() and not self.disabled and (self.windows > 0 or not self.mutes)
        self.active.set_emitting(self.emitting)
        for react in tuple(self._reactions):
            react()

    def watch(self, react: Callable[[], None]) -> Callable[[], None]:
        """Call `react` now and after each change. Returns a function that ends this."""
        self._reactions[react] = None
        react()
        return partial(self._reactions.pop, react, None)

    @property
    def steps_are_marked(self) -> bool:
        """Whether the user or an adapter has marked steps, so that `torchprobe run` stops guessing them."""
        return self._was_marked or self.active.training_is_marked

    @steps_are_marked.setter
    def steps_are_marked(self, marked: bool) -> None:
        self._was_marked = marked

    @property
    def domain(self) -> str:
        """The NVTX domain of a span that names none."""
        step = self.active.step
        return step.stage if step else DEFAULT_DOMAIN

    @property
    def disabled(self) -> bool:
        return self.timeline is None if self.probes else disabled_from_outside()


now = _Now()
