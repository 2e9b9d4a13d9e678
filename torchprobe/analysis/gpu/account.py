"""Divides the time of each GPU into parts that add up to its span, from its first work to its last."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .host import Host
from .idle import DATA, HOST, LAUNCHES, Idle, explain_idle, places_of
from .intervals import NOTHING, Array, Stretches, Tally, groups
from .known_names import COMMUNICATION
from .model import DIRECTIONS, KERNEL, Gpu, LaunchedWork

COMPUTE, EXPOSED_NCCL, IDLE = "compute", "exposed_nccl", "idle"
PARTS = (COMPUTE, *DIRECTIONS.values(), EXPOSED_NCCL, IDLE)
"""Where several kinds of work run at once, the time goes to the first of them here."""


@dataclass
class Account:
    """One process's use of one GPU."""

    host: Host
    device: int
    work: LaunchedWork
    part_of_work: Array
    """For each row of `work`, a position in PARTS."""
    parts: dict[str, Stretches]
    idle: Idle

    @property
    def start(self) -> int:
        return int(self.work.start[0])

    @cached_property
    def span_ns(self) -> int:
        return int(self.work.end.max()) - self.start

    @property
    def busy_ns(self) -> int:
        return self.span_ns - self.parts[IDLE].total

    @property
    def is_communication(self) -> Array:
        return np.equal(self.part_of_work, PARTS.index(EXPOSED_NCCL))

    @property
    def gpu(self) -> Gpu:
        return self.host.process.gpus.get(self.device, Gpu("", None))

    @property
    def kernels_by_step(self) -> Array:
        launched_in = self.host.steps.position_of(self.work.launched[self.work.kind == KERNEL])
        return np.bincount(launched_in[launched_in != NOTHING], minlength=len(self.host.steps))

    @cached_property
    def idle_places(self) -> dict[str, Tally]:
        """For the causes that the host's own work explains. A sync's place is that of the call."""
        return {cause: places_of(self.host, self.idle, cause) for cause in (LAUNCHES, HOST, DATA)}

    def identity(self) -> dict[str, Any]:
        return self.host.process.identity() | {"device": self.device}


def accounts_of(host: Host) -> Iterator[Account]:
    everything = host.process.work
    for device, rows in groups(everything.device):
        work = everything if len(rows) == len(everything) else everything.take(rows)
        part = np.full(len(work), PARTS.index(COMPUTE), np.int8)
        part[host.names.match(COMMUNICATION, work.name)] = PARTS.index(EXPOSED_NCCL)
        for kind, direction in DIRECTIONS.items():
            part[work.kind == kind] = PARTS.index(direction)
        idle = explain_idle(host, work)
        yield Account(host, device, work, part, _busy_parts(work, part) | {IDLE: idle.gaps}, idle)


def _busy_parts(work: LaunchedWork, part_of_work: Array) -> dict[str, Stretches]:
    parts: dict[str, Stretches] = {}
    for position, part in enumerate(PARTS[: PARTS.index(IDLE)]):
        remaining = Stretches.covering(work.start[part_of_work == position], work.end[part_of_work == position])
        for earlier in parts.values():
            _, remaining = remaining.split_by(earlier)
        parts[part] = remaining
    return parts


def device_figures(account: Account) -> dict[str, Any]:
    work, is_kernel = account.work, account.work.kind == KERNEL
    return account.identity() | {
        "name": account.gpu.name or None,
        "path": str(account.host.process.file),
        "span_ns": account.span_ns,
        "busy_ns": account.busy_ns,
        **{f"{part}_ns": account.parts[part].total for part in PARTS},
        "idle_causes_ns": {cause: stretches.total for cause, stretches in account.idle.causes.items()},
        "kernels": int(is_kernel.sum()),
        "kernel_ns": int(work.duration[is_kernel].sum()),
        "nccl_ns": int(work.duration[account.is_communication].sum()),
    }


def step_figures(host: Host, account: Account | None) -> list[dict[str, Any]]:
    """A row for each step. A process that used no GPU has no account."""
    steps, work = host.steps, account.work if account else host.process.work
    if not len(steps):
        return []
    edges = steps.edges(work)
    columns = {"step": steps.number, "duration_ns": np.diff(edges), "host_ns": steps.ranges.duration}
    if account:
        columns["kernels"] = account.kernels_by_step
        columns["span_ns"] = np.diff(edges.clip(account.start, account.start + account.span_ns))
        columns |= {f"{part}_ns": np.diff(account.parts[part].time_before(edges)) for part in PARTS}
    identity = account.identity() if account else host.process.identity() | {"device": None}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [identity | dict(zip(columns, row, strict=True)) for row in rows]
