"""Times phases on the GPU's stream with pooled events, which are read only once they are done."""

import time
from collections import deque

import torch

from torchprobe.events import Listener, Step
from torchprobe.run import Run

_MAX_PENDING_EVENTS = 4096
_PATIENCE_AT_CLOSE_SECONDS = 10


class DeviceTimer(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._table = run.table("device")
        self._pool: list[torch.cuda.Event] = []
        self._marks: deque[tuple[torch.cuda.Event, Step | None, str | None, Step | None]] = deque()
        """Each event, the step and phase that the time after it belongs to, and the step that ends at it."""
        self._totals: dict[Step, dict[str, int]] = {}
        """For the steps that have been timed from their start without a break."""
        self._stream: torch.cuda.Stream | None = None

    def on_step_start(self, step: Step) -> None:
        if (device := self._run.device) is not None:
            self._stream = torch.cuda.current_stream(device)
            self._totals[step] = {}
            self._mark(step, None)

    def on_phase(self, step: Step, phase: str | None) -> None:
        if self._stream is not None and step in self._totals:
            self._mark(step, phase)

    def on_step_end(self, step: Step) -> None:
        if step in self._totals:
            self._mark(step.parent, step.parent.phase if step.parent else None, step)
        if self._marks:
            self._read_finished_events()

    def on_close(self) -> None:
        # Not synchronize(): after a failed collective the GPU may never finish.
        deadline = time.monotonic() + _PATIENCE_AT_CLOSE_SECONDS
        while self._marks and self._read_finished_events() and self._totals and time.monotonic() < deadline:
            time.sleep(0.001)

    def _mark(self, step: Step | None, phase: str | None, ended: Step | None = None) -> None:
        if len(self._marks) >= _MAX_PENDING_EVENTS:
            self._read_finished_events()
        if len(self._marks) >= _MAX_PENDING_EVENTS or torch.cuda.is_current_stream_capturing():
            step = ended or step
            while step:
                self._totals.pop(step, None)
                step = step.parent
            return
        event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append((event, step, phase, ended))

    def _read_finished_events(self) -> bool:
        """False during graph capture, when events may not be queried."""
        if torch.cuda.is_current_stream_capturing():
            return False
        marks = self._marks
        while len(marks) > 1 and marks[1][0].query() and marks[0][0].query():
            start, step, phase, _ = marks.popleft()
            end, _, _, ended = marks[0]
            if step and (totals := self._totals.get(step)) is not None:
                phase = phase or "other"
                totals[phase] = totals.get(phase, 0) + round(start.elapsed_time(end) * 1e6)
            self._pool.append(start)
            if ended and (totals := self._totals.pop(ended, None)) is not None and not ended.empty:
                self._table.append({"stage": ended.stage, "step": ended.number, "device_ns": totals})
        return True
