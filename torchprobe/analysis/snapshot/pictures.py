"""What the pictures of a device show, reduced to a size that does not grow with the snapshot."""

from bisect import bisect_right
from collections import Counter
from heapq import nlargest
from itertools import accumulate, groupby
from typing import NamedTuple

from torchprobe.rundir.memory_records import CATEGORIES
from torchprobe.rundir.values import whole

from .categories import bytes_by_category, category_in_step
from .device import Device
from .holders import stackless_label
from .layout import Block, Segment

_COLUMNS = 600
_MAIN_WIDTH, _LABEL_WIDTH = 0.6, 0.11
_MAX_SEGMENTS = 60
_CELLS = 200
_MAX_DEPTH = 40

BETWEEN_STEPS, CACHED = "between steps", "cached"
FoldedStacks = dict[tuple[tuple[str, bool], ...], int]
"""Bytes by stack, outermost frame first; each frame has a name and whether it is the user's."""


class Timeline(NamedTuple):
    """Memory by category, from 0 to 1 along the page. The step that matters takes most of the width."""

    places: list[float]
    categories: dict[str, list[int]]
    reserved: list[int] | None
    ticks: list[tuple[float, str]]


class SegmentRow(NamedTuple):
    size: int
    stretches: list[tuple[str, int]]
    """The category, or CACHED, and the bytes of each stretch from the segment's start to its end."""


class Pictures(NamedTuple):
    timeline: Timeline | None
    stacks: FoldedStacks
    segments: list[SegmentRow]


def pictures(device: Device) -> Pictures:
    return Pictures(_timeline(device), folded_stacks(device), _segment_rows(device))


def folded_stacks(device: Device) -> FoldedStacks:
    """At the failure, or else at the peak."""
    history = device.history
    sizes: Counter[object] = Counter()
    examples = {}
    for block in device.layout.blocks.values() if device.oom else history.live_at(history.peak_position):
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
    history, steps = device.history, device.steps
    if not device.earlier.history_covers_step or not history.allocations:
        return _levels_and_failure(device) if device.oom else None
    end = len(history.entries)
    first = steps.current if device.oom else steps.start_before(history.peak_position)
    last = end if device.oom else min((start.position for start in steps.starts if start.position > first), default=end)
    # The stretches before and after the step share the rest of the width by their lengths.
    rest = (1 - _MAIN_WIDTH) / (end - (last - first)) if last - first < end else 0
    scale = (1 - rest * (end - (last - first))) / max(last - first, 1)

    def place(position: int) -> float:
        inside = min(max(position, first), last) - first
        return rest * (position - inside) + scale * inside

    columns = groupby(range(end), key=lambda position: int(place(position) * _COLUMNS))
    positions = [max(column, key=history.allocated.__getitem__) for _, column in columns] + [end]
    starts = [start.position for start in steps.starts]
    changes = {category: [0] * (len(positions) + 1) for category in CATEGORIES}

    def add(category: str, size: int, born: int, freed: int) -> None:
        changes[category][bisect_right(positions, born)] += size
        changes[category][bisect_right(positions, freed)] -= size

    for block in history.blocks:
        freed = end if block.freed is None else block.freed
        following = bisect_right(starts, block.born)
        left_over = min(starts[following], freed) if following < len(starts) else freed
        add(block.category, block.size, block.born, left_over)
        add(category_in_step(block, left_over), block.size, left_over, freed)
    labels = [
        (place(start.position), f"{start.stage} {start.number}" if start.number is not None else f"step {at}")
        for at, start in enumerate(steps.starts)
        if start.stage
    ]
    return Timeline(
        [place(position) for position in positions],
        {category: list(accumulate(change[:-1])) for category, change in changes.items()},
        [whole(max(history.reserved[at], 0)) for at in positions],
        _spaced(labels, place(first)),
    )


def _levels_and_failure(device: Device) -> Timeline:
    """With no trace of the failing step: the totals after earlier steps, then the state at the failure."""
    moment = device.moment
    trend = device.trends.get(moment.stage or "") if moment else None
    earlier = list(trend.recent) if trend else []
    width = 1 - _MAIN_WIDTH if earlier else 0
    places = [width * at / len(earlier) for at in range(len(earlier))]
    sizes = bytes_by_category(device.layout.blocks.values(), device.steps.current)
    categories = {category: [0] * len(earlier) + [size, size] for category, size in sizes.items()}
    labels = []
    if moment and moment.step is not None:
        last_read = moment.step - device.earlier.steps_since_totals
        labels = [(place, f"{moment.stage} {last_read - len(places) + at}") for at, place in enumerate(places)]
        labels.append((width, f"{moment.stage} {moment.step}, at the failure"))
    return Timeline([*places, width, 1], {BETWEEN_STEPS: [*earlier, 0, 0], **categories}, None, _spaced(labels, width))


def _spaced(labels: list[tuple[float, str]], main: float) -> list[tuple[float, str]]:
    """The label at `main`, and as many others as have room."""
    kept = [label for label in labels if label[0] == main][-1:]
    for label in labels:
        if all(abs(label[0] - other[0]) >= _LABEL_WIDTH for other in kept):
            kept.append(label)
    return sorted(kept)


def _segment_rows(device: Device) -> list[SegmentRow]:
    """The segments with the most cached memory, then the largest."""

    def interest(item: tuple[Segment, list[Block]]) -> tuple[int, int]:
        size = item[0].end - item[0].start
        return size - sum(block.size for block in item[1]), size

    rows, start = [], device.steps.current
    for segment, blocks in nlargest(_MAX_SEGMENTS, device.layout.contents(), key=interest):
        size = segment.end - segment.start
        stretches: list[tuple[str, int]] = []
        reached = segment.start
        for block in [*blocks, Block(segment.end, 0)]:
            for kind, length in ((CACHED, block.address - reached), (category_in_step(block, start), block.size)):
                # Slivers join their neighbour, or a large segment would take megabytes to draw.
                if stretches and length > 0 and (stretches[-1][0] == kind or stretches[-1][1] + length < size / _CELLS):
                    stretches[-1] = stretches[-1][0], stretches[-1][1] + length
                elif length > 0:
                    stretches.append((kind, length))
            reached = block.address + block.size
        rows.append(SegmentRow(size, stretches))
    return sorted(rows, key=lambda row: -row.size)
