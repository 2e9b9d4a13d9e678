"""Times phases on the GPU's stream with pooled events, which are read only once they are done.

A phase's start always gets an event. Its end gets one only where time in no phase has been seen to follow it, since an
event costs more than all else in a short step. Steps that are timed in full now and then show where that is.
"""

import time
from collections import deque
from time import perf_counter_ns

import torch

from torchprobe.common.torch_private import current_stream_id, is_capturing_graph, record_event
from torchprobe.events import ALWAYS, NEVER, Listener, Run, Step
from torchprobe.recording.pauses import OTHER

_MAX_PENDING_EVENTS = 4096
_READ_INTERVAL_NS = 25_000_000  # reading many steps at once is several times cheaper than reading each
_PATIENCE_AT_CLOSE_SECONDS = 10
_LONG_STEP_NS = 20_000_000
_STEPS_BETWEEN_FULL_TIMINGS = 64
_NOTABLE_NS, _NOTABLE_SHARE = 50_000, 0.03  # of a step; less than this after a phase is counted with the phase
_SAME_MOMENT_NS = 100_000
_CLOCK_DRIFT = 0.001  # the two clocks differ by less, so taking this off keeps the queue from growing on paper


class _Timing:
    """One step's figures so far."""

    __slots__ = ("device_ns", "is_full", "last_phase", "queue_ns", "step")

    def __init__(self, step: Step, is_full: bool) -> None:
        self.step, self.is_full = step, is_full
        self.last_phase: str | None = None
        self.device_ns: dict[str, int] = {}
        self.queue_ns: dict[str, int] = {}


class _Mark:
    """An event, and what the stream does from there to the next one."""

    __slots__ = ("ends", "event", "host_ns", "phase", "phase_ended_ns", "timing")

    def __init__(self) -> None:
        self.event = torch.cuda.Event(enable_timing=True)
        self.host_ns = self.phase_ended_ns = 0
        self.timing: _Timing | None = None
        self.phase: str | None = None
        self.ends: _Timing | None = None


