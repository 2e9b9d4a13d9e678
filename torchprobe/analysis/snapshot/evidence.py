"""The quantities that decide why a device ran out of memory."""

from functools import cached_property
from itertools import pairwise
from math import prod
from statistics import median
from typing import NamedTuple

from torchprobe.events import TRAIN
from torchprobe.rundir.memory_records import (
    ACTIVATIONS,
    CYCLE,
    ERROR,
    GRADIENTS,
    MODEL_STATE,
    OPTIMIZER_STATE,
    OTHER,
    PARAMETERS,
    TEMPORARIES,
)

from .categories import bytes_by_category, category_in_step
from .device import Device
from .layout import Block, segment_size
from .leaks import find_leak
from .oom import Oom
from .replay import at_batch_ratio, levels
from .stacks import BACKWARD, FORWARD, OPTIMIZER, SETUP, Stack

_RECENT_STEPS = 200
_TEMPORARIES_OF_BACKWARD = 2
"""Backward begins with every activation alive, and needs the gradients of one layer's input and output."""


class Split(NamedTuple):
    lasting: int
    activations: int
    rest: int


class Evidence:
    def __init__(self, device: Device, oom: Oom) -> None:
        self.device, self.oom = device, oom
        failure, layout, history = oom.failure, device.layout, device.history
        self.request = oom.request or 0
        self.gaps = [(segment, size) for segment, size in layout.gaps() if not segment.private]
        self.pooled = sum(size for segment, size in layout.gaps() if segment.private)
        """Free blocks of private pools. A CUDA graph uses them in every replay, so they count as allocated."""
        self.allocated, self.reserved = layout.allocated_bytes + self.pooled, layout.reserved_bytes
        self.cached = max(self.reserved - self.allocated, 0)
        self.unreleased = sum(size for segment, size in self.gaps if size == segment.end - segment.start)
        """Empty segments. The allocator gives them back before it fails, except while a graph is being captured."""
        self.capacity = failure.capacity if failure else None
        self.outside = max(failure.total - oom.device_free - self.reserved, 0) if failure else None

        self.hidden_cap = not failure and oom.device_free >= segment_size(self.request)
        """The device had room, so a memory fraction refused the request, and the file does not say how large it is."""
        reachable = self.reserved + oom.device_free
        limit = max(history.reserved) if self.hidden_cap else self.capacity or reachable
        self.usable = max(min(reachable, limit), self.reserved, 1)
        """What PyTorch could have, after other users of the device and any memory fraction."""
        self.taken = max((self.capacity or max(history.reserved)) - self.usable, 0)
        """What others took of the memory that PyTorch may use; at least this much, if the capacity is unknown."""
        self.shortfall = self.allocated + self.request - self.usable

        self.sizes = bytes_by_category(layout.blocks.values(), device.steps.current)
        self.split = self._split()
        self.in_pass = oom.phase in (FORWARD, BACKWARD, OPTIMIZER, SETUP) and oom.stack.phase is not None
        self.given_back = max(history.allocated[device.steps.current :]) - layout.allocated_bytes
        """How far memory has fallen from its peak in the running step."""
        self.leak = find_leak(device)
        self._compare_with_earlier_steps()

    @cached_property
    def largest_other(self) -> int:
        """The largest block that is live or in a graph's pool, or that the failing line was given before."""
        same_line = (item.size for item in self.device.history.allocations if item.stack.site == self.oom.stack.site)
        in_graphs = (size for segment, size in self.device.layout.gaps() if segment.private)
        live = (block.size for block in self.device.layout.blocks.values() if block not in self._idle)
        return max((*same_line, *in_graphs, *live), default=0)

    @cached_property
    def _idle(self) -> set[Block]:
        """What the job keeps from earlier, and is no part of its model or step, such as a data set."""
        device = self.device
        kept = (device.layout.blocks.get(at) for reference in device.census.references for at in reference.blocks)
        return {
            block
            for block in kept
            if block and not self.is_from_this_step(block) and category_in_step(block, device.steps.current) == OTHER
        }

    @cached_property
    def room(self) -> int:
        """What the model and its steps can have."""
        return max(self.usable - sum(block.size for block in self._idle), 1)

    def is_from_this_step(self, block: Block) -> bool:
        return block.born >= self.device.steps.current or block.is_recognised

    def bytes_at(self, addresses: list[int]) -> int:
        blocks = self.device.layout.blocks
        return sum(blocks[address].size for address in addresses if address in blocks)

    @cached_property
    def grad_is_needless(self) -> bool:
        """Whether autograd was on in a forward pass that evaluates."""
        failure, census = self.oom.failure, self.device.census
        if not (failure and failure.grad_enabled) or self.oom.phase in (BACKWARD, OPTIMIZER):
            return False
        trained = self._stacks_of_training
        if any(stack.outer_frames == self.oom.stack.outer_frames for stack in trained):
            return False
        if failure.moment.stage not in (None, TRAIN):
            return census.in_eval_mode or not trained
        # A model may also be trained in evaluation mode, as many are straight after loading.
        return census.in_eval_mode and (bool(trained) or failure.moment.stage is None or not census.has_optimizer)

    @cached_property
    def _stacks_of_training(self) -> set[Stack]:
        """Those of forward passes that a backward pass followed."""
        profile, allocations = self.device.earlier.profile, self.device.history.allocations
        last = max((block.born for block in allocations if block.phase == BACKWARD), default=-1)
        stacks = {block.stack for block in allocations if block.born < last and block.phase == FORWARD}
        return stacks | set(self.device.inspected_stacks if profile and profile.backward_end >= 0 else ())

    @cached_property
    def batch_ratio(self) -> float:
        """The failing step's batch against the inspected step's."""
        earlier = self.device.earlier
        if any(reference.kind == ERROR for reference in self.device.census.references):
            return min(self.device.size_ratio, 1)  # a retry works on less than the step's whole batch
        if earlier.shape and earlier.profile and earlier.profile.batch_shape:
            return prod(earlier.shape) / max(prod(earlier.profile.batch_shape), 1)
        return self.device.size_ratio

    @cached_property
    def batch_bytes(self) -> int:
        """The memory that grows with the batch, at the failure and with the request."""
        growing = (ACTIVATIONS,) if self.oom.phase == OPTIMIZER else (ACTIVATIONS, TEMPORARIES)
        start = self.device.steps.current
        held = sum(
            block.size
            for block in self.device.layout.blocks.values()
            if self.is_from_this_step(block) and category_in_step(block, start) in growing
        )
        outside_pass = self.oom.phase == OPTIMIZER or self.oom.stack.phase == SETUP or self.oom.stack.loads_checkpoint
        return held + (0 if outside_pass else self.request)

    @cached_property
    def missing_state(self) -> dict[str, int]:
        """The gradients and the optimizer's state that a training step will have, and did not have yet."""
        census, failure = self.device.census, self.oom.failure
        trains = not (failure and failure.moment.stage not in (None, TRAIN)) and not self.grad_is_needless
        if (
            not trains
            or self.oom.stack.loads_checkpoint
            or (failure and not failure.grad_enabled and self.oom.phase not in (BACKWARD, OPTIMIZER))
        ):
            return {GRADIENTS: 0, OPTIMIZER_STATE: 0}
        trainable = census.trainable_bytes or (self.sizes[PARAMETERS] if self.oom.phase == BACKWARD else 0)
        return {
            GRADIENTS: 0 if self.oom.phase == OPTIMIZER else max(trainable - self.sizes[GRADIENTS], 0),
            OPTIMIZER_STATE: max(census.optimizer_bytes - self.sizes[OPTIMIZER_STATE], 0),
        }

    @cached_property
    def model_bytes(self) -> int:
        """Parameters, gradients and optimizer state, once they are all there."""
        return sum(self.sizes[category] for category in MODEL_STATE) + sum(self.missing_state.values())

    @cached_property
    def fixed_bytes(self) -> int:
        """What the step would need with no batch at all."""
        fixed = self.allocated + self.request - self.batch_bytes
        if self.oom.stack.calls("_init_group"):  # the request is part of the missing state
            fixed -= min(self.request, self.missing_state[OPTIMIZER_STATE])
        return fixed + sum(self.missing_state.values())

    @cached_property
    def whole_need(self) -> int:
        """What the whole step would have needed, as far as that can be foreseen."""
        now = self.allocated + self.request
        if self._step_need is not None:
            return max(now, self._at_start + self._step_need)
        if self.oom.stack.updates_all_at_once:  # its temporaries are as large as all that is trained
            now = max(now, self.allocated - self.sizes[TEMPORARIES] + self.device.census.trainable_bytes)
        progress = self.device.census.forward_progress if self.oom.phase == FORWARD else 1
        rest_of_forward = int(self.batch_bytes * (1 / progress - 1)) if progress else 0
        if self.oom.phase == FORWARD and self.missing_state[GRADIENTS]:
            rest_of_forward += _TEMPORARIES_OF_BACKWARD * self.request
        state = self.missing_state[OPTIMIZER_STATE] * (self.oom.phase != OPTIMIZER)
        return max(now + rest_of_forward + state, self.fixed_bytes)

    @property
    def gap(self) -> int:
        """What a remedy has to free."""
        return max(self.whole_need - self.usable, 1)

    def _split(self) -> Split:
        steps = self.device.steps
        lasting, activations = self.pooled, 0
        for block in self.device.layout.blocks.values():
            if not self.is_from_this_step(block) or block.phase == SETUP:
                lasting += block.size
            elif block.phase not in (BACKWARD, OPTIMIZER) and steps.starts:
                activations += block.size
        return Split(lasting, activations, self.allocated - lasting - activations)

    def _compare_with_earlier_steps(self) -> None:
        device = self.device
        starts, allocated, profile = device.steps.starts, device.history.allocated, device.earlier.profile
        earlier = [
            (allocated[start.position], max(allocated[start.position : following.position + 1]))
            for start, following in pairwise(starts[-_RECENT_STEPS:])
            if start.stage == starts[-1].stage or starts[-1].stage is None
        ]
        at_start = allocated[device.steps.current] if earlier else self.split.lasting
        need = self.allocated + self.request - at_start
        self.earlier_peak = max((peak for _, peak in earlier), default=None)
        """The most that a finished step of this stage had allocated."""
        self.usual_need = median(peak - start for start, peak in earlier) if earlier else need / 2
        self._step_need: int | None = int(self.usual_need) if len(earlier) > 1 else None
        if profile:
            inspected, scaled = (levels(profile, at_batch_ratio(ratio)) for ratio in (1, self.batch_ratio))
            self._step_need = max(scaled) - max(scaled[0], scaled[-1])
            if not earlier:
                self.earlier_peak = max(inspected)
                self.usual_need = max(inspected) - max(inspected[0], inspected[-1])
        stale = (reference for reference in device.census.references if reference.kind in (ERROR, CYCLE))
        kept_since = [device.layout.blocks.get(address) for reference in stale for address in reference.blocks]
        self._at_start = at_start + sum(block.size for block in kept_since if block and self.is_from_this_step(block))
        leaked = self.leak.bytes if self.leak else 0
        # The first step is left out: it is normal for it to add the optimizer's state.
        jump = at_start - earlier[1][0] - leaked if len(earlier) > 1 else 0
        self.unusual_need = max(need - self.usual_need, 0) + max(jump, 0)
        """How much more this step wanted than earlier ones did, leaks aside."""
