"""Whether the steady state waits for data."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from torchprobe.common.units import format_ms, format_share

from .columns import DATA, GAP
from .finding import Finding, finding
from .timing import Timing, block_means, without_rare_peaks

# Collating a batch in memory takes a few milliseconds. That is most of a tiny model's step, and no fault.
COLLATING_MS = 3
MIN_SHARE = 0.2
MIN_MEDIAN_MS = 5
MIN_MEAN_MS = 10


@dataclass(frozen=True)
class DataWait:
    """One rank's wait. The means see a loader whose workers deliver in bursts, where most steps do not wait."""

    median_ms: float
    mean_ms: float
    step_ms: float
    between_steps: bool
    on_device: bool

    @property
    def binds(self) -> bool:
        long_enough = self.median_ms >= MIN_MEDIAN_MS or self.mean_ms >= MIN_MEAN_MS
        return long_enough and self.mean_ms >= COLLATING_MS + MIN_SHARE * self.step_ms


def data_wait(timing: Timing) -> DataWait:
    between_steps = not timing.ran(DATA)
    waits = timing.elapsed[GAP if between_steps else DATA, timing.steady]
    means = block_means(without_rare_peaks(waits) if between_steps else waits)
    step_ms = np.median(block_means(timing.pace()))
    return DataWait(float(np.median(waits)), float(np.median(means)), float(step_ms), between_steps, timing.on_device)


def find_input_bound(waits: list[DataWait]) -> list[Finding]:
    """When half of the ranks or fewer wait, they are stragglers instead."""
    bound = [wait for wait in waits if wait.binds]
    if len(bound) * 2 <= len(waits):
        return []
    wait_ms, step_ms = median(wait.mean_ms for wait in bound), median(wait.step_ms for wait in bound)
    share = wait_ms / step_ms
    amount = f"{format_ms(wait_ms)} of each {format_ms(step_ms)} step ({format_share(share)})"
    waiter = "The GPU" if bound[0].on_device else "The loop"
    action = "Raise the DataLoader's num_workers, or make the dataset's __getitem__ cheaper."
    if bound[0].between_steps:
        message = f"{waiter} loses {amount} between steps, where a loop usually fetches its batch."
        action = f"Loop over probe.steps(loader) to time the fetch itself. If it is the cause: {action}"
    elif median(wait.median_ms for wait in bound) < wait_ms / 4:
        message = f"{waiter} waits for data for {amount}, in bursts: the loader's workers cannot keep up."
    else:
        message = f"{waiter} waits for data for {amount}."
    return [finding("input_bound", message, action, phase="data", wait_ms=wait_ms, step_ms=step_ms, share=share)]
