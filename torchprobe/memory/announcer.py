"""Prints a diagnosis when it will be read: last of all if the job dies, and soon if the job goes on."""

import sys
import threading
import time
from collections import deque
from pathlib import Path

from torchprobe.common.processes import is_interactive
from torchprobe.common.threads import start_thread
from torchprobe.common.units import printable
from torchprobe.log import harmless, say

from .failure import out_of_memory_in

_PATIENCE_SECONDS = 10
"""A job that neither ends nor goes on for so long may be stuck, and may yet be killed."""


class _Announcer:
    def __init__(self) -> None:
        self._unsaid: deque[tuple[str, list[Path]]] = deque()
        self._last: tuple[str, list[Path]] | None = None

    @property
    def has_unsaid(self) -> bool:
        return bool(self._unsaid)

    def hold(self, diagnosis: str, paths: list[Path]) -> None:
        """`paths` gets the snapshot's path once that has been written."""
        self.say_now()
        self._last = held = diagnosis, paths
        self._unsaid.append(held)

        def say_if_still_held() -> None:
            time.sleep(_PATIENCE_SECONDS)
            if self._last is held:
                self.say_now()

        with harmless("timing a diagnosis"):
            if threading.main_thread().is_alive():  # no thread can be started while Python shuts down
                start_thread("printing a diagnosis", say_if_still_held)

    def say_if_saved(self) -> None:
        """The job has gone on."""
        if self._unsaid and self._last and self._last[1]:
            self.say_now()

    def say_now(self) -> None:
        while self._unsaid:
            try:
                diagnosis, paths = self._unsaid.popleft()
            except IndexError:  # another thread is saying it
                return
            more = "".join(f"\n  More     torchprobe report {printable(path)} --html oom.html" for path in paths)
            say(diagnosis + more)

    def say_at_exit(self) -> None:
        """The diagnosis of the error that ended the job is repeated, if it was printed before the traceback."""
        fatal = None if is_interactive() else getattr(sys, "last_exc", None)
        if self._last and not self._unsaid and fatal is not None and out_of_memory_in(fatal):
            self._unsaid.append(self._last)
        self.say_now()


announcer = _Announcer()
