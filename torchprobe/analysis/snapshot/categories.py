"""Says what each block is: by the objects that the job's census found, and otherwise by its stack and lifetime."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from torchprobe.rundir.memory_records import (
    ACTIVATIONS,
    CATEGORIES,
    GRADIENTS,
    OPTIMIZER_STATE,
    OTHER,
    PARAMETERS,
    TEMPORARIES,
    Census,
)

from .history import History
from .layout import THREADS_WITH_WORKSPACES, WORKSPACE_SIZES, Block, Layout
from .stacks import BACKWARD, FORWARD, OPTIMIZER, SETUP
from .steps import TraceSteps


def assign_roles(layout: Layout, census: Census) -> None:
    for category in CATEGORIES:
        for address in census.roles.get(category, ()):
            if block := layout.blocks.get(address):
                block.category, block.has_role = category, True


def set_workspaces_aside(history: History, census: Census) -> None:
    """A matrix product needs a workspace for cuBLAS, which no tensor refers to. Older torch keeps one a thread."""
    # The larger size is a common one for tensors, so it counts only where a census has looked for them.
    sizes = WORKSPACE_SIZES if census.references else WORKSPACE_SIZES[:1]
    referred = {address for reference in census.references for address in reference.blocks}
    found = [block for block in history.blocks if block.requested in sizes and block.freed is None]
    found = [block for block in found if not (block.has_role or block.address in referred)]
    for block in (*found[:THREADS_WITH_WORKSPACES], *history.passing_workspaces):
        block.category, block.has_role = OTHER, True


def assign_by_life(
    history: History, steps: TraceSteps, annotations: Sequence[Any], census: Census, has_failed: bool
) -> None:
    """Give a category to every block that has none yet. Phases must still be those that the stacks gave."""
    phases = [block.phase or steps.phase_at(block.born) for block in history.allocations]
    optimizer_calls = [
        history.position_at(note["time_us"]) for note in annotations if note["name"].startswith("Optimizer.")
    ]
    known_ends = sorted([*optimizer_calls, *steps.edges_outside(BACKWARD)])
    # Where each phase is next interrupted by another. Gradients and optimizer state are what outlives that.
    interrupted: dict[str, list[int]] = {
        phase: [block.born for block, its in zip(history.allocations, phases, strict=True) if its != phase]
        for phase in (BACKWARD, OPTIMIZER)
    }
    interrupted[BACKWARD] = sorted(interrupted[BACKWARD] + known_ends)
    interrupted[OPTIMIZER] = sorted(interrupted[OPTIMIZER] + steps.edges_outside(OPTIMIZER))
    knows_model = bool(census.roles.get(PARAMETERS))
    weight_sizes = {block.requested for block in history.blocks if block.phase == SETUP}
    first_step = steps.starts[0].position if steps.starts else len(history.entries)

    def outlives(block: Block, phase: str) -> bool | None:
        ends = interrupted[phase]
        at = bisect_right(ends, block.born)
        if at < len(ends):
            return block.is_live_at(ends[at])
        return None if block.freed is None else False

    freed_at = {block.freed: block for block in history.blocks}
    next_birth = dict(pairwise([*(block.born for block in history.allocations), len(history.entries)]))

    def replaces_parameter(block: Block) -> bool:
        """An update that is not done in place frees the old weights straight after making the new."""
        freed = filter(None, map(freed_at.get, range(block.born + 1, next_birth[block.born])))
        return any(old.category == PARAMETERS and old.requested == block.requested for old in freed)

    def category(block: Block, phase: str | None) -> str:
        # The census has named every parameter, gradient and state that is alive at the end.
        ruled_out = knows_model and block.freed is None
        if phase == SETUP:
            if block.stack.passes_through("nn/parallel/distributed.py"):
                return GRADIENTS  # the buckets of DistributedDataParallel
            return OTHER if ruled_out else OPTIMIZER_STATE if block.stack.builds_optimizer else PARAMETERS
        if phase == BACKWARD:
            lasts = outlives(block, BACKWARD)
            is_gradient = block.requested in weight_sizes if lasts is None else lasts
            return GRADIENTS if is_gradient and not ruled_out else TEMPORARIES
        if phase == OPTIMIZER:
            lasts = outlives(block, OPTIMIZER)
            is_state = (not has_failed if lasts is None else lasts) or block.stack.calls("_init_group")
            if not (ruled_out or block.is_older) and replaces_parameter(block):
                return PARAMETERS
            return OPTIMIZER_STATE if is_state and not (ruled_out and census.optimizer_bytes) else TEMPORARIES
        in_a_step = block.born >= first_step and not block.stack.loads_checkpoint
        return ACTIVATIONS if phase == FORWARD or in_a_step else OTHER

    for block, phase in [*((old, old.phase) for old in history.older), *zip(history.allocations, phases, strict=True)]:
        if not (block.has_role or block.is_recognised):
            block.category = category(block, phase)


def category_in_step(block: Block, step_start: int) -> str:
    """An activation or temporary that is left over from an earlier step is no longer one, unless a graph keeps it."""
    is_left_over = block.born < step_start and not (block.has_role or block.is_recognised)
    return OTHER if is_left_over and block.category in (ACTIVATIONS, TEMPORARIES) else block.category


def bytes_by_category(blocks: Iterable[Block], step_start: int) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for block in blocks:
        sizes[category_in_step(block, step_start)] += block.size
    return {category: sizes[category] for category in CATEGORIES}


def live_blocks_holding(history: History, position: int, addresses: Iterable[int]) -> list[Block]:
    """The blocks, live at `position`, in which those addresses lie."""
    live = sorted(history.live_at(position), key=lambda block: block.address)
    starts = [block.address for block in live]
    found = {bisect_left(starts, address + 1) - 1: address for address in addresses}
    return [live[at] for at, address in found.items() if at >= 0 and address < starts[at] + live[at].size]
