"""Python warns of a fork in a process that has threads. Our threads must not give a job that warning."""

import os
import re
import signal
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from torchprobe.common.patches import Handle
from torchprobe.log import ignoring

_MESSAGE = "This process (pid={}) is multi-threaded, use of fork() may lead to deadlocks in the child."
_IGNORE_OURS = "ignore", None, DeprecationWarning, re.compile(re.escape(__name__)), 0
_BLOCKED_SIGNALS = re.compile(rb"^SigBlk:\s*(\w+)", re.MULTILINE)


def leave_our_threads_out(handle: Handle) -> None:
    handle.patch(os, "fork", _warning_only_of_the_jobs_threads)


def _warning_only_of_the_jobs_threads(original: Callable[[], int]) -> Callable[[], int]:
    @wraps(original)
    def fork() -> int:
        # `catch_warnings` would make Python repeat the warnings that it has shown already.
        filters: list[object] = warnings.filters  # type: ignore[assignment]
        filters.insert(0, _IGNORE_OURS)
        try:
            child = original()
        finally:
            with ignoring(ValueError):
                filters.remove(_IGNORE_OURS)
        if child and _threads_of_the_job() > 1:
            with ignoring(DeprecationWarning):  # Python's own is never raised either
                warnings.warn(_MESSAGE.format(os.getpid()), DeprecationWarning, stacklevel=2)
        return child

    fork.__module__ = "os"  # pickle looks it up there, and `posix` still has the original
    return fork


def _threads_of_the_job() -> int:
    """Ours block every signal, up to the very last."""
    count = 0
    for status in Path("/proc/self/task").glob("*/status"):
        with ignoring(OSError):  # that thread has just ended
            blocked = _BLOCKED_SIGNALS.search(status.read_bytes())
            count += not (blocked and int(blocked[1], 16) >> (signal.SIGRTMAX - 1) & 1)
    return count
