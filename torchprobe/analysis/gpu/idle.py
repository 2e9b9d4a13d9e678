"""Puts each stretch in which a GPU was idle down to what the host was doing."""

from dataclasses import dataclass

import numpy as np

from .host import Host
from .intervals import NOTHING, Array, Stretches, Tally, pick
from .known_names import DATA_WAIT, SYNC_CALL
from .model import DEVICE_TO_HOST, HOST_TO_DEVICE, NO_NAME, PINNED, Calls, LaunchedWork

SYNC, DATA, LAUNCHES, HOST, QUEUED = "sync", "data", "launches", "host", "queued"
CAUSES = (LAUNCHES, HOST, DATA, SYNC, QUEUED)

LAUNCH_LATENCY_NS = 10_000
"""Work reaches an idle GPU within about this long of its launch."""
LONG_GAP_NS = 1_000_000
"""No launch takes this long, so the host was doing something else."""
COPY_THEN_SYNC_NS = 100_000
"""torch ends a blocking copy with a sync. One that follows within this time is part of the same wait."""
SYNC_OVERHEAD_NS = 100_000
"""A call that stays longer than this on an idle GPU is not waiting for it. The first cudaFree starts CUDA, for one."""


@dataclass
class Idle:
    causes: dict[str, Stretches]
    """Between them they cover all the idle time, once."""
    gaps: Stretches
    awaited_thread: Array
    """For each gap, the thread that launched the work which ended it."""
    syncs: Calls
    idle_by_sync: Array


def explain_idle(host: Host, work: LaunchedWork) -> Idle:
    """`work` is that of one GPU."""
    calls, busy_until = host.process.calls, np.maximum.accumulate(work.end)
    after_gap = np.flatnonzero(work.start[1:] > busy_until[:-1]) + 1
    gaps, call = Stretches(busy_until[after_gap - 1], work.start[after_gap]), work.call[after_gap]
    handed_over = np.where(call != NOTHING, pick(calls.end, call, 0), work.launched[after_gap])
    host_was_late = handed_over + LAUNCH_LATENCY_NS > gaps.start

    ranges = host.process.ranges
    fetching = host.names.match(DATA_WAIT, ranges.name) & np.isin(ranges.thread, host.training_threads)
    data, rest = gaps.take(host_was_late).split_by(Stretches.covering(ranges.start[fetching], ranges.end[fetching]))
    syncs = _syncs(host, work)
    blocked = syncs.duration - (gaps.time_within(syncs.start, syncs.end) - SYNC_OVERHEAD_NS).clip(min=0)
    after_syncs, idle_by_sync = _cost_of_syncs(syncs, blocked, rest, int(busy_until[-1]))
    sync, rest = rest.split_by(after_syncs)
    long_gaps, launches = rest.split_by(gaps.take(gaps.lengths >= LONG_GAP_NS))
    causes = {LAUNCHES: launches, HOST: long_gaps, DATA: data, SYNC: sync, QUEUED: gaps.take(~host_was_late)}
    return Idle(causes, gaps, pick(calls.thread, call, host.main_thread), syncs, idle_by_sync)


def _syncs(host: Host, work: LaunchedWork) -> Calls:
    """The calls in which a training thread waited for the GPU, in order."""
    calls = host.process.calls
    # A copy from or to pageable memory blocks although its name ends in Async.
    may_block = np.isin(work.kind, (HOST_TO_DEVICE, DEVICE_TO_HOST)) & (work.host_memory != PINNED)
    copies = work.take(may_block & (work.call != NOTHING))
    is_copy = np.zeros(len(calls), bool)
    is_copy[copies.call[copies.start < calls.end[copies.call]]] = True
    rows = np.flatnonzero(is_copy | host.names.match(SYNC_CALL, calls.name))
    rows = rows[np.isin(calls.thread[rows], host.training_threads) & (calls.end[rows] >= work.start[0])]
    rows = rows[np.argsort(calls.start[rows], kind="stable")]
    syncs, is_copy = calls.take(rows), is_copy[rows]
    same_wait = (syncs.thread[1:] == syncs.thread[:-1]) & (syncs.start[1:] - syncs.end[:-1] < COPY_THEN_SYNC_NS)
    copy_before = np.flatnonzero(same_wait & is_copy[:-1] & ~is_copy[1:])
    syncs.start[copy_before + 1] = syncs.start[copy_before]
    return syncs.take(np.delete(np.arange(len(syncs)), copy_before))


def _cost_of_syncs(syncs: Calls, blocked_ns: Array, waiting: Stretches, last_moment: int) -> tuple[Stretches, Array]:
    """The stretches after the syncs that are their fault, and the idle time that each sync caused.

    Without the sync, the host would have gone on launching for as long as it was blocked. So a sync is blamed for the
    idle time that follows it, up to that length. Any more is the host's own slowness.
    """
    caused = [0] * len(syncs)
    if not len(waiting.start):
        return waiting, np.array(caused, np.int64)
    idle_before = waiting.time_before(np.append(syncs.start, last_moment))
    charged, lost_lead, culprit = [], 0, 0
    for row, (blocked, idle) in enumerate(zip(blocked_ns.tolist(), np.diff(idle_before).tolist(), strict=True)):
        # Of several syncs in a row, the first does the waiting and the rest return at once.
        if blocked >= lost_lead:
            lost_lead, culprit = blocked, row
        charged.append(min(idle, lost_lead))
        caused[culprit] += charged[-1]
        lost_lead -= charged[-1]
    until = waiting.moment_after(idle_before[:-1] + np.array(charged, np.int64))
    return Stretches.covering(syncs.start, np.maximum(until, syncs.start)), np.array(caused, np.int64)


def tally_syncs(tally: Tally, host: Host, idle: Idle) -> None:
    """Adds the time blocked and the idle time caused, by call, range, operator and line."""
    syncs = idle.syncs
    if not len(syncs):
        return
    place = host.place_at(syncs.thread, syncs.start + syncs.duration // 2)
    tally.add([syncs.name, *place], syncs.duration, idle.idle_by_sync)


def places_of(host: Host, idle: Idle, cause: str) -> Tally:
    """The idle time of one cause by call, range, operator and line."""
    tally, pieces = Tally(), idle.causes[cause]
    if not len(pieces.start):
        return tally
    # Launching is spread over all the operators, so for that the range and the line say more alone.
    nestings = (host.ranges, host.lines, *([host.operators, host.long_calls] if cause != LAUNCHES else []))
    pieces = pieces.cut_at(*(moments for nesting in nestings for moments in nesting.changes()))
    thread = idle.awaited_thread[idle.gaps.position_at(pieces.start)]
    in_range, line = host.range_and_line_at(thread, pieces.start)
    call = operator = np.full(len(thread), NO_NAME)
    if cause != LAUNCHES:
        call, operator = host.long_calls.name_at(thread, pieces.start), host.operator_at(thread, pieces.start)
    tally.add([call, in_range, operator, line], pieces.lengths)
    return tally
