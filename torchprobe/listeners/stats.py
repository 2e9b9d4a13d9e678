"""Samples device statistics on the `stats` schedule, at the start and the end of a step."""

import time
from collections.abc import Callable
from functools import partial

import torch

from torchprobe.common.allocator_totals import allocator_totals
from torchprobe.common.resident import add_resident_bytes
from torchprobe.events import Listener, Run, Step
from torchprobe.log import harmless
from torchprobe.recording import ranges
from torchprobe.recording.state import now

_MIN_CPU_INTERVAL_SECONDS = 0.1
_ALLOCATOR_FIGURES = ("allocated_bytes", "reserved_bytes", "peak_bytes", "alloc_retries")


class DeviceStats(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._windows = run.windows("stats")
        self._table = run.table("stats")
        self._clocks = time.monotonic(), time.process_time()
        self._cpu_percent: float | None = None
        self._nvml_figures: dict[str, float] | None = None
        self._read_nvml: Callable[[], dict[str, float]] | None = None
        self._at_start: dict[Step, dict[str, float]] = {}

    def next_step(self, stage: str, number: int) -> int:
        return self._windows.next_step(stage, number)

    def on_tick(self) -> None:
        # A call can take milliseconds, and the driver updates the figures about once a second anyway.
        if self._read_nvml:
            self._nvml_figures = self._read_nvml()

    def on_step_start(self, step: Step) -> None:
        if self._windows.wants(step):
            self._at_start[step] = self.sample()

    def on_step_end(self, step: Step) -> None:
        if step not in self._at_start:
            return
        at_start = self._at_start.pop(step)
        if step.empty:
            return
        at_end = self.sample()
        for moment, figures in (("start", at_start), ("end", at_end)):
            self._table.append({"stage": step.stage, "step": step.number, "at": moment, **figures})
        self._run.publish_metrics(at_end, step)

    def sample(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        add_resident_bytes(figures)
        wall, cpu = time.monotonic(), time.process_time()
        if self._cpu_percent is None or wall - self._clocks[0] > _MIN_CPU_INTERVAL_SECONDS:
            self._cpu_percent = round(100 * (cpu - self._clocks[1]) / max(wall - self._clocks[0], 1e-9), 1)
            self._clocks = wall, cpu
        figures["cpu_percent"] = self._cpu_percent
        if (device := self._run.device) is not None:
            figures.update(zip(_ALLOCATOR_FIGURES, allocator_totals(device), strict=True))
            if self._nvml_figures is None:
                self._start_nvml(device)
            figures.update(self._nvml_figures or ())
        if now.emitting:
            for name, value in figures.items():
                ranges.sample_counter(name, value)
        return figures

    def _start_nvml(self, device: int) -> None:
        self._nvml_figures = {}
        if torch.version.hip:  # ROCm has no NVML
            return
        with harmless("reading GPU utilisation, power and temperature from NVML"):
            from torchprobe.listeners import nvml

            gpu = nvml.find_gpu(str(torch.cuda.get_device_properties(device).uuid))
            self._nvml_figures = nvml.read_figures(gpu)
            self._read_nvml = partial(nvml.read_figures, gpu)
