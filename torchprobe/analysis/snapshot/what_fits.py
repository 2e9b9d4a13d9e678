"""From one inspected step: the largest batch for this GPU, and what the usual ways to save memory would each save."""

from collections import Counter
from collections.abc import Callable
from math import prod

from torchprobe.rundir.memory_records import (
    ACTIVATIONS,
    MODEL_STATE,
    PARAMETERS,
    Life,
    StageLimits,
    StepProfile,
)

from .modules import REPEATED
from .replay import Size, at_batch_ratio, fits, levels
from .stacks import BACKWARD, OPTIMIZER

RANK_COUNTS = (2, 4, 8)

_SPARE_OF_ROOM = 0.12
"""The share of the room for activations that is left unused, for what one step cannot show of later ones."""
_SPARE_OF_DEVICE = 0.005
"""Kernels that CUDA loads for new shapes take memory too."""
_NOTABLE_PEAK = 1.03
_MOSTLY = 0.8
_SEARCH_RATIO = 0.98
_MAX_RATIO = 1 << 24
_BISECTIONS = 30


def largest_batch(profile: StepProfile, limits: StageLimits) -> int | None:
    """None if the batch size is unknown, or if no memory grows with it."""
    if not (profile.batch_shape and profile.batch_shape[0] and any(life.batch_power for life in profile.lives)):
        return None
    batch = profile.batch_shape[0]
    worst = _worst_step(profile, limits)
    lasting = sum(life.size for life in profile.lives if life.freed < 0 and not life.batch_power)
    room = max(limits.usable_bytes - lasting, 0)
    capacity = int(limits.usable_bytes * (1 - _SPARE_OF_DEVICE) - room * _SPARE_OF_ROOM)

    def scaled(size: Size, ratio: float) -> Size:
        return lambda life: size(life) * ratio**life.batch_power

    def runs(candidate: int) -> bool:
        usual, longest = at_batch_ratio(candidate / batch), scaled(worst, candidate / batch)
        return profile.expandable_segments or fits(profile, [usual, longest, usual, longest], capacity)

    candidate = int(batch * _largest_ratio(lambda ratio: max(levels(profile, scaled(worst, ratio))) <= capacity))
    # Waste is not monotonic in the batch size, so one success may be luck: the next smaller size must run too.
    while candidate > batch:
        smaller = min(int(candidate * _SEARCH_RATIO), candidate - 1)
        if runs(candidate) and runs(smaller):
            return candidate
        candidate = smaller
    return batch


def _largest_ratio(holds: Callable[[float], bool]) -> float:
    low, high = 1.0, float(_MAX_RATIO)
    for _ in range(_BISECTIONS):
        if high < low * 1.001:
            break
        middle = (low * high) ** 0.5
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _worst_step(profile: StepProfile, limits: StageLimits) -> Size:
    """The sizes in the run's longest batch, which need not be the one that was inspected."""
    shape, largest = profile.batch_shape or [], limits.largest_shape or []
    stretch = max(prod(largest[1:]) / max(prod(shape[1:]), 1), 1) if len(largest) == len(shape) else 1
    # Attention's scores grow as the square of the length. Any size that could be theirs is taken to be.
    varying = [size for size, most in zip(shape[1:], largest[1:], strict=False) if most > size > 1]
    square = shape[0] * varying[0] ** 2 if len(varying) == 1 else 0

    def stretched(life: Life) -> float:
        return life.size * (stretch ** (2 if square and not life.size % square else 1) if life.batch_power else 1)

    def peak_at(ratio: float) -> int:
        return max(levels(profile, lambda life: stretched(life) * (ratio if life.batch_power else 1)))

    # A peak that the shapes do not explain is put down to the batch, as where they are not known to us.
    if limits.peak_bytes <= peak_at(1) * _NOTABLE_PEAK or (largest and largest[0] > shape[0]):
        return stretched
    ratio = _largest_ratio(lambda ratio: peak_at(ratio) <= limits.peak_bytes)
    return lambda life: stretched(life) * (ratio if life.batch_power else 1)


def savings(profile: StepProfile) -> dict[str, object]:
    """How far each change would lower the step's peak, in bytes. They are estimates."""
    peak = max(levels(profile, at_batch_ratio(1)))

    def saved(size: Size, added: float = 0) -> int:
        return max(peak - max(levels(profile, size)) - int(added), 0)

    def sharded(ranks: int) -> Size:
        return lambda life: life.size / (ranks if life.category in MODEL_STATE or life.phase == OPTIMIZER else 1)

    def halved(life: Life) -> float:
        return life.size * (1 - profile.float32_share / 2 if life.batch_power else 1)

    weights = sum(life.size for life in profile.lives if life.category == PARAMETERS)
    is_float32 = profile.float32_share > _MOSTLY
    return {
        "checkpoint_activations": _checkpointing(profile, saved),
        "bf16": saved(halved, added=weights / 2) if is_float32 else 0,  # autocast keeps a copy of each weight
        "shard": {str(ranks): saved(sharded(ranks)) for ranks in RANK_COUNTS},
    }


def _checkpointing(profile: StepProfile, saved: Callable[[Size, float], int]) -> int | None:
    """Each repeated block keeps only its input, and one block at a time is computed again. None if none repeats."""
    first_backward = min((life.born for life in profile.lives if life.phase == BACKWARD and life.born >= 0), default=-1)
    kept = [
        life
        for life in profile.lives
        if life.category == ACTIVATIONS and 0 <= life.born < first_backward <= life.freed and life.stack >= 0
        if REPEATED in (profile.modules[life.stack] or "")
    ]
    if not kept:
        return None
    calls = Counter(life.stack for life in kept)
    blocks = Counter(calls.values()).most_common(1)[0][0]
    sizes = Counter(life.size for life in kept if life.batch_power)
    total = sum(life.size for life in kept)
    inputs = blocks * (sizes.most_common(1)[0][0] if sizes else 0)
    if inputs > total / 2:  # a chain of single layers is checkpointed in groups, best as many as each has layers
        blocks = max(round(blocks**0.5), 1)
        inputs = blocks * sizes.most_common(1)[0][0]
    dropped = set(map(id, kept))

    def size(life: Life) -> float:
        return life.size * inputs / total if id(life) in dropped else life.size

    return saved(size, total / blocks)
