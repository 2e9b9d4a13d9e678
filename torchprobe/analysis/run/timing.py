"""Where each step's time went on one rank, and which steps are the steady state."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchprobe.events import PHASES
from torchprobe.rundir.schema import PAUSE_KINDS

from .columns import GAP, OTHER, PARTS, Array, StageRows

WARM_UP_STEPS = 3
COMPILING_STEPS = 10
BLOCKS = 5
MIN_STEADY_STEPS = BLOCKS
MAX_WATCHING_FACTOR = 10
MAX_SORTED = 20_000


@dataclass
class Timing:
    """Times are in milliseconds. `host` and `elapsed` have a row for each of PARTS and a column for each step."""

    steps: StageRows
    host: Array
    elapsed: Array
    """What each part held the job up: stream time on a GPU, where the host may run ahead, and else host time."""
    total: Array
    on_device: bool
    timed: Array
    """Whether `elapsed` was measured. It is host time for a step that the device table lacks."""
    away: Array
    """The time since the last step that went to other stages and to the Probe."""
    after_other_stage: Array
    warm_up: Array
    steady: Array

    @property
    def pauses(self) -> dict[tuple[str, int], Array]:
        """By kind and part, how long pauses held each step up."""
        return self._charges[1]

    @property
    def work(self) -> Array:
        """Like `elapsed`, but without the pauses. With them it adds up to the host's time, as the ledger needs."""
        return self._charges[0]

    @cached_property
    def _charges(self) -> tuple[Array, dict[tuple[str, int], Array]]:
        left, pauses = self.elapsed * (self.host.sum() / max(self.total.sum(), 1e-9)), {}
        for kind in PAUSE_KINDS:
            for part, paused in _recorded_pauses(self, kind).items():
                pauses[kind, part] = np.minimum(paused, left[part])
                left[part] -= pauses[kind, part]
        if (watched := self.steps.had("watched")).any():
            # Watching a step for syncs slows its Python down, and that is our own time.
            for part, usual in enumerate(self.usual):
                pauses["probe", part] = np.clip(left[part] - usual, 0, MAX_WATCHING_FACTOR * usual) * watched
                left[part] -= pauses["probe", part]
        return left, pauses

    def paused(self, kind: str) -> Array:
        """How long pauses of one kind held each step up."""
        return sum((ms for (own, _), ms in self.pauses.items() if own == kind), np.zeros(len(self.steps)))

    def ran(self, part: int) -> bool:
        return part >= OTHER or f"host_ns.{PARTS[part]}" in self.steps.columns

    @cached_property
    def sample(self) -> Array:
        """The positions, in order, of enough steady steps to take medians from."""
        return np.sort(thinned(np.flatnonzero(self.steady)))

    @cached_property
    def usual(self) -> Array:
        """The median of each part in the steady state."""
        return np.asarray(np.median(self.elapsed[:, self.sample], axis=1))

    @cached_property
    def pace(self) -> Array:
        """The steady steps' times, less the validation or saving that a loop does unmarked between steps."""
        gap = self.elapsed[GAP][self.steady]
        return np.asarray(self.total[self.steady] - gap + without_rare_peaks(gap))


def time_steps(steps: StageRows) -> Timing:
    host = np.zeros((len(PARTS), len(steps)))
    for part, phase in enumerate(PHASES):
        np.divide(steps[f"host_ns.{phase}"], 1e6, out=host[part])
    duration = steps["duration_ns"] / 1e6
    host[OTHER] = np.maximum(duration - host.sum(axis=0), 0)
    carries_on = steps["age"] > 0
    host[GAP] = steps["gap_ns"] / 1e6 * carries_on  # what comes before the first step is set-up

    since_last_end = np.diff(steps["start_us"], prepend=0) / 1e3 - np.roll(duration, 1)
    away = np.maximum(since_last_end - host[GAP], 0) * carries_on
    after_other_stage = carries_on & (np.diff(steps["line"], prepend=0) > 1)

    timed = np.zeros(len(steps), bool)
    for name, column in steps.columns.items():
        if name.startswith("device_ns."):
            timed |= ~np.isnan(column)
    on_device = bool(timed.any())
    elapsed = _stream_time(steps, host, timed, away) if on_device else host
    timed = timed if on_device else ~timed

    warm_up = _warm_up(steps)
    steady = _narrowed(timed, carries_on, ~warm_up)
    for unusual in (*map(steps.had, ("window", "error", "compile", "checkpoint", "epoch_start")), after_other_stage):
        # What happens in most steps is the steady state, unless it is our own doing.
        if np.count_nonzero(unusual & steady) * 2 <= np.count_nonzero(steady):
            steady &= ~unusual
    steady = _narrowed(steady, ~steps.had("window"), ~steps.had("watched"))
    return Timing(steps, host, elapsed, elapsed.sum(axis=0), on_device, timed, away, after_other_stage, warm_up, steady)


