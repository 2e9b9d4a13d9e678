"""Memory that rises with every stretch of steps."""

import math
from dataclasses import dataclass, replace

import numpy as np

from torchprobe.common.units import counted, format_bytes

from .columns import Array
from .finding import Finding, finding
from .timing import Timing, blocks

DEVICE, MAIN, WORKERS, RESIDENT = "allocated_bytes", "main_bytes", "workers_bytes", "rss_bytes"
# The CUDA allocator's count is exact. Host memory also moves with malloc's and the libraries' caches.
MIN_GROWTH_BYTES = {DEVICE: 4 * 2**20, MAIN: 32 * 2**20, WORKERS: 32 * 2**20, RESIDENT: 32 * 2**20}
LEVELS = 6
MIN_RISE = 0.5
"""Of the mean rise from one level to the next."""

_KEPT_OUTPUTS = "Look for outputs or losses that are kept from every step, such as in a list or a running sum."
_HOST_ACTIONS = {
    MAIN: f"{_KEPT_OUTPUTS} With no loader workers, a cache in the dataset grows here too.",
    RESIDENT: f"{_KEPT_OUTPUTS} Pages of a memory-mapped dataset count too, and are harmless.",
    WORKERS: (
        "Look for a cache in the dataset, which every worker fills on its own. A forked worker also copies each Python "
        "object that it reads, so keep a large index in a NumPy array or a tensor, not in a list or dict."
    ),
}


@dataclass(frozen=True)
class Growth:
    column: str
    first_step: int
    last_step: int
    first_bytes: float
    last_bytes: float
    bytes_per_step: float
    peak_bytes: float = 0
    """On the GPU, the most that a step has needed."""

    @property
    def on_device(self) -> bool:
        return self.column == DEVICE


def memory_growth(timing: Timing) -> Growth | None:
    """A leak of tensors shows on the host too, so the GPU is first. Of the host's processes, the faster one counts."""
    columns = timing.steps.columns
    if growth := _growth_of(DEVICE, timing):
        return replace(growth, peak_bytes=float(np.nan_to_num(columns.get("peak_bytes", 0)).max()))
    # Resident memory is sampled more often, but it includes the pages of mapped files.
    is_sampled = MAIN in columns and np.isfinite(columns[MAIN]).sum() >= 3 * LEVELS
    growths = (_growth_of(name, timing) for name in (MAIN if is_sampled else RESIDENT, WORKERS))
    return max(filter(None, growths), key=lambda growth: growth.bytes_per_step, default=None)


def _growth_of(name: str, timing: Timing) -> Growth | None:
    """In the latest attempt that has any."""
    steps = timing.steps
    if name not in steps.columns:
        return None
    used = steps.columns[name]
    usable = ~np.isnan(used) & ~timing.warm_up & ~steps.had("window") & ~steps.had("error")
    for attempt in reversed(np.split(np.arange(len(steps)), np.flatnonzero(steps["age"] == 0)[1:])):
        rows = attempt[usable[attempt]]
        if len(rows) < LEVELS or _is_given_back(used[rows]):
            continue
        for stretch in (rows, rows[len(rows) // 2 :]):  # a leak may start late
            if growth := _steady_growth(name, steps.columns["step"][stretch], used[stretch]):
                return growth
    return None


def _floors(used: Array, count: int) -> Array:
    """The least of each stretch, which ignores whatever comes and goes with a batch."""
    return np.array([block.min() for block in blocks(used, count)])


def _is_given_back(used: Array) -> bool:
    """Memory that is freed after each epoch rises steadily too, between its falls."""
    floors = _floors(used, 4 * LEVELS)
    return bool((np.maximum.accumulate(floors) - floors).max() > (floors[-1] - floors.min()) / 2)


def _steady_growth(name: str, numbers: Array, used: Array) -> Growth | None:
    if len(used) < LEVELS or numbers[-1] <= numbers[0]:
        return None
    floors = _floors(used, LEVELS)
    rises = np.diff(floors)
    keeps_up = rises >= MIN_RISE * rises.mean()
    # A cache fills and levels off, and a one-off allocation is one rise. A leak is still rising at the end.
    if keeps_up.sum() < len(rises) - 1 or not keeps_up[-1]:
        return None
    per_step = rises.sum() / max(blocks(numbers, LEVELS)[-1][0] - numbers[0], 1)
    if min(per_step * (numbers[-1] - numbers[0]), used[-1] - floors[0]) < MIN_GROWTH_BYTES[name]:
        return None
    return Growth(name, int(numbers[0]), int(numbers[-1]), floors[0], used[-1], float(per_step))


def find_memory_growth(growths: dict[int, Growth], device_bytes: float | None, many_ranks: bool) -> list[Finding]:
    if not growths:
        return []
    rank = max(growths, key=lambda rank: (growths[rank].on_device, growths[rank].bytes_per_step))
    growth = growths[rank]
    message = (
        f"{'GPU' if growth.on_device else 'Host'} memory{f' on rank {rank}' if many_ranks else ''} grows by "
        f"{format_bytes(growth.bytes_per_step)} a step, from {format_bytes(growth.first_bytes)} at step "
        f"{growth.first_step} to {format_bytes(growth.last_bytes)} at step {growth.last_step}."
    )
    if len(growths) > 1:
        message += f" Memory grows on {len(growths)} ranks."
    evidence: dict[str, object] = {"memory": "device", "bytes_per_step": growth.bytes_per_step}
    if growth.on_device:
        action = f"{_KEPT_OUTPUTS} --snapshot {growth.last_step} names the line that holds them."
        if device_bytes and device_bytes > (needed := max(growth.last_bytes, growth.peak_bytes)):
            steps_left = (device_bytes - needed) / growth.bytes_per_step
            message += f" At this rate the device is full within {counted(math.ceil(steps_left), 'more step')}."
    else:
        action, is_workers = _HOST_ACTIONS[growth.column], growth.column == WORKERS
        message += f" The growth is in {'loader workers' if is_workers else 'the main process'}."
        evidence |= {"memory": "host", "process": "worker" if is_workers else "main"}
    return [finding("memory_growth", message, action, rank=rank, **evidence)]
