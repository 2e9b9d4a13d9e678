"""Runs `torch.profiler` on the `trace` schedule, and puts our spans into its traces."""

import errno
import shlex
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, record_function

from torchprobe.common.patches import Handle
from torchprobe.events import Listener, NamedSpan, Step
from torchprobe.log import say, warn_once
from torchprobe.recording.profiler_slot import run_in_slot
from torchprobe.recording.ranges import profiler_attached
from torchprobe.recording.windows import Window, WindowListener


class _Annotations(Listener):
    """Listens only while a trace is being taken, so that spans stay cheap at other times."""

    def __init__(self) -> None:
        self._open: list[tuple[object, record_function]] = []

    def start(self, owner: object, name: str) -> None:
        self._open.append((owner, record_function(name).__enter__()))

    def end(self, owner: object) -> None:
        for index in reversed(range(len(self._open))):
            if self._open[index][0] is owner:
                self._open.pop(index)[1].__exit__(None, None, None)
                return

    def on_span_start(self, span: NamedSpan) -> None:
        self.start(span, span.name)

    def on_span_end(self, span: NamedSpan) -> None:
        self.end(span)

    def on_close(self) -> None:
        while self._open:
            self.end(self._open[-1][0])


class TraceWindows(WindowListener):
    kind = "trace"
    max_steps = 100
    """The profiler keeps every event in memory until the window closes."""

    is_cheap_to_reopen = True
    _annotations: _Annotations | None = None

    def on_step_start(self, step: Step) -> None:
        super().on_step_start(step)
        if self._annotations:
            self._annotations.start(step, "step")

    def on_step_end(self, step: Step) -> None:
        if self._annotations:
            self._annotations.end(step)
        super().on_step_end(step)

    def open(self, window: Window) -> None:
        run, settings = self.run, self.run.options.trace
        traces_gpu = run.device is not None
        if traces_gpu and profiler_attached():
            warn_once("the `trace` window holds no kernels, since Nsight is attached and CUPTI serves only one tool.")
            traces_gpu = False
        profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * traces_gpu,
            record_shapes=settings.record_shapes,
            profile_memory=settings.profile_memory,
            with_stack=settings.with_stack,
            with_flops=settings.with_flops,
            acc_events=True,  # there is one cycle, and torch warns about it otherwise
        )
        self._profiling = Handle()
        self._annotations = _Annotations()
        run.add_listener(self._annotations)
        self._profiling = run_in_slot("the `trace` window", profiler, run.device, partial(self._save, profiler, window))

    def _save(self, profiler: torch.profiler.profile, window: Window) -> None:
        """The trace goes to local scratch space first, so that the job does not wait for the run directory's disk."""
        if window.is_void:
            return
        try:
            with tempfile.TemporaryDirectory(prefix="torchprobe-trace-") as scratch:
                profiler.export_chrome_trace(f"{scratch}/trace.json")
                content = Path(scratch, "trace.json").open("rb")  # noqa: SIM115  unlinked, it goes however the job ends
        except (FileNotFoundError, RuntimeError) as error:  # torch 2.16 raises; earlier versions only log a failure
            raise OSError(errno.EIO, "the trace could not be written to TMPDIR; is the disk full?") from error

        def copy(path: Path) -> None:
            with content, path.open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 24)

        self.run.save_later(f"trace-{window.label}.json", copy, _announce)

    def close(self, window: Window) -> None:
        annotations, self._annotations = self._annotations, None
        if annotations:
            annotations.on_close()
            self.run.remove_listener(annotations)
        self._profiling.remove()


def _announce(path: Path) -> None:
    say(f"trace ready, for `torchprobe report` or Perfetto: {shlex.quote(str(path))}")
