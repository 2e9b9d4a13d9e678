"""Steps for a framework whose hooks say when things start, and are not sure to say when they end."""

from collections.abc import Callable
from typing import Any

from torchprobe.common.patches import Handle
from torchprobe.events import TRAIN
from torchprobe.recording.batches import note_batch, note_epoch_start
from torchprobe.recording.open_step import OpenStep
from torchprobe.recording.ranges import start_range
from torchprobe.recording.span_kinds import Phase, Span
from torchprobe.recording.spans import DATA, FORWARD
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline


class HookedSteps(Handle):
    """Turns a framework's hooks into steps and phases. Removing it ends whatever is still open."""

    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self.timeline = timeline
        self._without_batch: OpenStep | None = None
        self._in_batch = False
        self._new_loader: list[object] = []
        self._batch_size: int | None = None
        self._phase: Phase | None = None
        self._phase_step: OpenStep | None = None
        self._range_ends: dict[tuple[str, str], Callable[[], None]] = {}
        self.on_remove(self._end_all)

    def _step(self, stage: str, number: int | None) -> OpenStep | None:
        step = self.timeline.step
        if step and step.stage != stage:
            step = self.timeline.find(stage)
            if not step:
                self.phase(None)  # the new step nests in this one
        if step:
            if number is None or number == step.number:
                return step
            self.end(stage)
        self._without_batch = step = self.timeline.begin(stage, number)
        if step and self._new_loader:
            batch_size = note_epoch_start(step, self._new_loader.pop())
            self._batch_size = batch_size if stage == TRAIN else self._batch_size
        return self._without_batch

    def epoch_started(self, loader: object = None) -> None:
        """The next step takes the first batch of a pass. A DataLoader's settings are recorded with it."""
        self._new_loader = [loader]

    def fetching(self, stage: str, number: int | None = None) -> None:
        """A batch is about to be fetched. This starts `data`, and a step unless one of that number is open."""
        if not self._in_batch and self._step(stage, number):
            self.phase(DATA)

    def batch_started(self, stage: str, number: int | None = None, batch: Any = None) -> None:
        """This starts `forward`, and a step unless one of that number is open. `batch` gives the throughput."""
        step = self._step(stage, number)
        self._without_batch, self._in_batch = None, True
        if step:
            if batch is not None:
                note_batch(step, batch, self._batch_size if stage == TRAIN else None)
            self.phase(FORWARD)

    def phase(self, phase: Span | None) -> None:
        """End the phase that the last call began, and begin this one, such as `tp.span("backward")`."""
        step = self.timeline.step
        last = self._phase if step is self._phase_step else None
        if (last and last.name) == (phase and phase.name) or step is None or self.timeline is not now.timeline:
            return
        if last:
            last.close(None, None, None, phase is not None)
        self._phase, self._phase_step = phase if isinstance(phase, Phase) else None, step
        if self._phase:
            self._phase.open()

    def batch_ended(self) -> None:
        """For a batch that is not its step's last."""
        self._in_batch = False
        self.phase(None)

    def end(self, stage: str) -> None:
        """End the open step of that stage. It does not count if no batch started in it."""
        self._in_batch = False
        if step := self.timeline.find(stage):
            self.timeline.end(step, step is self._without_batch)

    def start_range(self, name: str, domain: str, payload: int | None = None) -> None:
        """Start an NVTX range that lasts until `end_range`, or until the next one of that name and domain."""
        self.end_range(name, domain)
        if now.emitting:
            self._range_ends[name, domain] = start_range(domain, name, payload=payload)

    def end_range(self, name: str, domain: str) -> None:
        if end := self._range_ends.pop((name, domain), None):
            end()

    def _end_all(self) -> None:
        while self.timeline.step and self.timeline.step.is_open:
            self.end(self.timeline.step.stage)
        for name, domain in reversed(list(self._range_ends)):
            self.end_range(name, domain)
