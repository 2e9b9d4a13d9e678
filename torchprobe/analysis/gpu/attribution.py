"""Gives each kernel to the ranges that were open, on any thread of its process, when it was launched."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .database import Array, Ranges


@dataclass
class Kernels:
    process: Array
    correlation: Array
    device: Array
    name: Array
    start: Array
    end: Array


@dataclass
class Launches:
    process: Array
    correlation: Array
    start: Array


@dataclass
class Attribution:
    """`kernels` and `kernel_ns` have an entry for each label of the ranges."""

    kernels: Array
    kernel_ns: Array
    without_launch: int


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key, with the positions that have it."""
    order = np.argsort(keys, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[positions[0]]), positions


def without_overlap(start: Array, end: Array) -> tuple[Array, Array, Array]:
    """The order of the intervals by start, and each in that order with what earlier ones cover cut off."""
    order = np.argsort(start, kind="stable")
    start, end = start[order], np.maximum(start, end)[order]
    reached = np.maximum.accumulate(end)
    return order, np.maximum(start, np.concatenate([start[:1], reached[:-1]])), reached


def attribute(ranges: Ranges, kernels: Kernels, launches: Launches) -> Attribution:
    counts = np.zeros(len(ranges.labels), np.int64)
    totals = Attribution(counts, counts.copy(), without_launch=len(kernels.start))
    launches_of, ranges_of = dict(groups(launches.process)), dict(groups(ranges.process))
    # Each process counts its correlation ids from the same start, so they mean nothing across processes.
    for process, own in groups(kernels.process):
        if process not in launches_of:
            continue
        calls = launches_of[process]
        calls = calls[np.lexsort((launches.start[calls], launches.correlation[calls]))]
        found = calls[np.searchsorted(launches.correlation[calls], kernels.correlation[own]).clip(max=len(calls) - 1)]
        launched = launches.correlation[found] == kernels.correlation[own]
        totals.without_launch -= int(launched.sum())
        if process in ranges_of:
            own = own[launched]
            _add(
                totals,
                ranges,
                ranges_of[process],
                launches.start[found[launched]],
                kernels.end[own] - kernels.start[own],
            )
    return totals


def _add(totals: Attribution, ranges: Ranges, own: Array, launched_at: Array, duration: Array) -> None:
    # In order of launch, the kernels of a range are one slice.
    order = np.argsort(launched_at, kind="stable")
    launched_at, time_before = launched_at[order], np.concatenate([[0], duration[order].cumsum()])
    first = np.searchsorted(launched_at, ranges.start[own])
    after = np.searchsorted(launched_at, ranges.end[own], side="right")
    # Ranges of one name may nest or overlap, and count a kernel once. The shift keeps different names apart.
    shift = ranges.label[own] * len(time_before)
    order, first, after = without_overlap(first + shift, after + shift)
    first, after, label = first - shift[order], after - shift[order], ranges.label[own][order]
    np.add.at(totals.kernels, label, after - first)
    np.add.at(totals.kernel_ns, label, time_before[after] - time_before[first])
