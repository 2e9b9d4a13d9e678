"""Divides the time of each part of the steps among the stacks that were sampled in it.

The parts are timed exactly, so samples only have to divide them. Steps in which a part took its usual time are
divided apart from those in which it took longer. The usual ones go by the samples of inspected steps, which alone
see short stretches of Python. The long ones go by all samples, since a pause is long enough for any to see.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.rundir.schema import COLLECTED_FLAG, INSPECTED_FLAG, PAUSE_KINDS

from .columns import GAP, PARTS, Array
from .evidence import LineEvidence
from .ledger import ENTRY_OF_PART, Tail
from .places import SampledLine
from .timing import MIN_STEADY_STEPS, Timing, thinned

_USUAL_FACTOR = 1.5
_USUAL_MARGIN_MS, _LONG_MARGIN_MS = 0.2, 20
_LONG = 2  # the third of the three classes that those margins make
_MIN_INSPECTED_SAMPLES = 10
_WHOLLY_PAUSED = 0.8


@dataclass
class StackTime:
    """The time that one stack took in one part of the steps."""

    stack: int
    place: SampledLine
    phase: str
    """An entry of the ledger, with pauses counted to the phase in which they fell."""
    part: int | None
    """None outside the steps of the main stage."""
    pause: str | None
    ms: float
    samples: int
    cpu: float
    """The fraction of the time in which the thread computed."""
    by_step: dict[float, float] = field(default_factory=dict)
    """For pauses and long steps, the time in each. A step is known by its start, and all of warm-up counts as 0."""


@dataclass
class StepSamples:
    """The samples that fell into the steps of one timing, or into the gaps before them."""

    samples: Array
    rows: Array
    """Each one's step, as a position in the timing."""

    def heaviest(self, chosen: Array, places: list[SampledLine]) -> SampledLine | None:
        """The line with the most time among the `chosen` samples."""
        own = self.samples[chosen]
        return top_place(zip(map(places.__getitem__, own["stack"]), own["ms"].tolist(), strict=True))


def top_place(weighted: Iterable[tuple[SampledLine, float]]) -> SampledLine | None:
    """The line with the most weight, with the call beneath it that has the most."""
    by_frame: dict[Frame, dict[SampledLine, float]] = defaultdict(lambda: defaultdict(float))
    for place, weight in weighted:
        by_frame[place.frame][place] += weight
    calls = max(by_frame.values(), key=lambda calls: sum(calls.values()), default=None)
    return max(calls, key=calls.__getitem__) if calls else None


def place_in(times: Iterable[StackTime], chosen: Callable[[StackTime], bool]) -> SampledLine | None:
    return top_place((time.place, time.ms) for time in times if chosen(time))


def locate_samples(timings: list[Timing], evidence: LineEvidence) -> list[StepSamples]:
    """One for each timing. Samples are matched to steps by time, since a guessed step may turn out to be none."""
    samples = evidence.samples.copy()
    owner, row = np.full(len(samples), -1), np.zeros(len(samples), int)
    next_start = np.full(len(samples), np.inf)
    for attempt in np.unique(samples["attempt"]):
        own = np.flatnonzero(samples["attempt"] == attempt)
        at_us, is_inside = samples["at_us"][own], np.zeros(len(own), bool)
        for number, timing in enumerate(timings):
            steps = timing.steps
            if not len(rows := np.flatnonzero(steps["attempt"] == attempt)):
                continue
            starts = steps["start_us"][rows]
            # Neither nested steps nor listeners are in a step's duration, so it may end later than that says.
            ends = starts + steps["duration_ns"][rows] / 1e3
            reach = np.append(starts[1:] - steps["gap_ns"][rows[1:]] / 1e3, ends[-1])
            ends = np.where(steps.had("nested")[rows], np.maximum(reach, ends), ends)
            following = np.searchsorted(starts, at_us, "right")
            is_own_stage = np.array([stage == steps.stage for stage in evidence.stages])[samples["stage"][own]]
            inside = is_own_stage & (following > 0) & (at_us <= ends[following - 1])
            owner[own[inside]], row[own[inside]] = number, rows[following[inside] - 1]
            is_inside |= inside
            upcoming = np.append(starts, np.inf)[following]
            before = ~is_inside & (upcoming < next_start[own])
            next_start[own[before]] = upcoming[before]
            owner[own[before]], row[own[before]] = number, rows[following[before]]
        samples["part"][own[~is_inside]] = GAP
    return [StepSamples(samples[owner == number], row[owner == number]) for number in range(len(timings))]