def _recorded_pauses(timing: Timing, kind: str) -> dict[int, Array]:
    steps = timing.steps
    names = {part: f"pauses_ns.{kind}.{name}" for part, name in enumerate(PARTS)}
    event = "gc_ns" if kind == "gc" else kind
    if any(name.startswith("pauses_ns.") for name in steps.columns) or f"events.{event}" not in steps.columns:
        return {part: steps[name] / 1e6 for part, name in names.items() if name in steps.columns}
    # A run from before pauses were timed has only their events. Each is put in the part that grew most.
    growth = timing.elapsed - timing.usual[:, np.newaxis]
    ms = steps["events.gc_ns"] / 1e6 if kind == "gc" else np.maximum(growth.max(axis=0), 0) * steps.had(kind)
    grew_most = growth.argmax(axis=0)
    return {part: ms * (grew_most == part) for part in names}


def _narrowed(chosen: Array, *wishes: Array) -> Array:
    """The steps of `chosen` that meet each wish in turn. A wish that would leave none is passed over."""
    chosen = chosen.copy()
    for wish in wishes:
        if (chosen & wish).any():
            chosen &= wish
    return chosen


def _warm_up(steps: StageRows) -> Array:
    age = steps["age"]
    warm_up = age < WARM_UP_STEPS
    for position in np.flatnonzero(steps.had("compile") & (age < COMPILING_STEPS)):
        warm_up[position - int(age[position]) : position + 1] = True
    return warm_up


def _stream_time(steps: StageRows, host: Array, timed: Array, away: Array) -> Array:
    elapsed = host.copy()
    for part in range(GAP):
        np.divide(steps[f"device_ns.{PARTS[part]}"], 1e6, out=elapsed[part], where=timed)
    # No event times the gap, so replay the queue: the GPU idles only once it has worked off what the host is ahead.
    work = elapsed[:GAP].sum(axis=0)
    work[~timed] = np.median(thinned(work[timed]))
    gained = np.roll(work - host[:GAP].sum(axis=0), 1) - host[GAP] - away
    firsts = np.flatnonzero(steps["age"] == 0)
    gained[firsts] = 0
    deepest = (np.minimum.accumulate(np.minimum(attempt.cumsum(), 0)) for attempt in np.split(gained, firsts[1:]))
    idle = np.concatenate([np.abs(np.diff(depth, prepend=0)) for depth in deepest])
    elapsed[GAP] = np.minimum(host[GAP], idle)
    return elapsed


def blocks(values: Array, count: int = BLOCKS) -> list[Array]:
    """Stretches of consecutive steps. One stall spoils only one of them."""
    return np.array_split(values, min(count, len(values)))


def block_means(values: Array) -> Array:
    return np.array([block.mean() for block in blocks(values)])


def without_rare_peaks(values: Array) -> Array:
    """Peaks that come at least every eighth step, as from a loader with eight workers, are kept."""
    return np.asarray(np.minimum(values, np.quantile(thinned(values), 0.89, method="lower")))


def thinned(values: Array, limit: int = MAX_SORTED) -> Array:
    """Enough of `values` to take a median from. They are chosen at random, since a stride could match a rhythm."""
    return values if len(values) <= limit else values[np.random.default_rng(0).integers(len(values), size=limit)]
