"""Reads another thread's Python stack without disturbing it."""

import sys
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, call, methodcaller
from typing import Any

Stack = list[tuple[str, int | None, str]]
"""The file, line and function of each frame, innermost first."""

_describe = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")


def stack_of(thread_id: int | None) -> Stack:
    """The stack of that thread, or an empty one if there is no such thread.

    All of the work happens in iterators that are written in C, so no other thread runs in the middle of it. A frame
    that we held while its function returned would keep the job's tensors alive, and then free them on our thread.
    """
    innermost: Any = map(methodcaller("get", thread_id), map(call, [sys._current_frames]))
    return list(map(_describe, takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))))
