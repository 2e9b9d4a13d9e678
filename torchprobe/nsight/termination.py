"""SIGTERM's default action would take the events that nsys has not yet collected from the job. Let it collect first.

The job cannot see this through `signal`: no Python handler or wakeup descriptor is set. For the length of a window
the C handler is a one-shot call of `alarm`. A thread notices that it has fired, has nsys collect, puts the job's own
disposition back and sends the signal again. If the thread never gets to run, the alarm ends the job.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable

from torchprobe.common.patches import Handle
from torchprobe.common.threads import start_thread

_SA_RESTART, _SA_RESETHAND = 0x10000000, 0x80000000
_POLL_SECONDS = 0.1

_libc = ctypes.PyDLL(None)  # unlike CDLL it keeps the GIL, so no other thread can call `signal.signal` in between
_ALARM = ctypes.cast(_libc.alarm, ctypes.c_void_p).value


class _Action(ctypes.Structure):
    """The C library's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


def _exchange(new: _Action | None) -> _Action:
    """The action that SIGTERM had. With None it stays."""
    old = _Action()
    _libc.sigaction(signal.SIGTERM, None if new is None else ctypes.byref(new), ctypes.byref(old))
    return old


def _has_fired(action: _Action) -> bool:
    # Linux keeps the flags as it resets the handler, and gVisor clears them. A job that asks for SIG_DFL sets others.
    was_reset = not action.handler and (action.flags & _SA_RESETHAND or not action.flags)
    return bool(was_reset and signal.getitimer(signal.ITIMER_REAL)[0])


def _raise_sigterm() -> None:
    """On this thread and with the GIL held, since a handler such as faulthandler's reads the other threads' stacks."""
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    _libc["raise"](signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class _Guard:
    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush, self._pid = flush, os.getpid()
        self._removed, self._removing = threading.Event(), threading.Lock()
        self._jobs_own = _exchange(_Action(handler=_ALARM, flags=_SA_RESTART | _SA_RESETHAND))

    def watch(self) -> None:
        while not self._removed.wait(_POLL_SECONDS):
            if _has_fired(_exchange(None)):
                self.remove()

    def remove(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no window, and its copy of the lock may be held
            self._give_back(flush=None)
            return
        with self._removing:
            if not self._removed.is_set():
                self._removed.set()
                self._give_back(self._flush)

    def _give_back(self, flush: Callable[[], None] | None) -> None:
        action = _exchange(None)
        if action.handler == _ALARM:  # else it has fired, or the job has since set a handler, which stays
            action = _exchange(self._jobs_own)
        if _has_fired(action):
            signal.alarm(0)
            _exchange(_Action(handler=signal.SIG_IGN))  # a second signal must not cut the report short
            try:
                if flush:
                    flush()
            finally:
                _exchange(self._jobs_own)
                _raise_sigterm()


_guard = Handle()
os.register_at_fork(after_in_child=_guard.remove)


def before_dying_of_sigterm(flush: Callable[[], None]) -> Handle:
    """Until the handle is removed. Nothing is done for a job that handles the signal in Python, or ignores it."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        guard = _Guard(flush)
        _guard.on_remove(guard.remove)
        start_thread("watching for SIGTERM", guard.watch)
    return _guard
