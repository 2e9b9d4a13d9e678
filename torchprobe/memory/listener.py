"""GPU memory in the steps' rows, scheduled snapshots, the early warning, and snapshots when memory runs out."""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from math import prod
from pathlib import Path

import torch

from torchprobe.common.allocator_totals import AllocatorTotals, allocator_totals
from torchprobe.events import ALWAYS, NEVER, Event, Listener, Run, Step
from torchprobe.log import harmless, warn_once
from torchprobe.options import Memory
from torchprobe.rundir.files import safe_name

from . import allocator
from .failure import frames_from
from .files import collector_paused, save_snapshot, spare_disk_thread, take_census
from .history import history
from .inspector import MemoryInspector
from .journal import Journal
from .oom import OomDestination, ooms
from .risk import ReadingPace, Risk

_STEPS_READ_AFTER_RETRY = 10
_FAILED_STEPS_KEPT = 256


class _RunFolder(OomDestination):
    def __init__(self, run: Run, journal: Journal, flamegraph: bool, on_failure: Callable[[], None]) -> None:
        super().__init__(journal, flamegraph)
        self._run = run
        self._place = run.options.output or object()
        self._on_failure = on_failure
        self.is_closed = False

    @property
    def place(self) -> Hashable:
        return self._place

    @property
    def rank(self) -> int:
        return self._run.rank

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        return self._run.save(name, write)

    def on_failure(self) -> None:
        self._on_failure()

    def in_background(self, job: Callable[[], object]) -> None:
        (spare_disk_thread().submit if self.is_closed else self._run.in_background)(job)


