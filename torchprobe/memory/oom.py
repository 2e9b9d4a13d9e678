"""One snapshot for each out-of-memory error, however many watches are open, and a bounded number in all."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from torchprobe.analysis.snapshot.context import Failure
from torchprobe.common.torch_private import never_compiled
from torchprobe.log import harmless, say
from torchprobe.rundir.files import safe_name

from . import allocator
from .failure import observed_failure, out_of_memory_in, passed_the_observer, raised_failure, trace_entry
from .files import collector_paused, save_snapshot
from .journal import Journal

# cuDNN and batch-size finders catch these errors, so each directory keeps room for the likelier ends of the job.
# The last error of all, if the job never recovered from it, is saved at exit whatever the count.
_LIMIT_AT_ONCE, _LIMIT_ON_RAISING, _LIMIT_ON_CLOSING = 3, 4, 5
_SOME_ERROR = -1
_AUTOGRAD_GRACE_SECONDS = 0.2


class Watch:
    """Somewhere for snapshots to go."""

    journal: Journal
    flamegraph = True
    asked_for = False
    """The user named this place, so it comes before a Probe's."""

    @property
    def directory(self) -> Path:
        raise NotImplementedError

    @property
    def rank(self) -> int:
        raise NotImplementedError

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        raise NotImplementedError

    def alarm(self) -> None:
        """Memory has just run out."""


@dataclass
class _Incident:
    failure: Failure
    watch: Watch
    journal: Journal
    traced: bool
    """PyTorch recorded an `oom` entry for it."""
    error_id: int | None = None
    """Set once it has been raised as far as a watch."""
    observed: bool = True
    saved: bool = False
    raw: dict[str, Any] | None = None


class _Watches:
    def __init__(self) -> None:
        # No fork hook is needed: a watch opens only once CUDA has started, and then no child can use CUDA.
        self._open: list[Watch] = []
        self._last: _Incident | None = None
        self._saved: Counter[Path] = Counter()
        self._told_of_limit = False
        self._lock = threading.RLock()

    def open(self, watch: Watch) -> None:
        """Only once CUDA has started."""
        with harmless(allocator.WATCHING):
            allocator.require_native_backend()
            self._open.append(watch)
            self.moved_on()
            allocator.attach_observer(_observe)

    def close(self, watch: Watch) -> None:
        """Call before giving up the history, which takes the trace with it."""
        with self._lock, harmless(allocator.WATCHING):
            if watch not in self._open:
                return
            self._open.remove(watch)
            if incident := self._unsaved():
                if incident.watch is watch:
                    self._save(incident, _LIMIT_ON_CLOSING)
                if not (incident.saved or incident.raw or self._open):
                    incident.raw = allocator.take_snapshot()
                _save_at_exit(os.getpid())

    def moved_on(self) -> None:
        """A step or a watched block begins, so a new error may get the identity of the last."""
        if self._last and self._last.error_id:
            self._last.error_id = _SOME_ERROR

    def recovered(self) -> None:
        """A step or a watched block has ended with no sign of an error. One that leaves a `for` loop shows later."""
        if incident := self._last:
            incident.error_id = incident.raw = None

    def observe(self, device: int, request: int, capacity: int, free: int) -> None:
        with self._lock, harmless(allocator.WATCHING):
            self._last = None
            if self._open:
                watch, journal = self._choose()
                failure = observed_failure(journal.now(), device, request, capacity, free)
                self._last = incident = _Incident(failure, watch, journal, traced=allocator.history_is_on())
                self._save(incident, _LIMIT_AT_ONCE)
                for watch in self._open:
                    watch.alarm()
                if allocator.in_backward():
                    _yield_to_autograd_at_exit(os.getpid())

    def raised(self, error: BaseException) -> None:
        """An exception is leaving a step or a watched block."""
        with self._lock, harmless(allocator.WATCHING):
            if not (self._open and (oom := out_of_memory_in(error))):
                return
            incident = self._last
            if not (incident and (passed_the_observer(oom) if incident.observed else incident.error_id == id(oom))):
                watch, journal = self._choose()
                failure = raised_failure(journal.now(), oom)
                self._last = incident = _Incident(failure, watch, journal, traced=False, observed=False)
            incident.error_id = id(oom)
            self._save(incident, _LIMIT_ON_RAISING)

    def save_last(self) -> None:
        with self._lock, harmless(allocator.WATCHING):
            if incident := self._unsaved():
                self._save(incident, limit=None)

    def _unsaved(self) -> _Incident | None:
        incident = self._last
        return incident if incident and incident.error_id and not incident.saved else None

    def _choose(self) -> tuple[Watch, Journal]:
        """The innermost watch that the user asked for, with the steps of the innermost Probe."""
        innermost_first = self._open[::-1]
        watch = max(innermost_first, key=lambda watch: watch.asked_for)
        return watch, max([watch, *innermost_first], key=lambda watch: bool(watch.journal.moments)).journal

    @collector_paused()
    def _save(self, incident: _Incident, limit: int | None) -> None:
        watch, failure = incident.watch, incident.failure
        if incident.saved:
            return
        if limit is not None and self._saved[watch.directory] >= limit:
            if not self._told_of_limit:
                say("CUDA keeps running out of memory. From here on, only errors that may end the job get a snapshot.")
            self._told_of_limit = True
            return
        incident.saved = True
        self._saved[watch.directory] += 1
        raw, incident.raw = incident.raw or allocator.take_snapshot(), None
        trace = raw["device_traces"][failure.device]
        if not (incident.traced and any(entry["action"] == "oom" for entry in reversed(trace))):
            # A history that missed an error of the allocator's own began after it.
            trace.insert(0 if incident.observed else len(trace), trace_entry(failure))
        moment = failure.moment
        name = "oom" if moment.stage is None else safe_name(f"oom-{moment.stage}-{moment.step}")
        save_snapshot(watch.save, name, raw, incident.journal.context(watch.rank, moment, failure), watch.flamegraph)


watches = _Watches()


@never_compiled
def _observe(device: int, request: int, capacity: int, free: int) -> None:
    watches.observe(device, request, capacity, free)


@cache
def _save_at_exit(pid: int) -> None:
    Finalize(None, watches.save_last, exitpriority=0)  # unlike atexit, this also runs in a forked worker


@cache
def _yield_to_autograd_at_exit(pid: int) -> None:
    """PyTorch aborts if its autograd thread is still dropping a failed graph when Python shuts down.

    Our snapshot has just used up that thread's share of the CPU, so on a busy machine it is likely to be late.
    """
    Finalize(None, time.sleep, args=(_AUTOGRAD_GRACE_SECONDS,), exitpriority=0)
