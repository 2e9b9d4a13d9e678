"""Decides from the totals after each step whether stacks are worth their cost, and when to warn of a leak."""

import torch

from torchprobe.analysis.snapshot.growth import Trend
from torchprobe.common.units import counted, format_bytes
from torchprobe.events import TRAIN

from . import allocator

_FIRST_STEPS = 5
_STEPS_AFTER_GROWTH = 10
_STEPS_BETWEEN_QUERIES = 50

# Shares of the memory that PyTorch can get.
_NOTABLE_GROWTH = 0.001
_CROWDED = 0.5
_WARN_IN_TRAINING, _WARN_ELSEWHERE = 0.01, 0.1  # other stages often gather their outputs, and then let them go
_RISES_TO_WARN = 5


class Risk:
    def __init__(self) -> None:
        self._steps_to_record = _FIRST_STEPS
        self.usable = 0
        self._highs: dict[str, int] = {}
        self._reserved = 0
        self._steps_to_query = 0

    def is_high(self, stage: str) -> bool:
        return self._steps_to_record > 0 or stage not in self._highs

    def raise_alarm(self, steps: int = _STEPS_AFTER_GROWTH) -> None:
        self._steps_to_record = max(self._steps_to_record, steps)

    def update(self, stage: str, device: int, usage: allocator.Usage) -> bool:
        """Returns whether the stage has reached a notably higher level than ever before."""
        self._steps_to_record -= 1
        self._steps_to_query -= 1
        if usage.reserved != self._reserved or self._steps_to_query <= 0:
            self.usable = min(allocator.capacity(device), usage.reserved + torch.cuda.mem_get_info(device)[0])
            self._steps_to_query = _STEPS_BETWEEN_QUERIES
        high = self._highs.get(stage)
        grew = high is not None and usage.allocated > high + _NOTABLE_GROWTH * self.usable
        if high is None or grew:
            self._highs[stage] = usage.allocated
            self.raise_alarm(_STEPS_AFTER_GROWTH if grew else _FIRST_STEPS - 1)
        if usage.reserved > self._reserved or max(usage.peak, usage.reserved) > _CROWDED * self.usable:
            self.raise_alarm(1)
        self._reserved = usage.reserved
        return grew

    def leak_warning(self, stage: str, trend: Trend, usage: allocator.Usage) -> str | None:
        growth = trend.growth()
        share = _WARN_IN_TRAINING if stage == TRAIN else _WARN_ELSEWHERE
        if not growth or growth.rises < _RISES_TO_WARN or growth.total < share * self.usable:
            return None
        steps_left = int(max(self.usable - usage.peak, 0) / growth.per_step)
        return (
            f"GPU memory grows by {format_bytes(growth.per_step)} each {stage} step, {format_bytes(growth.total)} so "
            f"far. At this rate it runs out in about {counted(steps_left, 'step')}. If it does, the line will be named."
        )
