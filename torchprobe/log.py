"""How torchprobe talks to the user, and how its own failures are kept away from the job."""

import errno
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchprobe.common.handlers import raised_by_signal_handler

logger = logging.getLogger("torchprobe")

DISK = "disk"
"""A full or vanished disk fails every writer, and is still one fault with one warning."""
_DISK_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EACCES}
_DISK_FAULTS |= {errno.ENOENT, errno.ENOTDIR}

GPU_HAS_FAILED = re.compile(
    "device-side assert|illegal (memory access|instruction)|launch (failure|timed out)|misaligned address|ECC error"
)
_MAX_REMEMBERED = 1000
_warned: set[str] = set()


def say(message: str) -> None:
    """Print a result on stderr, whatever the job's logging level."""
    text = f"torchprobe: {message}\n"
    with ignoring(OSError, ValueError, AttributeError):  # stderr may be full, closed or None
        stream = sys.stderr
        if sys.__stderr__ and stream is sys.__stderr__:
            # Text that is stuck in Python's buffer at exit would turn the job's exit code into 120.
            stream.flush()
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
        else:
            stream.write(text)
            stream.flush()


def warn_once(message: str, topic: str | None = None) -> None:
    """Log a warning, unless one on the same topic has been logged since the last Probe closed."""
    topic = topic or message
    if topic in _warned or len(_warned) >= _MAX_REMEMBERED:
        return
    _warned.add(topic)
    if logger.hasHandlers():
        logger.warning("torchprobe: %s", message)
    elif logger.isEnabledFor(logging.WARNING):
        say(message)


def forget_warnings() -> None:
    _warned.clear()


def let_signals_through(error: BaseException) -> None:
    """Call this first wherever an exception is caught. It raises what one of the job's signal handlers raised."""
    if theirs := raised_by_signal_handler(error):
        raise theirs


def warn_of_failure(action: str, error: BaseException, topic: str | None = None) -> None:
    """Give one warning for each `action`, or for each `topic` where several actions fail for one reason."""
    let_signals_through(error)
    if isinstance(error, RuntimeError) and GPU_HAS_FAILED.search(str(error)):
        # After such an error every CUDA call fails, ours included, and the job is about to see it too.
        warn_once(f"the GPU has failed in the job's earlier work ({str(error).splitlines()[0]}).", "the GPU")
        return
    if not topic and isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        topic = DISK
    warn_once(f"{action} failed ({type(error).__name__}: {error}). Training goes on.", topic or action)
    logger.debug("%s failed", action, exc_info=error)


@contextmanager
def harmless(action: str, topic: str | None = None) -> Iterator[None]:
    """Turn a failure of `action`, such as "writing a snapshot", into one warning."""
    try:
        yield
    except Exception as error:
        warn_of_failure(action, error, topic)


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, for code that runs inside the job: a signal handler's exception comes through."""
    try:
        yield
    except kinds as error:
        let_signals_through(error)
