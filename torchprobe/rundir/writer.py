"""Writes one rank's folder from a thread of its own, so that a slow or stalled disk never holds up the job."""

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from torchprobe.common.threads import start_thread
from torchprobe.log import DISK, harmless, warn_once
from torchprobe.rundir.files import FORMAT, save_new

PATIENCE_SECONDS = 10
"""How long a wait goes on while the disk thread gets nothing done."""
MAX_WAIT_SECONDS = 300
MAX_UNWRITTEN_BYTES = 64 << 20

_WRITING = "writing the run directory"
_WRITE_AT_BYTES = 1 << 20
_BUSY_CPU_SECONDS = 0.1  # copying a large file costs the thread at least this much in one spell of patience
_MAX_WAITING_JOBS = 256
_encode = partial(orjson.dumps, default=repr, option=orjson.OPT_APPEND_NEWLINE)


class Table:
    """The rows of a JSON Lines file that wait to be written. Past a limit, the oldest are dropped."""

    def __init__(self, when_large: Callable[[], None] = lambda: None) -> None:
        self.chunks: deque[bytes] = deque()
        self._when_large = when_large
        self._bytes = 0

    def append(self, row: dict[str, Any]) -> None:
        row["format"] = FORMAT
        self.extend((row,))

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        """For rows that have their `format` key."""
        chunk = b"".join(map(_encode, rows))
        self.chunks.append(chunk)
        self._bytes += len(chunk)
        if self._bytes > _WRITE_AT_BYTES:
            self._when_large()
            while self._bytes > MAX_UNWRITTEN_BYTES and (oldest := self._take_oldest()):
                self._bytes -= len(oldest)
                warn_once("the disk cannot keep up, so the oldest unwritten steps are dropped.", DISK)

    def take(self) -> bytes:
        self._bytes = 0
        return b"".join([self._take_oldest() for _ in range(len(self.chunks))])

    def _take_oldest(self) -> bytes:
        try:
            return self.chunks.popleft()
        except IndexError:  # another thread has taken it
            return b""


class DiskThread:
    """Runs jobs one after another. A job that fails is one warning."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._waiting: set[Callable[[], object]] = set()
        self._jobs_done = 0
        self._stalled_at: int | None = None
        self._cpu_clock: int | None = None
        self._ended = start_thread(_WRITING, self._work)

    def submit(self, job: Callable[[], object]) -> None:
        if len(self._waiting) >= _MAX_WAITING_JOBS:
            warn_once("the disk cannot keep up, so some files are not written.", DISK)
        elif job not in self._waiting:
            self._waiting.add(job)
            self._jobs.put(job)

    def _work(self) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        while job := self._jobs.get():
            self._waiting.discard(job)
            with harmless(_WRITING):
                job()
            self._jobs_done += 1
            del job  # it may hold a whole snapshot

    def _cpu_seconds(self) -> float:
        return 0 if self._cpu_clock is None or self._ended.is_set() else time.clock_gettime(self._cpu_clock)

    def give_a_moment(self, seconds: float) -> None:
        """Wait for the jobs submitted so far, but no longer than this, and with no warning."""
        reached = threading.Event()
        self._jobs.put(reached.set)
        reached.wait(seconds)

    def wait(self) -> bool:
        """Wait for the jobs submitted so far. Returns False if the disk has stalled."""
        if self._stalled_at == self._jobs_done or self._ended.is_set():
            return self._ended.is_set()
        reached, deadline = threading.Event(), time.monotonic() + MAX_WAIT_SECONDS
        self._jobs.put(reached.set)
        while time.monotonic() < deadline:
            jobs_done, cpu_seconds = self._jobs_done, self._cpu_seconds()
            if reached.wait(PATIENCE_SECONDS):
                return True
            if self._jobs_done == jobs_done and self._cpu_seconds() - cpu_seconds < _BUSY_CPU_SECONDS:
                break
        self._stalled_at = self._jobs_done
        warn_once("the run directory's disk does not answer, so its last records are missing. The job goes on.", DISK)
        return False

    def stop(self) -> None:
        self._jobs.put(None)


class RankWriter:
    """`identify` gives the rank's folder and its attempt file. It is asked once, when the first file is due."""

    def __init__(self, identify: Callable[[], tuple[Path, dict[str, Any]]]) -> None:
        self.disk = DiskThread()
        self.attempt = 0
        self.claimed_folder: Path | None = None
        self._identify = identify
        self._tables: dict[str, Table] = {}
        self._replacements: dict[str, bytes] = {}
        self._claiming = threading.RLock()

    @property
    def folder(self) -> Path:
        """The first use makes it, and takes the next attempt number."""
        with self._claiming:
            return self.claimed_folder or self._claim(*self._identify())

    def _claim(self, folder: Path, about: dict[str, Any]) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for self.attempt in itertools.count():
            try:
                (folder / f"steps.{self.attempt}.jsonl").touch(exist_ok=False)
                break
            except FileExistsError:
                continue
        self.claimed_folder = folder
        content = orjson.dumps({"format": FORMAT, **about}, repr)
        save_new(folder / f"attempt.{self.attempt}.json", lambda path: path.write_bytes(content))
        return folder

    def table(self, name: str) -> Table:
        return self._tables.setdefault(name, Table(self.write_tables_later))

    def write_tables_later(self) -> None:
        if any(table.chunks for table in tuple(self._tables.values())):
            self.disk.submit(self._write_tables)

    def _write_tables(self) -> None:
        for name, table in tuple(self._tables.items()):
            if rows := memoryview(table.take()):
                with harmless(_WRITING), (self.folder / f"{name}.{self.attempt}.jsonl").open("ab", 0) as file:
                    whole_rows = file.tell()
                    try:
                        while rows:
                            rows = rows[file.write(rows) :]
                    except OSError:
                        file.truncate(whole_rows)
                        raise

    def replace_later(self, name: str, content: bytes) -> None:
        self._replacements[name] = content
        self.disk.submit(self._write_replacements)

    def _write_replacements(self) -> None:
        while self._replacements:
            name, content = self._replacements.popitem()
            path = self.folder / name.format(attempt=self.attempt)
            hidden = path.with_name(f".{path.name}.partial")
            hidden.write_bytes(content)
            hidden.replace(path)
