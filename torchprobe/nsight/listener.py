"""Opens Nsight windows on the `capture` schedule."""

import os
import shlex
import sys

import torch

from torchprobe.common.patches import Handle
from torchprobe.events import Run, Step
from torchprobe.log import warn_once
from torchprobe.nsight.booking import wait_for_reports
from torchprobe.nsight.session import current_session
from torchprobe.nsight.window import window as nsight_window
from torchprobe.recording.profiler_slot import run_in_slot
from torchprobe.recording.ranges import profiler_attached
from torchprobe.recording.state import now
from torchprobe.recording.windows import Window, WindowListener


def _command_that_would_work(schedule: str) -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = ["-m", spec.name.removesuffix(".__main__")] if spec else [sys.argv[0] or "train.py"]
    return shlex.join(["torchprobe", "run", "--capture", schedule, *program]) + " ..." * (len(sys.argv) > 1)


class CaptureWindows(WindowListener):
    kind = "capture"

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._operator_ranges = Handle()
        self._muting, self._mutes_at_first_step = False, current_session() is not None
        schedule = run.windows(self.kind).schedule
        if schedule and run.selected and not profiler_attached() and "CUDA_INJECTION64_PATH" not in os.environ:
            command = _command_that_would_work(schedule.text)
            warn_once(f"`capture` is set, but no profiler is attached. This would work: {command}")

    def next_step(self, stage: str, number: int) -> int:
        return number if self._mutes_at_first_step else super().next_step(stage, number)

    def on_step_start(self, step: Step) -> None:
        # Ranks that share an nsys would show up in each other's windows. Loader workers, which have no steps, should.
        if self._mutes_at_first_step:
            self._muting, self._mutes_at_first_step = True, False
            now.mutes += 1
            now.changed()
        super().on_step_start(step)

    def open(self, window: Window) -> None:
        nsight_window.open(window.label)
        settings = self.run.options.capture
        if (settings.emit_nvtx or settings.record_shapes) and self.run.device is not None:
            emit_nvtx = torch.autograd.profiler.emit_nvtx(record_shapes=settings.record_shapes)
            self._operator_ranges = run_in_slot("emit_nvtx", emit_nvtx, self.run.device)

    def extend(self, window: Window) -> None:
        nsight_window.relabel(window.label)

    def close(self, window: Window) -> None:
        self._operator_ranges.remove()
        nsight_window.relabel(window.label)
        nsight_window.close()

    def on_close(self) -> None:
        super().on_close()
        now.mutes -= self._muting
        wait_for_reports()