def stack_times(timing: Timing, located: StepSamples, is_main: bool, evidence: LineEvidence) -> list[StackTime]:
    times: list[StackTime] = []
    if not len(located.rows):
        return times
    syncing = {evidence.places[sync.stack].frame for row in evidence.syncs for sync in row.syncs}
    waits_for_gpu = np.array([place.waits_for_gpu or place.frame in syncing for place in evidence.places])
    step_names = np.where(timing.warm_up, 0, timing.steps["start_us"])
    inspected = np.unique(located.rows[located.samples["flags"] & INSPECTED_FLAG > 0])
    seen = thinned(inspected if len(inspected) >= MIN_STEADY_STEPS else np.arange(len(timing.steps)))
    for part in range(len(PARTS)):
        in_part = (located.samples["part"] == part) & (timing.host[part][located.rows] > 0)
        samples, rows = located.samples[in_part], located.rows[in_part]
        phase, main_part = (ENTRY_OF_PART[part], part) if is_main else ("evaluation", None)
        is_work, host_work = np.ones(len(rows), bool), timing.host[part].copy()
        for kind in PAUSE_KINDS:
            if (paused := timing.pauses.get((kind, part))) is not None:
                is_whole = paused[rows] >= _WHOLLY_PAUSED * timing.host[part][rows]
                chosen = is_work & (paused[rows] > 0) & (is_whole | _looks_like(kind, samples, evidence))
                found = _divided(
                    paused.sum(), samples[chosen], step_names[rows[chosen]], phase, main_part, kind, evidence
                )
                times += _recurring(found) if kind == "gc" else found
                is_work &= ~chosen
                host_work = np.maximum(host_work - paused, 0)

        host_work = np.maximum(host_work - timing.pauses.get(("probe", part), 0), 0)
        is_inspected = is_work & (samples["flags"] & INSPECTED_FLAG > 0)
        usual_ms = _USUAL_FACTOR * np.median(host_work[seen])
        classes = np.searchsorted([usual_ms + _USUAL_MARGIN_MS, usual_ms + _LONG_MARGIN_MS], host_work)
        if part == GAP and not is_main:  # as in the ledger, the gap that leads into evaluation is the loop's own
            phase, main_part, classes = ENTRY_OF_PART[GAP], GAP, np.where(timing.after_other_stage, _LONG, -1)
            is_work &= ~np.array([place.loads_data for place in evidence.places], bool)[samples["stack"]]
            host_work = host_work * (samples["ms"][is_work].sum() / max(samples["ms"].sum(), 1e-9))
        for length in range(_LONG + 1):
            chosen = is_work & (classes[rows] == length)
            if length != _LONG and np.count_nonzero(chosen & is_inspected) >= _MIN_INSPECTED_SAMPLES:
                chosen &= is_inspected
            host_ms = float(host_work @ (classes == length))
            # Where the GPU is behind, a part is longer than the host's lines in it, and the rest is not theirs.
            ms = min(float(timing.work[part] @ (classes == length)), host_ms)
            own = _less_hidden_waits(samples[chosen], waits_for_gpu, 1 - ms / max(host_ms, 1e-9))
            times += _divided(
                ms, own, step_names[rows[chosen]] if length == _LONG else None, phase, main_part, None, evidence
            )
    return times


def tail_times(tail: Tail, evidence: LineEvidence) -> list[StackTime]:
    times, samples = [], tail.samples
    for kind in PAUSE_KINDS:
        if tail.ms.get(kind):
            chosen = _looks_like(kind, samples, evidence)
            times += _divided(tail.ms[kind], samples[chosen], None, "other", None, kind, evidence)
            samples = samples[~chosen]
    for part, entry in enumerate(PARTS[:GAP]):
        times += _divided(tail.ms.get(entry, 0), samples[samples["part"] == part], None, entry, None, None, evidence)
    return times


def _recurring(times: list[StackTime]) -> list[StackTime]:
    """A collection starts at whichever line happens to allocate, so only a line that has had several is charged."""
    steps: dict[Frame, set[float]] = defaultdict(set)
    for time in times:
        steps[time.place.frame].update(time.by_step)
    return [time for time in times if len(steps[time.place.frame]) > 1]


def _looks_like(kind: str, samples: Array, evidence: LineEvidence) -> Array:
    if kind == "gc":
        return np.asarray(samples["flags"] & COLLECTED_FLAG > 0)
    return np.asarray(np.array([place.pause == kind for place in evidence.places], bool)[samples["stack"]])


def _less_hidden_waits(samples: Array, waits_for_gpu: Array, hidden: float) -> Array:
    """The fraction `hidden` of the host's time did not hold the GPU up. Lines that only waited for it come first."""
    waiting = waits_for_gpu[samples["stack"]]
    if (waiting_ms := samples["ms"][waiting].sum()) > 0:
        samples["ms"][waiting] *= max(1 - hidden * samples["ms"].sum() / waiting_ms, 1e-6)
    return samples


def _divided(
    ms: float,
    samples: Array,
    steps: Array | None,
    phase: str,
    part: int | None,
    pause: str | None,
    evidence: LineEvidence,
) -> list[StackTime]:
    if ms <= 0 or samples["ms"].sum() <= 0:
        return []
    weights = samples["ms"] / samples["ms"].sum() * ms
    stacks, positions, counts = np.unique(samples["stack"], return_inverse=True, return_counts=True)
    totals = np.bincount(positions, weights)
    cpu = np.bincount(positions, weights * samples["cpu"]) / np.maximum(totals, 1e-12)
    times = [
        StackTime(stack, evidence.places[stack], phase, part, pause, total, count, busy)
        for stack, total, count, busy in zip(
            stacks.tolist(), totals.tolist(), counts.tolist(), cpu.tolist(), strict=True
        )
    ]
    if steps is not None:
        for position, step, weight in zip(positions.tolist(), steps.tolist(), weights.tolist(), strict=True):
            times[position].by_step[step] = times[position].by_step.get(step, 0) + weight
    return times
