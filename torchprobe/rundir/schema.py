"""The rows of a run's tables, as types that msgspec checks while it parses. docs/file-formats.md explains each key.

Keys that are not named here, such as those of a user's listener, are skipped. A number that a row lacks is NaN.
"""

from math import nan
from typing import Any

from msgspec import Struct

PAUSE_KINDS = ("checkpoint", "compile", "gc")
Pauses = dict[str, dict[str, float]]
"""Nanoseconds by kind of pause, then by the part of the step in which it fell."""
Spans = dict[str, tuple[float, float]]
"""The count and the nanoseconds of each span."""


class Record(Struct, gc=False):
    format: float


class PartTimes(Struct, gc=False):
    data: float = nan
    forward: float = nan
    backward: float = nan
    optimizer: float = nan
    other: float = nan


class Events(Struct, gc=False):
    gc_ns: float = nan
    compile: float = nan
    alloc_retry: float = nan
    checkpoint: float = nan
    epoch_start: float = nan
    nested: float = nan
    window: float = nan
    error: float = nan
    inspected: float = nan


class LoaderSettings(Struct, gc=False):
    num_workers: int | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None
    prefetch_factor: int | None = None
    batch_size: int | None = None


class StepRow(Record, gc=False):
    """The reader takes the fields between `stage` and `host_ns` as one block, of at most 15 numbers."""

    stage: str
    step: float
    start_us: float
    duration_ns: float
    gap_ns: float = nan
    probe_ns: float = nan
    trial: float = nan
    samples: float = nan
    tokens: float = nan
    flops: float = nan
    peak_bytes: float = nan
    allocated_bytes: float = nan
    reserved_bytes: float = nan
    rss_bytes: float = nan
    main_bytes: float = nan
    workers_bytes: float = nan
    host_ns: PartTimes | None = None
    events: Events | None = None
    spans: Spans | None = None
    pauses_ns: Pauses | None = None
    loader: LoaderSettings | None = None


class DeviceRow(Record, gc=False):
    stage: str
    step: float
    device_ns: PartTimes | None = None
    queue_ns: PartTimes | None = None


class OutsideRow(Record, gc=False):
    """Spans that ended outside every step, or, in the last row, the time after the last step."""

    spans: Spans | None = None
    end_us: float = nan
    gap_ns: float = 0
    probe_ns: float = 0
    pauses_ns: Pauses | None = None


class Attempt(Record, gc=False):
    world_size: float | None = None
    host: str | None = None
    job: str | int | None = None
    process_start_us: float | None = None
    start_us: float | None = None
    versions: dict[str, Any] = {}
    device: str | None = None
    device_bytes: float | None = None
    profiler_attached: bool = False
    peak_flops: float | None = None
    span_ns: float | None = None


class StacksRow(Record, gc=False):
    """The frames and stacks that were first seen since the last such row, by their numbers."""

    frames: dict[int, tuple[str, int, str]]
    stacks: dict[int, list[int]]


class SamplesRow(Record, gc=False):
    """About a second of samples of the training thread. The lists have an item for each sample."""

    start_us: float
    places: list[tuple[str | None, str | None]]
    """Each stage and phase that occurs in `place`."""
    after_us: list[float]
    weight_us: list[float]
    cpu_percent: list[float]
    stack: list[int]
    place: list[int]
    flags: list[int]
    workers_us: dict[int, float] = {}
    """The time that loader workers spent in each stack."""


INSPECTED_FLAG, COLLECTED_FLAG = 1, 2
"""In `SamplesRow.flags`: the step was inspected; the sample had to wait for a full garbage collection."""


class Sync(Struct, gc=False):
    stack: int
    part: str
    count: float
    wait_ns: float


class SyncsRow(Record, gc=False):
    """One inspected step on a GPU: how long the GPU had work, and where the host waited for it."""

    stage: str
    step: float
    busy_ns: dict[str, float]
    idle_ns: dict[str, float]
    syncs: list[Sync]


class CompileRow(Record, gc=False):
    start_us: float
    duration_ns: float
    code: int
    """The number that torch.compile gave to the function."""
    frame: tuple[str, int, str] | None = None
    guard: str | None = None
    """What failed, if the function had been compiled before."""
    hit_limit: bool = False
