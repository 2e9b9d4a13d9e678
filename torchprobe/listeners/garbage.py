"""Shows Python's garbage collections as ranges, and adds their time to the step."""

import gc
from collections.abc import Callable
from time import perf_counter_ns

from torchprobe.common.torch_private import never_compiled
from torchprobe.events import Listener
from torchprobe.recording.ranges import start_range
from torchprobe.recording.run import Run
from torchprobe.recording.state import now


class GarbageCollections(Listener):
    def on_start(self, run: Run) -> None:
        self._timeline = run.timeline
        self._start_ns = 0
        self._end_range: Callable[[], None] | None = None
        gc.callbacks.append(self._on_collection)

    @never_compiled
    def _on_collection(self, moment: str, details: dict[str, int]) -> None:
        if moment == "start":
            self._start_ns = perf_counter_ns() if now.timeline is self._timeline else 0
            if self._start_ns and now.emitting:
                self._end_range = start_range(now.domain, "gc", payload=details["generation"])
        elif self._start_ns:
            self._timeline.note("gc_ns", perf_counter_ns() - self._start_ns)
            if self._end_range:
                self._end_range()
                self._end_range = None

    def on_close(self) -> None:
        gc.callbacks.remove(self._on_collection)
