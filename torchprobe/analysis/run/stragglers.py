"""The ranks that the others wait for.

Collectives make every rank's step equally long, so the evidence is in the parts: the slow rank is long where it
works, and all the others are long where they wait.
"""

from dataclasses import dataclass

import numpy as np

from torchprobe.common.units import format_ms, format_share

from .columns import BACKWARD, DATA, GAP, PARTS, Array
from .finding import BLAME_ORDER, Finding, finding, phase_of, where
from .timing import Timing, block_means, thinned

MIN_EXCESS_MS = 5
MIN_SHARE = 0.1
MAX_FINDINGS = 8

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


def rank_profile(timing: Timing) -> Array:
    """A low, middle and high time for each part, then for the rank's own work and for its whole step."""
    measures = (*timing.elapsed, own_work(timing), timing.total)
    sample = thinned(np.flatnonzero(timing.steady))
    profile = np.array([times[sample] for times in measures])
    profile = np.quantile(profile, (0.2, 0.5, 0.8), axis=1).T
    # Workers deliver in bursts, which only means can see.
    profile[DATA] = np.sort(block_means(timing.elapsed[DATA, timing.steady]))[1:4]
    return profile


def find_stragglers(profiles: dict[int, Array], hosts: dict[int, str | None]) -> list[Finding]:
    if len(profiles) < 2:
        return []
    ranks, times = list(profiles), np.array(list(profiles.values()))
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
        if len(blamed) > 1:
            message += f" It is one of {len(blamed)} slow ranks."
        evidence = {"rank": rank, **phase_of(part), "ms": own_ms, "usual_ms": usual_ms}
        findings.append(finding("straggler", message, _action(part, rank), **evidence))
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
