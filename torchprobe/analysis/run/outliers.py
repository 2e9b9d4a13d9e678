"""The steps on one rank that were much slower than their neighbours. `stalls` judges them for the whole job."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.events import PHASES

from .columns import DATA, GAP, OTHER, Array
from .line_times import StepSamples
from .places import SampledLine
from .timing import Timing, thinned

MIN_EXCESS_MS = 400
"""A busy machine loses less than this to its scheduler."""
ORDINARY_GC_MS = 1000
"""Every process makes a full collection now and then, and with torch loaded one takes some tenths of a second."""
ORDINARY_SPELL_MS = 1500
MIN_FOCUS = 0.8
NOISE_FACTOR = 4
SIMILAR = 1 / 3
"""A pause of this fraction of another may be the same thing on a better day."""
NEIGHBOURS = 16
MAX_PLACED = 2000

CAUSES = (None, "checkpoint", "compile", "gc", "alloc_retry", "epoch_start")
"""What the step's own row may say of why it was slow."""

OUTLIER = np.dtype(
    [
        ("rank", "i4"),
        ("step", "i8"),
        ("ms", "f8"),
        ("usual_ms", "f8"),
        ("excess_ms", "f8"),
        ("part", "i1"),  # the one that grew most
        ("spread", "?"),  # others grew with it
        ("cause", "i1"),  # a position in CAUSES
        ("gc_ms", "f8"),
        ("away_ms", "f8"),
        ("stands_out", "?"),  # otherwise it is kept only because it may be like one that does
        ("explained", "?"),  # it is accounted for elsewhere, and is no stall
    ]
)


@dataclass
class RecurringPause:
    """Slow steps that are alike in cause, in line and in length."""

    cause: str | None
    part: int
    place: SampledLine | None
    positions: Array
    """In `Outliers.rows`."""


@dataclass
class Outliers:
    rows: Array
    """Of type OUTLIER."""
    places: dict[int, SampledLine]
    """By step, the line at which it was slow."""
    absences: dict[int, float]
    """For the steps before which the rank spent long on another stage or in the Probe, how long."""
    spans: dict[int, list[tuple[float, str]]]
    """By step, the spans that took longest there, each with its excess."""
    last_step: int

    def recurring(self) -> list[RecurringPause]:
        alike: dict[tuple[int, int, Frame | None], list[int]] = defaultdict(list)
        for position in np.flatnonzero(~self.rows["explained"]).tolist():
            row = self.rows[position]
            place = None if row["cause"] else self.places.get(int(row["step"]))
            part = OTHER if row["cause"] else int(row["part"])
            alike[int(row["cause"]), part, place.frame if place else None].append(position)
        found = []
        for (cause, _, _), members in alike.items():
            if len(members) > 1:
                lengths = self.rows["excess_ms"][members]
                positions = np.array(members)[SIMILAR * lengths <= np.partition(lengths, -2)[-2]]
                longest = self.rows[positions[self.rows["excess_ms"][positions].argmax()]]
                place = self.places.get(int(longest["step"]))
                found += [RecurringPause(CAUSES[cause], int(longest["part"]), place, positions)] * (len(positions) > 1)
        return found


