"""Tells steady growth from noise, one-off jumps and growth that has stopped."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from statistics import median_high
from typing import NamedTuple

_KEPT_LEVELS = 256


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
    rises = [(at, after - before) for at, (before, after) in enumerate(pairwise(floor), 1) if after > before]
    if len(rises) < 2:
        return None
    sizes = sorted(size for _, size in rises)
    last = len(levels) - 1
    if len(rises) == 2 and (rises[0][0] != last - 1 or sizes[1] > 2 * sizes[0]):
        return None
    # A rise that recurs sets the scale: up to two larger ones are jumps, and far smaller ones are something else.
    ceiling = 2 * sizes[-min(3, len(sizes))]
    rises = [(at, size) for at, size in rises if ceiling / 40 <= size <= ceiling]
    if len(rises) < 2:
        return None
    intervals = [(at - before, size) for (before, _), (at, size) in pairwise(rises)]
    usual_gap = median_high(gap for gap, _ in intervals)
    total = sum(size for _, size in rises)
    noise = sorted(level - low for level, low in zip(levels, floor, strict=True))[last * 3 // 4]
    if last - rises[-1][0] > 2 * usual_gap or total <= 3 * noise:
        return None
    steady = [(gap, size) for gap, size in intervals if gap <= 8 * usual_gap]
    return Growth(rises[0][0], len(rises), total, sum(size for _, size in steady) / sum(gap for gap, _ in steady))


class Trend:
    """Allocated bytes after each step, in bounded space: the latest steps, and a thinning sample of them all."""

    def __init__(self, recent: Iterable[int] = (), sample: Iterable[int] = (), stride: int = 1) -> None:
        self.recent = deque(recent, _KEPT_LEVELS)
        self.sample = list(sample)
        self.stride = stride
        self.steps = 0

    def add(self, level: int) -> None:
        self.recent.append(level)
        if not self.steps % self.stride:
            self.sample.append(level)
            if len(self.sample) > _KEPT_LEVELS:
                del self.sample[1::2]
                self.stride *= 2
        self.steps += 1

    def growth(self) -> Growth | None:
        fast = steady_growth(self.recent)
        slow = steady_growth(self.sample) if self.stride > 1 else None
        if not slow or (fast and fast.total >= slow.total):
            return fast
        return slow._replace(per_step=max(slow.per_step / self.stride, fast.per_step if fast else 0))
