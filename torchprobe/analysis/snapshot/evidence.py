"""The quantities that decide why a device ran out of memory."""

from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from .device import Device
from .leaks import find_leak
from .oom import Oom
from .stacks import BACKWARD, FORWARD, OPTIMIZER, SETUP

_SMALLEST_SEGMENT, _SHARED_SEGMENT = 2 << 20, 20 << 20
_RECENT_STEPS = 200


class Split(NamedTuple):
    lasting: int
    activations: int
    rest: int


class Evidence:
    def __init__(self, device: Device, oom: Oom) -> None:
        self.device, self.oom = device, oom
        failure, layout, history = oom.failure, device.layout, device.history
        self.request = oom.request or 0
        self.allocated, self.reserved = layout.allocated_bytes, layout.reserved_bytes
        self.cached = max(self.reserved - self.allocated, 0)
        self.gaps = list(layout.gaps())
        self.capacity = failure.capacity if failure else None
        self.outside = max(failure.total - oom.device_free - self.reserved, 0) if failure else None

        self.hidden_cap = not failure and oom.device_free >= _segment_for(self.request)
        """The device had room, so a memory fraction refused the request, and the file does not say how large it is."""
        reachable = self.reserved + oom.device_free
        limit = max(history.reserved) if self.hidden_cap else self.capacity or reachable
        self.usable = max(min(reachable, limit), self.reserved, 1)
        """What PyTorch could have, after other users of the device and any memory fraction."""
        self.taken = max((self.capacity or max(history.reserved)) - self.usable, 0)
        """What others took of the memory that PyTorch may use; at least this much, if the capacity is unknown."""
        self.shortfall = self.allocated + self.request - self.usable

        self.split = self._split()
        self.in_pass = oom.phase in (FORWARD, BACKWARD, OPTIMIZER, SETUP) and oom.stack.phase is not None
        self.given_back = max(history.allocated[device.steps.current :]) - self.allocated
        """How far memory has fallen from its peak in the running step."""
        self.leak = find_leak(device)
        self._compare_with_earlier_steps()

    @cached_property
    def largest_other(self) -> int:
        """The largest block that is live, or that the failing line was given before."""
        same_line = (item.size for item in self.device.history.allocations if item.stack.site == self.oom.stack.site)
        return max((*same_line, *(block.size for block in self.device.layout.blocks.values())), default=0)

    def _split(self) -> Split:
        steps, failure = self.device.steps, self.oom.failure
        older = lasting = activations = 0
        for block in self.device.layout.blocks.values():
            if block.born is None:
                older += block.size
            elif block.born < steps.current or block.phase == SETUP:
                lasting += block.size
            elif block.phase not in (BACKWARD, OPTIMIZER) and steps.starts:
                activations += block.size
        # Where the history began after the step did, the Probe's last total says how much was there before it.
        trend = self.device.trends.get(failure.moment.stage or "") if failure else None
        unseen = max(older - trend.recent[-1], 0) if trend and trend.recent and not steps.current else 0
        lasting += older - unseen
        activations += unseen if self.oom.phase != OPTIMIZER else 0
        return Split(lasting, activations, self.allocated - lasting - activations)

    def _compare_with_earlier_steps(self) -> None:
        starts, levels = self.device.steps.starts, self.device.history.allocated
        earlier = [
            (levels[start.position], max(levels[start.position : following.position + 1]))
            for start, following in pairwise(starts[-_RECENT_STEPS:])
            if start.stage == starts[-1].stage or starts[-1].stage is None
        ]
        self.earlier_peak = max((peak for _, peak in earlier), default=None)
        """The most that a finished step of this stage had allocated."""
        at_start = levels[self.device.steps.current] if earlier else self.split.lasting
        need = self.allocated + self.request - at_start
        usual_need = median(peak - start for start, peak in earlier) if earlier else need / 2
        leaked = self.leak.bytes if self.leak else 0
        # The first step is left out: it is normal for it to add the optimizer's state.
        jump = at_start - earlier[1][0] - leaked if len(earlier) > 1 else 0
        self.unusual_need = max(need - usual_need, 0) + max(jump, 0)
        """How much more this step wanted than earlier ones did, leaks aside."""


def _segment_for(request: int) -> int:
    if request <= 1 << 20:
        return _SMALLEST_SEGMENT
    return _SHARED_SEGMENT if request < 10 << 20 else -(-request // _SMALLEST_SEGMENT) * _SMALLEST_SEGMENT
