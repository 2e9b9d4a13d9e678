"""Tells a process from a later one with the same id, and from one on another machine or in another container."""

import os
import platform
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

_START_TICKS_FIELD = 19


class Sighting(NamedTuple):
    start_ticks: int
    is_stopped: bool


@cache
def this_machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{platform.node()}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"


def sight(pid: int) -> Sighting | None:
    """None if the process has ended. psutil gives its start on the wall clock, which may be set meanwhile."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except FileNotFoundError, ProcessLookupError:
        return None
    return None if fields[0] in b"ZX" else Sighting(int(fields[_START_TICKS_FIELD]), fields[0] in b"Tt")


def process_start_us() -> int:
    """When this process started, since 1970. The kernel counts it from boot."""
    itself = sight(os.getpid())
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - itself.start_ticks / os.sysconf("SC_CLK_TCK") if itself else 0
    return int((time.time() - max(age, 0)) * 1e6)


def is_interactive() -> bool:
    """Whether this is a shell or a notebook, which outlives each job in it and each error."""
    return hasattr(sys, "ps1")  # IPython and its kernel set it too
