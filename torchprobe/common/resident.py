"""The process's resident memory, read ten times more cheaply than psutil reads it."""

import mmap
import os
from functools import cache

from torchprobe.log import ignoring


@cache
def _statm(pid: int) -> int | None:
    with ignoring(OSError):
        return os.open("/proc/self/statm", os.O_RDONLY)
    return None


def add_resident_bytes(figures: dict[str, float]) -> None:
    """As `rss_bytes`, on a system that has /proc."""
    if (statm := _statm(os.getpid())) is not None:
        figures["rss_bytes"] = int(os.pread(statm, 128, 0).split()[1]) * mmap.PAGESIZE
