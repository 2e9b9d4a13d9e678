"""Times phases on the GPU's stream with pooled events, which are read only once they are done.

An event costs more than all else in a short step. So such a step has none at the edge of a stretch in no phase that has
been seen to take next to no time. Steps that are timed in full now and then show which stretches those are.
"""

import time
from collections import deque
from itertools import pairwise, starmap
from time import perf_counter_ns
from typing import Any

import torch

from torchprobe.common.tape import PAUSE, Edge
from torchprobe.common.torch_private import current_stream_id, elapsed_ms, is_capturing_graph, record_event
from torchprobe.events import ALWAYS, NEVER, Listener, Run, Step
from torchprobe.recording.pauses import OTHER
from torchprobe.rundir.files import FORMAT

_MAX_EVENTS = 4096
_READ_INTERVAL_NS = 50_000_000  # reading many steps at once is several times cheaper than reading each
_PATIENCE_AT_CLOSE_SECONDS = 10
_LONG_STEP_NS = 20_000_000
_STEPS_BETWEEN_FULL_TIMINGS = 64
_NOTABLE_NS, _NOTABLE_SHARE = 50_000, 0.03  # of a step; a stretch in no phase that takes less needs no event
_SAME_MOMENT_NS = 100_000
_CLOCK_DRIFT = 0.001  # the two clocks differ by less, so taking this off keeps the queue from growing on paper

Skipped = dict[int, Any]
"""The codes that need no event, by the length of the tape once each is on it."""
_NONE_SKIPPED: Skipped = {}


class _Timing:
    __slots__ = ("events", "lends_last_event", "lengths", "skipped", "step", "tape")

    def __init__(self, step: Step, skipped: Skipped, first_event: torch.cuda.Event) -> None:
        self.step, self.skipped, self.tape = step, skipped, step.codes
        self.events = [first_event]
        self.lengths = [0]
        """The length of the tape at each event but the last, which is at the step's end."""
        self.lends_last_event = False


