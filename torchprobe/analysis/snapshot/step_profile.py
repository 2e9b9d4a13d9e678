"""Reduces an inspected step to the lives of its allocations, and works out which of them grow with the batch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from torchprobe.common.frames import Frame
from torchprobe.rundir.memory_records import ACTIVATIONS, GRADIENTS, OTHER, TEMPORARIES, Life, Shape, StepProfile

from .categories import category_in_step, live_blocks_holding
from .device import Device
from .layout import Block
from .replay import successors
from .stacks import BACKWARD, OPTIMIZER, Stack

_FLOAT_SIZES = (2, 4)

# From this many rows on, PyTorch's kernel for summing a matrix's columns takes so much scratch for each element.
_ROWS_THAT_NEED_SCRATCH, _SCRATCH_PER_ELEMENT = 1024, 8


@dataclass
class BackwardPass:
    """What the autograd graph showed just before and just after one call of `backward()`."""

    start_us: int = 0
    end_us: int = 0
    saved_bytes: int = 0
    saved_float32_bytes: int = 0
    saved_weights: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    """The address and sorted dimensions of each tensor that was saved as an operator's weight."""
    saved_squares: set[int] = field(default_factory=set)
    """The side of each square matrix that was saved."""
    cast_sizes: list[int] = field(default_factory=list)
    """The bytes of each copy of a parameter in another precision."""
    gradient_sizes: list[int] = field(default_factory=list)
    """The bytes of each contribution to a parameter's gradient."""
    column_sums: list[tuple[int, int, int]] = field(default_factory=list)
    """The rows, columns and bytes per number of each matrix that is summed to give a bias's gradient."""
    gradients: list[int] = field(default_factory=list)
    """The addresses of the gradients afterwards."""


@dataclass
class InspectedStep:
    stage: str
    number: int
    start_us: int
    batch_shape: Shape | None
    passes: Sequence[BackwardPass]
    parameter_shapes: set[tuple[int, ...]]
    """Each with its dimensions sorted."""


def profile_step(device: Device, step: InspectedStep, expandable_segments: bool) -> StepProfile:
    history = device.history
    start = history.position_at(step.start_us)
    blocks = [block for block in history.blocks if block.freed is None or block.freed >= start]
    fixed: set[Block] = set()
    previous_end = start
    for one in step.passes:
        begin, end = history.position_at(one.start_us), history.position_at(one.end_us)
        gradients = set(live_blocks_holding(history, end, one.gradients))
        inside = [block for block in history.allocations_from(begin) if block.born < end]
        inside = [block for block in inside if block.category != OTHER]
        for block in inside:
            block.phase, block.category = BACKWARD, GRADIENTS if block in gradients else TEMPORARIES
        weights = (address for address, shape in one.saved_weights if shape in step.parameter_shapes)
        copies = [block for block in live_blocks_holding(history, begin, weights) if block.born >= previous_end]
        unsaved = [block for block in history.allocations_from(previous_end) if block.born < begin]
        unsaved = [block for block in unsaved if not block.is_live_at(begin)]
        fixed.update(copies, _taking_sizes(unsaved, one.cast_sizes, copies))
        temporaries = sorted((block for block in inside if block not in gradients), key=_lifetime)
        new_gradients = [block for block in inside if block in gradients]
        fixed.update(_taking_sizes(temporaries, one.gradient_sizes + one.cast_sizes, new_gradients))
        previous_end = end
    if step.passes:  # an update written by hand, clipping and averaging all work on tensors as large as the weights
        weight_sizes = {size for one in step.passes for size in one.gradient_sizes}
        for block in history.allocations_from(previous_end):
            if block.requested in weight_sizes and block.category == ACTIVATIONS and block.freed is not None:
                block.category = TEMPORARIES
                fixed.add(block)

    workspaces = _sizes_of_convolution_workspaces(history.tensors_from(start))
    fixed.update(block for block in blocks if block.requested in workspaces)
    squares = _sizes_of_batch_squares(step)
    stacks: dict[Stack, int] = {}
    lives = []
    for block in blocks:
        category = category_in_step(block, start)
        grows = block.born >= start and category in (ACTIVATIONS, TEMPORARIES) and block.phase != OPTIMIZER
        lives.append(
            Life(
                block.requested,
                max(block.born - start, -1),
                -1 if block.freed is None else block.freed - start,
                block.address,
                stacks.setdefault(block.stack, len(stacks)) if block.stack.frames else -1,
                block.phase,
                category,
                0 if block in fixed or not grows else 2 if block.requested in squares else 1,
            )
        )
    for old, new in successors(lives):
        old.category, old.batch_power, old.stack, old.phase = new.category, new.batch_power, new.stack, new.phase
    lives += _scratch_of_larger_batches(step, lives)
    frames: dict[Frame, int] = {}
    positions = [[frames.setdefault(frame, len(frames)) for frame in stack.frames] for stack in stacks]
    saved = sum(one.saved_bytes for one in step.passes)
    return StepProfile(
        stage=step.stage,
        step=step.number,
        device=device.index,
        batch_shape=step.batch_shape,
        events=len(history.entries) - start,
        lives=lives,
        frames=[(frame.file, frame.line, frame.function) for frame in frames],
        stacks=positions,
        modules=[device.modules.of(stack) for stack in stacks],
        backward_end=previous_end - start if step.passes else -1,
        float32_share=sum(one.saved_float32_bytes for one in step.passes) / saved if saved else 0,
        expandable_segments=expandable_segments,
    )


