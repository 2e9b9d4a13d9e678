"""Finds a process's steps, on the host and on the GPU."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from .intervals import NOTHING, Array, Tally, not_nested, pick
from .known_names import STEP
from .model import TIME_LIMIT, LaunchedWork, Names, Process, Ranges


@dataclass
class Steps:
    """A step lasts until the next one starts, so that the time between two is not lost."""

    ranges: Ranges
    """In order, and not nested."""
    number: Array

    def __len__(self) -> int:
        return len(self.number)

    @property
    def host_edges(self) -> Array:
        return np.append(self.ranges.start, self.ranges.end[-1:])

    def edges(self, work: LaunchedWork) -> Array:
        """The host's edges, each put off until the GPU has done what was launched before it."""
        order = np.argsort(work.launched, kind="stable")
        last_launched = np.searchsorted(work.launched[order], self.host_edges) - 1
        done = pick(np.maximum.accumulate(work.end[order]), last_launched, -TIME_LIMIT)
        return np.maximum(self.host_edges, done)

    def position_of(self, moments: Array) -> Array:
        """The step in which the host was at each moment, or NOTHING."""
        position = np.searchsorted(self.host_edges, moments, side="right") - 1
        return np.where(position < len(self), position, NOTHING)


def find_steps(process: Process, names: Names) -> Steps:
    marked = process.ranges.take(names.match(STEP, process.ranges.name))
    by_name = Tally()
    by_name.add([marked.domain, marked.name], marked.duration)
    numbers: dict[int, int] = {}
    families: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for (domain, name), (_, host_ns) in by_name.items():
        if parts := STEP.match(names[name]):
            families[domain, parts[1]][name] = host_ns
            numbers[name] = int(parts[2] or NOTHING)
    if not families:
        return Steps(marked, marked.payload)
    # Training and validation steps, or the profiler's and the user's, may both be marked. The longer kind wins.
    (domain, _), members = max(families.items(), key=lambda family: sum(family[1].values()))
    ranges = marked.take((marked.domain == domain) & np.isin(marked.name, list(members)))
    ranges = ranges.take(not_nested(ranges.start, ranges.end))
    if len(ranges) > 1 and _is_empty_ending(process, int(ranges.start[-1])):
        ranges = ranges.take(np.arange(len(ranges) - 1))
    in_name = np.array([numbers[name] for name in ranges.name.tolist()], np.int64)
    number = np.where(in_name != NOTHING, in_name, ranges.payload)
    return Steps(ranges, number if np.all(number >= 0) else np.arange(len(ranges)))


def _is_empty_ending(process: Process, last_start: int) -> bool:
    """`profiler.step()` opens one more step at the end of the loop, which has nothing in it."""
    activity = np.concatenate([process.operators.start, process.work.launched])
    return len(activity) > 0 and int(activity.max()) < last_start


def only_the_steps(process: Process, names: Names) -> Process:
    """The process without what came before its first step or after its last."""
    steps = find_steps(process, names)
    if not len(steps):
        return process
    return replace(
        process,
        ranges=process.ranges.take(steps.position_of(process.ranges.start) != NOTHING),
        operators=process.operators.take(steps.position_of(process.operators.start) != NOTHING),
        work=process.work.take(steps.position_of(process.work.launched) != NOTHING),
    )
