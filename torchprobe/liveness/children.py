"""Lists this process's descendants."""

import os
import time
from functools import lru_cache
from pathlib import Path

import psutil

from torchprobe.log import ignoring

MAX_DESCENDANTS = 512
_LOOKS, _LOOK_SECONDS = 5, 0.05


def descendants() -> list[int]:
    """All of them. It reads a file of every process on the machine, so it is for a job that stands still."""
    return sorted(child.pid for child in psutil.Process().children(recursive=True))


def has_busy_descendant() -> bool:
    """Whether one is running or reading the disk at any of a few looks, which take a moment."""
    pids = descendants()
    for _ in range(_LOOKS if pids else 0):
        for pid in pids:
            with ignoring(psutil.Error):
                if psutil.Process(pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    return True
        time.sleep(_LOOK_SECONDS)
    return False


def started_by(threads: set[int]) -> list[int]:
    """The children of these threads and theirs in turn, in a few reads. Other ranks are left out."""
    found = [pid for thread in threads for pid in _children(os.getpid(), thread)]
    for pid in found:
        if len(found) < MAX_DESCENDANTS:
            found += _children(pid, pid)
    return found


def _children(pid: int, thread: int) -> list[int]:
    with ignoring(OSError):
        return [
            child
            for child in map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split())
            if not _is_another_rank(child)
        ]
    return []


@lru_cache(maxsize=MAX_DESCENDANTS)
def _is_another_rank(pid: int) -> bool:
    """Lightning starts the other ranks as children of the first."""
    with ignoring(OSError):
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        theirs = next((entry.partition(b"=")[2] for entry in variables if entry.startswith(b"LOCAL_RANK=")), None)
        return theirs not in (None, os.environb.get(b"LOCAL_RANK", b"0"))
    return False