class MemoryWatcher(Listener):
    """Hears no step until the job starts CUDA, and afterwards only those after which it reads the totals."""

    def on_start(self, run: Run) -> None:
        self._run = run
        self._watching = run.options.memory is not None
        self._settings = run.options.memory or Memory()
        self._snapshots = run.windows("snapshot")
        self._journal = Journal(run)
        self._folder = _RunFolder(run, self._journal, self._settings.flamegraph, self._after_failure)
        self._risk, self._pace = Risk(), ReadingPace()
        self._inspector: MemoryInspector | None = None
        self._unheard_step: Step | None = None
        """The step in the middle of which CUDA started."""
        self._failed_steps: deque[tuple[str, int]] = deque(maxlen=_FAILED_STEPS_KEPT)
        """Those in which memory ran out, so that their batches are not taken to have fitted."""
        self._totals: AllocatorTotals | None = None
        self._numbers: dict[str, int] = {}
        """The number of each stage's next step, when the totals were last read."""
        self._retries = self._steps_to_read = 0
        self._has_cuda = self._has_warned = self._ran_out = False

    def on_cuda_start(self) -> None:
        run = self._run
        if torch.cuda.is_initialized():  # it is not yet, if the job has only now started it
            self._retries = allocator_totals(torch.cuda.current_device() if run.device is None else run.device).retries
        self._has_cuda, self._unheard_step = True, run.step
        if self._watching:
            ooms.open(self._folder)
            history.want(self, self._settings)
            self._inspector = MemoryInspector(run, self._journal, self._settings)
            run.add_listener(self._inspector)

    def next_step(self, stage: str, number: int) -> int:
        if not self._has_cuda:
            return NEVER
        if self._wants_stacks(stage) or history.is_recording or self._steps_to_read > 0:
            return ALWAYS
        return min(self._pace.next_step(stage, number), self._snapshots.next_step(stage, number))

    def on_step_start(self, step: Step) -> None:
        if not self._has_cuda:
            return
        ooms.moved_on()
        if self._unheard_step:
            self._journal.note_step(self._unheard_step, has_ended_now=False)
            self._unheard_step = None
        if self._wants_stacks(step.stage) or self._is_due(step):
            history.want(self, self._settings)
        elif not (step.parent and (self._is_due(step.parent) or self._wants_stacks(step.parent.stage))):
            history.release(self)

    def on_step_end(self, step: Step) -> None:
        if not self._has_cuda:
            return
        self._unheard_step = None
        if history.is_recording:
            self._journal.note_step(step)
        if (device := self._run.device) is not None and not step.empty:
            self._read_totals(step, device)
            if self._is_due(step) and Event.ERROR not in step.events:
                self._take_snapshot(step)
        if self._wants_stacks(step.stage):  # what grows may be allocated between steps
            history.want(self, self._settings)
        elif not (step.parent or self._snapshots.next_step(step.stage, step.number + 1) == step.number + 1):
            history.release(self)

    def on_steps(self, steps: Sequence[Step]) -> None:
        if self._inspector:
            failed = set(self._failed_steps.copy())
            fitted = [step for step in steps if (step.stage, step.number) not in failed] if failed else steps
            for stage, shapes in {(step.stage, step.batch_shapes) for step in fitted}:
                if shapes:
                    self._journal.stages[stage].note_largest(max(shapes, key=prod))
            self._inspector.write_limits()

    def on_error(self, error: BaseException) -> None:
        if self._watching:
            ooms.raised(error)

    def on_close(self) -> None:
        if not self._has_cuda and self._snapshots.possible and self._run.selected:
            warn_once("`snapshot` saved nothing: memory snapshots need CUDA, and the job never used it.")
        if self._inspector:
            self._inspector.write_limits()
        ooms.close(self._folder, ended_well=self._run.error is None)
        self._folder.is_closed = True
        history.release(self, patiently=True)

    def _after_failure(self) -> None:
        self._ran_out = True
        if step := self._run.step:
            self._failed_steps.append((step.stage, step.number))
        self._risk.record_for()
        history.want(self, self._settings)
        self._run.reschedule()

    def _wants_stacks(self, stage: str) -> bool:
        return self._watching and (self._settings.stacks != "auto" or self._risk.is_high(stage))

    def _is_due(self, step: Step) -> bool:
        return self._snapshots.possible and self._snapshots.wants(step) and self._run.selected

    def _read_totals(self, step: Step, device: int) -> None:
        totals, before = allocator_totals(device), self._totals
        facts, journal = step.facts, self._journal
        facts["allocated_bytes"], facts["reserved_bytes"], facts["peak_bytes"], _ = self._totals = totals
        unread = self._pace.note_reading(step.stage, step.number, step.duration_ns)
        self._steps_to_read -= 1
        if totals.retries > self._retries:
            step.events[Event.ALLOC_RETRY] = totals.retries - self._retries
            self._steps_to_read = _STEPS_READ_AFTER_RETRY
        self._retries = totals.retries
        ran_out, self._ran_out = self._ran_out, False
        if not self._inspector or ran_out or Event.ERROR in step.events:
            return
        ooms.recovered()
        record, trend = journal.stages[step.stage], journal.trends[step.stage]
        if before and journal.last_totals and journal.last_totals[0] == step.stage and record.profile:
            record.peak_rise += max(totals.peak - before.peak, 0) if self._other_stages_were_idle(step.stage) else 0
        if step.batch_shapes:
            record.note_shape(max(step.batch_shapes, key=prod))
        trend.add(totals.allocated, unread)
        grew = self._risk.update(step.stage, step.number, device, totals)
        journal.device, journal.last_totals = device, (step.stage, step.number, totals.allocated)
        journal.first_usable = journal.first_usable or self._risk.usable
        self._inspector.usable = self._risk.usable
        self._numbers = {stage: self._run.next_number(stage) for stage in journal.trends}
        if grew and not self._has_warned:
            step_peak = max(totals.peak, self._inspector.step_peak(step.stage, totals.allocated))
            if warning := self._risk.leak_warning(step.stage, trend, step_peak):
                self._has_warned = True
                warn_once(warning)

    def _other_stages_were_idle(self, stage: str) -> bool:
        return all(other == stage or self._run.next_number(other) == number for other, number in self._numbers.items())

    @collector_paused()
    def _take_snapshot(self, step: Step) -> None:
        step.events[Event.WINDOW] = 1
        with harmless(allocator.WATCHING):
            allocator.require_native_backend()
            raw, moment = allocator.take_snapshot(), self._journal.now()._replace(stage=step.stage, step=step.number)
            context = self._journal.context(self._run.rank, moment)
            take_census(context, raw, self._run.device, frames_from(sys._getframe(1)))
            save_snapshot(self._folder, safe_name(f"snapshot-{step.stage}-{step.number}"), raw, context)
        if self._settings.reset_history:
            history.restart()
