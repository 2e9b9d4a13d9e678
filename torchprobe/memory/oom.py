"""One snapshot for each out-of-memory error, however many destinations are open, and a bounded number in all."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any

from torchprobe.common.processes import is_interactive
from torchprobe.common.torch_private import never_compiled
from torchprobe.log import harmless, say
from torchprobe.rundir.files import safe_name
from torchprobe.rundir.memory_context import Context, Failure

from . import allocator, tensors
from .announcer import announcer
from .census import FailingJob
from .failure import (
    frames_from,
    frames_of_error,
    graphs_are_still,
    observed_failure,
    out_of_memory_in,
    passed_the_observer,
    raised_failure,
    trace_entry,
)
from .files import Destination, collector_paused, save_snapshot, spare_disk_thread, take_census
from .journal import Journal

# cuDNN and batch-size finders catch these errors, so each directory keeps room for the likelier ends of the job.
# The last error of all, if the job never recovered from it, is saved at exit whatever the count.
_LIMIT_AT_ONCE, _LIMIT_ON_RAISING, _LIMIT_ON_CLOSING = 3, 4, 5
_SOME_ERROR = -1
_AUTOGRAD_GRACE_SECONDS = 0.2


class OomDestination(Destination):
    asked_for = False
    """The user named this place, so it comes before a Probe's."""

    def __init__(self, journal: Journal, flamegraph: bool = True) -> None:
        self.journal, self.flamegraph = journal, flamegraph

    @property
    def place(self) -> Hashable:
        """Equal for destinations that share a directory, and so its limit on snapshots."""
        raise NotImplementedError

    @property
    def rank(self) -> int:
        raise NotImplementedError

    def on_failure(self) -> None:
        """Memory has just run out."""


@dataclass
class _Incident:
    failure: Failure
    destination: OomDestination
    journal: Journal
    traced: bool
    """PyTorch recorded an `oom` entry for it."""
    error_id: int | None = None
    """Set once the error has left a step or a watched block."""
    observed: bool = True
    saved: bool = False
    evidence: tuple[dict[str, Any], Context] | None = None
    """Taken before the history ends, in case the error turns out to be the job's last."""


