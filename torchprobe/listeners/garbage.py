"""Shows Python's garbage collections as NVTX ranges, in the domain of the step that they interrupt."""

import gc
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import attrgetter, call, itemgetter
from types import SimpleNamespace

from torchprobe.common.patches import Handle
from torchprobe.events import Listener, Run, Step
from torchprobe.recording.pauses import GC, around_collections
from torchprobe.recording.spans import span
from torchprobe.recording.state import now

_GENERATIONS = range(3)
_SILENCE = int, int


class GarbageRanges(Listener):
    """A range's payload is the generation. Only C functions run in a collection; `around_collections` says why."""

    def on_start(self, run: Run) -> None:
        self._pushes_and_pops: list[tuple[Callable[[], object], ...]] = [_SILENCE for _ in _GENERATIONS]
        self._handle = Handle()
        details = SimpleNamespace(start={"generation": 0})
        keep_details = partial(setattr, details)
        gc.callbacks.append(keep_details)
        self._handle.on_remove(gc.callbacks.remove, keep_details)
        generations = map(itemgetter("generation"), map(attrgetter("start"), repeat(details)))
        calls = map(self._pushes_and_pops.__getitem__, generations)
        around_collections(self._handle, *((call, map(itemgetter(at), calls)) for at in (0, 1)))
        self._handle.on_remove(now.watch(self._follow_the_domain))

    def _follow_the_domain(self, step: Step | None = None) -> None:
        self._pushes_and_pops[:] = [
            span(GC, payload=generation).range_calls(now.domain) if now.emitting else _SILENCE
            for generation in _GENERATIONS
        ]

    on_step_start = on_step_end = _follow_the_domain

    def on_close(self) -> None:
        self._handle.remove()

    on_fork = on_close
