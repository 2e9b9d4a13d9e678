"""A device's segments and the blocks in them, at the snapshot or rewound to an earlier entry."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from torchprobe.rundir.memory_records import OTHER
from torchprobe.rundir.values import whole

from .stacks import NO_STACK, Stack, StackTable

FREES = ("free_requested", "free_completed", "free")

# The sizes with which PyTorch's caching allocator works.
LARGEST_SMALL_BLOCK = _LARGEST_UNSPLIT_REST = 1 << 20
_SMALL_SEGMENT, _SHARED_SEGMENT = 2 << 20, 20 << 20
_SMALLEST_BLOCK_WITH_OWN_SEGMENT = 10 << 20

WORKSPACE_SIZES = (8_519_680, 32 << 20)
"""What PyTorch gives cuBLAS to work in: before Hopper GPUs, and from them on."""
THREADS_WITH_WORKSPACES = 2
"""The training thread and the autograd thread."""


def block_size(requested: int) -> int:
    return (requested + 511) & -512


def segment_size(size: int) -> int:
    """What the allocator takes from the device when it has no room for a block of that size."""
    if size <= LARGEST_SMALL_BLOCK:
        return _SMALL_SEGMENT
    return _SHARED_SEGMENT if size < _SMALLEST_BLOCK_WITH_OWN_SEGMENT else -(-size // _SMALL_SEGMENT) * _SMALL_SEGMENT


@dataclass(slots=True, eq=False)
class Block:
    """One allocation. `born` and `freed` are the positions of its entries in the trace."""

    address: int
    size: int
    requested: int = 0
    stack: Stack = NO_STACK
    born: int = -1
    phase: str | None = None
    freed: int | None = None
    category: str = OTHER
    has_role: bool = False
    """Its category comes from the tensor itself, which the job's census found."""
    is_unrecorded: bool = False
    """It was allocated while the history was off, some time after the last inspected step began."""
    is_recognised: bool = False
    """It is unrecorded, and is taken to be from the failing step."""
    stack_is_inferred: bool = False

    @property
    def is_older(self) -> bool:
        """Whether its allocation is missing from the trace."""
        return self.born < 0

    def is_live_at(self, position: int) -> bool:
        return self.born < position and (self.freed is None or self.freed >= position)


class Segment(NamedTuple):
    start: int
    end: int
    stream: int = 0
    expandable: bool = False
    private: bool = False
    """In the pool of a CUDA graph or a MemPool, which other requests cannot use."""


class Layout:
    def __init__(self, raw_segments: Sequence[Any], stacks: StackTable) -> None:
        self.segments: list[Segment] = []
        self.blocks: dict[int, Block] = {}
        self.pending_bytes = 0
        """Freed, but still in use by another stream."""
        for raw in raw_segments:
            address = whole(raw["address"])
            self.segments.append(_segment(raw, address, raw["total_size"], bool(raw.get("is_expandable"))))
            for block in raw["blocks"]:
                size = whole(block["size"])
                if block["state"] == "active_allocated":
                    described = block["history"][0] if block.get("history") else block  # the format before 2.1
                    requested = whole(block.get("requested_size", size))
                    self.blocks[address] = Block(address, size, requested, stacks.stack(described.get("frames")))
                elif block["state"] != "inactive":
                    self.pending_bytes += size
                address += size
        self.segments.sort()

    @property
    def reserved_bytes(self) -> int:
        return sum(segment.end - segment.start for segment in self.segments)

    @property
    def allocated_bytes(self) -> int:
        return sum(block.size for block in self.blocks.values())

    def contents(self) -> Iterator[tuple[Segment, list[Block]]]:
        addresses = sorted(self.blocks)
        for segment in self.segments:
            inside = addresses[bisect_left(addresses, segment.start) : bisect_left(addresses, segment.end)]
            yield segment, [self.blocks[address] for address in inside]

    def gaps(self) -> Iterator[tuple[Segment, int]]:
        """Each stretch of a segment that no block holds, with its size."""
        for segment, blocks in self.contents():
            starts = (segment.start, *(block.address + block.size for block in blocks))
            ends = (*(block.address for block in blocks), segment.end)
            yield from ((segment, end - start) for start, end in zip(starts, ends, strict=True) if end > start)

    def undo(self, entries: Sequence[Any]) -> None:
        """Go back to the state before `entries`, the last of the trace."""
        restored = set()
        for entry in reversed(entries):
            action = entry["action"]
            if action == "alloc":
                self.blocks.pop(entry["addr"], None)
            elif action in FREES:
                address = whole(entry["addr"])
                self.blocks[address] = Block(address, block_size(whole(entry["size"])), entry["size"])
                restored.add(address)
            elif action in ("segment_alloc", "segment_map"):
                self._remove(entry["addr"], entry["addr"] + whole(entry["size"]))
            elif action in ("segment_free", "segment_unmap"):
                self._restore(_segment(entry, whole(entry["addr"]), entry["size"], action == "segment_unmap"))
        if restored:
            self.pending_bytes = 0
            self._add_unsplit_rests(restored)

    def _remove(self, start: int, end: int) -> None:
        at = bisect_right(self.segments, start, key=lambda segment: segment.start) - 1
        if at >= 0 and start < self.segments[at].end:
            whole_segment = self.segments[at]
            parts = (whole_segment._replace(end=start), whole_segment._replace(start=end))
            self.segments[at : at + 1] = [part for part in parts if part.end > part.start]

    def _restore(self, segment: Segment) -> None:
        at = bisect_left(self.segments, segment)
        for neighbour in self.segments[max(at - 1, 0) : at + 1] if segment.expandable else ():
            if neighbour.expandable and (neighbour.end == segment.start or neighbour.start == segment.end):
                self.segments.remove(neighbour)
                segment = neighbour._replace(
                    start=min(neighbour.start, segment.start), end=max(neighbour.end, segment.end)
                )
        insort(self.segments, segment)

    def _add_unsplit_rests(self, restored: set[int]) -> None:
        """The trace has requested sizes, but in a large segment a block also takes a rest too small to split off."""
        for segment, blocks in self.contents():
            if not segment.expandable and segment.end - segment.start > _SMALL_SEGMENT:
                for block, following in pairwise([*blocks, Block(segment.end, 0)]):
                    room = following.address - block.address
                    if block.address in restored and 0 < room - block.size <= _LARGEST_UNSPLIT_REST:
                        block.size = room


def _segment(raw: Any, address: int, size: object, expandable: bool) -> Segment:
    private = any(raw.get("segment_pool_id") or raw.get("pool_id") or ())
    return Segment(address, address + whole(size), whole(abs(raw.get("stream", 0))), expandable, private)
