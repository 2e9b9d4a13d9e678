"""The Probe: starts the listeners, and closes whatever is open however the job ends."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any, overload

from torch.compiler import is_dynamo_compiling

from torchprobe.common.torch_private import never_compiled
from torchprobe.errors import InputError, OptionError
from torchprobe.events import TRAIN, Listener
from torchprobe.hooks.checkpoints import CheckpointTimer
from torchprobe.hooks.ready_made import ReadyMadeRanges
from torchprobe.lines.compilations import Compilations
from torchprobe.lines.listener import Lines
from torchprobe.listeners.device_timer import DeviceTimer
from torchprobe.listeners.garbage import GarbageRanges
from torchprobe.listeners.resident import ResidentMemory
from torchprobe.listeners.slow import SlowStepWindows
from torchprobe.listeners.stats import DeviceStats
from torchprobe.listeners.trace import TraceWindows
from torchprobe.listeners.triggers import Triggers
from torchprobe.liveness.listener import Liveness
from torchprobe.log import forget_warnings, harmless, warn_once
from torchprobe.memory.cycle_listener import CycleFinder
from torchprobe.memory.listener import MemoryWatcher
from torchprobe.nsight.listener import CaptureWindows
from torchprobe.options import Memory, Nsight, Options, Trace, resolve
from torchprobe.publish.destinations import destinations
from torchprobe.publish.listener import Publisher
from torchprobe.recording.dispatch import Listeners
from torchprobe.recording.ending import close_at_exit, jobs, sum_up
from torchprobe.recording.facts import settle_facts
from torchprobe.recording.ranges import profiler_attached
from torchprobe.recording.run import ActiveRun
from torchprobe.recording.span_kinds import cost_of_a_span
from torchprobe.recording.state import now
from torchprobe.recording.stepping import StepBlock, SteppedLoader
from torchprobe.recording.timeline import Timeline
from torchprobe.schedule import ScheduleLike, stage_name

_changing_probes = threading.RLock()


def _built_in_listeners(options: Options) -> list[Listener]:
    """Outermost first. The user's listeners follow them, and the GPU's timer is innermost of all."""
    wanted: list[tuple[type[Listener], object]] = [
        (Liveness, True),
        (Publisher, True),
        (Triggers, True),
        (CheckpointTimer, True),
        (ResidentMemory, True),
        (ReadyMadeRanges, options.ranges),
        (SlowStepWindows, any(schedule.slow_stages for schedule in options.schedules.values())),
        (CycleFinder, options.memory and options.memory.cycles),
        (MemoryWatcher, True),
        (CaptureWindows, True),
        (TraceWindows, True),
        (GarbageRanges, profiler_attached()),
        (DeviceStats, True),
        (Compilations, True),
        (Lines, True),  # the last inspector, since it takes the most early steps
    ]
    return [kind() for kind, is_wanted in wanted if is_wanted]


class Probe:
    """Records a job's steps, and says why it is slow, why it ran out of memory and why it is stuck.

        with tp.Probe() as probe:
            for batch in probe.steps(loader):
                ...

    Constructing it only checks the options. It starts with `with`, `start()` or `steps()`, and closes with the block,
    with `close()` or at exit. If it starts again, it adds to the same run directory and carries on counting.

    A schedule is text such as "10:13", "every 100" or "validation 0", a `range`, or a function of a `Step`. A flag of
    `torchprobe run` or a variable such as TORCHPROBE_TRACE overrides the option of that name.

    Args:
        output: the run directory. The default is a new one under `torchprobe-runs/`.
        capture: the schedule of Nsight Systems windows, or a `tp.Nsight`.
        trace: the schedule of `torch.profiler` windows, or a `tp.Trace`.
        snapshot: the schedule of GPU memory snapshots.
        memory: whether to explain out-of-memory errors, or a `tp.Memory`. It is on by default.
        stats: the schedule of device statistics. The default is "every 50".
        inspect: the schedule of the steps that pay for lines and allocation stacks. By default these are some early
            steps, and then as many as take less than 1% of the time.
        hang_after: the seconds without progress after which a hang is recorded, or "never". The default is 60, or
            ten times the longest step so far if that is more.
        ranks: those that capture, trace and take snapshots, such as 0, "0,8" or "0-3". The default is all.
        ranges: whether to add ranges inside DataLoaders and PyTorch Geometric.
        peak_flops: one GPU's peak FLOP/s, from which MFU is worked out.
        logger: where statistics also go: a Lightning logger, a SummaryWriter, a W&B run, the mlflow module, a URL,
            or a list of these. The default is the framework's loggers.
        upload: whether to send finished files to the loggers, or the URL to send them to.
        listeners: instances of your own `tp.Listener` subclasses.
        disable: whether to do nothing at all.
        start_step: the number of the first training step, for a job that resumes.
    """

    def __init__(
        self,
        *,
        output: str | Path | None = None,
        capture: ScheduleLike | Nsight | None = None,
        trace: ScheduleLike | Trace | None = None,
        snapshot: ScheduleLike | None = None,
        memory: bool | str | Memory | None = None,
        stats: ScheduleLike | None = None,
        inspect: ScheduleLike | None = None,
        hang_after: float | str | None = None,
        ranks: int | str | Sequence[int] | None = None,
        ranges: bool | None = None,
        peak_flops: float | None = None,
        logger: Any = None,
        upload: bool | str | None = None,
        listeners: Sequence[Listener] | None = None,
        disable: bool | None = None,
        start_step: int = 0,
    ) -> None:
        self._code = {name: value for name, value in locals().items() if name not in ("self", "start_step")}
        resolve(self._code)
        destinations(logger)
        if not isinstance(start_step, int) or start_step < 0:
            raise OptionError(f"start_step={start_step!r} is not a step number such as 1000.")
        self.directory: Path | None = None
        """The run directory, once the Probe has closed."""
        self.run: ActiveRun | None = None
        self.has_started = False
        self._next_numbers = {TRAIN: start_step}
        self._blocks = self._job_start_us = 0

    def __getstate__(self) -> dict[str, Any]:
        not_started = {"run": None, "_blocks": 0, "_job_start_us": 0}
        return {**self.__dict__, **not_started, "_next_numbers": dict(self._next_numbers)}

    @property
    def timeline(self) -> Timeline | None:
        """The open steps, which an adapter drives. It is None unless the Probe has started and is enabled."""
        run = self.run
        return run.timeline if run else None

    def steps[Batch](self, loader: Iterable[Batch], stage: str = TRAIN, accumulate: int = 1) -> SteppedLoader[Batch]:
        """Give the batches of `loader`, each inside a step that includes the wait for it.

        `stage` is "train", "validation" or any other name, and `accumulate` batches make one step.
        """
        return SteppedLoader(self.start, loader, stage, accumulate)

    @never_compiled
    def start(self, *, rank: tuple[int, int] | None = None, loggers: Iterable[Any] = ()) -> Probe:
        """Take over from any running Probe. An adapter passes its framework's rank, world size and loggers."""
        return self._start(rank, loggers, blocks=0)

    @never_compiled
    def _start(self, rank: tuple[int, int] | None, loggers: Iterable[Any], blocks: int) -> Probe:
        self._blocks += blocks
        if self in now.probes:
            if run := self.run:
                run.adopt(rank, loggers)
            return self
        options, notices = resolve(self._code)
        for other in [probe for probe in now.probes if not probe._blocks]:
            other.close(quietly=True)
        _prepare_process(os.getpid())
        with _changing_probes:
            if self in now.probes:
                return self
            self.has_started = True
            if not options.disable:
                with harmless("starting the Probe"):
                    self.run = self._make_run(options, rank, list(loggers))
            now.probes.append(self)
            now.switch_to(self.timeline)
        if run := self.run:
            for notice in notices if run.rank == 0 else ():
                warn_once(notice)
            run.about["span_ns"] = cost_of_a_span()
            run.start_listeners()
        return self

    def _make_run(self, options: Options, rank: tuple[int, int] | None, loggers: list[Any]) -> ActiveRun:
        listeners = Listeners(options.inspect)
        listeners.add(*_built_in_listeners(options))
        listeners.add(*options.listeners, users=True)
        listeners.add(DeviceTimer())
        listeners.on_change = now.changed
        self._job_start_us = self._job_start_us or jobs.start_of_the_next_us()
        timeline = Timeline(listeners, self._next_numbers)
        timeline.on_facts = settle_facts if options.listeners else None
        run = ActiveRun(dataclasses.replace(options, output=options.output or self.directory), timeline, rank, loggers)
        run.about["process_start_us"] = self._job_start_us
        return run

    @never_compiled
    def close(self, error: BaseException | None = None, *, quietly: bool = False) -> None:
        """End every step and window, and write what is left. `error` is what ended the job, if anything did."""
        with _changing_probes:
            if self not in now.probes or (self.run and self.run.is_finishing):
                return
            if run := self.run:
                run.is_finishing = True
        try:
            if run:
                run.finish(error, is_replaced=quietly)
        finally:
            with _changing_probes:
                self.run = None
                now.probes[:] = [probe for probe in now.probes if probe is not self]
                if not run or now.timeline is run.timeline:
                    now.switch_to(now.probes[-1].timeline if now.probes else None)
            if run:
                sum_up(run, explain_gaps=not (quietly or error))
                self.directory = run.directory if run.claimed else self.directory
                forget_warnings()

    def report(self) -> dict[str, Any]:
        """The report on a closed Probe's run, with the keys of `torchprobe report --json`."""
        return dict(self._views().report)

    def _repr_html_(self) -> str | None:
        """A notebook shows a closed Probe as its report."""
        from torchprobe.report.inline import inline_page

        return inline_page(self._views()) if self.directory and not self.run else None

    def _views(self) -> Any:
        from torchprobe.report.run_views import views

        if self.run or not self.directory:
            raise InputError("the Probe has no report: " + ("close it first." if self.run else "it recorded nothing."))
        return views(self.directory)

    def __enter__(self) -> Probe:
        return self._start(None, (), blocks=1)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._blocks = max(self._blocks - 1, 0)
        if not self._blocks:
            self.close(error)


