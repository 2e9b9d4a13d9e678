"""Finds the lines whose live memory grows step after step."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from statistics import median
from typing import NamedTuple

from torchprobe.rundir.memory_records import CYCLE, ERROR, TENSOR, Reference

from .device import Device
from .growth import Growth, steady_growth, trend_growth
from .layout import Block
from .recognition import is_like_request
from .stacks import NO_STACK, OPTIMIZER, SETUP, Stack
from .steps import LOOP

_MAX_STEPS = 2000
_MAX_STACKS = 200
_MIN_REPLACEMENTS = 4
_MIN_ITEMS = 2
_STEPS_OF_A_JUMP = 4
"""Growth that was first seen longer ago than this has been followed step by step since."""


class Source(NamedTuple):
    """A stack, or all the stacks of one line, that leaks."""

    stack: Stack
    bytes: int
    per_step: float
    rises: int


class Leak(NamedTuple):
    lines: list[Source]
    """The worst first."""
    stacks: int
    certain: bool
    reference: Reference | None = None
    """What keeps it, where that is the only evidence of it."""

    @property
    def bytes(self) -> int:
        return sum(line.bytes for line in self.lines)

    @property
    def per_step(self) -> float:
        return sum(line.per_step for line in self.lines)


def find_leak(device: Device) -> Leak | None:
    """The trace names the lines. The Probe's totals per step reach further back, and stand in where it is short."""
    live = _live_blocks(device)
    sources = list(_growing_stacks(device, live))
    traced = sum(source.bytes for source in sources)
    trends = filter(None, (trend_growth(trend) for trend in device.trends.values()))
    overall = max(trends, key=lambda growth: growth.total, default=None)
    if overall and overall.total > traced:
        if sum(source.per_step for source in sources) >= overall.per_step / 2:
            sources = [source._replace(bytes=source.bytes * overall.total // traced) for source in sources]
        elif overall.total > 2 * traced and not _workload_grew(device):
            sources = _likeliest_source(device, live, overall)
    if not sources:
        return _leak_since_last_totals(device)
    by_line = defaultdict(list)
    for source in sorted(sources, key=lambda source: -source.bytes):
        by_line[source.stack.site].append(source)
    lines = [
        same[0]._replace(bytes=sum(source.bytes for source in same), per_step=sum(source.per_step for source in same))
        for same in by_line.values()
    ]
    lines.sort(key=lambda line: -line.bytes)
    steps_are_known = not (device.steps.starts and device.steps.starts[-1].stage == LOOP)
    return Leak(lines, len(sources), certain=steps_are_known and lines[0].rises > 2)


def _live_blocks(device: Device) -> dict[Stack, list[Block]]:
    """The live blocks of the stacks that hold the most."""
    blocks = defaultdict(list)
    sizes: Counter[Stack] = Counter()
    for block in device.layout.blocks.values():
        if not block.is_older or block.stack is not NO_STACK:
            blocks[block.stack].append(block)
            sizes[block.stack] += block.size
    return {stack: blocks[stack] for stack, _ in sizes.most_common(_MAX_STACKS)}


def _growing_stacks(device: Device, live: dict[Stack, list[Block]]) -> Iterator[Source]:
    starts = device.steps.starts[-_MAX_STEPS:]
    edges = [start.position for start in starts]
    # Each stage has its own series, so that a long validation does not hide a leak in training.
    samples: dict[str | None, list[int]] = {}
    for at, start in enumerate(starts[:-1]):
        samples.setdefault(start.stage, [at]).append(at + 1)

    changes = {stack: [0] * (len(edges) + 1) for stack in live}
    for allocation in device.history.allocations:
        if (change := changes.get(allocation.stack)) is not None:
            change[bisect_right(edges, allocation.born)] += allocation.size
            if allocation.freed is not None:
                change[bisect_right(edges, allocation.freed)] -= allocation.size

    totals = [device.history.allocated[edge] for edge in edges]
    workload_grew = _workload_grew(device)
    for stack, blocks in live.items():
        held = sum(block.size for block in blocks)
        earlier = _from_earlier_steps(blocks, device)
        levels = [min(level, held) for level in accumulate(changes[stack])]
        found = [(growth, ats) for ats in samples.values() if (growth := steady_growth([levels[at] for at in ats]))]
        if not found:
            continue
        growth, ats = max(found, key=lambda pair: pair[0].rises)
        # A bounded queue seems to grow while it replaces blocks that are older than the history.
        if totals[ats[-1]] - min(totals[ats[growth.first - 1] : ats[-1]]) < growth.total / 2:
            continue
        piles_up = len({-1 if block.is_older else bisect_right(edges, block.born) for block in earlier}) > 1
        if piles_up or (growth.rises >= _MIN_REPLACEMENTS and not workload_grew):
            # Growth that is there from the trace's first steps began before them.
            leaked = max(growth.total, sum(block.size for block in earlier) if growth.first <= 2 else 0)
            yield Source(stack, leaked, growth.per_step, growth.rises)


def _from_earlier_steps(blocks: list[Block], device: Device) -> list[Block]:
    return [block for block in blocks if block.born < device.steps.current and not block.is_recognised]


def _workload_grew(device: Device) -> bool:
    """Whether the steps' temporaries have grown, as they do with longer inputs and do not with a leak."""
    starts = device.steps.starts[-_MAX_STEPS:]
    edges = [start.position for start in starts]
    temporaries = [0] * (len(edges) + 1)
    for allocation in device.history.tensors_from(0):
        step = bisect_right(edges, allocation.born)
        if allocation.freed is not None and bisect_right(edges, allocation.freed) == step:
            temporaries[step] += allocation.size
    alike = [size for size, start in zip(temporaries[1:-1], starts, strict=False) if start.stage == starts[-1].stage]
    half = len(alike) // 2
    return bool(half) and median(alike[-half:]) > 1.25 * median(alike[:half])


def _likeliest_source(device: Device, live: dict[Stack, list[Block]], overall: Growth) -> list[Source]:
    """Blocks keep their stacks for longer than the trace keeps its entries."""
    starts = device.steps.starts
    running = {allocation.stack for allocation in device.history.allocations_from(starts[0].position if starts else 0)}
    suspects = [
        (stack in running, size, stack)
        for stack, blocks in live.items()
        if stack.phase not in (SETUP, OPTIMIZER) and (stack in running or len(blocks) > 2)
        if overall.total / 10
        <= (size := sum(block.size for block in _from_earlier_steps(blocks, device)))
        <= overall.total * 2
    ]
    if suspects and device.census.references:  # a line whose blocks one container keeps is the likelier
        gathered = {at for one in device.census.references if one.kind != TENSOR or one.has_graph for at in one.blocks}
        suspects = [one for one in suspects if live[one[2]][0].address in gathered] or suspects
    stack = max(suspects, key=lambda suspect: suspect[:2])[2] if suspects else NO_STACK
    if overall.rises < _MIN_REPLACEMENTS and not suspects:
        return []
    return [Source(stack, overall.total, overall.per_step, overall.rises)]


def _leak_since_last_totals(device: Device) -> Leak | None:
    """A leak so fast that it filled the device between two readings of the totals, with the history off."""
    earlier, oom = device.earlier, device.oom
    if earlier.last_allocated_bytes is None or not (oom and oom.failure):
        return None

    def new_blocks(reference: Reference) -> list[Block]:
        blocks = filter(None, map(device.layout.blocks.get, reference.blocks))
        return [block for block in blocks if block.is_unrecorded or not block.is_older]

    containers = [one for one in device.census.references if one.kind not in (TENSOR, ERROR, CYCLE)]
    reference = max(containers, key=lambda one: sum(block.size for block in new_blocks(one)), default=None)
    if not reference or reference.tensors < _MIN_ITEMS or len(blocks := new_blocks(reference)) < _MIN_ITEMS:
        return None
    if not any(block.is_unrecorded for block in blocks):
        return None
    # The layers of a batch that is larger than any before it look just like the graphs of a few steps.
    if reference.has_graph and earlier.shape and prod(earlier.shape) > prod(earlier.largest_shape or earlier.shape):
        return None
    trend = device.trends.get(oom.failure.moment.stage or "")
    before = min([earlier.last_allocated_bytes, *list(trend.recent if trend else ())[-_STEPS_OF_A_JUMP:]])
    grown = min(sum(block.size for block in blocks), device.layout.allocated_bytes - before)
    if oom.failure.moment.stage is None:
        # Outside the steps, a list with graphs may as well be the layers of one pass.
        rounds = 0 if reference.has_graph and not device.census.in_eval_mode else reference.tensors
    else:
        steps = earlier.steps_since_totals
        # The last reading showed a jump, over an unknown number of steps, and the container has not stopped growing.
        goes_on = any(not block.is_older or is_like_request(block, oom) for block in blocks)
        if goes_on and 2 * (earlier.last_allocated_bytes - before) >= blocks[0].size:
            steps = max(steps, reference.tensors)
        # Far more tensors than steps were made in one go, unless they come from lines that run in every step.
        from_every_step = not reference.has_graph and any(block.stack in device.inspected_stacks for block in blocks)
        rounds = min(reference.tensors, steps) if reference.tensors <= steps + 1 or from_every_step else 0
    if rounds < _MIN_ITEMS or grown <= 0:
        return None
    stack = Counter(block.stack for block in blocks).most_common(1)[0][0]
    if not stack.frames and is_like_request(blocks[0], oom):
        stack = oom.stack
    return Leak([Source(stack, grown, grown / rounds, rounds)], 1, certain=False, reference=reference)
