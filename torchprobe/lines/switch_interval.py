"""Lets a sampling thread interrupt short stretches of pure Python.

A thread that wants the GIL waits for 5 ms before it asks for it. By then the job has usually reached an operator,
which lets go of the GIL, and so the operator would get the samples of the Python before it.
"""

import sys
from collections.abc import Callable
from math import isclose

from torchprobe.common.patches import Handle

DEFAULT_SECONDS = 0.005
SHORT_SECONDS = 23e-6
"""An odd value, so that it is not mistaken for one that the job has set."""

_real_interval = sys.getswitchinterval


def shorten() -> None:
    """Does nothing if the job has chosen an interval of its own."""
    if isclose(_real_interval(), DEFAULT_SECONDS):
        sys.setswitchinterval(SHORT_SECONDS)


def restore() -> None:
    """Does nothing if the job has chosen an interval in the meantime."""
    if _is_ours(_real_interval()):
        sys.setswitchinterval(DEFAULT_SECONDS)


def hide_from_the_job(handle: Handle) -> None:
    """Code that saves the interval in order to put it back later must get the job's own, not ours."""
    handle.patch(sys, "getswitchinterval", _without_ours)


def _without_ours(original: Callable[[], float]) -> Callable[[], float]:
    def getswitchinterval() -> float:
        seconds = original()
        return DEFAULT_SECONDS if _is_ours(seconds) else seconds

    return getswitchinterval


def _is_ours(seconds: float) -> bool:
    return isclose(seconds, SHORT_SECONDS, abs_tol=1.1e-6)  # Python keeps whole microseconds
