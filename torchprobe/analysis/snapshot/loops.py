"""Reads a loop with no marked steps and no backward pass. Are its rounds steps, or the layers of one step?"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from torchprobe.common.frames import Frame

from .history import History
from .layout import Block
from .stacks import BACKWARD, FORWARD, OPTIMIZER, SETUP, Stack

_MIN_ROUNDS = 3
_LAYERS_WITH_WEIGHTS = ("nn/modules/linear.py", "nn/modules/conv.py")

# A forward pass that will be differentiated keeps more than this share of what it allocates.
_KEPT_BY_AUTOGRAD = 0.3


class Loop(NamedTuple):
    rounds: list[int]
    holder: Stack
    runs_steps: bool | None
    """None where the evidence cannot decide."""


def find_loop(history: History, starts: Sequence[int], grad_enabled: bool | None) -> Loop | None:
    """The loop that kept the most memory since the last of `starts`, the steps that are known."""
    tail = history.tensors_from(starts[-1] if starts else 0)
    births: dict[Stack, list[int]] = defaultdict(list)
    kept: Counter[Stack] = Counter()
    for allocation in tail:
        if allocation.stack.frames and allocation.phase not in (BACKWARD, OPTIMIZER, SETUP):
            births[allocation.stack].append(allocation.born)
            kept[allocation.stack] += allocation.size if allocation.freed is None else 0
    holder = next((stack for stack, size in kept.most_common() if size and len(births[stack]) >= _MIN_ROUNDS), None)
    if holder is None or _part_of_every_step(holder, history, starts):
        return None
    body = history.tensors_from(births[holder][0])
    # The outermost loop is that of the rarest stack which turns up all the way through.
    first, last = births[holder][0], births[holder][-1]
    margin = (last - first) / 2
    throughout = [
        stack
        for stack, born in births.items()
        if len(born) >= _MIN_ROUNDS and born[0] <= first + margin and born[-1] >= last - margin
        if born[-1] - born[0] >= margin and stack.thread == holder.thread
    ]
    rarest = min(throughout, key=lambda stack: (len(births[stack]), births[stack][0]))
    weights = sum(
        allocation.freed is None and allocation.phase not in (BACKWARD, OPTIMIZER)
        for allocation in history.allocations[: -len(history.allocations_from(first))]
    )
    return Loop(births[rarest], holder, _runs_steps(throughout, body, weights + history.older_blocks, grad_enabled))


def _part_of_every_step(stack: Stack, history: History, starts: Sequence[int]) -> bool:
    earlier = {bisect_right(starts, item.born) for item in history.allocations if item.stack is stack}
    return 2 * len(earlier - {0, len(starts)}) >= len(starts) - 1 > 0


def _runs_steps(stacks: list[Stack], body: list[Block], weights: int, grad_enabled: bool | None) -> bool | None:
    levels = zip(*(stack.frames[::-1] for stack in stacks), strict=False)
    shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    # The frame in which the stacks part ways is running the loop, or has been called from it.
    around = [*shared, *stacks[0].frames[::-1][len(shared) : len(shared) + 1]]
    if any(frame.within("utils/checkpoint.py") for stack in stacks for frame in stack.frames):
        return False

    # One pass through a model calls each layer once, and each has weights of its own.
    calls = _calls_of_layers(body)
    model_ran_again = calls > weights
    kept_share = sum(item.size for item in body if item.freed is None) / (
        sum(item.size for item in body) - _workspace(body)
    )
    inference = kept_share < _KEPT_BY_AUTOGRAD if grad_enabled is None else not grad_enabled

    if any(_is_own_forward(frame) for frame in around):
        return model_ran_again and inference  # with gradients, it is as likely a recurrent network
    if any(stack.phase == FORWARD for stack in stacks):
        return model_ran_again or inference or (not calls and not any(frame.calls_module for frame in around))
    several_lines = len({stack.site for stack in stacks}) > 1
    return True if several_lines and any(item.freed is not None for item in body) else None


def _workspace(body: list[Block]) -> int:
    """What convolutions took and gave back within one call. It says nothing about what autograd keeps."""
    calls = [list(items) for _, items in groupby(body, key=lambda item: item.stack)]
    return sum(
        item.size
        for call, following in pairwise(calls)
        if any(frame.within("nn/modules/conv.py") for frame in call[0].stack.frames)
        for item in call
        if item.freed is not None and item.freed < following[0].born
    )


def _calls_of_layers(body: list[Block]) -> int:
    runs = Counter(stack for stack, _ in groupby(item.stack for item in body))  # one call may allocate several times
    return sum(
        count for stack, count in runs.items() if any(frame.within(*_LAYERS_WITH_WEIGHTS) for frame in stack.frames)
    )


def _is_own_forward(frame: Frame) -> bool:
    return frame.function == "forward" and not frame.within("nn/modules/")
