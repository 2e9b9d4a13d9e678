"""The Probe: starts the listeners, and closes whatever is open however the job ends."""

from __future__ import annotations

import atexit
import dataclasses
import importlib
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing import util as multiprocessing_util
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from torchprobe.common.torch_private import never_compiled
from torchprobe.errors import OptionError
from torchprobe.events import TRAIN, Listener
from torchprobe.listeners.defaults import built_in_listeners
from torchprobe.log import forget_warnings, harmless, say, warn_once
from torchprobe.options import Memory, Nsight, Trace, resolve
from torchprobe.publish.destinations import destinations
from torchprobe.recording.dispatch import Listeners
from torchprobe.recording.run import Run
from torchprobe.recording.state import now
from torchprobe.recording.stepping import SteppedLoader
from torchprobe.recording.timeline import Timeline
from torchprobe.recording.windows import warn_of_unreached
from torchprobe.schedule import ScheduleLike

Batch = TypeVar("Batch")


class Probe:
    """Times steps, watches memory and opens windows. The options are described in docs/options.md.

    Constructing it only checks the options. It starts with `with`, `start()` or `steps()`, and closes with the block,
    with `close()` or at exit. If it starts again, it adds to the same run directory and carries on counting.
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
        self.run: Run | None = None
        self.has_started = False
        self._next_numbers = {TRAIN: start_step}
        self._blocks = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "run": None, "_blocks": 0, "_next_numbers": dict(self._next_numbers)}

    @property
    def timeline(self) -> Timeline | None:
        """None unless the Probe has started and is enabled."""
        return self.run.timeline if self.run else None

    def steps(self, loader: Iterable[Batch], stage: str = TRAIN, accumulate: int = 1) -> SteppedLoader[Batch]:
        """The batches of `loader`, each in a step that includes the wait for it; `accumulate` of them to a step."""
        return SteppedLoader(self, loader, stage, accumulate)

    @never_compiled
    def start(self, *, rank: tuple[int, int] | None = None, loggers: Iterable[Any] = ()) -> Probe:
        """Take over from any running Probe. An adapter passes its framework's rank, world size and loggers."""
        if self in now.probes:
            if self.run:
                self.run.adopt(rank, loggers)
            return self
        options, notices = resolve(self._code)
        for other in [probe for probe in now.probes if not probe._blocks]:
            other.close(quietly=True)
        _prepare_for_exit(os.getpid())
        now.probes.append(self)
        self.has_started = True
        if not options.disable:
            with harmless("starting the Probe"):
                options = dataclasses.replace(options, output=options.output or self.directory)
                self.run = Run(options, Timeline(Listeners(), self._next_numbers), rank, list(loggers))
        _switch_to_running_probe()
        if run := self.run:
            for notice in notices if run.rank == 0 else ():
                warn_once(notice)
            for listener in built_in_listeners(options):
                run.timeline.listeners.add(listener)
            for listener in options.listeners:
                run.timeline.listeners.add(listener, may_hang=True)
            run.timeline.listeners.call("on_start", run)
        return self

    @never_compiled
    def close(self, error: BaseException | None = None, *, quietly: bool = False) -> None:
        """End every step and window, and write what is left. `error` is what ended the job, if anything did."""
        if self not in now.probes:
            return
        run = self.run
        try:
            if run:
                if error:
                    run.timeline.report(error)
                run.timeline.close()
        finally:
            self.run = None
            now.probes.remove(self)
            _switch_to_running_probe()
            if run:
                run.close()
        if run:
            self.directory = run.directory if run.claimed else self.directory
            with harmless("summing up the run"):
                _sum_up(run, explain_gaps=not (quietly or error))
            forget_warnings()

    def __enter__(self) -> Probe:
        self.start()
        self._blocks += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._blocks = max(self._blocks - 1, 0)
        if not self._blocks:
            self.close(error)


def _switch_to_running_probe() -> None:
    timeline = now.probes[-1].timeline if now.probes else None
    if timeline:
        timeline.make_current()
    else:
        now.forget_timeline()
    now.changed()


def _sum_up(run: Run, explain_gaps: bool) -> None:
    steps_run = run.timeline.steps_run()
    if explain_gaps and not steps_run and not run.timeline.delegated:
        warn_once(
            "the Probe closed with no steps. Mark them with probe.steps(loader) or tp.step, outside compiled code; "
            "`torchprobe run` finds them by itself where a torch.optim optimizer steps."
        )
    elif explain_gaps and run.selected and steps_run:
        for kind in ("capture", "trace", "snapshot"):
            warn_of_unreached(run.windows(kind), steps_run)
    if steps_run and run.rank == 0 and run.claimed and run.directory.is_dir():
        from torchprobe.report.summary import closing_summary

        if summary := closing_summary(run.directory):
            say(summary)


def _close_at_exit() -> None:
    fatal = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for probe in now.probes[::-1]:
        probe.close(fatal)
    if type(fatal) is KeyboardInterrupt:
        # Python ends by SIGINT only if the last source that it evaluated did, and our imports have evaluated more.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _close_while_sending_works() -> None:
    """Only if the main thread, which has just ended, was the one that trained."""
    run = now.probes[-1].run if now.probes else None
    sends = run and (run.options.upload or run.options.logger is not None)
    if run and sends and now.thread == threading.get_ident() and (run.timeline.steps_run() or run.claimed):
        _close_at_exit()


@cache
def _prepare_for_exit(pid: int) -> None:
    atexit.register(_close_at_exit)
    with harmless("preparing to upload at exit"), suppress(RuntimeError):  # Python may be shutting down already
        # Clients of S3 and the like need thread pools, which Python stops before atexit. This hook runs before that.
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(_close_while_sending_works)  # type: ignore[attr-defined]
    # A forked multiprocessing worker leaves without running atexit.
    multiprocessing_util.Finalize(None, _close_at_exit, exitpriority=100)
    os.register_at_fork(after_in_child=_forget_the_parent)


def _forget_the_parent() -> None:
    for probe in now.probes:
        probe.run, probe._blocks = None, 0
    now.reset()
