"""Gives each distinct stack a number, so that a sample takes a few bytes."""

import re
import threading
from functools import lru_cache
from typing import Any

from torchprobe.common.frames import OWN_FOLDERS, Frame
from torchprobe.common.thread_stacks import Stack

MAX_STACKS = 20_000
MAX_DEPTH = 128
UNKNOWN = -1

_RECENT_STACKS = 512
_OUTER_FRAMES_KEPT = 16
_OURS, _USERS, _OPAQUE, _OTHERS = range(4)
# Importing and compiling have deep stacks that never repeat, and only the way into them is of interest.
_OPAQUE_FILE = re.compile(r"^<frozen importlib|torch/_dynamo/convert_frame\.py$")


class StackNumbers:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._frames: dict[tuple[str, int | None, str], int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._new: dict[str, dict[str, Any]] = {"frames": {}, "stacks": {}}
        self._recent = lru_cache(_RECENT_STACKS)(self._number)

    def number(self, stack: Stack) -> int:
        """Past MAX_STACKS a new stack is cut down to the user's line, and past twice as many it is UNKNOWN."""
        return self._recent(tuple(stack))

    def _number(self, stack: tuple[tuple[str, int | None, str], ...]) -> int:
        with self._lock:
            frames = self._trimmed(list(stack))
            if (known := self._stacks.get(tuple(self._frames.get(frame, UNKNOWN) for frame in frames))) is not None:
                return known
            if len(self._stacks) >= 2 * MAX_STACKS or not frames:
                return UNKNOWN
            if len(self._stacks) >= MAX_STACKS:
                frames = [frame for frame in frames if _kind_of_file(frame[0]) == _USERS][-1:] or frames[-1:]
            key = tuple(map(self._frame_number, frames))
            if key not in self._stacks:
                self._new["stacks"][str(len(self._stacks))] = key
            return self._stacks.setdefault(key, len(self._stacks))

    def take_new(self) -> dict[str, Any] | None:
        """A row for the `stacks` table, with what has been numbered since the last call."""
        with self._lock:
            new, self._new = self._new, {"frames": {}, "stacks": {}}
        return new if new["stacks"] else None

    def _trimmed(self, stack: Stack) -> Stack:
        """Outermost first, and without our own frames."""
        frames, cut = [], None
        for frame in reversed(stack):
            kind = _kind_of_file(frame[0])
            if kind != _OURS:
                frames.append(frame)
            if kind == _USERS:  # a script may train while it is being imported
                cut = None
            elif kind == _OPAQUE and cut is None:
                cut = len(frames)
        frames = frames[:cut]
        if len(frames) > MAX_DEPTH:
            del frames[_OUTER_FRAMES_KEPT : len(frames) - MAX_DEPTH + _OUTER_FRAMES_KEPT]
        return frames

    def _frame_number(self, frame: tuple[str, int | None, str]) -> int:
        if frame not in self._frames:
            file = frame[0].encode(errors="replace").decode()  # a path need not be valid UTF-8, and JSON must
            self._new["frames"][str(len(self._frames))] = file, frame[1] or 0, frame[2]
        return self._frames.setdefault(frame, len(self._frames))


@lru_cache(MAX_STACKS)
def _kind_of_file(file: str) -> int:
    if file.startswith(tuple(OWN_FOLDERS)):
        return _OURS
    return _OPAQUE if _OPAQUE_FILE.search(file) else _USERS if Frame(file, 0, "").is_users else _OTHERS
