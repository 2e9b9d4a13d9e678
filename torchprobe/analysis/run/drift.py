"""A part of the step that takes longer and longer."""

from collections import defaultdict

import numpy as np

from torchprobe.common.frames import Frame
from torchprobe.common.units import format_ms, format_share

from .account import TimeAccount
from .columns import DATA, Array
from .finding import BLAME_ORDER, Finding, cost_keys, finding, phase_of, where
from .line_times import StepSamples, top_place
from .places import SampledLine
from .timing import BLOCKS, blocks, thinned

MIN_STEPS = 4 * BLOCKS
_STEPS_A_LEVEL = 500
_MIN_RISE = 0.2
"""Of the mean rise from one stretch of steps to the next. One jump is a change of pace, and no drift."""
_MIN_FACTOR = 1.5
"""How much more the part has to grow than the rest of the step. A machine that gets busier slows all parts alike."""


def find_drift(account: TimeAccount) -> list[Finding]:
    found = []
    for timing, located in zip(account.main, account.located, strict=True):
        for rows in np.split(np.arange(len(timing.steps)), np.flatnonzero(timing.steps["age"] == 0)[1:]):
            if len(rows := rows[~timing.warm_up[rows]]) < MIN_STEPS:
                continue
            stretches = blocks(rows)
            levels = np.array([np.median(timing.work[:, thinned(own, _STEPS_A_LEVEL)], axis=1) for own in stretches]).T
            for part in BLAME_ORDER:
                ms = float((levels[part] - levels[part, 0]).mean()) * len(rows)
                if _drifts(levels, part) and account.is_large(ms):
                    place = _line_that_grew(located, part, stretches, account.evidence.places)
                    first, last = timing.steps["step"][rows[[0, -1]]].astype(int).tolist()
                    found.append(_describe(account, part, levels[part], (first, last), place, ms))
    return found


def _drifts(levels: Array, part: int) -> bool:
    own, rest = levels[part], levels.sum(axis=0) - levels[part]
    rises = np.diff(own)
    rest_growth = max(rest[-1] / max(rest[0], 1e-6), 1)
    return bool(rises.min() >= _MIN_RISE * rises.mean() > 0 and own[-1] >= _MIN_FACTOR * rest_growth * own[0])


def _line_that_grew(
    located: StepSamples, part: int, stretches: list[Array], places: list[SampledLine]
) -> SampledLine | None:
    growth: dict[Frame, float] = defaultdict(float)
    weighted = []
    for sign, rows in ((-1, np.concatenate(stretches[:2])), (1, np.concatenate(stretches[-2:]))):
        own = located.samples[
            (located.samples["part"] == part) & (located.rows >= rows[0]) & (located.rows <= rows[-1])
        ]
        for stack, ms in zip(own["stack"].tolist(), own["ms"].tolist(), strict=True):
            growth[places[stack].frame] += sign * ms
            weighted.append((places[stack], ms))
    frame = max(growth, key=growth.__getitem__, default=None)
    return top_place((place, ms) for place, ms in weighted if place.frame == frame and growth[place.frame] > 0)


def _describe(
    account: TimeAccount, part: int, levels: Array, steps: tuple[int, int], place: SampledLine | None, ms: float
) -> Finding:
    message = (
        f"The time {where(part)} grows from {format_ms(levels[0])} to {format_ms(levels[-1])} a step between steps "
        f"{steps[0]} and {steps[1]}. The growth has taken {format_share(account.ledger.share(ms))} of the time."
    )
    message += f" The line that grows is {place}." if place else ""
    action = "Look for work on all that has gathered so far, such as a history that is plotted, summed or saved whole."
    if part == DATA:
        action = "Look for a dataset that seeks from the start of its file, or for samples that get larger."
    evidence = {"first_ms": float(levels[0]), "last_ms": float(levels[-1]), **cost_keys(account.ledger, ms)}
    return finding("drift", message, action, place, **phase_of(part), **evidence)
