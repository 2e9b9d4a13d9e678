"""Reads another thread's Python stack without disturbing it."""

import gc
import sys
from collections.abc import Callable
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, methodcaller
from typing import Any

Stack = list[tuple[str, int | None, str]]
"""The file, line and function of each frame, innermost first."""

_call = methodcaller("__call__")
_describe = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")
_RESTORERS = {True: [gc.enable], False: []}


def stack_of(thread_id: int | None) -> Stack:
    """The stack of that thread, or an empty one if there is no such thread.

    All of the work happens in iterators that are written in C, so no other thread runs in the middle of it. A frame
    that we held while its function returned would keep the job's tensors alive, and then free them on our thread.
    The collector is off meanwhile, because before Python 3.12 a collection inside `_current_frames` can deadlock.
    """
    restorers: list[Callable[[], None]] = []
    note_collector = map(restorers.extend, map(_RESTORERS.__getitem__, map(_call, [gc.isenabled])))
    innermost: Any = map(methodcaller("get", thread_id), map(_call, [sys._current_frames]))
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    work = chain(note_collector, map(_call, [gc.disable]), map(_describe, frames), map(_call, restorers))
    try:
        return list(filter(None, work))
    except Exception:  # from one of the job's audit hooks, say
        list(map(_call, restorers))
        raise
