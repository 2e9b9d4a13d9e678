"""Folds finished steps into the rows of the run directory, a batch at a time."""

import math
import threading
from time import perf_counter_ns
from typing import Any

from torchprobe.log import harmless
from torchprobe.recording.open_step import OpenStep
from torchprobe.recording.pauses import GAP, pauses_by_part
from torchprobe.recording.timeline import Timeline
from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.writer import RankWriter

_WAIT_AT_FIRST_STEP_SECONDS, _WAIT_AT_CLOSE_SECONDS = 0.1, 5


class Recorder:
    """The training thread folds a full batch itself, and the clock thread folds what is left each second."""

    def __init__(self, timeline: Timeline, writer: RankWriter, epoch_offset_ns: int) -> None:
        self._timeline, self._writer, self._epoch_offset_ns = timeline, writer, epoch_offset_ns
        self._steps = writer.table("steps")
        self._folding = threading.RLock()
        self._has_rows = False

    def fold(self, patience_seconds: float = 0) -> None:
        """Leaves the work to another thread that is already at it."""
        if not self._folding.acquire(timeout=patience_seconds):
            return
        try:
            finished = self._timeline.finished
            if steps := [finished.popleft() for _ in range(len(finished))]:
                with harmless("recording steps"):
                    self._write(steps)
        finally:
            self._folding.release()

    def _write(self, steps: list[OpenStep]) -> None:
        listeners = self._timeline.listeners
        try:
            listeners.inspections.learn_pace(steps)
            listeners.call("on_steps", steps)
            self._hand_out_late_pauses(steps)
        finally:
            self._steps.extend(map(self._row, steps))
        self._write_outside_spans({})
        if not self._has_rows:  # a job that is killed in its second step leaves a run too
            self._has_rows = True
            self._writer.write_tables_later()
            self._writer.disk.give_a_moment(_WAIT_AT_FIRST_STEP_SECONDS)

    def _hand_out_late_pauses(self, steps: list[OpenStep]) -> None:
        """A listener may learn of a pause only after its step has ended. Each row takes the part that lies in it."""
        late = self._timeline.pauses.late
        for pause in [late.popleft() for _ in range(len(late))]:
            for step in steps:
                if step.end_ns > pause[1] and step.start_ns - step.gap_ns < pause[2]:
                    step.pauses = [*(step.pauses or ()), pause]
            if pause[2] > steps[-1].end_ns:
                late.append(pause)

    def _row(self, step: OpenStep) -> dict[str, Any]:
        host_ns, spans = step.fold_tape()
        row: dict[str, Any] = {
            "stage": step.stage,
            "step": step.number,
            "start_us": (step.start_ns + self._epoch_offset_ns) // 1000,
            "duration_ns": step.duration_ns,
            "gap_ns": step.gap_ns,
            "probe_ns": step.probe_ns,
            "host_ns": host_ns,
            "spans": spans | step.other_spans if step.other_spans else spans,
            "format": FORMAT,
        }
        for shape in step.batch_shapes:
            row["samples"] = row.get("samples", 0) + shape[0]
            if step.batch_has_tokens:
                row["tokens"] = row.get("tokens", 0) + math.prod(shape)
        if step.events:
            row["events"] = step.events
        if step.pauses:
            edges = [(GAP, step.start_ns - step.gap_ns, None), (None, step.start_ns, None), *step.tape]
            row["pauses_ns"] = pauses_by_part(step.pauses, edges, step.end_ns)
        if step.trial:
            row["trial"] = step.trial
        return row | step.facts if step.facts else row

    def _write_outside_spans(self, row: dict[str, Any]) -> None:
        outside = self._timeline.outside_spans
        if outside or row:
            self._writer.table("outside").append({"spans": {name: outside.pop(name) for name in tuple(outside)}, **row})

    def finish(self, closing_ns: int) -> None:
        """Write the last rows, and one for the time from the last step to `closing_ns` and from there to now."""
        self.fold(_WAIT_AT_CLOSE_SECONDS)
        if not (self._has_rows or self._writer.claimed_folder):
            return
        timeline, end_ns = self._timeline, perf_counter_ns()
        gap_ns = closing_ns - timeline.idle_since_ns
        last = {
            "end_us": (end_ns + self._epoch_offset_ns) // 1000,
            "gap_ns": gap_ns,
            "probe_ns": timeline.probe_ns + end_ns - closing_ns,
            "pauses_ns": pauses_by_part(
                [*timeline.pauses.take(), *timeline.pauses.late], [(GAP, closing_ns - gap_ns, None)], closing_ns
            ),
        }
        self._write_outside_spans(last)
