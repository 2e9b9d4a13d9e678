"""Decides from the allocator's totals when stacks are worth their cost, how often to look, and when to warn."""

from collections import Counter
from time import perf_counter_ns

import torch

from torchprobe.analysis.snapshot.growth import trend_growth
from torchprobe.common.allocator_totals import AllocatorTotals
from torchprobe.common.units import counted, format_bytes
from torchprobe.events import TRAIN
from torchprobe.rundir.memory_context import Trend

from . import allocator

_FIRST_STEPS_WITH_STACKS = 5
_STEPS_AFTER_GROWTH = 10
_MAX_STEPS_AWAITING_GROWTH = 200
_READINGS_BETWEEN_QUERIES = 50

_FIRST_STEPS_WITH_TOTALS = 64
_READING_INTERVAL_NS = 120_000_000
"""Between real steps a reading takes about 120 µs, so this keeps them to a thousandth of the time."""
_MAX_UNREAD_STEPS = 127

# Shares of the memory that PyTorch can get.
_NOTABLE_GROWTH = 0.001
_WARN_IN_TRAINING, _WARN_ELSEWHERE = 0.01, 0.1  # other stages often gather their outputs, and then let them go
_RISES_TO_WARN = 5


class ReadingPace:
    """The totals are read after each of a stage's first steps, and then as often as its steps' length allows."""

    def __init__(self) -> None:
        self._readings: Counter[str] = Counter()
        self._last: dict[str, tuple[int, int]] = {}
        self._due: dict[str, int] = {}

    def next_step(self, stage: str, number: int) -> int:
        # A framework may set the numbers back, so a step that is due is never far ahead.
        return min(max(self._due.get(stage, number), number), number + _MAX_UNREAD_STEPS)

    def note_reading(self, stage: str, number: int, step_ns: int) -> int:
        """Returns how many of the stage's steps have gone unread since the last reading."""
        now_ns = perf_counter_ns()
        last_number, last_ns = self._last.get(stage, (number - 1, now_ns))
        self._last[stage] = number, now_ns
        self._readings[stage] += 1
        steps = max(number - last_number, 1)
        pace_ns = max((now_ns - last_ns) // steps, step_ns, 1)
        unread = 0 if self._readings[stage] < _FIRST_STEPS_WITH_TOTALS else _READING_INTERVAL_NS // pace_ns
        self._due[stage] = number + 1 + min(unread, _MAX_UNREAD_STEPS)
        return steps - 1


class Risk:
    """Stacks are recorded in the first steps of each stage, and for a few steps after memory has grown."""

    def __init__(self) -> None:
        self.usable = 0
        """What PyTorch can get, after other users of the device and any memory fraction."""
        self._steps_to_record = _FIRST_STEPS_WITH_STACKS
        self._highs: dict[str, int] = {}
        self._grew_at: dict[str, int] = {}
        self._reserved = 0
        self._readings_to_query = 0

    def is_high(self, stage: str) -> bool:
        return self._steps_to_record > 0 or stage not in self._highs

    def record_for(self, steps: int = _STEPS_AFTER_GROWTH) -> None:
        self._steps_to_record = max(self._steps_to_record, steps)

    def update(self, stage: str, number: int, device: int, totals: AllocatorTotals) -> bool:
        """Returns whether the stage has reached a notably higher level than ever before."""
        self._steps_to_record -= 1
        self._readings_to_query -= 1
        if totals.reserved != self._reserved or self._readings_to_query <= 0:
            self.usable = min(allocator.capacity(device), totals.reserved + torch.cuda.mem_get_info(device)[0])
            self._reserved, self._readings_to_query = totals.reserved, _READINGS_BETWEEN_QUERIES
        high = self._highs.get(stage)
        if high is None:
            self._highs[stage] = totals.allocated
            self.record_for(_FIRST_STEPS_WITH_STACKS - 1)
        if high is None or totals.allocated <= high + _NOTABLE_GROWTH * self.usable:
            return False
        # Growth that comes now and then, such as once an epoch, is waited for until it has come again.
        interval = number - self._grew_at.get(stage, number)
        self._highs[stage], self._grew_at[stage] = totals.allocated, number
        is_sudden = totals.allocated > high + _WARN_IN_TRAINING * self.usable
        self.record_for(_STEPS_AFTER_GROWTH + (interval if is_sudden and interval <= _MAX_STEPS_AWAITING_GROWTH else 0))
        return True

    def leak_warning(self, stage: str, trend: Trend, step_peak: int) -> str | None:
        """`step_peak` is the most that is allocated in the middle of a step, at today's level."""
        growth = trend_growth(trend)
        share = _WARN_IN_TRAINING if stage == TRAIN else _WARN_ELSEWHERE
        if not growth or growth.rises < _RISES_TO_WARN or growth.total < share * self.usable:
            return None
        steps_left = int(max(self.usable - step_peak, 0) / growth.per_step)
        return (
            f"GPU memory grows by {format_bytes(growth.per_step)} each {stage} step, {format_bytes(growth.total)} so "
            f"far. At this rate it runs out in about {counted(steps_left, 'step')}. If it does, the line will be named."
        )
