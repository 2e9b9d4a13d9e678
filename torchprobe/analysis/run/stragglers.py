"""The ranks that the others wait for.

Collectives make every rank's step equally long, so the evidence is in the parts: the slow rank is long where it
works, and all the others are long where they wait.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.common.units import format_ms, format_share

from .account import TimeAccount
from .columns import BACKWARD, DATA, GAP, PARTS, Array
from .finding import BLAME_ORDER, Finding, finding, phase_of, where
from .input_bound import worker_place
from .line_times import top_place
from .places import SampledLine
from .timing import Timing, block_means

MIN_EXCESS_MS = 5
MIN_SHARE = 0.1
MAX_FINDINGS = 8
_MAX_LINES = 30

_LOW, _MIDDLE, _HIGH = range(3)
_OWN_WORK, _WHOLE_STEP = len(PARTS), len(PARTS) + 1


@dataclass(frozen=True)
class _Lag:
    positions: Array
    """The slow ranks."""
    measure: int
    excess_ms: float


def own_work(timing: Timing) -> Array:
    """Each step's time outside backward, which is where DDP waits for the slowest rank."""
    return np.asarray(timing.total - timing.elapsed[BACKWARD])


@dataclass(frozen=True)
class RankProfile:
    times: Array
    """A low, middle and high time for each part, then for the rank's own work and for its whole step."""
    lines: dict[tuple[int, SampledLine], float]
    """The time a step of the larger lines, by part."""
    share_per_ms: float
    """The share of the run's time that one millisecond in each step makes."""


def rank_profile(timing: Timing, account: TimeAccount) -> RankProfile:
    measures = (*timing.elapsed, own_work(timing), timing.total)
    profile = np.array([times[timing.sample] for times in measures])
    profile = np.quantile(profile, (0.2, 0.5, 0.8), axis=1).T
    # Workers deliver in bursts, which only means can see.
    profile[DATA] = np.sort(block_means(timing.elapsed[DATA, timing.steady]))[1:4]
    lines: dict[tuple[int, SampledLine], float] = defaultdict(float)
    for time in account.times:
        if time.part is None or time.pause:
            continue
        ms = time.ms / account.ledger.steps
        if not time.place.communicates:
            lines[time.part, time.place] += ms
        elif time.part != BACKWARD and not (timing.on_device or time.by_step):
            # Under FSDP ranks wait all through forward, so that it is equally long on the slow rank and the others.
            profile[[time.part, _OWN_WORK]] -= ms
    largest = dict(sorted(lines.items(), key=lambda entry: -entry[1])[:_MAX_LINES])
    if worker := worker_place(account, fetching=True):
        largest = {key: ms for key, ms in largest.items() if key[0] != DATA} | {(DATA, worker): profile[DATA, _MIDDLE]}
    return RankProfile(np.maximum(profile, 0), largest, account.ledger.share(len(timing.steps) * 1e-6) * 1e6)


def _line_behind(slow: RankProfile, healthy: RankProfile, part: int) -> SampledLine | None:
    """The line of `part` that takes the most beyond what it takes on a healthy rank."""
    extra: dict[Frame, float] = defaultdict(float)
    for sign, profile in ((1, slow), (-1, healthy)):
        for (own, place), ms in profile.lines.items():
            extra[place.frame] += sign * ms * (own == part)
    frame = max(extra, key=extra.__getitem__, default=None)
    return top_place((place, ms) for (own, place), ms in slow.lines.items() if own == part and place.frame == frame)


def find_stragglers(profiles: dict[int, RankProfile], hosts: dict[int, str | None]) -> list[Finding]:
    if len(profiles) < 2:
        return []
    ranks, times = list(profiles), np.array([profile.times for profile in profiles.values()])
    # A low quantile is a healthy rank's time even when half of the ranks are slow.
    usual = np.quantile(times, 0.25, axis=0, method="lower")
    excess = times[:, :, _MIDDLE] - usual[:, _MIDDLE]
    step_ms = max(usual[_WHOLE_STEP, _MIDDLE], usual[: len(PARTS), _MIDDLE].sum())
    always = times[:, :, _LOW] - usual[:, _HIGH] >= excess / 2
    slow = always & (excess >= max(MIN_EXCESS_MS, MIN_SHARE * step_ms))

    blamed: dict[int, int] = {}
    for lag in _lags(slow, excess):
        for position in lag.positions:
            blamed.setdefault(int(position), lag.measure)
    findings = []
    for position in sorted(blamed, key=lambda position: -excess[position, blamed[position]])[:MAX_FINDINGS]:
        measure, rank = blamed[position], ranks[position]
        candidates = [part for part in BLAME_ORDER if part != BACKWARD or measure == _WHOLE_STEP]
        part = measure if measure < len(PARTS) else max(candidates, key=excess[position].__getitem__)
        own_ms, usual_ms = float(times[position, part, _MIDDLE]), float(usual[part, _MIDDLE])
        whole_ms = max(float(times[position, _WHOLE_STEP, _MIDDLE]), own_ms)
        host = f" on {hosts[rank]}" if len(set(hosts.values())) > 1 and hosts[rank] else ""
        message = (
            f"Rank {rank}{host} takes {format_ms(own_ms)} {where(part)}, against {format_ms(usual_ms)} on other ranks. "
            f"That holds the job up for {format_share((own_ms - usual_ms) / whole_ms)} of each step."
        )
        place = _line_behind(profiles[rank], profiles[ranks[int(times[:, part, _MIDDLE].argmin())]], part)
        message += f" The line is {place}." if place else ""
        if len(blamed) > 1:
            message += f" It is one of {len(blamed)} slow ranks."
        share = min((own_ms - usual_ms) * profiles[rank].share_per_ms, 1)
        evidence = {"rank": rank, **phase_of(part), "ms": own_ms, "usual_ms": usual_ms, "share": share}
        findings.append(finding("straggler", message, _action(part, rank), place, **evidence))
    return findings


def _lags(slow: Array, excess: Array) -> list[_Lag]:
    measures = (*(part for part in BLAME_ORDER if part != BACKWARD), _OWN_WORK, _WHOLE_STEP)
    lags = [
        _Lag(positions, measure, excess[positions, measure].max())
        for measure in measures
        if 0 < len(positions := np.flatnonzero(slow[:, measure])) <= len(slow) / 2
    ]
    # The ranks that wait are all the rest, so a minority cannot be waiting. Of two halves, one is.
    minorities = [lag for lag in lags if len(lag.positions) < len(slow) / 2]
    return minorities or [lag for lag in lags if lag.excess_ms >= max(lag.excess_ms for lag in lags) / 2][:1]


def _action(part: int, rank: int) -> str:
    if part in (DATA, GAP):
        return f"Look at rank {rank}'s share of the data, its storage and its loader's processor cores."
    return (
        f"Look for work that only rank {rank} does, larger batches there, or a throttled device. "
        f"--trace 10:13 --ranks {rank} shows its steps."
    )
