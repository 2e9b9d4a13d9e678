"""Stacks that `faulthandler` writes at moments when no Python of ours can run."""

import ctypes
import faulthandler
import os
import signal
from functools import cache

from .dead_man import DeadMansSwitch, address_of, keep_for_ever

# faulthandler keeps a file for each signal number. This one is only ever used as such an index, and is never sent.
_SPARE_SIGNAL = signal.SIGRTMAX - 1

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def prepare_faulthandler() -> None:
    """Its first use gives the calling thread the stack on which an overflow is reported, so the job's should call."""
    if not _get_handler(_SPARE_SIGNAL):
        faulthandler.register(_SPARE_SIGNAL, _nowhere())
        faulthandler.unregister(_SPARE_SIGNAL)


class FrozenTrace:
    """Writes every thread's stack to `descriptor` once the process has run no Python for too long."""

    def __init__(self, descriptor: int) -> None:
        if _get_handler(_SPARE_SIGNAL):
            raise RuntimeError(f"the job uses signal {_SPARE_SIGNAL}")
        faulthandler.unregister(_SPARE_SIGNAL)  # a forked child has its parent's
        faulthandler.register(_SPARE_SIGNAL, descriptor, all_threads=True)
        write_stacks = _set_handler(_SPARE_SIGNAL, None)
        self._switch = DeadMansSwitch(write_stacks, _SPARE_SIGNAL)
        self.hold_off, self.forget = self._switch.hold_off, self._switch.forget

    def close(self) -> None:
        self._switch.close()
        if not _get_handler(_SPARE_SIGNAL):
            faulthandler.unregister(_SPARE_SIGNAL)


def frozen_notice(message: str) -> DeadMansSwitch:
    """A switch that prints `message` on stderr."""
    text = ctypes.create_string_buffer(f"torchprobe: {message}".replace("%", "%%").encode(errors="replace"))
    keep_for_ever(text)
    return DeadMansSwitch(address_of(ctypes.CDLL(None).warnx), ctypes.addressof(text))


class SigtermTrace:
    """Writes the stack to `descriptor` when SIGTERM comes, and then lets it kill the process as it would have.

    A Python handler would have to wait for the main thread, which may be stuck. A job that has a handler of its own,
    or sets one later, is left alone. So is a container's first process, which the signal does not kill.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = self._target = descriptor
        self._handler: int | None = None
        if not _get_handler(signal.SIGTERM) and os.getpid() != 1:
            faulthandler.unregister(signal.SIGTERM)  # it may still list an earlier handler that the job has replaced
            self._write_to(descriptor)
            self._handler = _get_handler(signal.SIGTERM)

    def _write_to(self, descriptor: int) -> None:
        self._target = descriptor
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)

    def _is_installed(self) -> bool:
        return self._handler is not None and _get_handler(signal.SIGTERM) == self._handler

    def keep_up(self, disk_answers: bool) -> bool:
        """Returns whether a SIGTERM would now be recorded. A write to a stalled disk would keep the job from dying."""
        wanted = self._descriptor if disk_answers else _nowhere()
        if self._is_installed() and wanted != self._target:
            self._write_to(wanted)
        return self._is_installed() and disk_answers

    def close(self) -> None:
        if self._is_installed():
            faulthandler.unregister(signal.SIGTERM)
        elif self._handler:  # unregistering would remove the handler that has replaced ours, or lies on top of it
            self._write_to(_nowhere())
        self._handler = None
