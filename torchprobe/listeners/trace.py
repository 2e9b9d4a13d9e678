"""Runs `torch.profiler` on the `trace` schedule, and puts our spans into its traces."""

import errno
import shlex
from contextlib import suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, record_function

from torchprobe.events import Listener, Step
from torchprobe.log import say
from torchprobe.recording.profiler_slot import run_in_slot
from torchprobe.recording.spans import Span
from torchprobe.recording.windows import Window, WindowListener


class _Annotations(Listener):
    """Listens only while a trace is being taken, so that spans stay cheap at other times."""

    def __init__(self) -> None:
        self._open: list[tuple[object, record_function]] = []

    def _start(self, owner: object, name: str) -> None:
        self._open.append((owner, record_function(name).__enter__()))

    def _end(self, owner: object) -> None:
        for index in reversed(range(len(self._open))):
            if self._open[index][0] is owner:
                self._open.pop(index)[1].__exit__(None, None, None)
                return

    def on_step_start(self, step: Step) -> None:
        self._start(step, "step")

    def on_step_end(self, step: Step) -> None:
        self._end(step)

    def on_span_start(self, span: Span) -> None:
        self._start(span, span.name)

    def on_span_end(self, span: Span) -> None:
        self._end(span)

    def on_close(self) -> None:
        while self._open:
            self._end(self._open[-1][0])


class TraceWindows(WindowListener):
    kind = "trace"

    def open(self, window: Window) -> None:
        run, settings = self.run, self.run.options.trace
        profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (run.device is not None),
            record_shapes=settings.record_shapes,
            profile_memory=settings.profile_memory,
            with_stack=settings.with_stack,
            with_flops=settings.with_flops,
            acc_events=True,  # there is one cycle, and torch warns about it otherwise
        )

        def export(path: Path) -> None:
            with suppress(RuntimeError):  # how a failure shows in torch 2.16; earlier versions only log it
                profiler.export_chrome_trace(str(path))
            if not path.exists():
                path.with_name(f"{path.name}.tmp").unlink(missing_ok=True)
                raise OSError(errno.EIO, "the trace could not be written; is the disk full?")

        def save() -> None:
            path = run.save(f"trace-{window.label}.json", export)
            say(f"trace ready, for Perfetto or chrome://tracing: {shlex.quote(str(path))}")

        self._profiling = run_in_slot("the `trace` window", profiler, save)
        self._annotations = _Annotations()
        run.timeline.listeners.add(self._annotations)
        if run.step:
            self._annotations.on_step_start(run.step)

    def close(self, window: Window) -> None:
        self._annotations.on_close()
        self.run.timeline.listeners.remove(self._annotations)
        with self.run.on_own_device():  # the profiler synchronises as it stops
            self._profiling.remove()
