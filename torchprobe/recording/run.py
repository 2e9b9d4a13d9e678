"""What listeners share: the options, the rank, the device and the run directory."""

from __future__ import annotations

import itertools
import os
import platform
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import torch

from torchprobe.common.version import __version__
from torchprobe.events import Step
from torchprobe.log import harmless, warn_once
from torchprobe.memory import allocator
from torchprobe.options import Options
from torchprobe.recording.ranges import profiler_attached
from torchprobe.recording.timeline import Timeline
from torchprobe.recording.windows import Windows
from torchprobe.rundir import ranks
from torchprobe.rundir.files import FORMAT, RUNS_FOLDER, save_new

TICK_SECONDS = 1.0
_MAX_UNWRITTEN_ROWS = 500_000

_default_names_used: Counter[Path] = Counter()


class Table:
    """A JSON Lines file. Rows are queued on the training thread and written by another."""

    def __init__(self, max_rows: int = _MAX_UNWRITTEN_ROWS) -> None:
        self.lines: deque[bytes] = deque(maxlen=max_rows)

    def append(self, row: dict[str, Any]) -> None:
        row["format"] = FORMAT
        self.lines.append(orjson.dumps(row, repr, orjson.OPT_APPEND_NEWLINE))

    def take(self) -> bytes:
        return b"".join([self.lines.popleft() for _ in range(len(self.lines))])

    def write_to(self, path: Path) -> None:
        if len(self.lines) == self.lines.maxlen:
            warn_once("the disk cannot keep up, so the oldest unwritten steps are dropped.", "disk")
        chunk = memoryview(self.take())
        with path.open("ab", buffering=0) as file:
            whole_rows = file.tell()
            try:
                while chunk:
                    chunk = chunk[file.write(chunk) :]
            except OSError:
                file.truncate(whole_rows)
                raise


class Run:
    def __init__(self, options: Options, timeline: Timeline, rank: tuple[int, int] | None, loggers: list[Any]) -> None:
        self.options = options
        self.timeline = timeline
        self.loggers = loggers
        self.about: dict[str, Any] = {}
        """Extra keys for the attempt file."""
        self.claimed = False
        """Whether anything has been written."""
        self.on_file: list[Callable[[Path], None]] = []
        self.on_metrics: list[Callable[[dict[str, float], Step], None]] = []
        self.on_tick: list[Callable[[], None]] = [timeline.listeners.watchdog.check, self._write_tables]
        """Called every second, off the training thread."""
        self._rank = rank
        self._working_directory = Path.cwd()
        self._start_us = time.time_ns() // 1000
        self._device: int | None = None
        self._windows = {kind: Windows(kind, schedule) for kind, schedule in options.schedules.items()}
        self._tables: dict[str, Table] = {}
        self._attempt = 0
        self._claiming = threading.Lock()
        self._closing = threading.Event()
        self._ticker = threading.Thread(target=self._tick_until_closed, name="torchprobe", daemon=True)
        self._ticker.start()

    @property
    def step(self) -> Step | None:
        return self.timeline.step

    @property
    def rank(self) -> int:
        # Not settled before the first file: the process group may be set up after the Probe starts.
        return (self._rank or ranks.current_rank())[0]

    @property
    def selected(self) -> bool:
        """Whether this rank captures, traces and takes scheduled snapshots."""
        return self.options.selects(self.rank)

    @property
    def device(self) -> int | None:
        """The GPU on which the job holds memory. The current device may be one that it has never touched."""
        if self._device is None and torch.cuda.is_initialized():
            for index in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
                if allocator.usage(index).reserved:
                    self._device = index
                    break
        return self._device

    def on_own_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device is None else torch.cuda.device(self.device)

    def adopt(self, rank: tuple[int, int] | None, loggers: Iterable[Any]) -> None:
        """Take a framework's rank, world size and loggers."""
        self.loggers = list(loggers) or self.loggers
        if not self.claimed:
            self._rank = rank or self._rank

    def windows(self, kind: str) -> Windows:
        """The steps that are due for `capture`, `trace`, `snapshot` or `stats`."""
        return self._windows[kind]

    def table(self, name: str) -> Table:
        return self._tables.setdefault(name, Table())

    @cached_property
    def directory(self) -> Path:
        if self.options.output:
            return self._working_directory / self.options.output
        first = self._working_directory / RUNS_FOLDER / ranks.default_run_name()
        _default_names_used[first] += 1
        return (
            first if _default_names_used[first] == 1 else first.with_name(f"{first.name}-{_default_names_used[first]}")
        )

    @property
    def folder(self) -> Path:
        """This rank's folder. The first use creates it and takes the next attempt number."""
        with self._claiming:
            self._rank = self._rank or ranks.current_rank()
            folder = self.directory / f"rank{self.rank}"
            if not self.claimed:
                self._claim(folder, self._rank[1])
            return folder

    def _claim(self, folder: Path, world_size: int) -> None:
        gpu = None if self._device is None else torch.cuda.get_device_properties(self._device)
        about = {
            "format": FORMAT,
            "rank": self.rank,
            "world_size": world_size,
            "host": platform.node(),
            "pid": os.getpid(),
            "start_us": self._start_us,
            "versions": {
                "torchprobe": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            "device": gpu and gpu.name,
            "device_bytes": gpu and gpu.total_memory,
            "profiler_attached": profiler_attached(),
            "peak_flops": self.options.peak_flops,
            **self.about,
        }
        folder.mkdir(parents=True, exist_ok=True)
        for self._attempt in itertools.count():
            try:
                (folder / f"steps.{self._attempt}.jsonl").touch(exist_ok=False)
                break
            except FileExistsError:
                continue
        self.claimed = True
        save_new(folder / f"attempt.{self._attempt}.json", lambda path: path.write_bytes(orjson.dumps(about)))

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        """Have `write` fill a file in this rank's folder. It appears whole, replaces nothing, and may be uploaded."""
        path = save_new(self.folder / name, write)
        self.publish(path)
        return path

    def publish(self, path: Path) -> None:
        for receive in self.on_file:
            receive(path)

    def _write_tables(self) -> None:
        for name, table in list(self._tables.items()):
            if table.lines:
                try:
                    table.write_to(self.folder / f"{name}.{self._attempt}.jsonl")
                except OSError:
                    table.lines.clear()
                    raise

    def _tick_until_closed(self) -> None:
        while not self._closing.wait(TICK_SECONDS):
            for job in self.on_tick:
                with harmless("writing the run directory"):
                    job()
        with harmless("writing the run directory"):
            self._write_tables()

    def close(self) -> None:
        self._closing.set()
        self._ticker.join(timeout=30)
        self.timeline.listeners.watchdog.disarm()
