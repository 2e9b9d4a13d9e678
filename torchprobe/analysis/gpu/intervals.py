"""Arithmetic on many intervals at once. Times are whole nanoseconds, and an interval does not include its end."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NOTHING = -1
"""The position of a row that does not exist."""


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key, with the positions that have it."""
    order = np.argsort(keys, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[positions[0]]), positions


def pick(values: Array, positions: Array, otherwise: int) -> Array:
    """`values` at `positions`, and `otherwise` where the position is NOTHING."""
    return np.where(positions != NOTHING, values[positions] if len(values) else otherwise, otherwise)


def last_at_or_before(times: Array, moments: Array) -> Array:
    """For each moment, the position of the last of the sorted `times` that is not after it, or NOTHING."""
    return np.searchsorted(times, moments, side="right") - 1


def without_overlap(start: Array, end: Array) -> tuple[Array, Array, Array]:
    """The order of the intervals by start, and each in that order with what earlier ones cover cut off."""
    order = np.argsort(start, kind="stable")
    start, reached = start[order], np.maximum.accumulate(end[order])
    return order, np.maximum(start, np.concatenate([start[:1], reached[:-1]])), reached


def not_nested(start: Array, end: Array) -> Array:
    """The positions of the intervals that no other holds, in order of start. There must be an interval."""
    order = np.lexsort((-end, start))
    return np.compress(np.append(True, end[order][1:] > np.maximum.accumulate(end[order])[:-1]), order)


@dataclass
class Stretches:
    """Intervals that are in order and do not overlap."""

    start: Array
    end: Array

    @classmethod
    def covering(cls, start: Array, end: Array) -> Stretches:
        """The time that any of these intervals covers."""
        _, start, end = without_overlap(start, end)
        return cls(start, end).take(end > start)

    def take(self, which: Array) -> Stretches:
        return Stretches(self.start[which], self.end[which])

    @property
    def lengths(self) -> Array:
        return np.subtract(self.end, self.start)

    @cached_property
    def _running_total(self) -> Array:
        return np.concatenate([[0], self.lengths.cumsum()])

    @property
    def total(self) -> int:
        return int(self._running_total[-1])

    def time_before(self, moments: Array) -> Array:
        """How much of the stretches lies before each moment."""
        if not len(self.start):
            return np.zeros(len(moments), np.int64)
        at = last_at_or_before(self.start, moments).clip(min=0)
        into_stretch = moments.clip(self.start[at], self.end[at]) - self.start[at]
        return np.asarray(self._running_total[at] + into_stretch)

    def time_within(self, start: Array, end: Array) -> Array:
        return np.subtract(self.time_before(end), self.time_before(start))

    def moment_after(self, amounts: Array) -> Array:
        """The moments by which these amounts of the stretches have passed. There must be a stretch."""
        at = (np.searchsorted(self._running_total, amounts) - 1).clip(0, len(self.start) - 1)
        return np.asarray(self.start[at] + amounts - self._running_total[at])

    def position_at(self, moments: Array) -> Array:
        """The stretch that holds each moment, or NOTHING."""
        at = last_at_or_before(self.start, moments)
        return np.where(moments < pick(self.end, at, 0), at, NOTHING)

    def cut_at(self, *moments: Array) -> Stretches:
        """The same time, in pieces that have none of these moments inside them."""
        if not len(self.start) or not any(map(len, moments)):
            return self
        edges = np.sort(np.concatenate([self.start, self.end, *moments]), kind="stable")
        pieces = Stretches(edges[:-1], edges[1:]).take(edges[1:] > edges[:-1])
        return pieces.take(self.position_at(pieces.start) != NOTHING)

    def split_by(self, other: Stretches) -> tuple[Stretches, Stretches]:
        """What lies inside `other`, and what lies outside it."""
        pieces = self.cut_at(other.start, other.end)
        inside = other.position_at(pieces.start) != NOTHING
        return pieces.take(inside), pieces.take(~inside)


def innermost(start: Array, end: Array) -> tuple[Array, Array]:
    """The moments at which the innermost of one thread's nested intervals changes, and which it is from then on."""
    order = np.lexsort((-end, start))
    # Lists of Python's integers would take five times the memory.
    moments, owners = array("q"), array("q")
    open_rows: list[tuple[int, int]] = []

    def close_until(moment: int) -> None:
        while open_rows and open_rows[-1][0] <= moment:
            closed = open_rows.pop()[0]
            # Times that were rounded can make an interval end before one that it seems to hold.
            while open_rows and open_rows[-1][0] <= closed:
                open_rows.pop()
            moments.append(closed)
            owners.append(open_rows[-1][1] if open_rows else NOTHING)

    for row, opens, closes in zip(order.data, start[order].data, end[order].data, strict=True):
        close_until(opens)
        open_rows.append((closes, row))
        moments.append(opens)
        owners.append(row)
    close_until(int(end.max(initial=0)))
    return np.frombuffer(moments, np.int64), np.frombuffer(owners, np.int64)


class Tally(dict[tuple[int, ...], list[int]]):
    """For each combination of keys, the number of rows that have it, followed by the sums of their values."""

    def add(self, keys: Sequence[Array], *values: Array) -> None:
        """The keys are columns of numbers that are not negative."""
        if not len(keys[0]):
            return
        # numpy sorts narrow integers several times as fast as wide ones.
        narrow = [key.astype(np.min_scalar_type(int(key.max()))) for key in keys]
        order = np.lexsort(narrow)
        changes = np.logical_or.reduce([np.diff(key[order]) != 0 for key in narrow])
        first = np.concatenate([[0], np.flatnonzero(changes) + 1])
        sums = [np.diff(first, append=len(order)), *(np.add.reduceat(value[order], first) for value in values)]
        combinations = zip(*(key[order[first]].tolist() for key in keys), strict=True)
        for key, row in zip(combinations, np.transpose(sums).tolist(), strict=True):
            self.add_sums(key, row)

    def add_sums(self, key: tuple[int, ...], sums: list[int]) -> None:
        self[key] = [old + new for old, new in zip(self[key], sums, strict=True)] if key in self else sums
