"""An inspected step played again, for another batch size or with some of its memory saved."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from torchprobe.rundir.memory_records import GRADIENTS, OPTIMIZER_STATE, OTHER, Life, StepProfile

from .layout import LARGEST_SMALL_BLOCK, WORKSPACE_SIZES, block_size, segment_size
from .stacks import BACKWARD, FORWARD

Size = Callable[[Life], float]
"""The size that an allocation would have."""

_SMALLEST_BLOCK = 512
_LARGEST_SCRATCH = 148 << 20
"""A reduction takes at most 1 MiB for each of the GPU's multiprocessors."""
_UNKNOWNS = ((True, 3), (False, 6), (True, 9))
"""The waste depends on two things that a later step cannot show, so several cases are tried: whether the driver hands
out addresses upwards, and how many allocations of a pass come before cuBLAS takes its workspace."""


def at_batch_ratio(ratio: float, stretch: Size = lambda life: 1) -> Size:
    """`stretch` is a further factor for what grows with the batch, as for longer inputs."""

    def size(life: Life) -> float:
        if not life.batch_power:
            return life.size
        if life.scratch:
            growth = ratio * stretch(life)
            return min(life.scratch * growth, _LARGEST_SCRATCH) if growth > 1 else 0
        return life.size * ratio**life.batch_power * stretch(life)

    return size


def levels(profile: StepProfile, size: Size) -> list[int]:
    """The bytes allocated before each of the step's events, and after the last."""
    changes = [0] * (profile.events + 1)
    for life in profile.lives:
        rounded = block_size(int(size(life)))
        changes[life.born + 1] += rounded
        if life.freed >= 0:
            changes[life.freed + 1] -= rounded
    return list(accumulate(changes))


def successors(lives: Sequence[Life]) -> Iterator[tuple[Life, Life]]:
    """Each older block that the step freed, with the one of the step's own that takes its place for the next step."""
    left = defaultdict(list)
    for life in lives:
        if life.born >= 0 and life.freed < 0 and life.category != OPTIMIZER_STATE:
            left[life.size].append(life)
    unmatched = []
    for old in (life for life in lives if life.born < 0 <= life.freed):
        if left[old.size]:
            yield old, left[old.size].pop(0)
        else:
            unmatched.append(old)
    # Where the batch's shape has changed, so have the sizes, but not their order.
    rest = sorted((life for alike in left.values() for life in alike), key=lambda life: -life.size)
    yield from zip(sorted(unmatched, key=lambda life: -life.size), rest, strict=False)


def fits(profile: StepProfile, steps: Sequence[Size], capacity: int) -> bool:
    """Whether a new job gets through those steps, with the waste that PyTorch's caching allocator would add."""
    return all(_fits_given(profile, steps, capacity, *unknowns) for unknowns in _UNKNOWNS)


def _fits_given(profile: StepProfile, steps: Sequence[Size], capacity: int, upwards: bool, delay: int) -> bool:
    events: list[tuple[int, bool, Life]] = []
    replaced = {id(new): old for old, new in successors(profile.lives)}
    pass_starts = iter(
        [
            births[min(len(births) - 1, delay)]
            for phase in (FORWARD, BACKWARD)
            if (births := sorted(life.born for life in profile.lives if life.phase == phase and life.born >= 0))
        ]
    )
    from_start, once = [], set()
    for life in profile.lives:
        if life.born >= 0:
            events.append((life.born, True, life))
            if life.freed >= 0 or id(life) in replaced:
                events.append((life.freed if life.freed >= 0 else replaced[id(life)].freed, False, life))
            else:
                once.add(id(life))
        elif life.freed < 0 and life.category in (GRADIENTS, OPTIMIZER_STATE):
            # These are made in the first step, and settle in segments that its activations have left.
            events.append((profile.backward_end, True, life))
            once.add(id(life))
        elif life.freed < 0 and life.size in WORKSPACE_SIZES and life.category == OTHER:
            # So are the workspaces of cuBLAS, early in the first forward and the first backward pass.
            events.append((next(pass_starts, 0), True, life))
            once.add(id(life))
        elif life.freed < 0:
            from_start.append(life)
    events.sort(key=lambda event: event[0])

    allocator = _CachingAllocator(capacity, upwards)
    held: dict[int, list[int]] = defaultdict(list)
    try:
        for life in from_start:
            allocator.allocate(life.size)
        for step, size in enumerate(steps):
            for _, is_birth, life in events:
                if is_birth and not (step and id(life) in once):
                    held[id(life)].append(allocator.allocate(int(size(life))))
                elif not is_birth and (step or life.freed >= 0) and held[id(life)]:
                    allocator.free(held[id(life)].pop(0))
    except _DeviceFull:
        return False
    return True


class _DeviceFull(Exception):
    pass


class _CachingAllocator:
    """PyTorch's policy under its default settings: best fit in two pools, and the cache is given back only at need."""

    def __init__(self, capacity: int, upwards: bool) -> None:
        self._unreserved = capacity
        self._upwards = upwards
        self._span = 0
        self._segments: dict[int, int] = {}
        self._pools: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        """The size and address of each free block, by whether it is in the pool for small blocks."""
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}
        self._taken: dict[int, tuple[int, bool]] = {}

    def allocate(self, requested: int) -> int:
        size = max(block_size(requested), _SMALLEST_BLOCK)
        small = size <= LARGEST_SMALL_BLOCK
        pool = self._pools[small]
        at = bisect_left(pool, (size,))
        if at < len(pool):
            room, address = pool[at]
            self._unlist(address, room, small)
        else:
            room = segment_size(size)
            address = self._new_segment(room)
        if room - size > (0 if small else LARGEST_SMALL_BLOCK):
            self._list(address + size, room - size, small)
            room = size
        self._taken[address] = room, small
        return address

    def free(self, address: int) -> None:
        size, small = self._taken.pop(address)
        if after := self._free_from.get(address + size):
            self._unlist(address + size, after, small)
            size += after
        if before := self._free_until.get(address):
            self._unlist(address - before, before, small)
            address, size = address - before, size + before
        self._list(address, size, small)

    def _new_segment(self, size: int) -> int:
        if size > self._unreserved:
            for small, pool in self._pools.items():
                for room, address in [block for block in pool if self._segments.get(block[1]) == block[0]]:
                    self._unlist(address, room, small)
                    self._unreserved += self._segments.pop(address)
        if size > self._unreserved:
            raise _DeviceFull
        self._unreserved -= size
        address = self._span if self._upwards else -self._span - size - _SMALLEST_BLOCK
        self._segments[address] = size
        self._span += size + _SMALLEST_BLOCK  # blocks of different segments never join
        return address

    def _list(self, address: int, size: int, small: bool) -> None:
        insort(self._pools[small], (size, address))
        self._free_from[address] = self._free_until[address + size] = size

    def _unlist(self, address: int, size: int, small: bool) -> None:
        pool = self._pools[small]
        del pool[bisect_left(pool, (size, address))], self._free_from[address], self._free_until[address + size]
