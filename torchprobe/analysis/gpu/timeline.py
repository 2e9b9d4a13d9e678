"""One typical step as lanes of bars, for the page. It is sampled, so its size does not depend on the step's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .account import COMPUTE, IDLE, PARTS, Account
from .host import Host, Nesting
from .intervals import NOTHING, Array, last_at_or_before, pick
from .known_names import short_kernel_name
from .model import HostRows

COLUMNS = 2000
MAX_THREADS = 3
MAX_RANGE_DEPTH = 3

RANGE, OPERATOR, BLOCKED = "range", "operator", "blocked"
"""The kinds of bar on the host. On the GPU they are the parts of the account and the causes of idle time."""


@dataclass
class Bar:
    first_column: int
    columns: int
    kind: str
    name: str


@dataclass
class Timeline:
    identity: dict[str, int | None]
    step: int | None
    """None where there are no steps, and the timeline shows everything."""
    duration_ns: int
    host_lanes: list[tuple[str, list[Bar]]]
    gpu_lanes: list[tuple[str, list[Bar]]]


def typical_step(hosts: Sequence[Host], accounts: Sequence[Account]) -> Timeline | None:
    """Of the first process that used a GPU, on the GPU that it used most."""
    host = accounts[0].host if accounts else next(iter(hosts), None)
    if host is None:
        return None
    account = max((own for own in accounts if own.host is host), key=lambda own: own.busy_ns, default=None)
    step, start, end = _window(host, account)
    if end <= start:
        return None
    moments = start + ((np.arange(COLUMNS) + 0.5) / COLUMNS * (end - start)).astype(np.int64)
    lanes = (_host_lanes(host, account, moments), _gpu_lanes(account, moments) if account else [])
    host_lanes, gpu_lanes = ([(title, bars) for title, bars in side if bars] for side in lanes)
    return Timeline((account or host.process).identity(), step, end - start, host_lanes, gpu_lanes)


def _window(host: Host, account: Account | None) -> tuple[int | None, int, int]:
    """The step of median length, from its start on the host to its end on the GPU."""
    steps, process = host.steps, host.process
    if len(steps):
        edges = steps.edges(account.work if account else process.work)
        at = np.argsort(np.diff(edges), kind="stable")[(len(steps) - 1) // 2]
        return int(steps.number[at]), int(steps.host_edges[at]), int(edges[at + 1])
    if account:
        return None, account.start, account.start + account.span_ns
    return None, *process.host_span()


def _runs(values: Array) -> list[tuple[int, int, int]]:
    """The first column, the length and the value of each run of one value, other than NOTHING."""
    first = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    runs = zip(first.tolist(), np.diff(first, append=len(values)).tolist(), values[first].tolist(), strict=True)
    return [run for run in runs if run[2] != NOTHING]


def _host_lanes(host: Host, account: Account | None, moments: Array) -> list[tuple[str, list[Bar]]]:
    def bars(nesting: Nesting, thread: int, kind: str) -> list[Bar]:
        rows = nesting.row_at(np.full(COLUMNS, thread), moments)
        return [Bar(first, length, kind, host.names[nesting.rows.name[row]]) for first, length, row in _runs(rows)]

    def in_view(rows: HostRows) -> HostRows:
        return rows.take((rows.end > moments[0]) & (rows.start <= moments[-1]))

    lanes = []
    ranges, operators = in_view(host.ranges.rows), Nesting(in_view(host.process.operators).outermost())
    for depth in range(MAX_RANGE_DEPTH):
        lanes.append(("" if depth else "ranges", bars(Nesting(ranges.outermost()), host.main_thread, RANGE)))
        ranges = ranges.take(~ranges.is_outermost())
    lanes.append(("your code", bars(host.lines, host.main_thread, RANGE)))
    others = [thread for thread in host.training_threads.tolist() if thread != host.main_thread]
    for thread in [host.main_thread, *others][:MAX_THREADS]:
        lanes.append(("operators" if thread == host.main_thread else "other thread", bars(operators, thread, OPERATOR)))
    if account:
        syncs = replace(account.idle.syncs, thread=np.zeros(len(account.idle.syncs), np.int64))
        lanes.append(("waits for GPU", bars(Nesting(syncs), 0, BLOCKED)))
    return lanes


def _gpu_lanes(account: Account, moments: Array) -> list[tuple[str, list[Bar]]]:
    def work_bars(which: Array) -> list[Bar]:
        which = which & (account.work.end > moments[0]) & (account.work.start <= moments[-1])
        work = account.work.take(which)
        reach = np.maximum.accumulate(work.end)
        # Of the work that has begun, the one that ends last is the one to show.
        longest = np.maximum.accumulate(np.where(work.end == reach, np.arange(len(work)), 0))
        row = pick(longest, last_at_or_before(work.start, moments), NOTHING)
        row[pick(work.end, row, 0) <= moments] = NOTHING
        part = account.part_of_work[which]
        return [
            Bar(first, length, PARTS[part[at]], short_kernel_name(account.host.names[work.name[at]]))
            for first, length, at in _runs(row)
        ]

    part = account.part_of_work
    computing, communicating = part == PARTS.index(COMPUTE), account.is_communication
    idle = [
        Bar(first, length, cause, "")
        for cause, stretches in account.idle.causes.items()
        for first, length, _ in _runs(stretches.position_at(moments).clip(max=0))
    ]
    return [
        ("compute", work_bars(computing)),
        ("copies", work_bars(~computing & ~communicating)),
        ("communication", work_bars(communicating)),
        (IDLE, idle),
    ]
