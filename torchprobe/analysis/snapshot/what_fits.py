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

_SPARE_WITHOUT_WASTE, _SPARE_WITH_WASTE = 0.2, 0.06
"""The shares of the room for activations that stay unused: by the tensors alone, and with the allocator's waste."""
_SPARE_OF_DEVICE = 0.005
"""Kernels that CUDA loads for new shapes take memory too."""
_NOTABLE_PEAK = 1.03
_MOSTLY = 0.8
_INPUT_TO_LARGEST = 8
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

    def leaving(spare: float) -> int:
        return int(limits.usable_bytes * (1 - _SPARE_OF_DEVICE) - room * spare)

    def runs(candidate: int) -> bool:
        usual, longest = at_batch_ratio(candidate / batch), at_batch_ratio(candidate / batch, worst)
        return profile.expandable_segments or fits(
            profile, [usual, longest, usual, longest], leaving(_SPARE_WITH_WASTE)
        )

    capacity = leaving(_SPARE_WITHOUT_WASTE)
    candidate = int(
        batch * _largest_ratio(lambda ratio: max(levels(profile, at_batch_ratio(ratio, worst))) <= capacity)
    )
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
    """How much larger each allocation is in the run's longest batch, which need not be the inspected one."""
    shape, largest = profile.batch_shape or [], limits.largest_shape or []
    stretch = max(prod(largest[1:]) / max(prod(shape[1:]), 1), 1) if len(largest) == len(shape) else 1
    # Attention's scores grow as the square of the length. Any size that could be theirs is taken to be.
    varying = [size for size, most in zip(shape[1:], largest[1:], strict=False) if most > size > 1]
    square = shape[0] * varying[0] ** 2 if len(varying) == 1 else 0

    def stretched(life: Life) -> float:
        return stretch**2 if square and life.size and not life.size % square else stretch

    def peak_at(ratio: float) -> int:
        return max(levels(profile, at_batch_ratio(ratio, stretched)))

    # A peak that the shapes do not explain is put down to the batch, as where they are not known to us.
    if limits.peak_bytes <= peak_at(1) * _NOTABLE_PEAK or (largest and largest[0] > shape[0]):
        return stretched
    ratio = _largest_ratio(lambda ratio: peak_at(ratio) <= limits.peak_bytes)
    return lambda life: stretched(life) * ratio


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
    if not any(life.size for life in kept):
        return None
    # Each call of a repeated block runs the same stacks once more. Its input is taken to be its smallest large tensor.
    total, largest = sum(life.size for life in kept), max(life.size for life in kept)
    repeats = Counter((life.stack, life.size) for life in kept if life.size * _INPUT_TO_LARGEST >= largest)
    blocks = Counter(repeats.values()).most_common(1)[0][0]
    one_input = min(life.size for life in kept if life.size * _INPUT_TO_LARGEST >= largest)
    if blocks * one_input > total / 2:  # a chain of single layers is checkpointed in groups, best √n of √n each
        blocks = max(round(blocks**0.5), 1)
    inputs = min(blocks * one_input, total)
    dropped = set(map(id, kept))

    def size(life: Life) -> float:
        return life.size * inputs / total if id(life) in dropped else life.size

    return saved(size, total / blocks)
