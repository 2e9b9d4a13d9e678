"""What the pictures of a device show, reduced to a size that does not grow with the snapshot."""

from collections import Counter
from heapq import nlargest
from itertools import accumulate, pairwise
from typing import NamedTuple

from .device import Device
from .holders import stackless_label
from .layout import Block, Segment
from .values import whole

_COLUMNS = 600
_MAX_SEGMENTS = 60
_CELLS = 200
_MAX_DEPTH = 40

OTHER, EARLIER, CACHED = "other", "older than the history", "cached"
FoldedStacks = dict[tuple[tuple[str, bool], ...], int]
"""Bytes by stack, outermost frame first; each frame has a name and whether it is the user's."""


class Timeline(NamedTuple):
    """Memory at the highest point of each stretch of the trace, by the phase that allocated it."""

    positions: list[int]
    phases: dict[str, list[int]]
    reserved: list[int]


class SegmentRow(NamedTuple):
    size: int
    stretches: list[tuple[str, int]]
    """The phase, or CACHED, and the bytes of each stretch from the segment's start to its end."""


class Pictures(NamedTuple):
    timeline: Timeline | None
    stacks: FoldedStacks
    segments: list[SegmentRow]


def pictures(device: Device) -> Pictures:
    return Pictures(_timeline(device), folded_stacks(device), _segment_rows(device))


def folded_stacks(device: Device) -> FoldedStacks:
    sizes: Counter[object] = Counter()
    examples = {}
    for block in device.layout.blocks.values():
        key = block.stack if block.stack.frames else stackless_label(block)
        sizes[key] += block.size
        examples[key] = block
    folded: Counter[tuple[tuple[str, bool], ...]] = Counter()
    for key, block in examples.items():
        frames = [frame for frame in block.stack.frames[::-1] if not frame.function.endswith("_call_impl")]
        names = [(f"{frame.function} {frame.short_name}", frame.is_users) for frame in frames[-_MAX_DEPTH:]]
        folded[tuple(names) or ((stackless_label(block), False),)] += sizes[key]
    return dict(folded)


def _timeline(device: Device) -> Timeline | None:
    history = device.history
    if not history.allocations:
        return None
    end = len(history.entries)
    edges = sorted({column * end // _COLUMNS for column in range(_COLUMNS + 1)})
    positions = [max(range(start, stop), key=history.allocated.__getitem__) for start, stop in pairwise(edges)] + [end]
    # The column of each position: a change at that entry shows from this column on.
    column_of = [column for column, (a, b) in enumerate(pairwise([0, *positions])) for _ in range(a, b)]
    changes: dict[str, list[int]] = {}
    for allocation in history.allocations:
        phase = device.steps.phase_at(allocation.born) or allocation.phase or OTHER
        change = changes.get(phase) or changes.setdefault(phase, [0] * len(positions))
        change[column_of[allocation.born]] += allocation.size
        if allocation.freed is not None:
            change[column_of[allocation.freed]] -= allocation.size
    phases = {phase: [whole(level) for level in accumulate(change)] for phase, change in changes.items()}
    traced = map(sum, zip(*phases.values(), strict=True))
    older = [whole(max(history.allocated[at] - size, 0)) for at, size in zip(positions, traced, strict=True)]
    return Timeline(positions, {EARLIER: older, **phases}, [whole(max(history.reserved[at], 0)) for at in positions])


def _segment_rows(device: Device) -> list[SegmentRow]:
    """The segments with the most cached memory, then the largest."""

    def interest(item: tuple[Segment, list[Block]]) -> tuple[int, int]:
        size = item[0].end - item[0].start
        return size - sum(block.size for block in item[1]), size

    rows = []
    for segment, blocks in nlargest(_MAX_SEGMENTS, device.layout.contents(), key=interest):
        size = segment.end - segment.start
        stretches: list[tuple[str, int]] = []
        reached = segment.start
        for block in [*blocks, Block(segment.end, 0)]:
            phase = block.phase or (EARLIER if block.born is None else OTHER)
            for kind, length in ((CACHED, block.address - reached), (phase, block.size)):
                # Slivers join their neighbour, or a large segment would take megabytes to draw.
                if stretches and length > 0 and (stretches[-1][0] == kind or stretches[-1][1] + length < size / _CELLS):
                    stretches[-1] = stretches[-1][0], stretches[-1][1] + length
                elif length > 0:
                    stretches.append((kind, length))
            reached = block.address + block.size
        rows.append(SegmentRow(size, stretches))
    return sorted(rows, key=lambda row: -row.size)
