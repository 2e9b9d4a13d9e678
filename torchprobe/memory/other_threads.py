"""Tells when no other thread of the process, native ones included, can still be at the instruction where it was."""

import os
import threading

from torchprobe.log import ignoring

_TASKS = "/proc/self/task"
_STATE, _USER_TICKS, _SYSTEM_TICKS = 0, 11, 12
"""Fields of a thread's `stat` file, counted from the end of its name."""
_SLEEPING = b"S"
_TICKS_OF_PROGRESS = 2
"""A single tick may be charged to a thread that has barely run."""


class OtherThreads:
    """The other threads as they were when this was made. One has moved on once it sleeps, runs for a while or ends."""

    def __init__(self) -> None:
        self._first_ticks: dict[str, int | None] | None = None
        """The threads still in doubt, with their processor time when first seen. None on a system without /proc."""
        with ignoring(OSError):
            self._first_ticks = dict.fromkeys(os.listdir(_TASKS))

    def have_all_moved_on(self) -> bool:
        if self._first_ticks is None:
            return False
        self._first_ticks.pop(str(threading.get_native_id()), None)
        for thread, first in list(self._first_ticks.items()):
            ticks = _ticks_if_awake(thread)
            if ticks is None or (first is not None and ticks >= first + _TICKS_OF_PROGRESS):
                del self._first_ticks[thread]
            elif first is None:
                self._first_ticks[thread] = ticks
        return not self._first_ticks


def _ticks_if_awake(thread: str) -> int | None:
    with ignoring(FileNotFoundError, ProcessLookupError), open(f"{_TASKS}/{thread}/stat", "rb", buffering=0) as stat:
        fields = stat.read().rpartition(b")")[2].split()
        if fields and fields[_STATE] != _SLEEPING:
            return int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS])
    return None
