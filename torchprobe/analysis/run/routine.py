"""Tells a pause that the loop makes on a schedule from an accident, when no event says which it is.

In each function `others` are the pauses like it, in ascending order, and `extent` is the run's first and last step
or second.
"""

import numpy as np

from .columns import Array

_NEAREST = 4
_MIN_KEPT = 0.75
_DRIFT = 0.1


def keeps_a_beat(step: int, others: Array, extent: tuple[int, int]) -> bool:
    """`if step % n == 0`, at least three times and seldom missed. Another routine may run in between."""
    split = np.searchsorted(others, step)
    periods = np.abs(others[max(split - _NEAREST, 0) : split + _NEAREST] - step)
    for period in periods[periods > 2]:
        beats = step + period * np.delete(np.arange(-_NEAREST, _NEAREST + 1), _NEAREST)
        kept = np.searchsorted(others, beats + 1, side="right") > np.searchsorted(others, beats - 1)
        due = (beats > extent[0] + 1) & (beats < extent[1] - 1)
        if kept.sum() >= max(2, _MIN_KEPT * (kept | due).sum()):
            return True
    return False


def is_one_of_two_beats(step: int, others: Array, extent: tuple[int, int]) -> bool:
    """The same, in a run that ended before the third time."""
    if len(others) != 1:
        return False
    first, second = sorted((step, int(others[0])))
    period = second - first
    return period > 2 and (first <= 1 or abs(first - period) <= 1) and second + period >= extent[1]


def keeps_a_pace(position: float, others: Array, extent: tuple[float, float]) -> bool:
    """At roughly even intervals all through the run, as on a timer or after epochs of varying length."""
    if len(others) < 2:
        return False
    split = int(np.searchsorted(others, position))
    intervals = np.diff(np.insert(others, split, position))
    period = np.median(intervals)
    even = np.abs(intervals - period) <= _DRIFT * period / 2
    throughout = len(intervals) + 2 >= (1 - _DRIFT) * (extent[1] - extent[0]) / max(period, 1e-9)
    return bool(throughout and even.mean() >= _MIN_KEPT and even[max(split - 1, 0) : split + 1].any())
