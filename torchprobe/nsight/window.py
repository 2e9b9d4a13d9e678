"""Opens and closes an Nsight window: cudaProfilerStart/Stop, and the NVTX range that our own nsys waits for."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from torchprobe.common import cuda_start
from torchprobe.common.gpu_wait import wait_for_gpu
from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import never_compiled
from torchprobe.events import Event, Run
from torchprobe.log import harmless, warn_once
from torchprobe.nsight.booking import Booking
from torchprobe.nsight.session import TRIGGER_DOMAIN, TRIGGER_RANGE, Report, Session, Share, current_session
from torchprobe.nsight.termination import before_dying_of_sigterm
from torchprobe.recording.blocks import Block
from torchprobe.recording.ranges import start_range
from torchprobe.recording.state import now
from torchprobe.rundir import ranks
from torchprobe.rundir.files import RUNS_FOLDER

GPU_WAIT_SECONDS = 10.0


def _running() -> Run | None:
    return now.probes[-1].run if now.probes else None


def _ledger(session: Session | None) -> AbstractContextManager[list[Report]]:
    """Held while the trigger moves, so that no other rank's moves meanwhile."""
    return session.ledger() if session else nullcontext([])


def _book(session: Session, reports: list[Report], label: str) -> Booking:
    run = _running()
    rank = run.rank if run else ranks.current_rank()[0]
    guess = Path((run and run.options.output) or Path(RUNS_FOLDER, ranks.default_run_name()), f"rank{rank}").absolute()
    share = Share(rank=rank, label=label, folder=str(guess), folder_is_known=False, is_open=True)
    return Booking(session, reports, share, lambda: run.folder if run else guess)


def _comes_to_rest(device: int) -> bool:
    """Wait for the device's queued work, so that the window's edge lies between kernels. False if it is stuck."""
    return torch.cuda.is_current_stream_capturing() or wait_for_gpu(device, GPU_WAIT_SECONDS)


class _Window:
    """Windows that overlap within a process are one window, named by the first."""

    def __init__(self) -> None:
        self._trigger_ends: list[Callable[[], None]] = []
        self._device: int | None = None
        self._booking: Booking | None = None
        self._sigterm_guard = Handle()

    def open(self, label: str) -> None:
        now.windows += 1
        if now.windows > 1:
            return
        self._trigger_ends, self._device, self._booking = [], None, None
        try:
            self._start_cuda_profiler()
            self._open_report(label)
        except BaseException:  # a signal handler's, such as Ctrl-C while the GPU was awaited
            self.close()
            raise
        now.changed()

    def _open_report(self, label: str) -> None:
        with harmless("opening an Nsight window"):
            session = current_session()
            with _ledger(session) as reports:
                self._booking = _book(session, reports, label) if session else None
                self._trigger_ends.append(start_range(TRIGGER_DOMAIN, TRIGGER_RANGE))
            if session:
                self._sigterm_guard = before_dying_of_sigterm(self._end_trigger)

    def relabel(self, label: str) -> None:
        if now.windows != 1:
            return
        self._start_cuda_profiler()
        if self._booking:
            with harmless("naming an Nsight window"), _ledger(current_session()) as reports:
                self._booking.relabel(reports, label)

    def _start_cuda_profiler(self) -> None:
        """Only once the job has started CUDA itself. Starting it here would break a child that the job forks."""
        if self._device is not None:
            return
        if not torch.cuda.is_initialized():
            # Among several ranks, the current device is not yet this rank's own as CUDA starts.
            if ranks.current_rank()[1] == 1:
                cuda_start.when_cuda_starts(self._start_with_cuda)
            return
        with harmless("cudaProfilerStart"):
            run = _running()
            device = run.device if run and run.device is not None else torch.cuda.current_device()
            with torch.cuda.device(device):
                _comes_to_rest(device)
                torch.cuda.profiler.start()
            self._device = device

    def _start_with_cuda(self) -> None:
        torch.cuda.profiler.start()
        self._device = torch.cuda.current_device()

    def _stop_cuda_profiler(self, device: int) -> None:
        with harmless("cudaProfilerStop"), torch.cuda.device(device):
            if _comes_to_rest(device):
                torch.cuda.profiler.stop()
            else:  # a profiler may synchronise as it stops
                warn_once(f"the GPU was still busy after {GPU_WAIT_SECONDS:g} s, so the window lacks its last kernels.")

    def _end_trigger(self) -> None:
        """It ends only once, though a SIGTERM may ask for that as the window closes."""
        while self._trigger_ends:
            self._trigger_ends.pop()()

    def close(self) -> None:
        if not now.windows:  # opened before a fork
            return
        now.windows -= 1
        if now.windows:
            return
        now.changed()
        cuda_start.stop_waiting(self._start_with_cuda)
        try:
            if self._device is not None:
                self._stop_cuda_profiler(self._device)
        finally:  # Ctrl-C may come during that wait
            with harmless("closing an Nsight window"):
                self._close_report()

    def _close_report(self) -> None:
        run = _running()
        try:
            with _ledger(current_session() if self._booking else None) as reports:
                self._end_trigger()
                if self._booking:
                    self._booking.end(reports, run.publish if run else None)
        finally:
            self._end_trigger()
            self._sigterm_guard.remove()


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
            self._note_window()
            window.open("capture")

    @never_compiled
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._opened.pop():
            window.close()
            self._note_window()

    @staticmethod
    def _note_window() -> None:
        if now.timeline:
            now.timeline.note(Event.WINDOW)


@overload
def capture() -> Capture: ...
@overload
def capture[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@never_compiled
def capture(function: Any = None, /) -> Any:
    """One Nsight window, as a block or a decorator."""
    if is_dynamo_compiling():
        return function or nullcontext()
    return Capture()(function) if function else Capture()
