"""GPU memory in each step's row, scheduled snapshots, the early warning, and snapshots when memory runs out."""

from collections.abc import Callable
from pathlib import Path
from time import time_ns

import torch

from torchprobe.events import Listener, Run, Step
from torchprobe.log import harmless, warn_once
from torchprobe.memory import allocator
from torchprobe.memory.files import collector_paused, save_snapshot
from torchprobe.memory.history import history
from torchprobe.memory.journal import Journal
from torchprobe.memory.oom import Watch, watches
from torchprobe.memory.risk import Risk
from torchprobe.options import Memory
from torchprobe.rundir.files import safe_name


class MemoryWatcher(Listener):
    """Waits for the job to start CUDA, so that until then, and on a CPU, steps cost nothing."""

    def on_start(self, run: Run) -> None:
        self._run = run
        self._started = False
        allocator.when_cuda_starts(self._start)

    def _start(self) -> None:
        self._started = True
        listener = _DeviceMemory()
        self._run.add_listener(listener)
        listener.on_start(self._run)

    def on_close(self) -> None:
        allocator.stop_waiting(self._start)
        if not self._started and self._run.windows("snapshot").possible and self._run.selected:
            warn_once("`snapshot` saved nothing: memory snapshots need CUDA, and the job never used it.")


class _DeviceMemory(Listener, Watch):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._watching = run.options.memory is not None
        self._settings = run.options.memory or Memory()
        self._snapshots = run.windows("snapshot")
        self._risk = Risk()
        self._retries = 0
        if torch.cuda.is_initialized():  # it is not yet, if the job has only now started it
            self._retries = allocator.usage(torch.cuda.current_device() if run.device is None else run.device).retries
        self._warned = self._ran_out = False
        self.flamegraph = self._settings.flamegraph
        self.journal = Journal()
        self._note = self.journal.moments.append
        if self._watching:
            watches.open(self)
            history.want(self, self._settings)
        if step := run.step:  # CUDA started in the middle of it
            self.on_step_start(step)

    @property
    def directory(self) -> Path:
        return self._run.directory

    @property
    def rank(self) -> int:
        return self._run.rank

    def save(self, name: str, write: Callable[[Path], object]) -> Path:
        return self._run.save(name, write)

    def alarm(self) -> None:
        self._ran_out = True
        self._risk.raise_alarm()
        history.want(self, self._settings)

    def on_step_start(self, step: Step) -> None:
        watches.moved_on()
        if self._is_due(step) or (
            self._watching and (self._settings.stacks != "auto" or self._risk.is_high(step.stage))
        ):
            history.want(self, self._settings)
        elif not (step.parent and self._is_due(step.parent)):
            history.release(self)
        self._note((time_ns(), step.stage, step.number, step.phase))

    def on_phase(self, step: Step, phase: str | None) -> None:
        self._note((time_ns(), step.stage, step.number, phase))

    def on_step_end(self, step: Step) -> None:
        device = self._run.device
        if device is not None and not step.empty:
            self._measure(step, device)
            if self._is_due(step) and "error" not in step.events:
                self._take_snapshot(step)
        if not (step.parent or step.next_follows):
            self._note((time_ns(), None, None, None))
            if self._watching:  # nothing is measured between steps, where a whole unmarked evaluation may run
                history.want(self, self._settings)

    def on_error(self, error: BaseException) -> None:
        if self._watching:
            watches.raised(error)

    def on_close(self) -> None:
        watches.close(self)
        history.release(self, patiently=True)

    def _is_due(self, step: Step) -> bool:
        return self._snapshots.possible and self._snapshots.wants(step) and self._run.selected

    def _measure(self, step: Step, device: int) -> None:
        usage = allocator.usage(device)
        facts = step.facts
        facts["allocated_bytes"], facts["reserved_bytes"], facts["peak_bytes"], _ = usage
        if usage.retries > self._retries:
            step.events["alloc_retry"] = usage.retries - self._retries
        self._retries = usage.retries
        ran_out, self._ran_out = self._ran_out, False
        if not self._watching or ran_out or "error" in step.events:
            return
        watches.recovered()
        self.journal.device = device
        trend = self.journal.trends[step.stage]
        trend.add(usage.allocated)
        grew = self._risk.update(step.stage, device, usage)
        if grew and not self._warned and (warning := self._risk.leak_warning(step.stage, trend, usage)):
            self._warned = True
            warn_once(warning)

    @collector_paused()
    def _take_snapshot(self, step: Step) -> None:
        step.events["window"] = 1
        with harmless(allocator.WATCHING):
            allocator.require_native_backend()
            context = self.journal.context(self.rank, self.journal.now())
            name = safe_name(f"snapshot-{step.stage}-{step.number}")
            save_snapshot(self.save, name, allocator.take_snapshot(), context, self.flamegraph)
        if self._settings.reset_history:
            history.restart()