class DeviceTimer(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._table = run.table("device")
        self._has_cuda = False
        self._device: int | None = None
        self._stream: torch.cuda.Stream | None = None
        self._stream_id: int | None = None
        self._pool: list[torch.cuda.Event] = []
        self._events_made = 0
        self._open: dict[Step, _Timing] = {}
        """The steps that have been timed from their start without a break."""
        self._ended: deque[_Timing] = deque()
        self._plans: dict[str, tuple[int, Skipped]] = {}
        """For each stage, the next step to time in full, and what the steps before it skip."""
        self._read_due_ns = self._queue_ns = self._queue_at_ns = 0

    def on_cuda_start(self) -> None:
        self._has_cuda = True

    def next_step(self, stage: str, number: int) -> int:
        return ALWAYS if self._has_cuda else NEVER

    def on_step_start(self, step: Step) -> None:
        device = self._device = self._run.device if self._device is None else self._device
        if device is None:
            return
        last = self._ended[-1] if self._ended else None
        if (stream_id := current_stream_id(device)) != self._stream_id:
            self._stream, self._stream_id, last = torch.cuda.current_stream(device), stream_id, None
        event: torch.cuda.Event | None
        is_shared = last and last.step.next_follows and not last.lends_last_event
        if last and is_shared and perf_counter_ns() - last.step.end_ns < _SAME_MOMENT_NS:
            event, last.lends_last_event = last.events[-1], True
        elif not (event := self._record()):
            return
        full_timing_due, skipped = self._plans.get(step.stage, (0, _NONE_SKIPPED))
        self._open[step] = _Timing(step, skipped if step.number < full_timing_due else _NONE_SKIPPED, event)

    def on_edge(self, step: Step) -> None:
        if timing := self._open.get(step):
            codes = step.codes
            if timing.skipped.get(len(codes)) != codes[-2] and (event := self._record()):
                timing.events.append(event)
                timing.lengths.append(len(codes))

    def on_step_end(self, step: Step) -> None:
        if step in self._open and (event := self._record()):
            timing = self._open.pop(step)
            timing.events.append(event)
            self._ended.append(timing)
            if step.end_ns >= self._read_due_ns:
                self._read_due_ns = step.end_ns + _READ_INTERVAL_NS
                self._read_finished_steps()

    def _record(self) -> torch.cuda.Event | None:
        """None, and the open steps are given up, during graph capture or when the GPU is too far behind."""
        if is_capturing_graph() or not (self._pool or self._refill_pool()):
            self._give_up_open_steps()
            return None
        event = self._pool.pop()
        record_event(event, self._stream)
        return event

    def _give_up_open_steps(self) -> None:
        while self._open:
            events = self._open.popitem()[1].events
            for lender in reversed(self._ended):
                if lender.events[-1] is events[0]:  # it has still to be read
                    lender.lends_last_event = False
                    del events[0]
                    break
            self._pool += events

    def _refill_pool(self) -> bool:
        if self._events_made < _MAX_EVENTS:
            self._events_made += 1
            self._pool.append(torch.cuda.Event(enable_timing=True))
        else:
            self._read_finished_steps()
        return bool(self._pool)

    def _read_finished_steps(self) -> None:
        rows = []
        while self._ended and self._ended[0].events[-1].query():
            timing = self._ended.popleft()
            events, step = timing.events, timing.step
            if step.codes is timing.tape and not step.empty:  # else the tape has been shortened
                rows.append(self._row(timing, list(starmap(elapsed_ms, pairwise(events)))))
            self._pool += events[:-1] if timing.lends_last_event else events
        if rows:
            self._table.extend(rows)

    def _row(self, timing: _Timing, stretches_ms: list[float]) -> dict[str, Any]:
        step = timing.step
        edges: list[Edge] = [(None, step.start_ns, None), *step.tape, (None, step.end_ns, None)]
        bounds = [*(length // 2 for length in timing.lengths), len(edges) - 1]
        device_ns, queue_ns = {OTHER: 0}, {}
        queued_ns = max(self._queue_ns - max(step.start_ns - self._queue_at_ns, 0), 0)
        for (first, last), stretch_ms in zip(pairwise(bounds), stretches_ms, strict=True):
            phase, since_ns, code = edges[first]
            if code == PAUSE:
                continue
            stretch_ns, host_ns = int(stretch_ms * 1e6), edges[last][1] - since_ns
            queued_ns = max(queued_ns + int(stretch_ns * (1 - _CLOCK_DRIFT)) - host_ns, 0)
            if last > first + 1:  # the stream's time beyond the host's time in the phase is put down to the rest
                at = first + (not phase)
                phase, in_phase_ns = edges[at][0], edges[at + 1][1] - edges[at][1]
                rest_ns = max(min(stretch_ns, host_ns) - in_phase_ns, 0)
                device_ns[OTHER] += rest_ns
                stretch_ns -= rest_ns
            part = phase or OTHER
            device_ns[part] = device_ns.get(part, 0) + stretch_ns
            queue_ns[part] = queued_ns
        self._queue_ns, self._queue_at_ns = queued_ns, step.end_ns
        if (total_ns := sum(device_ns.values())) >= _LONG_STEP_NS:
            self._plans.pop(step.stage, None)
        elif timing.skipped is _NONE_SKIPPED:
            self._plan(step, edges, stretches_ms, total_ns)
        return {
            "stage": step.stage,
            "step": step.number,
            "device_ns": device_ns,
            "queue_ns": queue_ns,
            "format": FORMAT,
        }

    def _plan(self, step: Step, edges: list[Edge], stretches_ms: list[float], total_ns: int) -> None:
        """From a step that has an event at every edge."""
        notable_ns = max(_NOTABLE_NS, _NOTABLE_SHARE * total_ns)
        skipped: Skipped = {}
        for at, stretch_ms in enumerate(stretches_ms):
            (phase, since_ns, code), (_, until_ns, next_code) = edges[at : at + 2]
            if not phase and max(stretch_ms * 1e6, until_ns - since_ns) < notable_ns:
                if type(code) is tuple:  # the end of a phase
                    skipped[2 * at] = code
                elif not at and type(next_code) is str:  # the start of the step's first phase
                    skipped[2] = next_code
        self._plans[step.stage] = step.number + min(step.number + 1, _STEPS_BETWEEN_FULL_TIMINGS), skipped

    def on_close(self) -> None:
        # Not synchronize(): after a failed collective the GPU may never finish.
        deadline = time.monotonic() + _PATIENCE_AT_CLOSE_SECONDS
        while self._ended and not is_capturing_graph() and time.monotonic() < deadline:
            self._read_finished_steps()
            time.sleep(0.001 * bool(self._ended))
