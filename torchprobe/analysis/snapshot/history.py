"""A device's trace, replayed: each block's life, and the memory in use before each entry."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from torchprobe.rundir.values import whole

from .layout import FREES, WORKSPACE_SIZES, Block, Layout, block_size
from .stacks import BACKWARD, NO_STACK, StackTable

_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class History:
    """Positions are those of `entries`, which end at the state that `layout` has."""

    def __init__(self, entries: Sequence[Any], layout: Layout, stacks: StackTable) -> None:
        self.entries = entries
        self.allocations: list[Block] = []
        """The blocks whose allocation is in the trace, in that order."""
        self.older: list[Block] = []
        """Those that were there when it began."""
        self.backward_stack = NO_STACK
        """That of the `backward()` call which was running at the end."""
        reserving = [0] * len(entries)
        live = self._replay(stacks, reserving)
        self.has_stacks = any(block.stack.frames for block in self.allocations)
        if not self.has_stacks:
            for block in self.allocations:
                block.phase = None
        self._join(live, layout)
        self.older_blocks = sum(block.freed is None for block in self.older)
        changes = [0] * len(entries)
        for block in self.allocations:
            changes[block.born] += block.size
        for block in self.blocks:
            if block.freed is not None:
                changes[block.freed] -= block.size
        self.allocated = _levels(changes, layout.allocated_bytes)
        self.reserved = _levels(reserving, layout.reserved_bytes)

    @cached_property
    def blocks(self) -> list[Block]:
        return [*self.older, *self.allocations]

    @cached_property
    def peak_position(self) -> int:
        """The latest position at which the most memory was allocated."""
        return len(self.entries) - self.allocated[::-1].index(max(self.allocated))

    @cached_property
    def passing_workspaces(self) -> set[Block]:
        """In torch 2.16, each matrix product takes cuBLAS's workspace anew, and gives it back at once."""
        return {one for one in self.allocations if one.requested in WORKSPACE_SIZES and one.freed == one.born + 1}

    def live_at(self, position: int) -> list[Block]:
        return [block for block in self.blocks if block.is_live_at(position)]

    def position_at(self, time_us: int) -> int:
        """The first entry from that time on."""
        return bisect_left(self.entries, time_us, key=lambda entry: entry.get("time_us", 0))

    def allocations_from(self, position: int) -> list[Block]:
        return self.allocations[bisect_left(self.allocations, position, key=lambda block: block.born) :]

    def tensors_from(self, position: int) -> list[Block]:
        """Those allocations, less cuBLAS's passing workspaces, which say nothing about the job."""
        return [block for block in self.allocations_from(position) if block not in self.passing_workspaces]

    def _replay(self, stacks: StackTable, reserving: list[int]) -> dict[int, Block]:
        # A free has up to two entries, and either kind may have been skipped.
        freeing = next((kind for kind in FREES if any(entry["action"] == kind for entry in self.entries)), None)
        live: dict[int, Block] = {}
        backward_stack = NO_STACK
        for at, entry in enumerate(self.entries):
            action = entry["action"]
            if action == "alloc":
                address, requested, stack = entry["addr"], entry["size"], stacks.stack(entry.get("frames"))
                if stack.runs_for(backward_stack):
                    # The engine's thread lacks the user's line, but `backward()` allocates the first gradient itself.
                    stack, phase = stacks.called_from(stack, backward_stack), BACKWARD
                else:
                    phase = stack.phase  # type: ignore[assignment]
                    if backward_stack is NO_STACK or stack.thread == backward_stack.thread:
                        backward_stack = stack if stack.starts_backward else NO_STACK
                if address in live:
                    live[address].freed = at
                live[address] = block = Block(address, whole(block_size(requested)), requested, stack, at, phase)
                self.allocations.append(block)
            elif action == freeing:
                if not (freed := live.pop(entry["addr"], None)):
                    self.older.append(freed := Block(entry["addr"], whole(block_size(entry["size"])), entry["size"]))
                freed.freed = at
            elif action in _RESERVING:
                reserving[at] = _RESERVING[action] * entry["size"]
        self.backward_stack = backward_stack
        return live

    def _join(self, live: dict[int, Block], layout: Layout) -> None:
        """Make each block that is both in the trace and in the layout one object."""
        for address, final in layout.blocks.items():
            if traced := live.pop(address, None):
                traced.size, traced.phase = final.size, traced.phase or final.stack.phase
                traced.stack = traced.stack if traced.stack.frames else final.stack
                layout.blocks[address] = traced
            else:
                final.phase = final.stack.phase
                self.older.append(final)
        for missing in live.values():
            missing.freed = len(self.entries) - 1


def _levels(changes: list[int], final: int) -> list[int]:
    return list(accumulate(changes, initial=final - sum(changes)))