def _scratch_of_larger_batches(step: InspectedStep, lives: list[Life]) -> list[Life]:
    """One beside the result of each sum. Where the inspected step had enough rows, it is among its lives already."""
    scratch: dict[int, int] = {}
    for rows, columns, itemsize in (each for one in step.passes for each in one.column_sums):
        if rows < _ROWS_THAT_NEED_SCRATCH:
            scratch[columns * itemsize] = max(rows * columns * _SCRATCH_PER_ELEMENT, scratch.get(columns * itemsize, 0))
    results = [life for life in lives if life.phase == BACKWARD and life.born >= 0 and life.size in scratch]
    last = max((life.born for life in lives), default=0)
    return [
        Life(0, life.born, life.born + 1, 0, -1, BACKWARD, TEMPORARIES, 1, scratch[life.size])
        for life in results
        if life.born < last
    ]


def _lifetime(block: Block) -> float:
    return float("inf") if block.freed is None else block.freed - block.born


def _taking_sizes(blocks: Iterable[Block], sizes: list[int], known: Iterable[Block]) -> list[Block]:
    """The graph says how many blocks of each size are shaped like weights. These, the first, make up the number."""
    left = Counter(sizes)
    left.subtract(block.requested for block in known)
    taken = []
    for block in blocks:
        if left[block.requested] > 0:
            left[block.requested] -= 1
            taken.append(block)
    return taken


def _sizes_of_convolution_workspaces(allocations: Sequence[Block]) -> set[int]:
    """What a convolution frees again before it returns. Where that does not fit, cuDNN takes an algorithm with less."""
    passing, staying = set(), set()
    for block, following in pairwise(allocations):
        is_brief = block.freed is not None and block.freed < following.born
        if is_brief and block.stack.passes_through("nn/modules/conv.py"):
            passing.add(block.requested)
        elif block.category == ACTIVATIONS:
            staying.add(block.requested)
    return passing - staying


def _sizes_of_batch_squares(step: InspectedStep) -> set[int]:
    """A contrastive loss compares every sample with every other. A layer that is as wide as the batch only seems to."""
    batch = step.batch_shape[0] if step.batch_shape else None
    is_squared = any(batch in one.saved_squares for one in step.passes)
    if not batch or not is_squared or any(batch in shape for shape in step.parameter_shapes):
        return set()
    return {batch * batch * size for size in _FLOAT_SIZES}
