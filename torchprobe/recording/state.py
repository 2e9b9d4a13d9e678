"""What is running in this process now."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torchprobe.options import disabled_from_outside
from torchprobe.recording.ranges import DEFAULT_DOMAIN, profiler_attached

if TYPE_CHECKING:
    from torchprobe.probe import Probe
    from torchprobe.recording.timeline import Timeline


class _Now:
    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.steps_are_marked = False
        """The user or an adapter marks steps, so `torchprobe run` has stopped guessing them."""
        self.reset()

    def mark_steps(self) -> None:
        self.steps_are_marked = True
        if self.timeline:
            self.timeline.end_guessed_steps()

    def reset(self) -> None:
        self.probes: list[Probe] = []
        """Those that have started. The last is running, and the others wait for it to close."""
        self.forget_timeline()
        self.mutes = 0
        """While above zero, NVTX is emitted only inside this process's own windows."""
        self.windows = 0
        self.changed()

    def forget_timeline(self) -> None:
        self.timeline: Timeline | None = None
        self.thread: int | None = None
        """The thread whose spans are timed."""
        self.domain = DEFAULT_DOMAIN
        self.spans: dict[str, list[int]] = {}

    def changed(self) -> None:
        """Call after a change to anything that decides how much a span has to do."""
        self.emitting = profiler_attached() and not self.disabled and (self.windows > 0 or not self.mutes)
        self.on_change()

    @property
    def disabled(self) -> bool:
        return self.timeline is None if self.probes else disabled_from_outside()


now = _Now()
