"""Lays the sampled stacks of a run out as a flame graph. The page's script zooms and searches it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchprobe.analysis.run.breakdown import Breakdown
from torchprobe.analysis.run.source_lines import source_line
from torchprobe.common.frames import Frame
from torchprobe.common.units import format_share

from .run_lines import entry_label

MIN_SHARE = 0.001
"""Narrower boxes are left out, which bounds the page."""
MAX_BOXES = 5000

_MAX_DEPTH = 130
_Stacks = list[tuple[tuple[Frame, ...], float]]
_LEFT_OUT = ("_call_impl", "_wrapped_call_impl")


class Box(NamedTuple):
    depth: int
    start: float
    width: float
    """Both are fractions of all that was sampled."""
    kind: str
    """An entry of the ledger in the top row, and below it "user" or "library"."""
    label: str
    detail: str


def flame_boxes(breakdown: Breakdown) -> list[Box]:
    by_entry: dict[str, _Stacks] = defaultdict(list)
    for (entry, stack), share in breakdown.stacks.items():
        by_entry[entry].append((tuple(frame for frame in stack if frame.function not in _LEFT_OUT), share))
    total = sum(breakdown.stacks.values())

    def callees(stacks: _Stacks, depth: int, start: float) -> Iterator[Box]:
        by_frame: dict[Frame, _Stacks] = defaultdict(list)
        for stack, share in stacks:
            if stack:
                by_frame[stack[0]].append((stack[1:], share))
        for frame, below in sorted(by_frame.items(), key=lambda item: -_share(item[1])):
            if (share := _share(below)) >= MIN_SHARE and depth < _MAX_DEPTH:
                code = source_line(frame.file, frame.line, breakdown.started_us) if frame.is_users else None
                label = f"{frame.short_name} {code or frame.function}"
                detail = (
                    f"{format_share(share)}: {frame.file}:{frame.line} in {frame.function}{f': {code}' * bool(code)}"
                )
                yield Box(depth, start / total, share / total, "user" if frame.is_users else "library", label, detail)
                yield from callees(below, depth + 1, start)
                start += share

    boxes, start = [], 0.0
    for entry, stacks in sorted(by_entry.items(), key=lambda item: -_share(item[1])):
        if (share := _share(stacks)) >= MIN_SHARE:
            label = f"{entry_label(entry)} {format_share(share)}"
            boxes += [Box(0, start / total, share / total, entry, label, label), *callees(stacks, 1, start)]
            start += share
    return sorted(boxes, key=lambda box: (-box.width, box.depth))[:MAX_BOXES]


def _share(stacks: _Stacks) -> float:
    return sum(share for _, share in stacks)
