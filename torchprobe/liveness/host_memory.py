"""Samples the host memory of a rank and its workers, and warns once before it runs out."""

import os
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

from torchprobe.common.memory_limits import MemoryLimits, oom_kills, read_figures
from torchprobe.common.units import counted, format_bytes
from torchprobe.events import Step
from torchprobe.log import ignoring, warn_once
from torchprobe.rundir.heartbeat import HostMemory, Limit

from .children import started_by

EARLY_SECONDS, LATE_SECONDS = 0.25, 2.0
"""The time between samples grows from the one to the other, so that a short run has enough of them."""
MAX_CPU_SHARE = 0.002
"""Counting shared pages walks the page tables of every worker, which takes long for large ones."""
WARNING_SECONDS = 300
NEARLY_FULL, HALF_FULL = 0.9, 0.5

_FIRST_CPU_SECONDS = 0.2
_SLOWING = 1.03
_HISTORY = 60
_STRETCHES = 4
_MIN_SAMPLES = 2 * _STRETCHES
_MIN_RISE_BYTES = 16 * 2**20


class Sample(NamedTuple):
    at_ns: int
    step: int | None
    memory: HostMemory


def _resident_bytes(pid: int) -> int:
    """Pages of mapped files are left out: the kernel takes them back when it needs to."""
    with ignoring(OSError):
        figures = read_figures(Path(f"/proc/{pid}/status"))
        return figures.get("RssAnon", figures.get("VmRSS", 0)) + figures.get("RssShmem", 0)
    return 0


class _WorkersMemory:
    """What workers add to the main process. Between two counts of shared pages, it follows their resident memory."""

    def __init__(self) -> None:
        self._doubled_bytes = 0
        """How much of each one's resident memory was shared at the last count."""
        self._started_at = time.monotonic()
        self._cpu_seconds = 0.0

    def added_bytes(self, workers: list[int], main_bytes: int) -> int:
        resident = sum(map(_resident_bytes, workers))
        allowance = _FIRST_CPU_SECONDS + MAX_CPU_SHARE * (time.monotonic() - self._started_at)
        if workers and self._cpu_seconds < allowance:
            started = time.thread_time()
            self._doubled_bytes = (resident - self._count(workers, main_bytes)) // len(workers)
            self._cpu_seconds += time.thread_time() - started
        return max(resident - self._doubled_bytes * len(workers), 0)

    @staticmethod
    def _count(workers: list[int], main_bytes: int) -> int:
        """A page that several processes map counts for each in proportion, so that their sum has it once."""
        together = private = 0
        for pid in [os.getpid(), *workers]:
            with ignoring(OSError):
                figures = read_figures(Path(f"/proc/{pid}/smaps_rollup"))
                together += figures.get("Pss_Anon", figures.get("Pss", 0)) + figures.get("Pss_Shmem", 0)
                private += figures.get("Private_Dirty", 0) if pid != os.getpid() else 0
        # A rank that was itself forked shares pages with processes outside the sum, which then comes out too low.
        return max(together - main_bytes, private)


