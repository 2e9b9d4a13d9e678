"""What a healthy run's GPU memory is made of at its peak, and what would fit, from the `memory` table."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

import msgspec

from torchprobe.events import TRAIN
from torchprobe.rundir.layout import RankFolder
from torchprobe.rundir.memory_records import (
    ACTIVATIONS,
    CATEGORIES,
    MEMORY_TABLE,
    OTHER,
    MemoryRow,
    StageLimits,
    StepProfile,
)

from .holders import holders
from .layout import Block, block_size
from .modules import by_module
from .replay import at_batch_ratio, levels
from .stacks import NO_STACK, StackTable
from .what_fits import largest_batch, savings

MAX_RANKS_READ = 16
_MAX_TABLE_BYTES = 64 << 20
_MAX_EVENTS = 1_000_000
_MAX_HOLDERS = 20


def gpu_memory(folders: Sequence[RankFolder]) -> dict[str, Any] | None:
    """For the rank with the least room, among the first that have a table. None if no step was inspected on a GPU."""
    found = list(islice(filter(None, map(_latest, folders[: MAX_RANKS_READ * 4])), MAX_RANKS_READ))
    if not found:
        return None
    peaks = {rank: max(levels(profile, at_batch_ratio(1))) for rank, profile, _ in found}
    rank, profile, limits = min(found, key=lambda one: one[2].usable_bytes - max(one[2].peak_bytes, peaks[one[0]]))
    peak = levels(profile, at_batch_ratio(1)).index(peaks[rank])
    live = [life for life in profile.lives if life.size and life.born < peak and not 0 <= life.freed < peak]
    categories: Counter[str] = Counter()
    for life in live:
        categories[life.category if life.category in CATEGORIES else OTHER] += block_size(life.size)
    table = StackTable()
    stacks = [*(table.of_frames(profile.frames[at] for at in stack) for stack in profile.stacks), NO_STACK]
    modules = [*profile.modules, None]
    blocks = [Block(0, block_size(life.size), life.size, stacks[life.stack], life.born, life.phase) for life in live]
    return {
        "rank": rank,
        "device": profile.device,
        "stage": profile.stage,
        "step": profile.step,
        "usable_bytes": limits.usable_bytes,
        "peak_bytes": peaks[rank],
        "categories": {category: categories[category] for category in CATEGORIES},
        "modules": by_module(
            (modules[life.stack], block_size(life.size)) for life in live if life.category == ACTIVATIONS
        ),
        "holders": holders(blocks)[:_MAX_HOLDERS],
        "batch_size": profile.batch_shape[0] if profile.batch_shape else None,
        "largest_batch": largest_batch(profile, limits),
        "savings": savings(profile),
        "peak_bytes_by_rank": {str(rank): size for rank, size in peaks.items()},
    }


def _latest(folder: RankFolder) -> tuple[int, StepProfile, StageLimits] | None:
    """From the last attempt that has a table: its training, or the stage that it has instead."""
    for attempt in reversed(folder.attempts()):
        path = folder.table(MEMORY_TABLE, attempt)
        if not path.is_file() or path.stat().st_size > _MAX_TABLE_BYTES:
            continue
        profiles, limits = {}, {}
        for row in filter(None, map(_row, path.read_bytes().splitlines())):
            if row.profile and _is_consistent(row.profile):
                profiles[row.profile.stage] = row.profile
            if row.limits:
                limits[row.limits.stage] = row.limits
        for stage in (TRAIN, *profiles):
            if stage in profiles and stage in limits:
                return folder.rank, profiles[stage], limits[stage]
    return None


def _row(line: bytes) -> MemoryRow | None:
    try:
        return msgspec.json.decode(line, type=MemoryRow)
    except ValueError, msgspec.DecodeError, RecursionError:  # a kill may cut the last row short
        return None


def _is_consistent(profile: StepProfile) -> bool:
    return (
        profile.events <= _MAX_EVENTS
        and len(profile.modules) == len(profile.stacks)
        and all(at < len(profile.frames) for stack in profile.stacks for at in stack)
        and all(
            max(life.born, life.freed) < profile.events and life.stack < len(profile.stacks) for life in profile.lives
        )
    )
