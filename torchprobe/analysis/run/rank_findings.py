"""The costs that one rank's account shows, with one finding for each."""

from dataclasses import dataclass

import numpy as np

from torchprobe.common.units import counted, format_ms, format_share

from .account import MIN_SHARE, TimeAccount
from .columns import DATA, GAP, OTHER, Array
from .drift import find_drift
from .finding import Finding, amount, cost_keys, finding, part_of, phase_of, where
from .gpu_waits import GpuUse, find_alloc_retries, find_gpu_waits, gpu_use
from .input_bound import DataWait, data_wait, find_epoch_starts
from .outliers import CAUSES, ORDINARY_GC_MS, Outliers, RecurringPause
from .pauses import find_checkpoints, find_collections, find_recompiles
from .records import Row
from .slow_lines import find_slow_lines, slow_line_finding

MIN_ROUTINE = 3
"""Fewer pauses than this are odd steps, unless they are a large cost."""

_KIND_OF_CAUSE = {"compile": "recompile"}
_NOUNS = {"checkpoint": "for a checkpoint", "gc": "for garbage collection", "epoch_start": "at the start of an epoch"}


@dataclass
class RankCosts:
    findings: list[Finding]
    notes: list[str]
    wait: DataWait | None
    gpu: GpuUse | None


def find_costs(account: TimeAccount, outliers: list[Outliers], about: Row) -> RankCosts:
    """This also marks the `outliers` that a recurring cost explains, so that they are not stalls as well."""
    wait, use, drifts = data_wait(account), gpu_use(account), find_drift(account)
    slow_lines = find_slow_lines(account)
    found = [
        *drifts,
        *find_checkpoints(account),
        *find_collections(account, slow_lines, about),
        *find_recompiles(account),
        *find_epoch_starts(account, wait),
        *find_alloc_retries(account),
    ]
    drifting = {(drift.get("file"), drift.get("line")) for drift in drifts}
    slow_lines = [line for line in slow_lines if line.frame[:2] not in drifting]
    syncing = [line for line in slow_lines if use and line.frame in {sync.place.frame for sync in use.syncs}]
    found += [slow_line_finding(line, account) for line in slow_lines if line not in syncing]
    if use:
        # Checkpoints and the like are not in a steady step, so only these can be part of its idle time.
        explained_ms = sum(cost["ms_per_step"] for cost in found if cost["kind"] in ("slow_line", "drift", "gc"))
        found += find_gpu_waits(account, use, syncing, explained_ms + (wait.mean_ms if wait and wait.binds else 0))

    costs = RankCosts(found, [], wait, use)
    lines = {time.place.frame for line in slow_lines for time in line.times}
    for own in outliers:
        for pause in own.recurring():
            is_found = (pause.place and pause.place.frame in lines) or _has_finding(pause, costs)
            own.rows["explained"][pause.positions] = is_found or _account_for(pause, own, account, costs)
        own.rows["explained"] |= _is_ordinary(own, account)
    return costs


def _has_finding(pause: RecurringPause, costs: RankCosts) -> bool:
    if pause.cause:
        return any(cost["kind"] == _KIND_OF_CAUSE.get(pause.cause, pause.cause) for cost in costs.findings)
    is_fetch = costs.wait and costs.wait.binds and pause.part == (GAP if costs.wait.between_steps else DATA)
    return bool(is_fetch) or any(cost["kind"] == "drift" and part_of(cost) == pause.part for cost in costs.findings)


def _account_for(pause: RecurringPause, outliers: Outliers, account: TimeAccount, costs: RankCosts) -> bool:
    """Give what the loop does again and again a finding or a note. A pause in the model or the data stays a stall."""
    if pause.cause not in _NOUNS and (pause.cause or pause.part not in (OTHER, GAP)):
        return False
    lengths, ledger = outliers.rows["excess_ms"][pause.positions], account.ledger
    ms, how = float(lengths.sum()), _NOUNS.get(pause.cause or "", where(pause.part))
    what = f"{counted(len(lengths), 'step')} paused for about {format_ms(float(np.median(lengths)))} {how}"
    what += f", at {pause.place}" if pause.place else ""
    # A pause that only waits for another rank is that rank's cost, and one in the model is unmarked evaluation.
    is_own = not (pause.cause or (pause.place and pause.place.in_model))
    if is_own and account.is_large(ms, lengths.max()):
        action = "Do it less often, or in a background thread. Put tp.span around what the loop does there to time it."
        keys = phase_of(pause.part) | cost_keys(ledger, ms)
        costs.findings.append(
            finding("slow_line", f"{what}. That is {amount(ledger, ms)}.", action, pause.place, **keys)
        )
        return True
    if len(lengths) >= MIN_ROUTINE and outliers.rows["stands_out"][pause.positions].any():
        costs.notes.append(f"{what}. That is {format_share(ledger.share(ms))} of the time.")
    return len(lengths) >= MIN_ROUTINE


def _is_ordinary(outliers: Outliers, account: TimeAccount) -> Array:
    """One checkpoint, start of an epoch or collection is in the ledger, and is a stall only if it is long."""
    rows = outliers.rows
    is_small = np.array([account.ledger.share(ms) < MIN_SHARE for ms in rows["excess_ms"].tolist()], bool)
    is_planned = np.isin(rows["cause"], (CAUSES.index("checkpoint"), CAUSES.index("epoch_start")))
    is_short_gc = (rows["cause"] == CAUSES.index("gc")) & (rows["excess_ms"] < ORDINARY_GC_MS)
    return np.asarray((is_planned & is_small) | is_short_gc)