class HostMemoryWatch:
    """`next_step` gives the number of the training step now, or None before the first."""

    def __init__(self, limits: MemoryLimits, next_step: Callable[[], int | None]) -> None:
        self.latest: HostMemory | None = None
        self._unclaimed: deque[Sample] = deque(maxlen=_HISTORY)
        """The samples that no step's row has taken yet."""
        self._limits, self._next_step = limits, next_step
        self._history: deque[Sample] = deque(maxlen=_HISTORY)
        self._kills_before = oom_kills(limits.oom_counter) if limits.oom_counter else 0
        self._workers = _WorkersMemory()
        self._has_warned = self._is_finished = False

    def watch(self, closing: threading.Event, forking_threads: Callable[[], set[int]]) -> None:
        interval = EARLY_SECONDS
        while True:
            self.sample(started_by(forking_threads()))
            interval = min(interval * _SLOWING, LATE_SECONDS)
            if closing.wait(interval):
                return

    def sample(self, workers: list[int]) -> None:
        main = _resident_bytes(os.getpid())
        machine, shared = self._limits.machine(), self._limits.shared_memory()
        limits = [Limit("cgroup", *usage) for usage in self._limits.cgroups(machine.limit_bytes)]
        memory = HostMemory(
            main_bytes=main,
            workers_bytes=self._workers.added_bytes(workers, main),
            limit=min([*limits, Limit("machine", *machine)], key=lambda limit: limit.free_bytes),
            shared=shared and Limit("/dev/shm", *shared),
        )
        self._count_kills(memory)
        sample = Sample(time.perf_counter_ns(), self._next_step(), memory)
        if sample.step is not None:
            self._history.append(sample)
            self._unclaimed.append(sample)
        growth = self._growth(lambda memory: memory.main_bytes + memory.workers_bytes)
        memory.bytes_per_step = growth and growth[0]
        self.latest = self.latest if self._is_finished else memory
        # Another job may fill the machine too, but only a rank that grows has something to mend.
        if growth:
            self._warn_if_due(memory, "limit")
        self._warn_if_due(memory, "shared")

    def add_to_rows(self, steps: Sequence[Step]) -> None:
        """Give each sample to the step in which it was taken, or to the next."""
        while self._unclaimed and self._unclaimed[0].at_ns <= steps[-1].start_ns + steps[-1].duration_ns:
            at_ns, _, memory = self._unclaimed.popleft()
            step = steps[max(bisect_right(steps, at_ns, key=attrgetter("start_ns")) - 1, 0)]
            step.facts["main_bytes"] = memory.main_bytes
            if memory.workers_bytes:
                step.facts["workers_bytes"] = memory.workers_bytes

    def finish(self, lost_a_worker: bool) -> None:
        """What a dead worker held is free again by now, so the fullest of the last samples is the one that tells."""
        self._is_finished = True
        if lost_a_worker and (recent := [sample.memory for sample in list(self._history)[-_MIN_SAMPLES:]]):
            self.latest = max(recent, key=lambda memory: memory.workers_bytes)
        if self.latest:
            self._count_kills(self.latest)

    def _count_kills(self, memory: HostMemory) -> None:
        if counter := self._limits.oom_counter:
            count = oom_kills(counter)
            memory.oom_kills, memory.oom_counter = max(count - self._kills_before, 0), (str(counter), count)

    def _growth(self, size: Callable[[HostMemory], int]) -> tuple[float, float] | None:
        """Bytes a step and bytes a second, if the least of each recent stretch is above that of the one before."""
        samples = list(self._history)
        length = len(samples) // _STRETCHES
        if len(samples) < _MIN_SAMPLES:
            return None
        stretches = [samples[len(samples) - length * back :][:length] for back in range(_STRETCHES, 0, -1)]
        floors = [min(stretch, key=lambda sample: size(sample.memory)) for stretch in stretches]
        sizes = [size(sample.memory) for sample in floors]
        rise, steps = sizes[-1] - sizes[0], (floors[-1].step or 0) - (floors[0].step or 0)
        is_steady = all(later - earlier >= rise / _STRETCHES / 2 for earlier, later in pairwise(sizes))
        if rise < _MIN_RISE_BYTES or steps <= 0 or not is_steady:
            return None
        return rise / steps, rise / (floors[-1].at_ns - floors[0].at_ns) * 1e9

    def _warn_if_due(self, latest: HostMemory, which: Literal["limit", "shared"]) -> None:
        def used_bytes(memory: HostMemory) -> int:
            return limit.used_bytes if (limit := getattr(memory, which)) else 0

        limit: Limit | None = getattr(latest, which)
        if self._has_warned or not limit or not (growth := self._growth(used_bytes)):
            return
        per_step, per_second = growth
        share = limit.used_bytes / limit.limit_bytes
        if share >= NEARLY_FULL or (share >= HALF_FULL and limit.free_bytes < per_second * WARNING_SECONDS):
            self._has_warned = True
            kind, holder = ("shared", limit.name) if which == "shared" else ("host", f"the {limit.name}")
            warn_once(
                f"{kind} memory will run out in about {counted(round(limit.free_bytes / per_step), 'step')}: {holder} "
                f"has used {format_bytes(limit.used_bytes)} of {format_bytes(limit.limit_bytes)}, and that grows by "
                f"{format_bytes(per_step)} a step.{self._who_grows()}"
            )

    def _who_grows(self) -> str:
        in_workers = self._growth(lambda memory: memory.workers_bytes) or (0, 0)
        in_main = self._growth(lambda memory: memory.main_bytes) or (0, 0)
        if in_workers == in_main:
            return ""
        return " The growth is in loader workers." if in_workers > in_main else " The growth is in the main process."
