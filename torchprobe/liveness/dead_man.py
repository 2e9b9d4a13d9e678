"""Calls a C function when Python has not run for too long, as when native code holds the GIL.

No signal is sent, and no Python is needed: the C library calls the function on a thread of its own.
`faulthandler.dump_traceback_later` does not serve. A process has only one, which may be the job's, and a forked child
of a process that has one running hangs at exit.
"""

import ctypes
import errno
import os
import socket
import struct
import time

_GRACE_SECONDS = 1
MIN_SECONDS = 3.0
"""A shorter wait would end whenever a busy machine keeps our thread from running."""

_SIGEV_NONE, _SIGEV_THREAD = 1, 2

# PyDLL keeps the GIL during these short calls, so that the training thread is not made to hand it over twice.
_librt = ctypes.PyDLL("librt.so.1", use_errno=True)


class _Notification(ctypes.Structure):
    """`struct sigevent`."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("kind", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 40),
    )


class _Read(ctypes.Structure):
    """`struct aiocb`."""

    _fields_ = (
        ("descriptor", ctypes.c_int),
        ("operation", ctypes.c_int),
        ("priority", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("when_done", _Notification),
        ("rest", ctypes.c_byte * 64),
    )


_Times = ctypes.c_long * 4
"""`struct itimerspec`: the seconds and nanoseconds of the interval, and then those of the time left."""


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def keep_for_ever(value: object) -> None:
    """The C library's threads may use it until the process ends, which is after Python has freed its objects."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class DeadMansSwitch:
    """Calls `function(argument)`, both given as addresses, unless `hold_off` is called in time.

    A timer alone would also fire when a job is continued after Ctrl-Z, with its threads running, and reading their
    stacks then can crash it. So the timer only starts a read that times out a second later, and the call follows that.
    A process that runs Python again has used that second to cancel it.
    """

    def __init__(self, function: int, argument: int) -> None:
        self._silent, self._peer = socket.socketpair()
        self._silent.settimeout(None)  # the job may have set a default
        self._silent.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _GRACE_SECONDS, 0))
        byte = ctypes.c_char()
        call = _Notification(argument, 0, _SIGEV_THREAD, function)
        self._read = _Read(self._silent.fileno(), 0, 0, ctypes.addressof(byte), 1, call)
        keep_for_ever((byte, self._read))
        start_read = _Notification(ctypes.addressof(self._read), 0, _SIGEV_THREAD, address_of(_librt.aio_read))
        self._timer = ctypes.c_void_p()
        if _librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(start_read), ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._is_set = False
        self._cancelled_at = 0.0

    def hold_off(self, seconds: float) -> bool:
        """Put the call off until `seconds` from now. Returns whether it may have been made since the last time."""
        whole, fraction = divmod(max(seconds, MIN_SECONDS) - _GRACE_SECONDS, 1)
        before, read = _Times(), self._read
        _librt.timer_settime(self._timer, 0, _Times(0, 0, int(whole), int(fraction * 1e9)), before)
        has_expired, self._is_set = self._is_set and not any(before), True
        outcome = _librt.aio_error(ctypes.byref(read))
        was_called = has_expired and outcome == errno.EAGAIN and read.when_done.kind == _SIGEV_THREAD
        if has_expired:
            read.when_done.kind, self._cancelled_at = _SIGEV_NONE, time.monotonic()
        elif outcome != errno.EINPROGRESS and time.monotonic() > self._cancelled_at + _GRACE_SECONDS:
            read.when_done.kind = _SIGEV_THREAD
        return was_called

    def close(self) -> None:
        self._read.when_done.kind, self._read.descriptor = _SIGEV_NONE, -1
        _librt.timer_delete(self._timer)
        self.forget()

    def forget(self) -> None:
        """All that a forked child has to do, since it inherits no timer."""
        self._silent.close()
        self._peer.close()