class DeviceTimer(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._table = run.table("device")
        self._has_cuda = False
        self._device: int | None = None
        self._stream: torch.cuda.Stream | None = None
        self._stream_id: int | None = None
        self._pool: list[_Mark] = []
        self._marks: deque[_Mark] = deque()
        self._open: dict[Step, _Timing] = {}
        """The steps that have been timed from their start without a break."""
        self._is_fresh = False
        """Nothing can have been launched since the last mark, so it serves for what starts next."""
        self._notable_after: dict[tuple[str, str | None], bool] = {}
        self._full_timing_due: dict[str, int] = {}
        self._read_due_ns = self._queue_ns = 0

    def on_cuda_start(self) -> None:
        self._has_cuda = True

    def next_step(self, stage: str, number: int) -> int:
        return ALWAYS if self._has_cuda else NEVER

    def on_step_start(self, step: Step) -> None:
        device = self._device = self._run.device if self._device is None else self._device
        if device is None:
            return
        if (stream_id := current_stream_id(device)) != self._stream_id:
            self._stream, self._stream_id, self._is_fresh = torch.cuda.current_stream(device), stream_id, False
        is_full = step.number >= self._full_timing_due.get(step.stage, 0)
        self._open[step] = timing = _Timing(step, is_full)
        self._mark(timing, None)
        self._is_fresh = True

    def on_phase(self, step: Step, phase: str | None) -> None:
        if not (timing := self._open.get(step)):
            return
        if phase or timing.is_full or self._notable_after.get((step.stage, self._marks[-1].phase), True):
            self._is_fresh &= phase == "data"  # the user's own code may run before any other phase
            self._mark(timing, phase)
        else:
            self._marks[-1].phase_ended_ns = perf_counter_ns()

    def on_pause(self, step: Step) -> None:
        if step in self._open:
            self._is_fresh = False
            self._mark(None, None)

    def on_step_end(self, step: Step) -> None:
        if not (timing := self._open.pop(step, None)):
            return
        self._is_fresh = False
        if self._mark(None, None, step):
            self._marks[-1].ends, self._is_fresh = timing, step.next_follows
            if self._marks[-1].host_ns >= self._read_due_ns:
                self._read_due_ns = self._marks[-1].host_ns + _READ_INTERVAL_NS
                self._read_finished_marks()

    def _mark(self, timing: _Timing | None, phase: str | None, ending: Step | None = None) -> bool:
        marks, host_ns = self._marks, perf_counter_ns()
        if self._is_fresh and host_ns - marks[-1].host_ns < _SAME_MOMENT_NS:
            self._is_fresh, marks[-1].timing, marks[-1].phase = False, timing, phase
            return True
        self._is_fresh = False
        if len(marks) >= _MAX_PENDING_EVENTS:
            self._read_finished_marks()
        if len(marks) >= _MAX_PENDING_EVENTS or is_capturing_graph():
            self._open.clear()
            if marks:
                marks[-1].timing = None
            return False
        mark = self._pool.pop() if self._pool else _Mark()
        record_event(mark.event, self._stream)
        mark.host_ns, mark.timing, mark.phase, mark.phase_ended_ns, mark.ends = host_ns, timing, phase, 0, None
        marks.append(mark)
        return True

    def _read_finished_marks(self) -> bool:
        """False during graph capture, when events may not be queried."""
        if is_capturing_graph():
            return False
        marks = self._marks
        while len(marks) > 1:
            start, end = marks[0], marks[1]
            if not (end.event.query() and (start.ends or start.timing or start.event.query())):
                break
            self._pool.append(marks.popleft())
            self._count(start, end)
            start.timing = start.ends = None
        return True

    def _count(self, start: _Mark, end: _Mark) -> None:
        device_ns, host_ns = round(start.event.elapsed_time(end.event) * 1e6), end.host_ns - start.host_ns
        self._queue_ns = queue_ns = max(self._queue_ns + int(device_ns * (1 - _CLOCK_DRIFT)) - host_ns, 0)
        if timing := start.timing:
            totals, phase = timing.device_ns, start.phase or OTHER
            if start.phase_ended_ns:  # the stream's time beyond the host's time in the phase is put down to the rest
                rest_ns = max(
                    min(device_ns - (start.phase_ended_ns - start.host_ns), end.host_ns - start.phase_ended_ns), 0
                )
                totals[OTHER] = totals.get(OTHER, 0) + rest_ns
                device_ns -= rest_ns
            totals[phase] = totals.get(phase, 0) + device_ns
            timing.queue_ns[phase] = queue_ns
            if timing.is_full:
                self._learn(timing, start.phase, max(device_ns, host_ns))
        if end.ends:
            self._finish(end.ends)

    def _learn(self, timing: _Timing, phase: str | None, took_ns: int) -> None:
        if not phase and timing.last_phase:
            notable_ns = max(_NOTABLE_NS, _NOTABLE_SHARE * timing.step.duration_ns)
            self._notable_after[timing.step.stage, timing.last_phase] = took_ns > notable_ns
        timing.last_phase = phase

    def _finish(self, timing: _Timing) -> None:
        step = timing.step
        if step.empty:
            return
        if sum(timing.device_ns.values()) >= _LONG_STEP_NS:
            self._full_timing_due[step.stage] = 0
        elif timing.is_full:
            self._full_timing_due[step.stage] = step.number + min(step.number + 1, _STEPS_BETWEEN_FULL_TIMINGS)
        timing.device_ns.setdefault(OTHER, 0)
        self._table.append(
            {"stage": step.stage, "step": step.number, "device_ns": timing.device_ns, "queue_ns": timing.queue_ns}
        )

    def on_close(self) -> None:
        # Not synchronize(): after a failed collective the GPU may never finish.
        deadline = time.monotonic() + _PATIENCE_AT_CLOSE_SECONDS
        while len(self._marks) > 1 and self._read_finished_marks() and time.monotonic() < deadline:
            time.sleep(0.001 * (len(self._marks) > 1))
