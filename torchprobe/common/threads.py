"""Background threads that the job cannot notice."""

import _thread
import signal
import threading
from collections.abc import Callable

from torchprobe.log import harmless


def start_thread(action: str, work: Callable[[], object]) -> threading.Event:
    """Run `work` on a new thread, and return an event that is set when it has ended.

    The thread takes none of the job's signals and does not keep it alive. It is unknown to `threading`, so a job that
    joins every thread does not wait for it, and a debugger does not trace it. A failure of `action` is one warning.
    """
    ended = threading.Event()

    def run() -> None:
        try:
            with harmless(action):
                work()
        finally:
            ended.set()

    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a new thread inherits the mask
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return ended