class _OutOfMemoryErrors:
    def __init__(self) -> None:
        # No fork hook is needed: a destination opens only once CUDA has started, and then no child can use CUDA.
        self._open: list[OomDestination] = []
        self._last: _Incident | None = None
        self._saved: Counter[Hashable] = Counter()
        self._told_of_limit = False
        self._lock = threading.RLock()

    def open(self, destination: OomDestination) -> None:
        """Call it only once CUDA has started."""
        with harmless(allocator.WATCHING):
            allocator.require_native_backend()
            self._open.append(destination)
            self.moved_on()
            allocator.attach_observer(_observe)

    def close(self, destination: OomDestination, ended_well: bool) -> None:
        """Call it before giving up the history, which takes the trace with it."""
        with self._lock, harmless(allocator.WATCHING):
            if destination not in self._open:
                return
            self._open.remove(destination)
            if incident := self._unsaved():
                if incident.destination is destination:
                    self._save(incident, _LIMIT_ON_CLOSING, ())
                if not (incident.saved or incident.evidence or self._open):
                    incident.evidence = self._gather(incident, ())
        if announcer.has_unsaid and (ended_well or is_interactive()):
            destination.in_background(announcer.say_now)  # there it follows the snapshot, whose path it gives

    def moved_on(self) -> None:
        """A step or a watched block begins, so a new error may get the identity of the last."""
        if incident := self._last:
            incident.error_id = incident.error_id and _SOME_ERROR
            announcer.say_if_saved()

    def recovered(self) -> None:
        """A step or a watched block has ended with no sign of an error. One that leaves a `for` loop shows later."""
        if incident := self._last:
            incident.error_id = incident.evidence = None

    def observe(self, device: int, request: int, capacity: int, free: int) -> None:
        with self._lock, collector_paused(), harmless(allocator.WATCHING):
            self._last = None
            if self._open:
                destination, journal = self._choose()
                journal.failures += 1
                frames = frames_from(sys._getframe(1))
                failure = observed_failure(journal.now(), device, request, capacity, free, frames)
                self._last = incident = _Incident(failure, destination, journal, traced=allocator.history_is_on())
                self._save(incident, _LIMIT_AT_ONCE, frames)
                for destination in tuple(self._open):
                    destination.on_failure()
                if tensors.in_backward():
                    _yield_to_autograd_at_exit()

    def raised(self, error: BaseException) -> None:
        """An exception is leaving a step or a watched block."""
        with self._lock, harmless(allocator.WATCHING):
            if not (self._open and (oom := out_of_memory_in(error))):
                return
            incident = self._last
            if not (incident and (passed_the_observer(oom) if incident.observed else incident.error_id == id(oom))):
                destination, journal = self._choose()
                failure = raised_failure(journal.now(), oom)
                self._last = incident = _Incident(failure, destination, journal, traced=False, observed=False)
            incident.error_id = id(oom)
            self._save(incident, _LIMIT_ON_RAISING, frames_of_error(oom))

    def finish_at_exit(self) -> None:
        with self._lock, harmless(allocator.WATCHING):
            if incident := self._unsaved():
                self._save(incident, None, ())
        with harmless(allocator.WATCHING):
            spare_disk_thread().wait()
            announcer.say_at_exit()

    def _unsaved(self) -> _Incident | None:
        incident = self._last
        return incident if incident and incident.error_id and not incident.saved else None

    def _choose(self) -> tuple[OomDestination, Journal]:
        """The innermost destination that the user asked for, with the steps of the innermost Probe."""
        innermost_first = self._open[::-1]
        destination = max(innermost_first, key=lambda one: one.asked_for)
        return destination, max([destination, *innermost_first], key=lambda one: one.journal.has_steps).journal

    @collector_paused()
    def _gather(self, incident: _Incident, frames: Sequence[FrameType]) -> tuple[dict[str, Any], Context]:
        failure, raw = incident.failure, allocator.take_snapshot()
        trace = raw["device_traces"][failure.device]
        if not (incident.traced and any(entry["action"] == "oom" for entry in reversed(trace))):
            # A history that missed an error of the allocator's own began after it.
            trace.insert(0 if incident.observed else len(trace), trace_entry(failure))
        context = incident.journal.context(incident.destination.rank, failure.moment, failure)
        if frames:
            take_census(context, raw, failure.device, frames, FailingJob(incident.error_id, graphs_are_still(raw)))
        return raw, context

    @collector_paused()
    def _save(self, incident: _Incident, limit: int | None, frames: Sequence[FrameType]) -> None:
        """`frames` are those of the failure, innermost first, if they are still there."""
        destination, moment = incident.destination, incident.failure.moment
        _finish_at_exit()
        if incident.saved:
            return
        if limit is not None and self._saved[destination.place] >= limit:
            if not self._told_of_limit:
                announcer.say_now()
                say("CUDA keeps running out of memory. From here on, only errors that may end the job get a snapshot.")
            self._told_of_limit = True
            return
        incident.saved = True
        self._saved[destination.place] += 1
        (raw, context), incident.evidence = incident.evidence or self._gather(incident, frames), None
        name = "oom" if moment.stage is None else safe_name(f"oom-{moment.stage}-{moment.step}")
        save_snapshot(destination, name, raw, context)


ooms = _OutOfMemoryErrors()


@never_compiled
def _observe(device: int, request: int, capacity: int, free: int) -> None:
    ooms.observe(device, request, capacity, free)


@cache
def _finish_at_exit() -> None:
    """This runs after the traceback and after every Probe has closed. Unlike atexit, it also runs in a worker."""
    spare_disk_thread()  # it could not be started then
    Finalize(None, ooms.finish_at_exit, exitpriority=0)


@cache
def _yield_to_autograd_at_exit() -> None:
    """PyTorch aborts if its autograd thread is still dropping a failed graph when Python shuts down.

    Our snapshot has just used up that thread's share of the CPU, so on a busy machine it is likely to be late.
    """
    Finalize(None, time.sleep, args=(_AUTOGRAD_GRACE_SECONDS,), exitpriority=0)
