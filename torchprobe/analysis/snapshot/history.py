"""A device's trace, replayed: each allocation's life, and the memory in use before each entry."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from .layout import FREES, Layout, block_size
from .stacks import BACKWARD, NO_STACK, Stack, StackTable

_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


@dataclass(slots=True)
class Allocation:
    born: int
    size: int
    stack: Stack
    phase: str | None
    """As far as the stacks tell."""
    freed: int | None = None


class History:
    """Positions are those of `entries`, which end at the state that `layout` has."""

    def __init__(self, entries: Sequence[Any], layout: Layout, stacks: StackTable) -> None:
        self.entries = entries
        self.allocations: list[Allocation] = []
        self.backward_stack = NO_STACK
        """That of the `backward()` call which was running at the end."""
        changes = [0] * len(entries)
        reserving = [0] * len(entries)
        live = self._replay(stacks, changes, reserving)
        self.allocated = _levels(changes, layout.allocated_bytes)
        self.reserved = _levels(reserving, layout.reserved_bytes)
        self.has_stacks = any(allocation.stack.frames for allocation in self.allocations)
        if not self.has_stacks:
            for allocation in self.allocations:
                allocation.phase = None
        for address, block in layout.blocks.items():
            block.phase = block.stack.phase
            if birth := live.get(address):
                block.born, block.phase = birth.born, birth.phase or block.phase
                block.stack = birth.stack if birth.stack.frames else block.stack
        self.older_blocks = sum(block.born is None for block in layout.blocks.values())

    def _replay(self, stacks: StackTable, changes: list[int], reserving: list[int]) -> dict[int, Allocation]:
        # A free has up to two entries, and either kind may have been skipped.
        freeing = next((kind for kind in FREES if any(entry["action"] == kind for entry in self.entries)), None)
        live: dict[int, Allocation] = {}
        backward_stack = NO_STACK
        for at, entry in enumerate(self.entries):
            action = entry["action"]
            if action == "alloc":
                changes[at] = size = block_size(entry["size"])
                stack = stacks.stack(entry.get("frames"))
                if stack.runs_for(backward_stack):
                    # The engine's thread lacks the user's line, but `backward()` allocates the first gradient itself.
                    allocation = Allocation(at, size, stacks.called_from(stack, backward_stack), BACKWARD)
                else:
                    allocation = Allocation(at, size, stack, stack.phase)
                    if backward_stack is NO_STACK or stack.thread == backward_stack.thread:
                        backward_stack = stack if stack.starts_backward else NO_STACK
                live[entry["addr"]] = allocation
                self.allocations.append(allocation)
            elif action == freeing:
                changes[at] = -block_size(entry["size"])
                if freed := live.pop(entry["addr"], None):
                    freed.freed = at
            elif action in _RESERVING:
                reserving[at] = _RESERVING[action] * entry["size"]
        self.backward_stack = backward_stack
        return live

    def position_at(self, time_us: int) -> int:
        """The first entry from that time on."""
        return bisect_left(self.entries, time_us, key=lambda entry: entry.get("time_us", 0))

    def allocations_from(self, position: int) -> list[Allocation]:
        return self.allocations[bisect_left(self.allocations, position, key=lambda allocation: allocation.born) :]


def _levels(changes: list[int], final: int) -> list[int]:
    return list(accumulate(changes, initial=final - sum(changes)))
