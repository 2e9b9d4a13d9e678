"""Times phases on the GPU's stream with pooled events, which are read only once they are done."""

import time
from collections import deque
from functools import partial

import torch
from torch.cuda import is_current_stream_capturing

from torchprobe.events import Listener, Step
from torchprobe.memory import allocator
from torchprobe.recording.run import Run

_MAX_PENDING_EVENTS = 4096
_READ_INTERVAL_NS = 25_000_000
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
        self._stream_id: int | None = None
        self._read_due_ns = 0
        listeners = run.timeline.listeners
        listeners.set_asleep(self, True)
        self._wake = partial(listeners.set_asleep, self, False)
        allocator.when_cuda_starts(self._wake)

    def on_step_start(self, step: Step) -> None:
        if (device := self._run.device) is not None:
            if (current := torch.accelerator.current_stream(device).stream_id) != self._stream_id:
                self._stream, self._stream_id = torch.cuda.current_stream(device), current
            self._totals[step] = {}
            self.on_phase(step, None)

    def on_phase(self, step: Step, phase: str | None, ends: bool = False) -> None:
        if step not in self._totals:
            return
        if len(self._marks) >= _MAX_PENDING_EVENTS:
            self._read_finished_events()
        if len(self._marks) >= _MAX_PENDING_EVENTS or is_current_stream_capturing():
            self._give_up_on(step)
            return
        event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append((event, step.parent, phase, step) if ends else (event, step, phase, None))

    def on_step_end(self, step: Step) -> None:
        self.on_phase(step, step.parent.phase if step.parent else None, True)
        # Reading many steps at once is several times cheaper than reading each as it finishes.
        if step.start_ns + step.duration_ns >= self._read_due_ns and self._marks:
            self._read_due_ns = step.start_ns + step.duration_ns + _READ_INTERVAL_NS
            self._read_finished_events()

    def on_close(self) -> None:
        allocator.stop_waiting(self._wake)
        # Not synchronize(): after a failed collective the GPU may never finish.
        deadline = time.monotonic() + _PATIENCE_AT_CLOSE_SECONDS
        while self._marks and self._read_finished_events() and self._totals and time.monotonic() < deadline:
            time.sleep(0.001)

    def _give_up_on(self, step: Step | None) -> None:
        while step:
            self._totals.pop(step, None)
            step = step.parent

    def _read_finished_events(self) -> bool:
        """False during graph capture, when events may not be queried."""
        if is_current_stream_capturing():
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
