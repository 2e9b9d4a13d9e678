"""Stretches that belong to something else than their phase: garbage collections, checkpoints and compilation."""

import gc
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from time import perf_counter_ns
from typing import Any

from torchprobe.common.patches import Handle
from torchprobe.common.tape import PAUSE, Edge

Pause = tuple[str, int, int]
"""Its kind, start and end, on the clock of `time.perf_counter_ns`."""

GC, CHECKPOINT = "gc", "checkpoint"
GAP, OTHER = "gap", "other"

_MAX_WAITING = 100_000
_MERGE_ABOVE = 2000


class _AtCollectionStart(map):  # type: ignore[type-arg]
    start = property(None, next)


class _AtCollectionStop(map):  # type: ignore[type-arg]
    stop = property(None, next)


def around_collections(
    handle: Handle,
    at_start: tuple[Callable[..., Any], Iterator[Any]],
    at_stop: tuple[Callable[..., Any], Iterator[Any]],
) -> None:
    """As each collection starts and stops, call a C function with the next item of a C iterator.

    No Python may run there: a signal handler would run inside it, and the collector would discard its exception.
    The collector calls `setattr(target, "start" or "stop", details)`, and the property of that name advances the map.
    """
    for target in (_AtCollectionStart(*at_start), _AtCollectionStop(*at_stop)):
        callback = partial(setattr, target)
        gc.callbacks.append(callback)
        handle.on_remove(gc.callbacks.remove, callback)


class Pauses:
    """Those that no step has taken yet. Any thread may add to `waiting`."""

    def __init__(self) -> None:
        self.waiting: deque[Pause] = deque(maxlen=_MAX_WAITING)
        self.late: deque[Pause] = deque(maxlen=_MERGE_ABOVE)
        """Those that listeners have noted, which may lie in steps that have ended."""

    def time_collections(self, handle: Handle) -> None:
        clock = iter(perf_counter_ns, None)
        last_start = deque([perf_counter_ns()], maxlen=1)
        collections = zip(repeat(GC), map(itemgetter(0), repeat(last_start)), clock)
        around_collections(handle, (last_start.append, clock), (self.waiting.append, collections))

    def take(self, since_ns: int = 0) -> list[Pause]:
        """Remove and return those that began at `since_ns` or later."""
        taken: list[Pause] = []
        try:
            while self.waiting[-1][1] >= since_ns:
                taken.append(self.waiting.pop())
        except IndexError:
            pass
        return taken

    def merge(self) -> None:
        """Where no step comes to take them, keep only each kind's total."""
        if len(self.waiting) > _MERGE_ABOVE and (pauses := without_overlap(self.take())):
            totals: Counter[str] = Counter()
            for kind, start_ns, end_ns in pauses:
                totals[kind] += end_ns - start_ns
            start_ns = pauses[0][1]
            for kind, total_ns in totals.items():
                self.waiting.appendleft((kind, start_ns, start_ns := start_ns + total_ns))


def without_overlap(pauses: Sequence[Pause]) -> list[Pause]:
    """In order of time. Where two overlap, as a collection does inside a checkpoint, the earlier one counts."""
    apart, reached_ns = [], 0
    for kind, start_ns, end_ns in sorted(pauses, key=itemgetter(1)):
        if end_ns > reached_ns:
            apart.append((kind, max(start_ns, reached_ns), end_ns))
            reached_ns = end_ns
    return apart


def pauses_by_part(pauses: Sequence[Pause], edges: Sequence[Edge], end_ns: int) -> dict[str, dict[str, int]]:
    """Each kind's nanoseconds in each part. `edges` say which part runs from when, and None stands for `other`."""
    totals: dict[str, dict[str, int]] = {}
    at, ends_ns = 0, [*map(itemgetter(1), edges[1:]), end_ns]
    for kind, start_ns, stop_ns in without_overlap(pauses):
        while at < len(edges):
            overlap_ns = min(stop_ns, ends_ns[at]) - max(start_ns, edges[at][1])
            if overlap_ns > 0 and edges[at][2] != PAUSE:
                parts, part = totals.setdefault(kind, {}), edges[at][0] or OTHER
                parts[part] = parts.get(part, 0) + overlap_ns
            if ends_ns[at] >= stop_ns:
                break
            at += 1
    return totals
