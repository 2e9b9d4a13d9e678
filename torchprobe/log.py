"""How torchprobe talks to the user, and how its own failures are kept away from the job."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger("torchprobe")

_MAX_REMEMBERED = 1000
_warned: set[str] = set()


def say(message: str) -> None:
    """Print a result on stderr, whatever the job's logging level."""
    with suppress(OSError, ValueError, AttributeError):  # stderr may be full, closed or None
        sys.stderr.write(f"torchprobe: {message}\n")
        sys.stderr.flush()


def warn_once(message: str, topic: str | None = None) -> None:
    """Log a warning, unless one on the same topic has been logged since the last Probe closed."""
    topic = topic or message
    if topic not in _warned and len(_warned) < _MAX_REMEMBERED:
        _warned.add(topic)
        logger.warning("torchprobe: %s", message)


def forget_warnings() -> None:
    _warned.clear()


def warn_of_failure(action: str, error: BaseException) -> None:
    # A full or vanished disk fails every writer, and is still one fault.
    topic = "disk" if isinstance(error, OSError) and error.errno else action
    warn_once(f"{action} failed ({type(error).__name__}: {error}). Training goes on.", topic)
    logger.debug("%s failed", action, exc_info=error)


@contextmanager
def harmless(action: str) -> Iterator[None]:
    """Turn a failure of `action`, such as "writing a snapshot", into one warning."""
    try:
        yield
    except Exception as error:
        warn_of_failure(action, error)
