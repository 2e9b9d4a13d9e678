"""The steps on one rank that were much slower than their neighbours. `stalls` judges them for the whole job."""

from dataclasses import dataclass

import numpy as np

from torchprobe.events import PHASES

from .columns import DATA, GAP, OTHER, Array
from .timing import Timing

MIN_EXCESS_MS = 400
"""A busy machine loses less than this to its scheduler."""
ORDINARY_GC_MS = 1000
"""Every process makes a full collection now and then, and with torch loaded one takes some tenths of a second."""
ORDINARY_SPELL_MS = 1500
MIN_FOCUS = 0.8
NOISE_FACTOR = 4
SIMILAR = 1 / 3
"""A pause of this fraction of another may be the same routine on a better day."""
NEIGHBOURS = 16
ROUTINE_FACTOR = 10

SLOW_STEP = np.dtype(
    [
        ("rank", "i4"),
        ("step", "i8"),
        ("second", "f8"),
        ("ms", "f8"),
        ("usual_ms", "f8"),
        ("excess_ms", "f8"),
        ("part", "i1"),  # the one that grew most
        ("spread", "?"),  # others grew with it
        ("stands_out", "?"),  # otherwise it is kept only as evidence of a routine
        ("expected", "?"),
        ("away_ms", "f8"),
        ("gc_ms", "f8"),
        ("compile", "?"),
        ("alloc_retry", "?"),
    ]
)


@dataclass
class Outliers:
    rows: Array
    """Of type SLOW_STEP."""
    absences: dict[int, float]
    """For the steps before which the rank spent long on another stage or in the Probe, how long."""
    spans: dict[int, list[tuple[float, str]]]
    """By step, the spans that took longest there, each with its excess."""
    step_range: tuple[int, int]
    second_range: tuple[float, float]


def find_outliers(timing: Timing, rank: int) -> Outliers:
    steps = timing.steps
    numbers, seconds = steps["step"], steps["start_us"] / 1e6
    usual = _neighbours_time(timing)
    excess = timing.total - usual
    noise = np.quantile(excess[timing.steady], 0.9, method="lower")
    threshold = np.maximum(usual, max(MIN_EXCESS_MS, NOISE_FACTOR * noise))
    at = np.flatnonzero(timing.timed & (excess >= SIMILAR * threshold))

    rows = np.zeros(len(at), SLOW_STEP)
    if len(at):
        usual_parts = [np.median(times[timing.steady]) for times in timing.elapsed]
        growth = timing.elapsed[:, at].T - usual_parts
        rows["part"], rows["spread"] = growth.argmax(axis=1), growth.max(axis=1) < MIN_FOCUS * growth.sum(axis=1)
        rows["rank"], rows["step"], rows["second"] = rank, numbers[at], seconds[at]
        rows["ms"], rows["usual_ms"], rows["excess_ms"] = timing.total[at], usual[at], excess[at]
        rows["stands_out"] = excess[at] >= threshold[at]
        rows["expected"] = _expected(timing, excess, at, rows["part"]) | (
            rows["spread"] & _is_a_busy_spell(timing, excess, at)
        )
        rows["away_ms"] = np.maximum(timing.away[at], timing.away[np.maximum(at - 1, 0)])
        rows["gc_ms"] = steps["events.gc_ns"][at] / 1e6
        rows["compile"], rows["alloc_retry"] = steps.had("compile")[at], steps.had("alloc_retry")[at]

    absent = timing.away >= SIMILAR * MIN_EXCESS_MS
    absences = dict(zip(numbers[absent].astype(int).tolist(), timing.away[absent].tolist(), strict=True))
    spans: dict[int, list[tuple[float, str]]] = {}
    for name, span in steps.spans.items():
        span_excess = (span.worst_ns - (span.total_ns - span.worst_ns) / max(len(steps) - 1, 1)) / 1e6
        if name not in PHASES and span.worst_step is not None and span_excess >= MIN_EXCESS_MS / 2:
            spans.setdefault(span.worst_step, []).append((span_excess, name))
    return Outliers(rows, absences, spans, (int(numbers.min()), int(numbers.max())), (seconds.min(), seconds.max()))


def _neighbours_time(timing: Timing) -> Array:
    """For each step, the highest median of the stretches around it, so that a change of pace is not a stall."""
    times = timing.total[timing.steady]
    whole = len(times) // NEIGHBOURS * NEIGHBOURS
    medians = np.median(times[:whole].reshape(-1, NEIGHBOURS), axis=1) if whole else times[:0]
    # The lower median, since the stall may be one of only two steps.
    medians = np.append(medians, np.quantile(times[-NEIGHBOURS:], 0.5, method="lower"))
    padded = np.pad(medians, 1, mode="edge")
    highest = np.maximum.reduce([padded[:-2], medians, padded[2:]])
    return np.asarray(highest[np.maximum(timing.steady.cumsum() - 1, 0) // NEIGHBOURS])


def _is_a_busy_spell(timing: Timing, excess: Array, at: Array) -> Array:
    """A process that loses its cores is slow in every phase, and often for several steps. A stall is in one place."""
    padded = np.pad(excess, 1)
    lasts = np.maximum(padded[at], padded[at + 2]) >= SIMILAR * excess[at]
    explained = timing.steps.had("compile")[at] | timing.steps.had("alloc_retry")[at]
    return np.asarray(~explained & (lasts | (excess[at] < ORDINARY_SPELL_MS)))


def _expected(timing: Timing, excess: Array, at: Array, parts: Array) -> Array:
    """Which of the steps `at` are slow for a reason that every run has."""
    steps = timing.steps
    epoch_start = steps.had("epoch_start")
    around_validation = timing.after_other_stage | steps.had("nested")
    # A short last batch and the return from eval mode each make torch.compile compile once more.
    at_an_edge = epoch_start | np.append(epoch_start[1:], epoch_start.any()) | around_validation
    expected = (timing.warm_up | steps.had("window") | steps.had("error") | (steps.had("compile") & at_an_edge))[at]
    gc_ms = steps["events.gc_ns"][at] / 1e6
    expected |= (gc_ms >= excess[at] / 2) & (excess[at] < ORDINARY_GC_MS)
    for routine, its_parts in (
        (steps.had("checkpoint"), (OTHER, GAP)),
        (epoch_start, (DATA, GAP)),
        (around_validation, (DATA, OTHER, GAP)),
    ):
        members = np.flatnonzero(routine & ~timing.warm_up)
        excused = np.isin(at, members) & np.isin(parts, its_parts)
        if len(members) > 2:
            second_slowest = np.partition(excess[members], -2)[-2]
            # The first time is often the slowest: it imports, connects and fills caches.
            excused &= (excess[at] < ROUTINE_FACTOR * second_slowest) | (at == members[0])
        expected |= excused
    return np.asarray(expected)