def find_outliers(timing: Timing, rank: int, located: StepSamples, places: list[SampledLine]) -> Outliers:
    steps, numbers = timing.steps, timing.steps["step"]
    usual = _neighbours_time(timing)
    excess = timing.total - usual
    noise = np.quantile(thinned(excess[timing.steady]), 0.9, method="lower")
    threshold = np.maximum(usual, max(MIN_EXCESS_MS, NOISE_FACTOR * noise))
    at = np.flatnonzero(timing.timed & (excess >= SIMILAR * threshold))

    rows, lines = np.zeros(len(at), OUTLIER), {}
    if len(at):
        growth = timing.elapsed[:, at].T - timing.usual
        rows["part"], rows["spread"] = growth.argmax(axis=1), growth.max(axis=1) < MIN_FOCUS * growth.sum(axis=1)
        rows["rank"], rows["step"], rows["stands_out"] = rank, numbers[at], excess[at] >= threshold[at]
        rows["ms"], rows["usual_ms"], rows["excess_ms"] = timing.total[at], usual[at], excess[at]
        rows["away_ms"] = np.maximum(timing.away[at], timing.away[np.maximum(at - 1, 0)])
        rows["gc_ms"] = timing.paused("gc")[at]
        rows["cause"] = _causes(timing, at, rows)
        is_busy_spell = rows["spread"] & (rows["cause"] == 0) & _is_a_busy_spell(excess, at)
        rows["explained"] = is_busy_spell | _is_a_first_time(timing)[at]
        order = np.argsort(located.rows, kind="stable")
        ascending = located.rows[order]
        for position in np.argsort(-rows["excess_ms"])[:MAX_PLACED]:
            own = order[slice(*np.searchsorted(ascending, (at[position], at[position] + 1)))]
            if place := located.heaviest(own[located.samples["part"][own] == rows["part"][position]], places):
                lines[int(rows["step"][position])] = place

    absent = timing.away >= SIMILAR * MIN_EXCESS_MS
    absences = dict(zip(numbers[absent].astype(int).tolist(), timing.away[absent].tolist(), strict=True))
    spans: dict[int, list[tuple[float, str]]] = {}
    for name, span in steps.spans.items():
        span_excess = (span.worst_ns - (span.total_ns - span.worst_ns) / max(len(steps) - 1, 1)) / 1e6
        if name not in PHASES and span.worst_step is not None and span_excess >= MIN_EXCESS_MS / 2:
            spans.setdefault(span.worst_step, []).append((span_excess, name))
    return Outliers(rows, lines, absences, spans, int(numbers.max()))


def _causes(timing: Timing, at: Array, rows: Array) -> Array:
    half_ms, had = rows["excess_ms"] / 2, timing.steps.had
    signs = {
        "checkpoint": timing.paused("checkpoint")[at] >= half_ms,
        "compile": timing.paused("compile")[at] >= half_ms,
        "gc": rows["gc_ms"] >= half_ms,
        "alloc_retry": had("alloc_retry")[at],
        "epoch_start": had("epoch_start")[at] & np.isin(rows["part"], (DATA, GAP)),
    }
    return np.select(list(signs.values()), list(map(CAUSES.index, signs)))


def _neighbours_time(timing: Timing) -> Array:
    """For each step, the highest median of the stretches around it, so that a change of pace is not a stall."""
    times = timing.total[timing.steady]
    whole = len(times) // NEIGHBOURS * NEIGHBOURS
    medians = np.sort(times[:whole].reshape(-1, NEIGHBOURS))[:, NEIGHBOURS // 2 - 1]
    # The lower median, since the stall may be one of only two steps.
    medians = np.append(medians, np.quantile(times[-NEIGHBOURS:], 0.5, method="lower"))
    padded = np.pad(medians, 1, mode="edge")
    highest = np.maximum.reduce([padded[:-2], medians, padded[2:]])
    return np.asarray(highest[np.maximum(timing.steady.cumsum() - 1, 0) // NEIGHBOURS])


def _is_a_busy_spell(excess: Array, at: Array) -> Array:
    """A process that loses its cores is slow in every phase, and often for several steps. A stall is in one place."""
    padded = np.pad(excess, 1)
    lasts = np.maximum(padded[at], padded[at + 2]) >= SIMILAR * excess[at]
    return np.asarray(lasts | (excess[at] < ORDINARY_SPELL_MS))


def _is_a_first_time(timing: Timing) -> Array:
    """The steps that are slow because they warm up, or because of our own windows or an exception."""
    had = timing.steps.had
    epoch_start = had("epoch_start")
    # A short last batch and the return from eval mode each make torch.compile compile one more variant.
    at_an_edge = epoch_start | np.append(epoch_start[1:], epoch_start.any()) | timing.after_other_stage | had("nested")
    compiles = had("compile") | (timing.paused("compile") > 0)
    return np.asarray(timing.warm_up | had("window") | had("watched") | had("error") | (compiles & at_an_edge))
