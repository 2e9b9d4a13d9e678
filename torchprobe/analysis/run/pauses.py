"""Findings on checkpoints, garbage collection and recompilation."""

import re
from collections import Counter

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.common.units import counted, format_ms

from .account import TimeAccount
from .columns import Array
from .finding import Finding, amount, cost_keys, finding
from .line_times import place_in
from .places import frame_keys
from .records import Row
from .slow_lines import SlowLine
from .source_lines import source_line

MIN_RECOMPILES = 3
"""For one guard. A healthy job recompiles once or twice, as for a short last batch or for evaluation."""


def pause_lengths(account: TimeAccount, kind: str) -> Array:
    """The time that pauses of this kind took in each step that had any."""
    lengths = [timing.paused(kind) for timing in (*account.main, *account.side)]
    joined = np.concatenate([*lengths, [tail.ms.get(kind, 0) for tail in account.ledger.tails]])
    return np.asarray(joined[joined > 0])


def find_checkpoints(account: TimeAccount) -> list[Finding]:
    lengths, ledger = pause_lengths(account, "checkpoint"), account.ledger
    if not account.is_large(ms := float(lengths.sum()), lengths.max(initial=0)):
        return []
    place = place_in(account.times, lambda time: time.pause == "checkpoint")
    every = ledger.steps / len(lengths)
    message = (
        f"Checkpoints take {amount(ledger, ms)}: {len(lengths):,} of about {format_ms(float(np.median(lengths)))}, "
        f"one every {counted(max(round(every), 1), 'step')}."
    )
    if place:
        message += f" The time goes to {place.with_caller}."
    # That interval would bring them down to a twentieth of the time.
    rest_ms = max(ms / ledger.share(ms) - ms, 1e-6)
    action = (
        f"Save every {int(np.ceil(every * 19 * ms / rest_ms)):,} steps or less often, to a faster disk, or in "
        "the background with torch.distributed.checkpoint.async_save."
    )
    return [finding("checkpoint", message, action, place, count=len(lengths), **cost_keys(ledger, ms))]


def find_collections(account: TimeAccount, slow_lines: list[SlowLine], about: Row) -> list[Finding]:
    """The collections that a slow line causes are part of that line's finding."""
    lengths, ledger = pause_lengths(account, "gc"), account.ledger
    ms = float(lengths.sum()) - sum(line.gc_ms for line in slow_lines)
    if not account.is_large(ms, lengths.max(initial=0)):
        return []
    place = place_in(account.times, lambda time: time.pause == "gc")
    placed_ms = sum(
        time.ms for time in account.times if time.pause == "gc" and place and time.place.frame == place.frame
    )
    place = place if placed_ms >= ms / 2 else None  # automatic collections strike anywhere
    message = f"Python's garbage collector takes {amount(ledger, ms)}, and up to {format_ms(lengths.max())} in a step."
    message += f" It runs at {place}." if place else ""
    action = "Call gc.freeze() after set-up, so that collections skip the objects that stay."
    if place and "collect(" in (source_line(place.frame.file, place.frame.line, about["start_us"]) or ""):
        action = f"Remove that gc.collect(), or call it far less often. {action}"
    if (about["world_size"] or 1) > 1:
        message += " The other ranks wait for each of these pauses."
        action += " So that ranks pause together, call gc.disable() and collect at the same step on every rank."
    return [finding("gc", message, action, place, **cost_keys(ledger, ms))]


def recompile_ms(account: TimeAccount) -> float:
    return sum(row.duration_ns for _, row in account.evidence.compiles if row.guard) / 1e6


def find_recompiles(account: TimeAccount) -> list[Finding]:
    """A function that has hit the limit runs uncompiled from then on, which is worth a finding at any share."""
    compiles, ledger = account.evidence.compiles, account.ledger
    failures = Counter((attempt, row.code, _pattern(row.guard)) for attempt, row in compiles if row.guard)
    limited = {(attempt, row.code) for attempt, row in compiles if row.hit_limit}
    repeating = limited | {key[:2] for key, count in failures.items() if count >= MIN_RECOMPILES}
    again = [row for attempt, row in compiles if row.guard and (attempt, row.code) in repeating and not row.hit_limit]
    ms = min(sum(row.duration_ns for row in again) / 1e6, ledger.ms["compile"])
    if not (limited or account.is_large(ms)):
        return []
    worst = max(limited or repeating, key=lambda key: sum(n for own, n in failures.items() if own[:2] == key))
    own = [row for attempt, row in compiles if (attempt, row.code) == worst]
    function = next((Frame(*row.frame) for row in own if row.frame), None)
    guards = [row.guard for row in own if row.guard]
    guard = max(reversed(guards), key=lambda guard: failures[(*worst, _pattern(guard))], default=None)
    message = f"torch.compile recompiled {counted(len(again), 'time')}, which took {amount(ledger, ms)}."
    if guard:
        message += (
            f" The guard that failed{f' in {function.function} ({function.short_name})' if function else ''}: {guard}."
        )
    if limited:
        message += " It has hit the recompile limit, so new variants now run uncompiled."
    if guard and re.search("(size|stride) mismatch", guard):
        action = "Pass dynamic=True to torch.compile, or pad the batches to a few fixed shapes."
    else:
        action = "Keep what the guard names the same from call to call, or pass it as a tensor."
    place = place_in(account.times, lambda time: time.pause == "compile")
    keys = frame_keys(function) if function and not place else {}
    evidence = {"guard": guard, "count": len(again), "hit_limit": bool(limited), **keys, **cost_keys(ledger, ms)}
    return [finding("recompile", message, action, place, **evidence)]


def _pattern(guard: str) -> str:
    return re.sub(r"\d+", "", guard)
