"""Turns the slow steps of every rank into one finding for each time that the job stalled."""

from typing import Any

import numpy as np

from torchprobe.common.units import format_ms

from .columns import BACKWARD, DATA, GAP, OTHER, Array
from .finding import BLAME_ORDER, Finding, finding, phase_of, where
from .outliers import CAUSES, Outliers

MAX_FINDINGS = 10
MAX_JUDGED = 5000

_BLAME = np.argsort(BLAME_ORDER)


def find_stalls(ranks: dict[int, Outliers], world_size: int) -> list[Finding]:
    """The longest first."""
    if not ranks:
        return []
    rows = np.concatenate([slow.rows for slow in ranks.values()])
    rows = rows[np.argsort(rows["step"], kind="stable")]
    absences: dict[int, float] = {}
    for slow in ranks.values():
        absences |= {step: ms for step, ms in slow.absences.items() if ms > absences.get(step, 0)}
    # One pause shows on every rank, in the same step or the next.
    pauses = np.split(rows, np.flatnonzero(np.diff(rows["step"]) > 1) + 1)
    pauses = [
        pause[pause["excess_ms"] >= pause["excess_ms"].max() / 2] for pause in pauses if pause["stands_out"].any()
    ]
    pauses = [pause for pause in pauses if not pause["explained"].any()]
    pauses.sort(key=lambda pause: -pause["excess_ms"].max())

    stalls: list[tuple[Any, Array, Outliers, bool]] = []
    for pause in pauses[:MAX_JUDGED]:
        culprit, alone = _culprit(pause)
        step, own = int(culprit["step"]), ranks[int(culprit["rank"])]
        longest_absence = max(absences.get(step - 1, 0), absences.get(step, 0))
        if longest_absence - culprit["away_ms"] >= culprit["excess_ms"] / 2:
            continue  # it waited for a rank that validated alone, or that wrote a capture
        witnesses = sum(slow.last_step >= step for slow in ranks.values()) if len(stalls) < MAX_FINDINGS else 0
        # A slow backward may be the wait for a rank whose rows are not here.
        known = alone and (culprit["part"] != BACKWARD or witnesses >= world_size)
        stalls.append((culprit, pause, own, known))
    findings = [_describe(*stall, world_size) for stall in stalls[:MAX_FINDINGS]]
    if len(stalls) > MAX_FINDINGS:
        findings[-1]["message"] += f" {len(stalls) - MAX_FINDINGS:,} shorter stalls are not listed."
    return findings


def _culprit(pause: Array) -> tuple[Any, bool]:
    """The row that the others waited for, and whether it stands alone."""
    first = pause[pause["step"] == pause["step"].min()]
    caused = first[first["cause"] > 0]
    suspects = caused if len(caused) else first
    company = np.bincount(suspects["part"])[suspects["part"]]
    best = np.lexsort((-suspects["excess_ms"], _BLAME[suspects["part"]], company))[0]
    return suspects[best], bool(company[best] == 1)


_RECORDED_CAUSES = {
    "checkpoint": ("It saved or loaded a checkpoint.", "Save to a faster disk, or in the background."),
    "compile": ("torch.compile compiled in it.", "Run with TORCH_LOGS=recompiles to see which guard failed."),
    "gc": (
        "Python's garbage collector took {gc}.",
        "Call gc.freeze() after set-up, or turn gc off and collect on the same step on every rank.",
    ),
    "alloc_retry": (
        "The CUDA allocator ran out of memory, emptied its cache and tried again.",
        "Use less memory, or add expandable_segments:True to the allocator's settings.",
    ),
    "epoch_start": (
        "It waited for the first batch of an epoch.",
        "Look for a storage hiccup, or workers that start slowly.",
    ),
}


def _recorded_cause(row: Any) -> tuple[str, str, str] | None:
    """The name of the cause, a sentence on it and the next action."""
    if not (cause := CAUSES[row["cause"]]):
        return None
    sentence, action = _RECORDED_CAUSES[cause]
    return cause, sentence.format(gc=format_ms(row["gc_ms"])), action


def _likely_cause(row: Any, spans: list[tuple[float, str]]) -> tuple[str, str, str]:
    trace = f"--trace {row['step']} records the step if it stalls again, and --trace slow the steps after any stall."
    if explaining := [(ms, name) for ms, name in spans if ms >= row["excess_ms"] / 2]:
        ms, name = min(explaining)  # the innermost
        return "span", f"The span {name!r} took {format_ms(ms)} longer than usual.", trace
    if row["spread"]:
        return "spread", "Other phases grew too, as with a much larger batch or a busy machine.", trace
    if row["part"] == DATA:
        return "data", "The batch came late.", "Look for a slow sample, a storage hiccup or a starved loader worker."
    if row["part"] == GAP:
        sentence = "The likely cause is the fetch of the batch, logging or saving."
        return "unmarked", sentence, "Put tp.span around what the loop does between steps, to see which."
    if row["part"] == OTHER:
        return "unmarked", "The likely cause is the loop's own code, such as logging or saving.", trace
    return "unknown", "No collection, compilation or allocator retry explains it.", trace


def _describe(culprit: Any, pause: Array, own: Outliers, rank_known: bool, world_size: int) -> Finding:
    step, rank, part = int(culprit["step"]), int(culprit["rank"]), int(culprit["part"])
    ms, usual_ms = float(culprit["ms"]), float(culprit["usual_ms"])
    cause, sentence, action = _recorded_cause(culprit) or _likely_cause(culprit, own.spans.get(step, []))
    # Where the rank is not known, the line is only the one at which some rank waited.
    if line := own.places.get(step) if rank_known else None:
        if cause in ("unmarked", "unknown"):
            sentence, action = "", f"Look at what {line.frame.short_name} did or waited for in that step."
        sentence = f"It was at {line}. {sentence}".strip()
    on_rank = f" on rank {rank}" if rank_known and world_size > 1 else ""
    place = "before it, between steps" if part == GAP else where(part)
    message = (
        f"Step {step} took {format_ms(ms)}{on_rank}, against {format_ms(usual_ms)} for its neighbours. "
        f"The time went {place}. {sentence}"
    )
    if (last := pause["step"][pause["rank"] == rank].max()) > step:
        message += f" Steps were slow up to step {last}."
    if others := len(np.unique(pause["rank"])) - 1:
        ranks = f"{others:,} other rank{'s' if others > 1 else ''}"
        message += (
            f" {ranks} waited for it." if rank_known else f" It shows on {others + 1:,} ranks, and none stands out."
        )
    evidence = {"step": step, "rank": rank if rank_known else None, **phase_of(part)}
    return finding("stall", message, action, line, **evidence, cause=cause, ms=ms, usual_ms=usual_ms)