def _start_default_probe() -> None:
    with _changing_probes:
        if not now.probes:
            Probe().start()


_step_blocks: dict[str, StepBlock] = {}


@overload
def step[Function: Callable[..., Any]](stage: Function, /) -> Function: ...
@overload
def step(stage: str = TRAIN) -> StepBlock: ...
@never_compiled
def step(stage: str | Callable[..., Any] = TRAIN) -> Any:
    """Mark a function or a `with` block as one step of `stage`, such as "train" or "validation".

    With no Probe running, a default one starts, and closes at exit.
    """
    if is_dynamo_compiling():
        return stage if callable(stage) else nullcontext()
    if not isinstance(stage, str):
        return step()(stage)
    if stage not in _step_blocks:
        _step_blocks[stage] = StepBlock(stage_name(stage), _start_default_probe)
    return _step_blocks[stage]


@cache
def _prepare_process(pid: int) -> None:
    close_at_exit()
    os.register_at_fork(after_in_child=_forget_the_parent)


def _forget_the_parent() -> None:
    global _changing_probes
    _changing_probes = threading.RLock()  # another thread of the parent may have held it
    for probe in now.probes:
        run, probe.run, probe._blocks, probe._job_start_us = probe.run, None, 0, 0
        if run:
            run.timeline.forget_steps()
            run.hooks.remove()
    now.reset()
