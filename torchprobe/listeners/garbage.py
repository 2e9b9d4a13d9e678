"""Shows Python's garbage collections as NVTX ranges, in the domain of the step that they interrupt."""

from itertools import repeat
from operator import itemgetter, methodcaller
from typing import Any

from torchprobe.common.patches import Handle
from torchprobe.events import Listener, Run, Step
from torchprobe.recording.pauses import GC, around_collections
from torchprobe.recording.spans import span
from torchprobe.recording.state import now

_SILENCE = int, int


class GarbageRanges(Listener):
    def on_start(self, run: Run) -> None:
        self._push_and_pop: list[Any] = list(_SILENCE)
        self._handle = Handle()
        at_start, at_stop = (
            (methodcaller("__call__"), map(itemgetter(at), repeat(self._push_and_pop))) for at in (0, 1)
        )
        around_collections(self._handle, at_start, at_stop)
        self._handle.on_remove(now.watch(self._follow_the_domain))

    def _follow_the_domain(self, step: Step | None = None) -> None:
        self._push_and_pop[:] = span(GC).range_calls(now.domain) if now.emitting else _SILENCE

    on_step_start = on_step_end = _follow_the_domain

    def on_close(self) -> None:
        self._handle.remove()

    on_fork = on_close
