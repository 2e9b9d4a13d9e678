"""One rank's steps, cut down to what a chart can show."""

from dataclasses import dataclass

import numpy as np

from .columns import MEMORY, Array
from .stragglers import own_work
from .timing import Timing

MAX_POINTS = 240


@dataclass
class Series:
    """Each point stands for `steps_per_point` steps: the mean for times, and the highest for memory."""

    steps_per_point: int
    edges: Array
    """Each point's first step, then the step after the last."""
    parts_ms: Array
    own_work_ms: Array
    memory: dict[str, Array]


def make_series(timing: Timing) -> Series:
    steps = timing.steps
    width = -(-len(steps) // MAX_POINTS)
    starts = np.arange(0, len(steps), width)
    sizes = np.diff(starts, append=len(steps))
    numbers = np.maximum.accumulate(steps["step"])
    return Series(
        steps_per_point=width,
        edges=np.append(numbers[starts], numbers[-1] + 1),
        parts_ms=(np.add.reduceat(timing.elapsed, starts, axis=1) / sizes).astype(np.float32),
        own_work_ms=(np.add.reduceat(own_work(timing), starts) / sizes).astype(np.float32),
        memory={name: np.fmax.reduceat(steps.columns[name], starts) for name in MEMORY if name in steps.columns},
    )
