"""The running side of a Probe, as listeners see it. `torchprobe.events.Run` documents each member."""

import os
import platform
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from torchprobe.common import cuda_start, fork_warning
from torchprobe.common.allocator_totals import allocator_totals
from torchprobe.common.patches import Handle
from torchprobe.common.threads import start_thread
from torchprobe.common.version import __version__
from torchprobe.events import Listener, Step
from torchprobe.options import Options
from torchprobe.recording.ranges import profiler_attached
from torchprobe.recording.recorder import Recorder
from torchprobe.recording.timeline import Timeline
from torchprobe.recording.windows import DueSteps
from torchprobe.rundir import ranks
from torchprobe.rundir.default_directory import default_directory
from torchprobe.rundir.files import save_new
from torchprobe.rundir.writer import RankWriter, Table

TICK_SECONDS = 1.0
_MIN_SECONDS_WITHOUT_STEPS = 2
"""A job in which no step was found still gets its ledger and lines, if it took long enough to have any."""

_default_names_used: Counter[Path] = Counter()


class ActiveRun:
    def __init__(self, options: Options, timeline: Timeline, rank: tuple[int, int] | None, loggers: list[Any]) -> None:
        self.options = options
        self.timeline = timeline
        self.loggers = loggers
        self.about: dict[str, Any] = {}
        self.error: BaseException | None = None
        self.epoch_offset_ns = time.time_ns() - time.perf_counter_ns()
        self.is_finishing = False
        self.hooks = Handle()
        """What has to be undone at the end, and in a forked child."""
        self._listeners = timeline.listeners
        self._rank = rank
        self._working_directory = Path.cwd()
        self._start_us = (timeline.idle_since_ns + self.epoch_offset_ns) // 1000
        self._device: int | None = None
        self._gpu: Any = None
        self._windows = {kind: DueSteps(kind, one, self.reschedule) for kind, one in options.schedules.items()}
        self._writer = RankWriter(self._identify)
        self._recorder = Recorder(timeline, self._writer, self.epoch_offset_ns)
        self._closing = threading.Event()
        timeline.on_batch = self._recorder.fold
        timeline.on_only_inferring = self._take_for_training
        timeline.pauses.time_collections(self.hooks)
        fork_warning.leave_our_threads_out(self.hooks)

    def start_listeners(self) -> None:
        self._listeners.call("on_start", self)
        cuda_start.when_cuda_starts(self._cuda_has_started)
        self.hooks.on_remove(cuda_start.stop_waiting, self._cuda_has_started)
        self.timeline.takes_steps = not self.is_finishing
        start_thread("keeping time", self._tick_until_closed)

    def _cuda_has_started(self) -> None:
        self._listeners.call("on_cuda_start")
        self.reschedule()

    def _take_for_training(self, stage: str) -> None:
        for due in self._windows.values():
            due.stands_for_training = stage
        self.reschedule()

    def adopt(self, rank: tuple[int, int] | None, loggers: Iterable[Any]) -> None:
        """Take a framework's rank, world size and loggers."""
        self.loggers = list(loggers) or self.loggers
        if not self.claimed:
            self._rank = rank or self._rank

    @property
    def claimed(self) -> bool:
        return self._writer.claimed_folder is not None

    @property
    def rank(self) -> int:
        # Not settled before the first file: the process group may be set up after the Probe starts.
        return (self._rank or ranks.current_rank())[0]

    @property
    def world_size(self) -> int:
        return (self._rank or ranks.current_rank())[1]

    @property
    def selected(self) -> bool:
        return self.options.selects(self.rank)

    @property
    def device(self) -> int | None:
        if self._device is None and torch.cuda.is_initialized():
            # The current device may be one that the job has never touched.
            for index in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
                if allocator_totals(index).reserved:
                    self._device, self._gpu = index, torch.cuda.get_device_properties(index)
                    break
        return self._device

    @property
    def step(self) -> Step | None:
        return self.timeline.step

    @property
    def thread_id(self) -> int | None:
        return self.timeline.thread

    @property
    def progress_ns(self) -> int:
        step = self.timeline.step
        if not step:
            return max(self.timeline.idle_since_ns, self.timeline.handed_over_ns)  # the latter after an empty step
        return max([step.start_ns, *step.codes[-1:]])

    @cached_property
    def directory(self) -> Path:
        if self.options.output:
            return self._working_directory / self.options.output
        first = default_directory(self._working_directory, self.rank)
        _default_names_used[first] += 1
        uses = _default_names_used[first]
        return first if uses == 1 else first.with_name(f"{first.name}-{uses}")

    @property
    def folder(self) -> Path:
        return self._writer.folder

    @property
    def attempt(self) -> int:
        return self._writer.attempt

    def _identify(self) -> tuple[Path, dict[str, Any]]:
        self._rank = self._rank or ranks.current_rank()
        versions = {"torchprobe": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
        return self.directory / f"rank{self.rank}", {
            "rank": self.rank,
            "world_size": self.world_size,
            "host": platform.node(),
            "pid": os.getpid(),
            "job": ranks.job_id(),
            "start_us": self._start_us,
            "versions": versions,
            "device": self._gpu and self._gpu.name,
            "device_bytes": self._gpu and self._gpu.total_memory,
            "profiler_attached": profiler_attached(),
            "peak_flops": self.options.peak_flops,
            **self.about,
        }

    @property
    def in_checkpoint(self) -> bool:
        return self.timeline.open_checkpoints > 0

    def next_number(self, stage: str) -> int:
        return self.timeline.next_numbers.get(stage, 0)

    def windows(self, kind: str) -> DueSteps:
        return self._windows[kind]

    def reschedule(self) -> None:
        self._listeners.reschedule()

    def add_listener(self, listener: Listener) -> None:
        self._listeners.add(listener)

    def remove_listener(self, listener: Listener) -> None:
        self._listeners.remove(listener)

    def note(self, event: str, amount: int = 1) -> None:
        self.timeline.note(event, amount)

    def note_pause(self, kind: str, start_ns: int, end_ns: int) -> None:
        self.timeline.pauses.late.append((kind, start_ns, end_ns))

    def table(self, name: str) -> Table:
        return self._writer.table(name)

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        path = save_new(self.folder / name, write)
        self.publish(path)
        return path

    def save_later(
        self, name: str, write: Callable[[Path], object], then: Callable[[Path], object] | None = None
    ) -> None:
        self.in_background(lambda: (then or str)(self.save(name, write)))

    def replace_later(self, name: str, content: bytes) -> None:
        self._writer.replace_later(name, content)

    def in_background(self, job: Callable[[], object]) -> None:
        self._writer.disk.submit(job)

    def wait_for_disk(self) -> bool:
        self._writer.write_tables_later()
        return self._writer.disk.wait()

    def publish(self, path: Path) -> None:
        self._listeners.call("on_file", path)

    def publish_metrics(self, figures: dict[str, float], step: Step) -> None:
        self._listeners.call("on_metrics", figures, step)

    def _tick_until_closed(self) -> None:
        while not self._closing.wait(TICK_SECONDS):
            self._recorder.fold()
            self.timeline.pauses.merge()
            self.timeline.watch_tape_length()
            self._listeners.call("on_tick")
            self._writer.write_tables_later()
            self.reschedule()

    def finish(self, error: BaseException | None, is_replaced: bool) -> None:
        """End every step, close the listeners and queue the last rows. `is_replaced` if another Probe takes over."""
        self.error = error
        try:
            if error:
                self.timeline.report(error)
            self.timeline.end_all()
            self._recorder.fold(patience_seconds=TICK_SECONDS)
            seconds = (time.perf_counter_ns() + self.epoch_offset_ns) / 1e9 - self._start_us / 1e6
            worth_a_report = seconds >= _MIN_SECONDS_WITHOUT_STEPS and not (is_replaced or self.timeline.delegated)
            if not self.claimed and (self.timeline.first_numbers or worth_a_report):
                self.in_background(lambda: self.folder)
                self.wait_for_disk()
        finally:
            self._closing.set()
            closing_ns = time.perf_counter_ns()
            try:
                self._listeners.close()
            finally:
                self.error = None
                self.hooks.remove()
                self._recorder.finish(closing_ns)
                self._writer.write_tables_later()

    def stop_writing(self) -> None:
        self._writer.disk.stop()
