"""Steps for a framework whose hooks say when things start, and are not sure to say when they end."""

from collections.abc import Callable

from torchprobe.common.patches import Handle
from torchprobe.recording.ranges import start_range
from torchprobe.recording.spans import Span, span
from torchprobe.recording.state import now
from torchprobe.recording.timeline import OpenStep, Timeline


class HookedSteps(Handle):
    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self.timeline = timeline
        self._data, self._forward = span("data"), span("forward")
        self._without_batch: OpenStep | None = None
        self._in_batch = False
        self._range_ends: dict[tuple[str, str], Callable[[], None]] = {}
        self.on_remove(self._end_all)

    def _step(self, stage: str, number: int | None) -> OpenStep | None:
        step = self.timeline.find(stage)
        if step and (number is None or number == step.number):
            return step
        self.end(stage)
        self._without_batch = self.timeline.begin(stage, number)
        return self._without_batch

    def fetching(self, stage: str, number: int | None = None) -> None:
        if not self._in_batch:
            self.timeline.switch_phase(self._step(stage, number), self._data)

    def batch_started(self, stage: str, number: int | None = None) -> None:
        step = self._step(stage, number)
        self._without_batch, self._in_batch = None, True
        self.timeline.switch_phase(step, self._forward)

    def phase(self, phase: Span | None) -> None:
        self.timeline.switch_phase(self.timeline.step, phase)

    def batch_ended(self) -> None:
        """For a batch that is not its step's last."""
        self._in_batch = False
        self.phase(None)

    def end(self, stage: str) -> None:
        self._in_batch = False
        if step := self.timeline.find(stage):
            self.timeline.end(step, empty=step is self._without_batch)

    def start_range(self, name: str, domain: str, payload: int | None = None) -> None:
        self.end_range(name, domain)
        if now.emitting:
            self._range_ends[name, domain] = start_range(domain, name, payload=payload)

    def end_range(self, name: str, domain: str) -> None:
        if end := self._range_ends.pop((name, domain), None):
            end()

    def _end_all(self) -> None:
        while self.timeline.step:
            self.end(self.timeline.step.stage)
        for name, domain in reversed(list(self._range_ends)):
            self.end_range(name, domain)
