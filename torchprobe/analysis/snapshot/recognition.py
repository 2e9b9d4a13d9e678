"""Finds the lines of blocks that were allocated while no stacks were recorded.

Steps repeat. So the blocks of the failing step are those that an inspected step had at the same point, with the same
sizes or, for a batch of another size, with sizes in proportion.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import nsmallest
from itertools import accumulate, cycle
from typing import NamedTuple

from torchprobe.rundir.memory_records import (
    ACTIVATIONS,
    CYCLE,
    ERROR,
    GRADIENTS,
    MODEL_STATE,
    OTHER,
    TEMPORARIES,
    TENSOR,
    Census,
    Life,
    StepProfile,
)

from .layout import Block, Layout, block_size, segment_size
from .oom import Oom
from .stacks import BACKWARD, OPTIMIZER, Stack

_POINTS_TRIED = 6
_SIZES_TRIED = 4
_SIZE_TOLERANCE = 0.02

Matches = list[tuple[list[Block], list[Life]]]


class _Fit(NamedTuple):
    """One way to lay the failing step's blocks over the inspected step's."""

    score: float
    ratio: float
    request: int
    """What the failing line would then have asked for, or 0."""
    matches: Matches


def compare_with_profile(layout: Layout, profile: StepProfile | None, stacks: Sequence[Stack]) -> None:
    """Tell the blocks with no stack that an inspected step already had from those that have come since.

    The former get the stack that it found for them, since those from backward have none of their own.
    """
    lives = profile.lives if profile else []
    lasting = {(life.address, life.size): life for life in lives if life.born < 0 and life.freed < 0}
    for block in layout.blocks.values():
        if block.is_older and not block.stack.frames:
            life = lasting.get((block.address, block.requested))
            block.is_unrecorded = life is None
            if life and life.stack >= 0:
                block.stack, block.phase = stacks[life.stack], life.phase


def recognise(
    layout: Layout, oom: Oom, census: Census, profile: StepProfile | None, stacks: Sequence[Stack]
) -> tuple[float, int | None]:
    """Give stacks and categories to the blocks that lack them.

    Returns their size against the inspected step's, and the size of the request. With the history off, the allocator
    tells only the size of the segment that it wanted.
    """
    lives = profile.lives if profile else []
    unknown = [block for block in layout.blocks.values() if block.is_unrecorded and not block.stack.frames]
    kinds = {address: reference.kind for reference in census.references for address in reference.blocks}
    # What a container keeps with no graph is more likely gathered over many steps than part of this one.
    gathered = [block for block in unknown if kinds.get(block.address, TENSOR) != TENSOR and not block.has_role]
    set_aside = {block.address for block in gathered} | {at for at, kind in kinds.items() if kind in (ERROR, CYCLE)}
    working = [block for block in unknown if block.address not in set_aside]
    working = [block for block in working if not block.has_role or block.category == ACTIVATIONS]

    born = [life for life in lives if life.born >= 0 and life.stack >= 0]
    passing = [life for life in born if life.category != GRADIENTS]
    _, ratio, request, matches = _best_fit(working, passing, oom, stacks)
    if request and segment_size(request) == oom.request:
        oom = oom._replace(request=block_size(request))
    gradients = [block for block in unknown if block.category == GRADIENTS]
    matches += _match(gradients, [life for life in born if life.category == GRADIENTS], 1)
    for blocks, alike in matches:
        for block, life in zip(blocks, cycle(alike)):
            _take_for(block, stacks[life.stack], life.phase, life.category)
    in_pass = TEMPORARIES if oom.phase in (BACKWARD, OPTIMIZER) else ACTIVATIONS
    for block in working:
        if not block.is_recognised and (block.has_role or block.address not in kinds or is_like_request(block, oom)):
            block.is_recognised = True
            if not block.has_role:
                block.category = in_pass
    failing_line_is_new = all(stack.site != oom.stack.site for stack in stacks)
    for block in (*working, *gathered):
        if not block.stack.frames and is_like_request(block, oom) and (failing_line_is_new or block.is_recognised):
            block.stack, block.phase, block.stack_is_inferred = oom.stack, oom.phase, True
    kept = [block for block in unknown if not block.stack.frames and block.address in set_aside]
    failed_before = [block for block in kept if kinds[block.address] == ERROR]
    unambiguous = [
        (blocks, alike)
        for blocks, alike in _match([block for block in kept if kinds[block.address] != ERROR], born, 1)
        if len({stacks[life.stack].site for life in alike}) == 1
    ]
    for blocks, alike in _best_fit(failed_before, passing, oom, stacks).matches + unambiguous:
        for block, life in zip(blocks, cycle(alike)):
            block.stack, block.phase, block.stack_is_inferred = stacks[life.stack], life.phase, True
    return ratio, oom.request


def share_stacks_in_containers(layout: Layout, census: Census) -> None:
    """A block with no stack takes that of the blocks of its size that the same reference keeps."""
    for reference in census.references:
        blocks = [layout.blocks[address] for address in reference.blocks if address in layout.blocks]
        known = defaultdict(list)
        for block in blocks:
            if block.stack.frames and block.category not in MODEL_STATE:
                known[block.requested].append(block)
        turns = {size: cycle(alike) for size, alike in known.items()}
        for block in blocks:
            if not block.stack.frames and block.requested in turns and reference.kind != TENSOR:
                alike = next(turns[block.requested])
                block.stack, block.phase, block.stack_is_inferred = alike.stack, alike.phase, True


def is_like_request(block: Block, oom: Oom) -> bool:
    return (
        oom.request == block_size(block.requested) or 2 * block.requested > segment_size(block.requested) == oom.request
    )


def _take_for(block: Block, stack: Stack, phase: str | None, category: str) -> None:
    block.stack, block.phase, block.is_recognised, block.stack_is_inferred = stack, phase, True, True
    if not block.has_role:
        block.category = category if category in (ACTIVATIONS, TEMPORARIES) else OTHER


def _best_fit(blocks: list[Block], lives: list[Life], oom: Oom, stacks: Sequence[Stack]) -> _Fit:
    """Try the likeliest points of the inspected step and ratios of size, and keep what explains the most."""
    best = _Fit(0, 1, 0, [])
    largest = sorted({block.requested for block in blocks}, reverse=True)[:_SIZES_TRIED]
    for point, asked in _likeliest_points(len(blocks), lives, oom, stacks):
        expected = [life for life in lives if life.born < point and not 0 <= life.freed < point]
        sizes = sorted({life.size for life in expected if life.size}, reverse=True)[:_SIZES_TRIED]
        ratios = [oom.request / asked] if oom.request and asked else []
        ratios += [size / other for size in largest for other in sizes]
        for ratio in dict.fromkeys([1.0, *ratios, *(ratio**0.5 for ratio in ratios[:1])]):
            matches = _match(blocks, expected, ratio)
            # Blocks beyond the expected number count for little, and many small agreements settle a tie.
            score = sum(
                (min(len(found), len(alike)) + len(found) / 100) * found[0].requested ** 0.5 for found, alike in matches
            )
            if score > best.score:
                best = _Fit(score, ratio, round(asked * ratio), matches)
    return best


def _likeliest_points(count: int, lives: list[Life], oom: Oom, stacks: Sequence[Stack]) -> list[tuple[int, int]]:
    """Positions in the inspected step, each with the size that was asked for there if the failing line asked."""
    changes: Counter[int] = Counter(life.born + 1 for life in lives)
    changes.subtract(life.freed + 1 for life in lives if life.freed >= 0)
    positions = sorted(changes)
    live_counts = dict(zip(positions, accumulate(changes[position] for position in positions), strict=True))

    def distance(life: Life) -> int:
        return abs(live_counts[life.born + 1] - 1 - count)

    if oom.phase == BACKWARD:
        same = [life for life in lives if life.phase == BACKWARD]
    else:
        # The outer frames may differ, as a line's first call does from its later ones.
        same = [life for life in lives if stacks[life.stack].frames[:1] == oom.stack.frames[:1]]
        same = [life for life in same if stacks[life.stack].site == oom.stack.site]
    points = [(life.born, life.size) for life in nsmallest(_POINTS_TRIED, same, key=distance)]
    return points or [(life.born + 1, 0) for life in nsmallest(_POINTS_TRIED, lives, key=distance)]


def _match(blocks: list[Block], expected: list[Life], ratio: float) -> Matches:
    """Pair blocks of one size with the expected ones that grow to it: in proportion, as a square, or not at all."""
    by_size: dict[int, list[Block]] = defaultdict(list)
    for block in blocks:
        by_size[block.requested].append(block)
    sizes = sorted(by_size)
    groups: dict[tuple[int, int], list[Life]] = defaultdict(list)
    for life in expected:
        groups[life.size, life.batch_power].append(life)
    paired: dict[int, list[Life]] = defaultdict(list)
    for (size, power), alike in groups.items():
        left = len(alike)
        for wanted in dict.fromkeys((size * ratio, size * ratio**2, size) if power else (size,)):
            at = bisect_left(sizes, wanted * (1 - _SIZE_TOLERANCE))
            if left > 0 and at < len(sizes) and sizes[at] <= wanted * (1 + _SIZE_TOLERANCE):
                nearest = min(sizes[at : at + _SIZES_TRIED], key=lambda found: abs(found - wanted))
                paired[nearest] += alike
                left -= len(by_size[nearest])
    return [(by_size[size], sorted(alike, key=lambda life: life.born)) for size, alike in paired.items()]
