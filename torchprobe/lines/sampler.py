"""A thread that notes where the training thread is: seldom all through the run, and often in inspected steps."""

import gc
import random
import threading
import time
from collections import deque
from time import perf_counter_ns
from typing import NamedTuple

from torchprobe.common.thread_stacks import stack_of
from torchprobe.common.threads import start_thread
from torchprobe.events import NEVER, Run
from torchprobe.lines import switch_interval
from torchprobe.lines.stack_numbers import StackNumbers
from torchprobe.log import ignoring
from torchprobe.rundir.schema import COLLECTED_FLAG, INSPECTED_FLAG

MAX_WAITING_SAMPLES = 20_000

# Outside inspected steps the interval is a fraction of the run's age, within limits. The upper limit still gives
# the shortest stall a few samples.
_AGE_FRACTION = 1 / 400
_MIN_INTERVAL_NS, _MAX_INTERVAL_NS = 10_000_000, 100_000_000
# An inspected step that lasts far longer than expected, as one that compiles does, is sampled less and less often.
_OVERDUE_FRACTION = 1 / 50
# Each interval doubles after so many dense or other samples, which bounds the table on disk.
_SAMPLES_PER_DOUBLING = {False: 200_000, True: 5000}
_MAX_DOUBLINGS = 20
_PATIENCE_AT_CLOSE_SECONDS = 1


class StackSample(NamedTuple):
    at_ns: int
    weight_ns: int
    """The time that it stands for."""
    cpu_percent: int
    """How much of the time since the last sample the thread spent computing."""
    stack: int
    place: tuple[str | None, str | None]
    """The stage and the phase."""
    flags: int


class Sampler:
    def __init__(self, run: Run, numbers: StackNumbers) -> None:
        self.samples: deque[StackSample] = deque(maxlen=MAX_WAITING_SAMPLES)
        self._run, self._numbers = run, numbers
        self._random = random.Random()  # the job's own generator must not advance
        self._alarm = threading.Lock()
        """The thread sleeps by waiting for it, so releasing it wakes the thread."""
        self._alarm.acquire()
        self._inspection_interval_ns = self._inspect_from_ns = self._inspect_until_ns = 0
        self._sleeps_long = True
        self._taken = {False: 0, True: 0}
        self._clocks = 0, 0
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._collections = _full_collections()
        self._is_stopping = False
        self._ended = start_thread("sampling lines", self._keep_sampling)

    def start_inspecting(self, interval_ns: int) -> None:
        """Call it on the training thread, which need not be the one that started the Probe."""
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._inspection_interval_ns, self._inspect_from_ns = interval_ns, perf_counter_ns()
        self._inspect_until_ns = NEVER
        switch_interval.shorten()
        if self._sleeps_long:
            self._wake()

    def stop_inspecting(self, after_ns: int = 0) -> None:
        if after_ns and self._inspect_until_ns:
            self._inspect_until_ns = perf_counter_ns() + after_ns
        else:
            self._inspect_until_ns = 0
            switch_interval.restore()

    def stop(self) -> None:
        self._is_stopping = True
        self.stop_inspecting()
        self._wake()
        self._ended.wait(_PATIENCE_AT_CLOSE_SECONDS)

    def _wake(self) -> None:
        if self._alarm.locked():
            self._alarm.release()

    def _keep_sampling(self) -> None:
        started_ns = last_ns = perf_counter_ns()
        was_woken = False
        while not self._is_stopping:
            inspecting = self._inspect_until_ns > 0
            interval_ns, is_dense = self._interval(last_ns - started_ns, last_ns - self._inspect_from_ns, inspecting)
            self._sleeps_long = not is_dense
            # A random delay keeps the samples out of step with the loop.
            due_ns = last_ns + int(interval_ns * (self._random.random() + (0 if was_woken else 0.5)))
            was_woken = self._alarm.acquire(timeout=max(due_ns - perf_counter_ns(), 1000) / 1e9)
            last_ns = perf_counter_ns()
            if was_woken or inspecting != (self._inspect_until_ns > 0):
                continue
            # Being late means that one call held the GIL or the core, and that time belongs to this sample.
            late_ns = max(last_ns - max(due_ns, self._run.progress_ns), 0)
            self._taken[is_dense] += 1
            self._take(last_ns, interval_ns + late_ns, inspecting)
            if 0 < self._inspect_until_ns < last_ns:
                self.stop_inspecting()

    def _interval(self, run_ns: int, inspected_ns: int, inspecting: bool) -> tuple[int, bool]:
        """The time to the next sample, and whether that is the dense sampling which an inspected step asks for."""
        interval_ns = min(max(run_ns * _AGE_FRACTION, _MIN_INTERVAL_NS), _MAX_INTERVAL_NS)
        is_dense = inspecting and inspected_ns * _OVERDUE_FRACTION <= self._inspection_interval_ns
        if inspecting:
            interval_ns = min(max(self._inspection_interval_ns, inspected_ns * _OVERDUE_FRACTION), interval_ns)
        doublings = min(self._taken[is_dense] // _SAMPLES_PER_DOUBLING[is_dense], _MAX_DOUBLINGS)
        return int(interval_ns) << doublings, is_dense

    def _take(self, now_ns: int, weight_ns: int, inspecting: bool) -> None:
        thread, step = self._run.thread_id, self._run.step
        place = (step.stage, step.phase) if step else (None, None)
        if thread is None or not (stack := stack_of(thread)):
            return
        collections, self._collections = self._collections, _full_collections()
        flags = INSPECTED_FLAG * inspecting | COLLECTED_FLAG * (collections != self._collections)
        self.samples.append(
            StackSample(now_ns, weight_ns, self._cpu_percent(now_ns), self._numbers.number(stack), place, flags)
        )

    def _cpu_percent(self, now_ns: int) -> int:
        then_ns, cpu_then_ns = self._clocks
        with ignoring(OSError):  # that thread has ended
            self._clocks = now_ns, time.clock_gettime_ns(self._cpu_clock)
        return min(max(100 * (self._clocks[1] - cpu_then_ns) // max(now_ns - then_ns, 1), 0), 100)


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
