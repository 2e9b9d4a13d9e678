"""`tp.watch_oom`: out-of-memory snapshots with no Probe."""

import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import cast

import torch
from torch.compiler import is_dynamo_compiling

from torchprobe.common import cuda_start
from torchprobe.common.allocator_totals import allocator_totals
from torchprobe.common.torch_private import never_compiled
from torchprobe.errors import OptionError
from torchprobe.log import harmless
from torchprobe.recording.blocks import Block
from torchprobe.recording.state import now
from torchprobe.rundir.files import save_new
from torchprobe.rundir.ranks import current_rank

from . import allocator
from .files import spare_disk_thread
from .history import history
from .journal import Journal
from .oom import OomDestination, ooms

_CALLS = "(calls)"


class _Folder(OomDestination):
    """All the blocks that name one directory. It is open while any of them is."""

    asked_for = True

    def __init__(self, directory: Path) -> None:
        super().__init__(Journal())
        self._directory = directory
        self._blocks = 0
        self._watching = self._has_closed_before = self._is_writing = False
        self._lock = threading.RLock()

    @property
    def place(self) -> Path:
        return self._directory

    @property
    def rank(self) -> int:
        return current_rank()[0]

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        process = f"oom-rank{self.rank}-pid{os.getpid()}"  # several processes may share the directory
        return save_new(self._directory / (name if name.startswith(process) else process + name[len("oom") :]), write)

    def in_background(self, job: Callable[[], object]) -> None:
        self._is_writing = True
        super().in_background(job)

    def enter(self) -> None:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1 and not now.disabled:
                cuda_start.when_cuda_starts(self._start)

    def _start(self) -> None:
        self._watching = True
        ooms.open(self)
        history.want(self)

    def leave(self, error: BaseException | None) -> None:
        with self._lock:
            self._blocks = max(self._blocks - 1, 0)
            if self._watching and error is not None:
                ooms.raised(error)
            if not self._blocks:
                cuda_start.stop_waiting(self._start)
                if self._watching:
                    self._stop(ended_well=error is None)
            is_writing, self._is_writing = (
                self._is_writing and not self._blocks,
                self._is_writing and bool(self._blocks),
            )
        if is_writing:  # the files are there when the block has ended, unless the disk has stalled
            spare_disk_thread().wait()

    def _stop(self, ended_well: bool) -> None:
        self._watching = False
        if ended_well:
            ooms.recovered()
            # Around a step function, the trace ends with each call, and only these totals can show a leak.
            with harmless(allocator.WATCHING):
                self.journal.device = torch.cuda.current_device()
                self.journal.trends[_CALLS].add(allocator_totals(self.journal.device).allocated)
        ooms.close(self, ended_well)
        # Around a step function, a wait in every call would slow the job.
        history.release(self, patiently=not self._has_closed_before)
        self._has_closed_before = True


@cache
def _folder(directory: Path, pid: int) -> _Folder:
    return _Folder(directory)


class WatchOom(Block):
    __slots__ = ("_directory",)

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @never_compiled
    def __enter__(self) -> None:
        _folder(self._directory, os.getpid()).enter()

    @never_compiled
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        _folder(self._directory, os.getpid()).leave(error)


@never_compiled
def watch_oom(directory: str | os.PathLike[str] = "oom-dumps") -> WatchOom:
    """If CUDA runs out of memory in this block or function, say why, and save a snapshot in `directory`.

    Python stacks are recorded throughout, so enter it before the model is built. The error comes through unchanged.
    """
    if is_dynamo_compiling():
        return cast(WatchOom, nullcontext())
    if not isinstance(directory, str | os.PathLike):
        raise OptionError(f"watch_oom takes a directory, not {directory!r}. Write @tp.watch_oom('oom-dumps').")
    return WatchOom(Path(directory).expanduser().absolute())
