"""Tells steady growth from noise, one-off jumps and growth that has stopped."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median_high
from typing import NamedTuple

from torchprobe.rundir.memory_context import Trend

_MIN_RISES = 2
_LIKE_RISES_RATIO = 2
"""Rises are alike if one is at most this many times another."""
_MAX_JUMPS = 2
"""So many of the largest rises may be one-off jumps. The next largest recurs, and sets the scale of the rest."""
_NEGLIGIBLE_RISE_RATIO = 20
"""A rise that is this many times smaller than the scale has another source."""
_NOISE_QUANTILE = 0.75
"""Noise is how far above their floor the levels lie, at this quantile."""
_MIN_GROWTH_TO_NOISE = 3
_GAPS_UNTIL_STOPPED = 2
"""Growth has stopped once no rise has come for this many of its usual gaps."""
_GAPS_UNTIL_INTERRUPTED = 8
"""A gap that is this many times the usual one is a break, and is left out of the rate."""


class Growth(NamedTuple):
    first: int
    """The position of the first level that had risen."""
    rises: int
    total: int
    per_step: float


def steady_growth(levels: Sequence[int]) -> Growth | None:
    """The growth in `levels`, one per step, if it was still going on at the end."""
    # Memory that is given back later has not leaked, so only the lowest level from each step onwards counts.
    floor = list(accumulate(reversed(levels), min))[::-1]
    last = len(levels) - 1
    rises = [(at, after - before) for at, (before, after) in enumerate(pairwise(floor), 1) if after > before]
    rises = _recurring(rises, last)
    if len(rises) < _MIN_RISES:
        return None
    intervals = [(at - before, size) for (before, _), (at, size) in pairwise(rises)]
    usual_gap = median_high(gap for gap, _ in intervals)
    total = sum(size for _, size in rises)
    noise = sorted(level - low for level, low in zip(levels, floor, strict=True))[int(last * _NOISE_QUANTILE)]
    if last - rises[-1][0] > _GAPS_UNTIL_STOPPED * usual_gap or total <= _MIN_GROWTH_TO_NOISE * noise:
        return None
    steady = [(gap, size) for gap, size in intervals if gap <= _GAPS_UNTIL_INTERRUPTED * usual_gap]
    return Growth(rises[0][0], len(rises), total, sum(size for _, size in steady) / sum(gap for gap, _ in steady))


def _recurring(rises: list[tuple[int, int]], last: int) -> list[tuple[int, int]]:
    """Of rises given as a position and a size, those that are neither one-off jumps nor negligible."""
    if len(rises) < _MIN_RISES:
        return []
    sizes = sorted((size for _, size in rises), reverse=True)
    # The fewest rises that can be growth count only if they are alike and came in the very last steps.
    if len(rises) == _MIN_RISES and (rises[0][0] != last - 1 or sizes[0] > _LIKE_RISES_RATIO * sizes[-1]):
        return []
    scale = sizes[: _MAX_JUMPS + 1][-1]
    return [(at, size) for at, size in rises if scale / _NEGLIGIBLE_RISE_RATIO <= size <= scale * _LIKE_RISES_RATIO]


def trend_growth(trend: Trend) -> Growth | None:
    """The growth in the latest steps, or in the sample of all steps if that shows more."""
    fast = steady_growth(trend.recent)
    slow = steady_growth(trend.sample) if trend.stride > 1 else None
    if not slow or (fast and fast.total >= slow.total):
        return fast
    return slow._replace(per_step=max(slow.per_step / trend.stride, fast.per_step if fast else 0))
