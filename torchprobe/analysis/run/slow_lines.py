"""The lines outside the model that take a large share of the time."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import starmap

from torchprobe.common.frames import USER, Frame
from torchprobe.common.units import counted, format_ms, format_share

from .account import TimeAccount
from .columns import DATA, FORWARD, GAP, OTHER
from .finding import Finding, amount, cost_keys, finding, phase_of
from .line_times import StackTime, place_in
from .places import frame_keys, owner_of

MIN_SAMPLES = 5
_WAITING_CPU = 0.2
"""Below this use of the processor a line is waiting. One that computes gets more, even on a busy machine."""
_PAUSE_FACTOR = 4
_ALWAYS_SAMPLED_MS = 150  # shorter pauses may fall between samples, and so cannot be counted
_MIN_OWN_SHARE = 0.1  # of a line's time with its collections; a line with less does little but collect


@dataclass
class SlowLine:
    frame: Frame
    times: list[StackTime]

    @property
    def ms(self) -> float:
        return sum(time.ms for time in self.times)

    @property
    def gc_ms(self) -> float:
        return sum(time.ms for time in self.times if time.pause == "gc")

    @property
    def by_step(self) -> dict[float, float]:
        steps: dict[float, float] = defaultdict(float)
        for time in self.times:
            for step, ms in time.by_step.items():
                steps[step] += ms
        return steps

    @property
    def part(self) -> int:
        return max(self.times, key=lambda time: time.ms).part or DATA


def find_slow_lines(account: TimeAccount) -> list[SlowLine]:
    """Where no line is large alone, the innermost call that is large with all that it calls stands for them."""
    left = _outside_the_model(account)
    found: list[SlowLine] = []
    while True:
        by_frame: dict[Frame, list[StackTime]] = defaultdict(list)
        depths: dict[Frame, int] = {}
        for time in left:
            for depth, frame in enumerate(dict.fromkeys((*time.place.callers, time.place.frame))):
                by_frame[frame].append(time)
                depths[frame] = depth
        large = [line for line in starmap(SlowLine, by_frame.items()) if _is_large(line, account)]
        if not large:
            return found
        found.append(max(large, key=lambda line: (depths[line.frame], line.ms)))
        taken = set(map(id, found[-1].times))
        left = [time for time in left if id(time) not in taken]


def _is_large(line: SlowLine, account: TimeAccount) -> bool:
    is_measured = sum(time.samples for time in line.times) >= MIN_SAMPLES
    is_more_than_gc = line.ms - line.gc_ms >= _MIN_OWN_SHARE * line.ms
    return is_measured and is_more_than_gc and account.is_large(line.ms, max(line.by_step.values(), default=0))


def _outside_the_model(account: TimeAccount) -> list[StackTime]:
    """Waiting for data, saving and compiling are left out too, since they have findings of their own."""
    times = [
        time
        for time in account.times
        if time.part not in (None, DATA) and time.pause in (None, "gc") and not time.place.loads_data
    ]
    in_long_steps: dict[Frame, float] = defaultdict(float)
    for time in times:
        if not time.pause:
            in_long_steps[time.place.frame] += time.ms if time.by_step else -_PAUSE_FACTOR * time.ms
    # A model that is written without modules looks like any other line that computes.
    model_is_known = any(timing.ran(FORWARD) for timing in account.main) or any(
        frame.calls_module for stack in account.evidence.stacks for frame in stack
    )

    def is_outside(time: StackTime) -> bool:
        place = time.place
        if time.part in (OTHER, GAP):
            return not place.in_model and (model_is_known or time.cpu < _WAITING_CPU)
        if time.part == FORWARD and place.in_step_hook and not place.in_model:
            return True
        # A line of the user's that pauses a few steps, and takes nothing in the others, is no part of the model.
        is_users_own = owner_of(place.frame.file) == USER and not (place.call and place.call.within(""))
        return is_users_own and bool(time.by_step) and not time.pause and in_long_steps[place.frame] > 0

    return list(filter(is_outside, times))


def slow_line_finding(line: SlowLine, account: TimeAccount) -> Finding:
    ledger, steps = account.ledger, line.by_step
    inner = place_in(line.times, lambda time: not time.pause)
    place = inner if inner and inner.frame == line.frame else None
    name = place.with_caller if place else line.frame.short_name
    message = f"{name}{',' * (', ' in name)} takes {amount(ledger, line.ms)}."
    if inner and not place:
        message += f" Of the lines that it calls, {inner} takes the most."
    is_occasional = sum(steps.values()) >= line.ms / 2 and len(steps) <= ledger.steps / 2 and line.gc_ms < line.ms / 2
    if is_occasional and (each_ms := sum(steps.values()) / len(steps)) >= _ALWAYS_SAMPLED_MS:
        message += f" It holds up {counted(len(steps), 'step')}, by about {format_ms(each_ms)} each."
    elif is_occasional:
        message += " It holds up only some of the steps."
    if line.gc_ms >= line.ms / 10:
        message += f" Of that, {format_share(line.gc_ms / line.ms)} is garbage collection that its objects cause."
    is_waiting = sum(time.cpu * time.ms for time in line.times) < _WAITING_CPU * line.ms
    fetches = not is_occasional and not any(timing.ran(DATA) for timing in account.main)
    if is_waiting:
        action = "It waits, as for a disk, the network or a sleep. Move it to a background thread, or do it less often."
    else:
        action = "It computes on the CPU. Do it less often, or replace Python loops by operations on whole tensors."
    if fetches:
        action += " If it makes the batch, let a DataLoader with workers do that ahead of the step."
    keys = {} if place else frame_keys(line.frame)
    return finding("slow_line", message, action, place, **keys, **phase_of(line.part), **cost_keys(ledger, line.ms))
