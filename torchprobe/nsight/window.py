"""Opens and closes an Nsight window: cudaProfilerStart/Stop, and the NVTX range that our own nsys waits for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import never_compiled
from torchprobe.log import harmless
from torchprobe.nsight.session import TRIGGER_DOMAIN, TRIGGER_RANGE, Session, current_session
from torchprobe.nsight.termination import before_dying_of_sigterm
from torchprobe.recording.blocks import Block, Function
from torchprobe.recording.ranges import start_range
from torchprobe.recording.run import Run
from torchprobe.recording.state import now
from torchprobe.rundir import ranks
from torchprobe.rundir.files import RUNS_FOLDER


def _running() -> Run | None:
    return now.probes[-1].run if now.probes else None


def _ledger(session: Session | None) -> AbstractContextManager[list[Any]]:
    """Held while the trigger moves, so that no other rank's moves meanwhile."""
    return session.ledger() if session else nullcontext([])


class _Window:
    """Windows that overlap within a process are one window, named by the first."""

    def __init__(self) -> None:
        self._end_trigger: Callable[[], None] | None = None
        self._device: int | None = None
        self._in_ledger = False
        self._sigterm_guard = Handle()

    def open(self, label: str) -> None:
        now.windows += 1
        if now.windows == 1:
            self._end_trigger, self._device, self._in_ledger = None, None, False
            self.relabel(label)
            now.changed()

    def relabel(self, label: str) -> None:
        """Also starts what could not be started before."""
        if now.windows != 1:
            return
        with harmless("cudaProfilerStart"):
            self._start_cuda_profiler()
        with harmless("opening an Nsight window"):
            session, run = current_session(), _running()
            with _ledger(session) as entries:
                if session:
                    rank = run.rank if run else ranks.current_rank()[0]
                    folder = (
                        run.folder if run else Path(RUNS_FOLDER, ranks.default_run_name(), f"rank{rank}").absolute()
                    )
                    session.enter(entries, rank, label, folder)
                    self._in_ledger = True
                if not self._end_trigger:
                    self._end_trigger = start_range(TRIGGER_DOMAIN, TRIGGER_RANGE)
                    if session:
                        self._sigterm_guard = before_dying_of_sigterm(self._end_trigger)

    def _start_cuda_profiler(self) -> None:
        # Among several ranks, the current device is not this rank's own until the job has used CUDA.
        ready = torch.cuda.is_initialized() or (ranks.current_rank()[1] == 1 and torch.cuda.is_available())
        if ready and self._device is None:
            run = _running()
            device = run.device if run and run.device is not None else torch.cuda.current_device()
            self._at_rest(device, torch.cuda.profiler.start)
            self._device = device

    @staticmethod
    def _at_rest(device: int, switch: Callable[[], None]) -> None:
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize()
            switch()

    def close(self) -> None:
        if not now.windows:  # opened before a fork
            return
        now.windows -= 1
        if now.windows:
            return
        now.changed()
        if self._device is not None:
            with harmless("cudaProfilerStop"):
                self._at_rest(self._device, torch.cuda.profiler.stop)
        with harmless("closing an Nsight window"):
            session, run = current_session() if self._in_ledger else None, _running()
            with _ledger(session) as entries:
                if self._end_trigger:
                    self._end_trigger()
                self._sigterm_guard.remove()
                report = session.leave(entries) if session else None
            if report and run:
                run.publish(report)


window = _Window()


class Capture(Block):
    __slots__ = ("_opened",)

    def __init__(self) -> None:
        self._opened: list[bool] = []

    @never_compiled
    def __enter__(self) -> None:
        run = _running()
        self._opened.append(not now.disabled and (run is None or run.selected))
        if self._opened[-1]:
            self._excuse_the_step()
            window.open("capture")

    @never_compiled
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._opened.pop():
            window.close()
            self._excuse_the_step()

    @staticmethod
    def _excuse_the_step() -> None:
        if now.timeline:
            now.timeline.note("window")


@overload
def capture() -> Capture: ...
@overload
def capture(function: Function, /) -> Function: ...
@never_compiled
def capture(function: Any = None, /) -> Any:
    """One Nsight window, as a block or a decorator."""
    if is_dynamo_compiling():
        return function or nullcontext()
    return Capture()(function) if function else Capture()
