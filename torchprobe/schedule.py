"""Which steps a schedule such as `10:13 every 1000, validation 0` means."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass

from torchprobe.errors import OptionError
from torchprobe.events import TRAIN, Step

ScheduleLike = str | range | bool | Callable[[Step], bool]

MAX_LENGTH = 10_000
FOREVER = 2**62
IN_CODE = "code"
"""As an override, it leaves the schedule in the code as it is. `torchprobe run --capture code` only starts nsys."""

_WORDS = {"always": "always", "true": "always", "yes": "always", "on": "always"}
_WORDS |= {"never": "never", "false": "never", "no": "never", "off": "never", "none": "never"}
_WORDS |= {"slow": "slow", "triggered": "triggered", IN_CODE: "triggered"}
_STAGE_ALIASES = {"training": TRAIN, "fit": TRAIN, "val": "validation", "validate": "validation"}
_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_NUMBER = r"[0-9][0-9_]{0,17}"
_STEPS = re.compile(
    rf"(?:(?P<first>{_NUMBER})(?: ?(?P<to>[:-]) ?(?P<end>{_NUMBER}))?)? ?(?:every ?(?P<period>{_NUMBER})(?: steps?)?)?"
)
_DURATION = re.compile(r"(?P<amount>[0-9]{1,9}(?:\.[0-9]{1,9})?) ?(?P<unit>[a-z]*)")
_TIMER = re.compile(r"every ?([0-9.]+ ?[a-z]+)")
_STAGE = re.compile(r"(?!every\b)([a-z_][a-z0-9_./-]*) (.+)")
_EXAMPLES = "Write one like 10:13, 50, every 100, 10:13 every 1000, every 30min, validation 0:2, slow or never."


@dataclass(frozen=True)
class Steps:
    """The steps from `first` to before `stop` that are among the first `length` of each `period`."""

    stage: str
    first: int
    stop: int
    length: int = 1
    period: int = 1

    def holds(self, stage: str, number: int) -> bool:
        in_bounds = self.first <= number < self.stop and stage == self.stage
        return in_bounds and (number - self.first) % self.period < self.length

    def meets(self, numbers: range) -> bool:
        """Whether it holds any of `numbers`, which count up by one."""
        lowest = max(numbers.start, self.first)
        next_period = lowest + (self.first - lowest) % self.period
        return any(number in numbers and self.holds(self.stage, number) for number in (lowest, next_period))


@dataclass(frozen=True)
class Schedule:
    text: str
    steps: tuple[Steps, ...] = ()
    timers: tuple[tuple[str, float], ...] = ()
    """Stages, each with the seconds between its chosen steps."""
    slow_stages: tuple[str, ...] = ()
    triggered: bool = False
    predicate: Callable[[Step], bool] | None = None

    def __bool__(self) -> bool:
        return bool(self.steps or self.timers or self.slow_stages or self.triggered or self.predicate)


def stage_name(text: str) -> str:
    name = text.strip().lower()
    return _STAGE_ALIASES.get(name, name)


def parse_schedule(value: object, option: str = "schedule") -> Schedule:
    if isinstance(value, bool):
        value = "always" if value else "never"
    if isinstance(value, str):
        return _parse_text(value, option)
    if isinstance(value, range):
        if not value or value.start < 0 or value.step < 0:
            raise OptionError(f"{option}={value!r} holds no steps that count up from 0. Write one like range(10, 13).")
        text = f"{value.start}:{value.stop}" if value.step == 1 else IN_CODE
        return Schedule(text, (Steps(TRAIN, value.start, value.stop, period=value.step),))
    if isinstance(value, int):
        minutes, seconds = divmod(value, 60)
        yaml = f' YAML reads an unquoted {minutes}:{seconds} as {value}: write "{minutes}:{seconds}".'
        raise OptionError(
            f'{option}={value} is ambiguous: write "{value}" for that step, or "every {value}".'
            + (yaml if 0 < minutes < seconds else "")
        )
    if callable(value):
        return Schedule(IN_CODE, predicate=value)
    raise OptionError(f"{option} takes a string, a range or a predicate, not {type(value).__name__}. {_EXAMPLES}")


def _parse_text(text: str, option: str) -> Schedule:
    if len(text) > MAX_LENGTH:
        raise OptionError(f"{option} is {len(text):,} characters long; the limit is {MAX_LENGTH:,}.")
    clean = " ".join(text.lower().replace("\N{EN DASH}", "-").split()).strip("'\"\ufeff ")
    parts = [part.strip() for part in clean.split(",") if part.strip()]
    steps, timers, slow_stages, triggered = [], [], [], False
    for part in parts:
        staged = _STAGE.fullmatch(part)
        stage, rest = (stage_name(staged[1]), staged[2]) if staged else (TRAIN, part)
        word = _WORDS.get(rest)
        try:
            if stage in _WORDS:
                raise ValueError("needs a comma after its first word")
            if difflib.get_close_matches(stage, ["every"], cutoff=0.7):
                raise ValueError("may mean 'every'")
            if word == "always":
                steps.append(Steps(stage, 0, FOREVER))
            elif word == "slow":
                slow_stages.append(stage)
            elif word == "triggered":
                triggered = True
            elif match := _STEPS.fullmatch(rest):
                steps.append(_steps(stage, match))
            elif match := _TIMER.fullmatch(rest):
                timers.append((stage, parse_seconds(match[1])))
            elif word != "never":
                raise ValueError("is not a schedule")
        except ValueError as error:
            raise OptionError(f"{option}: {part[:60]!r} {error}. {_EXAMPLES}") from None
    return Schedule(",".join(parts) or "never", tuple(steps), tuple(timers), tuple(slow_stages), triggered)


def _steps(stage: str, match: re.Match[str]) -> Steps:
    first, end, period = (
        int(match[name].replace("_", "")) if match[name] else None for name in ("first", "end", "period")
    )
    first = first or 0
    stop = first + 1 if end is None else end + (match["to"] == "-")
    if stop <= first:
        raise ValueError("holds no steps (a:b leaves b out, a-b takes it in)")
    if period is None:
        return Steps(stage, first, stop)
    if period < stop - first:
        raise ValueError("repeats before it ends")
    return Steps(stage, first, FOREVER, stop - first, period)


def parse_seconds(text: str) -> float:
    """The seconds in a lower-case duration such as `90`, `1.5 h` or `30min`. Raises ValueError with the cause."""
    match = _DURATION.fullmatch(text)
    if not match:
        raise ValueError("is not a length of time")
    unit = match["unit"] or "s"
    seconds = _SECONDS.get(unit.removesuffix("s") if len(unit) > 2 else unit)
    if not seconds:
        raise ValueError("has a unit other than s, min and h")
    if not float(match["amount"]):
        raise ValueError("leaves no time between steps")
    return float(match["amount"]) * seconds
