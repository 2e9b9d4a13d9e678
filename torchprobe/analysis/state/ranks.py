"""Reads each rank's heartbeat, and tells whether its process still lives."""

import os
import re
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from torchprobe.common.frames import Frame
from torchprobe.common.processes import sight, this_machine
from torchprobe.rundir.heartbeat import (
    DEFAULT_PATIENCE_SECONDS,
    FROZEN_FILE,
    HEARTBEAT_FILE,
    LONG_PAUSE_FACTOR,
    SIGTERM_FILE,
    Failure,
    Heartbeat,
    Place,
)
from torchprobe.rundir.layout import RankFolder, rank_folders
from torchprobe.rundir.stack_dumps import Stack, parse_stacks, with_later_stack

FILE_SYSTEM_LAG_SECONDS = 60
"""NFS shows a file's old attributes for up to this long."""
BEAT_SECONDS = 6
"""A heartbeat that is older than this is late."""

_MAX_FILE_BYTES = 4 * 2**20
_HEARTBEAT_NAME = re.compile(HEARTBEAT_FILE.replace(".", r"\.").format(attempt="([0-9]{1,9})"))
_decode = msgspec.json.Decoder(Heartbeat).decode

Life = Literal["ended", "alive", "stopped", "gone", "unseen"]
"""The Probe closed; the process runs; a signal has suspended it; it died; or it is on another machine."""


@dataclass(eq=False)
class RankState:
    rank: int
    folder: Path
    attempt: int
    beat: Heartbeat
    age_seconds: float
    """Of the heartbeat, on the file system's clock."""
    written: float
    """When it was written, on that clock."""
    life: Life = "ended"
    frozen: Stack | None = None
    """The training thread's stack, if the process could run no Python since its last heartbeat."""
    sigterm: Stack | None = None
    """The stack when SIGTERM came, if it did."""

    @property
    def place(self) -> Place:
        if self.beat.hang:
            return self.beat.hang.place
        if self.failure:
            return self.failure.place
        stack = self.frozen or self.sigterm
        return with_later_stack(self.beat.place, stack) if stack else self.beat.place

    @property
    def failure(self) -> Failure | None:
        return self.beat.ending.failure if self.beat.ending else None

    @property
    def worker_frame(self) -> Frame | None:
        return self.beat.hang.worker_frame if self.beat.hang else None

    @property
    def is_victim(self) -> bool:
        """Whether it failed only because another rank was missing."""
        return bool(self.failure and self.failure.cause in ("timeout", "lost_peer"))

    @property
    def has_timed_out(self) -> bool:
        return bool(self.failure and self.failure.cause == "timeout")

    @property
    def is_dead(self) -> bool:
        """Whether it ended with its Probe still open. From afar, only a long silence tells."""
        if self.life != "unseen":
            return self.life == "gone"
        if self.sigterm is not None:
            return self.age_seconds > BEAT_SECONDS
        # A process that lives without a heartbeat leaves its stacks once its patience has run out.
        patience = self.beat.patience_seconds or DEFAULT_PATIENCE_SECONDS
        return self.frozen is None and self.age_seconds > patience + FILE_SYSTEM_LAG_SECONDS

    @property
    def is_over(self) -> bool:
        return self.life == "ended" or self.is_dead

    @property
    def is_late(self) -> bool:
        return not self.is_over and self.age_seconds > BEAT_SECONDS

    @property
    def idle_seconds(self) -> float:
        """Without progress, as far as is known."""
        if self.frozen is not None and self.life != "alive":
            return self.beat.idle_seconds + (self.beat.patience_seconds or 0)
        return self.beat.idle_seconds + (self.age_seconds if self.life in ("alive", "stopped") else 0)

    @property
    def is_overdue(self) -> bool:
        """A late heartbeat is not enough: the job may be training over a disk that has stalled."""
        patience = self.beat.patience_seconds
        if self.beat.hang or patience is None:
            return bool(self.beat.hang)
        if self.frozen is not None and self.place.activity != self.beat.place.activity:
            may_be_long = self.place.activity in ("compile", "checkpoint")
            return not may_be_long or (not self.is_over and self.idle_seconds > LONG_PAUSE_FACTOR * patience)
        return self.frozen is not None or (self.life == "stopped" and self.idle_seconds > patience)

    @property
    def is_at_work(self) -> bool:
        """A rank that beats says itself when its time is up, and only then is its evidence complete."""
        patience = self.beat.patience_seconds
        has_time = patience is None or self.beat.idle_seconds + self.age_seconds < patience
        return not self.is_over and not self.is_overdue and (has_time or not self.is_late)


