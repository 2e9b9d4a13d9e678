"""Records the lines that the time goes to, in the training thread and in loader workers, and the lines that sync."""

import threading
from collections import Counter
from typing import Any

from torchprobe.common.patches import Handle
from torchprobe.events import NEVER, Listener, Run, Step
from torchprobe.lines import switch_interval
from torchprobe.lines.sampler import Sampler, StackSample
from torchprobe.lines.stack_numbers import StackNumbers
from torchprobe.lines.syncs import SyncWatch
from torchprobe.lines.workers import WorkerSamples
from torchprobe.log import harmless

_SAMPLES_A_STEP = 10
_MIN_INTERVAL_NS, _MAX_INTERVAL_NS = 400_000, 10_000_000
_MIN_SAMPLED_GAP_NS = 200_000
# Of a stage's inspected steps on a GPU, these look for syncs instead of lines.
_EARLY_SYNC_TURNS = (3, 6, 9)
_SYNC_TURN_PERIOD = 32
_MAX_SYNC_ROWS = 200


class Lines(Listener):
    early_inspections = 48
    """Enough for a few hundred samples, which give a line's share to within a few points."""

    def on_start(self, run: Run) -> None:
        self._run = run
        self._tables = {name: run.table(name) for name in ("stacks", "samples", "syncs")}
        self._numbers = StackNumbers()
        self._turns: Counter[str] = Counter()
        self._usual_ns: dict[str, int] = {}
        self._worker_us: Counter[str] = Counter()
        self._watch: SyncWatch | None = None
        self._sync_rows_left = _MAX_SYNC_ROWS
        self._is_sampling_a_gap = False
        self._writing = threading.RLock()  # a signal handler may close the Probe at any point
        self._handle = Handle()
        self._sampler = Sampler(run, self._numbers)
        self._workers: WorkerSamples | None = None
        if run.options.inspect is None or run.options.inspect:
            switch_interval.hide_from_the_job(self._handle)
            self._workers = WorkerSamples(self._handle)

    def next_step(self, stage: str, number: int) -> int:
        return number if self._is_sampling_a_gap else NEVER

    def on_step_start(self, step: Step) -> None:
        if self._is_sampling_a_gap:
            self._is_sampling_a_gap = False
            self._sampler.stop_inspecting()

    def on_inspect_start(self, step: Step) -> None:
        self._is_sampling_a_gap = False
        turn, was_asked_for = self._turns[step.stage], self._run.options.inspect is not None
        is_sync_turn = was_asked_for or turn in _EARLY_SYNC_TURNS or (turn + 1) % _SYNC_TURN_PERIOD == 0
        if is_sync_turn and self._sync_rows_left and (device := self._run.device) is not None:
            self._watch = SyncWatch(step, device, self._numbers)
        if self._watch and not was_asked_for:
            self._sampler.stop_inspecting()
        else:
            interval_ns = self._usual_ns.get(step.stage, 0) // _SAMPLES_A_STEP
            self._sampler.start_inspecting(min(max(interval_ns, _MIN_INTERVAL_NS), _MAX_INTERVAL_NS))
        if self._watch:
            self._watch.start()

    def on_inspect_end(self, step: Step) -> None:
        watch, self._watch = self._watch, None
        if watch:
            with harmless("watching a step for GPU syncs"):
                self._keep_syncs(watch.finish())
        if not step.empty:
            self._turns[step.stage] += 1
            # It follows a shorter step at once and a longer one slowly, so that a stall does not thin the samples.
            took_ns = step.duration_ns + step.gap_ns
            self._usual_ns[step.stage] = min(took_ns, 2 * self._usual_ns.get(step.stage, took_ns))
        # A loop that works between its steps has lines there too.
        self._is_sampling_a_gap = step.gap_ns >= _MIN_SAMPLED_GAP_NS and not step.empty
        self._sampler.stop_inspecting(after_ns=2 * step.gap_ns * self._is_sampling_a_gap)

    def on_tick(self) -> None:
        self._write()

    def on_fork(self) -> None:
        switch_interval.restore()

    def on_close(self) -> None:
        if self._watch:
            self._watch.stop()
        self._sampler.stop()
        try:
            self._write()
        finally:
            with self._writing:
                self._workers = None
                self._handle.remove()

    def _keep_syncs(self, row: dict[str, Any] | None) -> None:
        if row:
            self._sync_rows_left -= 1
            self._tables["syncs"].append(row)

    def _write(self) -> None:
        with self._writing:
            for microseconds, stack in self._workers.take() if self._workers else ():
                self._worker_us[str(self._numbers.number(stack))] += microseconds
            if not self._run.claimed:  # samples alone are no reason to make a run directory
                return
            waiting = self._sampler.samples
            samples = [waiting.popleft() for _ in range(len(waiting))]
            if new_stacks := self._numbers.take_new():
                self._tables["stacks"].append(new_stacks)
            if samples:
                self._tables["samples"].append(self._row(samples))

    def _row(self, samples: list[StackSample]) -> dict[str, Any]:
        first_ns = samples[0].at_ns
        places = list(dict.fromkeys(sample.place for sample in samples))
        workers, self._worker_us = self._worker_us, Counter()
        return {
            "start_us": (first_ns + self._run.epoch_offset_ns) // 1000,
            "places": places,
            "after_us": [(sample.at_ns - first_ns) // 1000 for sample in samples],
            "weight_us": [sample.weight_ns // 1000 for sample in samples],
            "cpu_percent": [sample.cpu_percent for sample in samples],
            "stack": [sample.stack for sample in samples],
            "place": [places.index(sample.place) for sample in samples],
            "flags": [sample.flags for sample in samples],
            **({"workers_us": dict(workers)} if workers else {}),
        }
