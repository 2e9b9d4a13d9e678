"""Breaks the training thread out of a user's listener or logger that hangs."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

PATIENCE_SECONDS = 20

# Its default action is to do nothing, so it is safe even if a framework takes our handler away.
_SIGNAL = signal.SIGURG


class _Hung(BaseException):
    """Not an Exception, so that a retry loop in the hung code lets it through."""


class Watchdog:
    def __init__(self) -> None:
        self._deadline: float | None = None
        self._armed = False
        self._earlier_handler: Any = None

    def arm(self) -> None:
        """Only the main thread can be interrupted."""
        if not self._armed and threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.signal(_SIGNAL, self._interrupt)
            self._armed = True

    def disarm(self) -> None:
        if self._armed and threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, self._earlier_handler or signal.SIG_DFL)
            self._armed = False

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        """Raises TimeoutError if `function` has to be interrupted."""
        outer, self._deadline = self._deadline, time.monotonic() + PATIENCE_SECONDS
        try:
            function(*args)
        except _Hung:
            raise TimeoutError(f"no answer in {PATIENCE_SECONDS} s") from None
        finally:
            self._deadline = outer

    def check(self) -> None:
        """Call every so often, from another thread."""
        if self._armed and self._overdue():
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _overdue(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def _interrupt(self, number: int, frame: Any) -> None:
        if not self._overdue():
            return
        while frame and frame.f_code is not Watchdog.call.__code__:
            frame = frame.f_back
        if frame:  # else the hung call is on another thread
            raise _Hung
