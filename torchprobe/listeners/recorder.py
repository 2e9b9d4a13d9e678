"""Writes a row for every step."""

import time
from time import perf_counter_ns
from typing import Any

from torchprobe.common.resident import add_resident_bytes
from torchprobe.common.torch_private import frames_compiled
from torchprobe.events import Listener, Step
from torchprobe.log import harmless
from torchprobe.recording.run import Run
from torchprobe.recording.spans import Span

_RSS_INTERVAL_NS = 20_000_000


class Recorder(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._steps = run.table("steps")
        self._outside_spans = run.timeline.outside_spans
        self._epoch_offset_ns = time.time_ns() - perf_counter_ns()
        self._rss_due_ns = 0
        self._frames_compiled = frames_compiled()
        run.about["span_ns"] = self._cost_of_a_span()

    def _cost_of_a_span(self, repeats: int = 100) -> int:
        sample = Span("calibration", None, None, None, None)
        start = perf_counter_ns()
        for _ in range(repeats):
            sample._enter_timed()
            sample._exit_timed(None, None, None)
        self._outside_spans.clear()
        return (perf_counter_ns() - start) // repeats

    def on_step_end(self, step: Step) -> None:
        if step.empty:
            return
        row: dict[str, Any] = {
            "stage": step.stage,
            "step": step.number,
            "start_us": (step.start_ns + self._epoch_offset_ns) // 1000,
            "duration_ns": step.duration_ns,
            "gap_ns": step.gap_ns,
            "probe_ns": step.probe_ns,
            "host_ns": step.host_ns,
            "spans": step.spans,
            **step.facts,
        }
        if (compiled := frames_compiled()) != self._frames_compiled:
            step.events["compile"] = max(compiled - self._frames_compiled, 1)
            self._frames_compiled = compiled
        if step.events:
            row["events"] = step.events
        if step.start_ns >= self._rss_due_ns:
            if not self._rss_due_ns:
                with harmless("writing the run directory"):
                    _ = self._run.folder  # so that a job killed in its first second leaves a run
            self._rss_due_ns = step.start_ns + _RSS_INTERVAL_NS
            add_resident_bytes(row)
        self._steps.append(row)
        if self._outside_spans:
            self._write_outside_spans()

    def on_close(self) -> None:
        if self._outside_spans and self._run.claimed:
            self._write_outside_spans()

    def _write_outside_spans(self) -> None:
        self._run.table("outside").append({"spans": self._outside_spans})
        self._outside_spans.clear()
