"""SIGTERM's default action would take the events that nsys has not yet collected from the job. Let it collect first."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable

from torchprobe.common.patches import Handle

_guard = Handle()
os.register_at_fork(after_in_child=_guard.remove)


def before_dying_of_sigterm(flush: Callable[[], None]) -> Handle:
    """Until the handle is removed. Nothing is done for a job that handles the signal itself."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return _guard
    reading, writing = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(writing, False)
    dying = threading.RLock()  # a second signal runs the handler inside the first

    def die(*_: object) -> None:
        if signal.getsignal(signal.SIGTERM) is die:  # else the job has since set a handler, which may call this one
            with dying:
                try:
                    flush()
                finally:
                    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # signal.signal is for the main thread only
                    signal.raise_signal(signal.SIGTERM)

    def listen() -> None:
        # A handler alone would wait for the main thread, which may be stuck in a collective.
        with open(reading, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] == signal.SIGTERM:
                    die()

    def restore() -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) is die:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) != writing:
            signal.set_wakeup_fd(current)
        os.close(writing)

    if (earlier := signal.set_wakeup_fd(writing)) != -1:  # an event loop has it
        signal.set_wakeup_fd(earlier)
    signal.signal(signal.SIGTERM, die)
    threading.Thread(target=listen, name="torchprobe-sigterm", daemon=True).start()
    _guard.on_remove(restore)
    return _guard