@dataclass
class RunState:
    ranks: dict[int, RankState]
    world_size: int
    damaged: list[Path]

    @property
    def unrecorded(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.ranks]


def read_ranks(directory: Path, only: Collection[int] | None = None) -> RunState:
    """The ranks of the latest attempt that have a heartbeat."""
    folders = [folder for folder in rank_folders(directory) if only is None or folder.rank in only]
    states, damaged = [], []
    for folder in folders:
        try:
            if state := read_heartbeat(folder):
                states.append(state)
        except msgspec.DecodeError, UnicodeDecodeError:
            damaged.append(folder.path)
    if not states:
        return RunState({}, 0, damaged)
    is_afar = any(not state.beat.ending and state.beat.process.machine != this_machine() for state in states)
    now = file_system_time(directory) if is_afar else None
    for state in states:
        _look_for_life(state, now)
    states = _of_latest_attempt(states)
    is_whole_run = only is None and folders[0].path != directory and not damaged
    world_size = min(max(state.beat.world_size for state in states), 2**20) if is_whole_run else 0
    return RunState({state.rank: state for state in states}, world_size, damaged)


def read_heartbeat(folder: RankFolder) -> RankState | None:
    """Of the rank's latest attempt that has one. Its `life` and age are not filled in."""
    attempts = [int(match[1]) for name in os.listdir(folder.path) if (match := _HEARTBEAT_NAME.fullmatch(name))]
    path = f"{folder.path}/{HEARTBEAT_FILE.format(attempt=max(attempts, default=0))}"
    if not os.path.isfile(path):
        return None
    with open(path, "rb", buffering=0) as file:  # opening makes NFS ask its server for the file's time
        status = os.fstat(file.fileno())
        beat = _decode(file.read(min(status.st_size, _MAX_FILE_BYTES)).removeprefix(b"\xef\xbb\xbf"))
    return RankState(folder.rank, folder.path, max(attempts), beat, 0, status.st_mtime)


def file_system_time(directory: Path) -> float | None:
    """Now, on the clock that stamps the heartbeats, which need not agree with any host's. None if it is read-only."""
    with suppress(OSError), tempfile.TemporaryFile(dir=directory, prefix=".") as file:
        return os.fstat(file.fileno()).st_mtime
    return None


def _look_for_life(state: RankState, now: float | None) -> None:
    beat = state.beat
    by_own_clock = time.time() - beat.time_us / 1e6
    if beat.ending:
        return
    if beat.process.machine == this_machine():
        seen = sight(beat.process.pid)
        is_same = seen and seen.start_ticks == beat.process.start_ticks
        state.life = "gone" if not (seen and is_same) else "stopped" if seen.is_stopped else "alive"
        state.age_seconds = max(by_own_clock, 0)
    else:
        state.life = "unseen"
        state.age_seconds = max(now - state.written if now else min(time.time() - state.written, by_own_clock), 0)
    if threads := _read_stacks(state, FROZEN_FILE):
        state.frozen = dict(threads).get(beat.process.thread_id, threads[-1][1])
    if state.life != "alive" and (threads := _read_stacks(state, SIGTERM_FILE)):
        state.sigterm = threads[-1][1]


def _read_stacks(state: RankState, name: str) -> list[tuple[int | None, Stack]]:
    path = f"{state.folder}/{name.format(attempt=state.attempt)}"
    if not os.path.isfile(path):
        return []
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        text = file.read(min(size, _MAX_FILE_BYTES)).decode(errors="replace")
    return parse_stacks(text) or ([(None, [])] if size else [])


def _of_latest_attempt(states: list[RankState]) -> list[RankState]:
    """Leaves out the ranks that a restart has not brought back, or not yet."""
    attempt = max(state.attempt for state in states)
    restarted = [state for state in states if state.attempt == attempt]
    began = min(state.written - (state.beat.time_us - state.beat.job.start_us) / 1e6 for state in restarted)
    world_size = max(state.beat.world_size for state in restarted)
    return [
        state for state in states if state.attempt == attempt or (state.rank < world_size and state.written > began)
    ]
