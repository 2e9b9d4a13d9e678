"""Which steps a schedule such as `10:13 every 1000, validation 0` means."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass

from torchprobe.errors import OptionError
from torchprobe.events import NEVER, TRAIN, Step

ScheduleLike = str | range | bool | Callable[[Step], bool]

MAX_LENGTH = 10_000
IN_CODE = "code"
"""As an override, it leaves the schedule in the code as it is. `torchprobe run --capture code` only starts nsys."""

_WORDS = {"always": "always", "true": "always", "yes": "always", "on": "always"}
_WORDS |= {"never": "never", "false": "never", "no": "never", "off": "never", "none": "never"}
_WORDS |= {"slow": "slow", "triggered": "triggered", IN_CODE: "triggered"}
_STAGE_ALIASES = {"training": TRAIN, "fit": TRAIN, "val": "validation", "validate": "validation"}
_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_NUMBER = r"[0-9][0-9_]{0,17}"
_STEPS = re.compile(
    rf"(?:(?P<first>{_NUMBER})(?: ?(?P<to>[:-]) ?(?P<end>{_NUMBER}))?)? ?(?:every ?(?P<period>{_NUMBER}))?"
)
_DURATION = re.compile(r"(?P<amount>[0-9]{1,9}(?:\.[0-9]{1,9})?) ?(?P<unit>[a-z]*)")
_TIMER = re.compile(r"every ?([0-9.]+ ?[a-z]+)")
_GROUPED_DIGITS = re.compile(r"(?<![0-9_])[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9_])")
_THOUSANDS = re.compile(r"(?<![\w.])([0-9]{1,9})(?:\.([0-9]{1,3}))?k\b")
_REWORDINGS = (
    (re.compile(r"\b(?:steps?|iters?|iterations?) (?=[0-9])|(?<=[0-9]) (?:steps?|iters?|iterations?)\b"), ""),
    (re.compile(r"\bevery step$"), "always"),
    (re.compile(r"\bfirst ([0-9_]+)"), r"0:\1"),
    (re.compile(r"(?:\bfrom )?\b([0-9][0-9_]*) (?:to|through) (?=[0-9])"), r"\1-"),
    (re.compile(r"(?:^|(?<= ))(?:at|on|in|only) (?=[0-9])"), ""),
)
_NOT_A_STAGE = frozenset(
    [
        "after",
        "before",
        "from",
        "until",
        "till",
        "to",
        "through",
        "last",
        "next",
        "each",
        "all",
        "once",
        "epoch",
        "epochs",
        "batch",
        "batches",
        "skip",
        "warmup",
        "and",
        "or",
        "rank",
        "ranks",
        "first",
        "step",
        "steps",
        "iter",
        "iters",
        "iteration",
        "iterations",
    ]
)
_STAGE = re.compile(r"(?!every\b)([a-z_][a-z0-9_./-]*) (.+)")
_EXAMPLES = "Write one like 10:13, 50, every 100, 10:13 every 1000, every 30min, validation 0:2, slow or never."


@dataclass(frozen=True)
class StepRange:
    """The steps from `first` to before `stop` that are among the first `length` of each `period`."""

    stage: str
    first: int
    stop: int
    length: int = 1
    period: int = 1

    def first_from(self, number: int) -> int:
        """The first of these steps that is `number` or later, or NEVER."""
        lowest = max(number, self.first)
        into_period = (lowest - self.first) % self.period
        found = lowest if into_period < self.length else lowest + self.period - into_period
        return found if found < self.stop else NEVER


@dataclass(frozen=True)
class Schedule:
    text: str
    steps: tuple[StepRange, ...] = ()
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
        return Schedule(text, (StepRange(TRAIN, value.start, value.stop, period=value.step),))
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
    clean = _THOUSANDS.sub(lambda match: match[1] + (match[2] or "").ljust(3, "0"), _join_digit_groups(clean, option))
    parts = [_reworded(part.strip()) for part in clean.split(",") if part.strip()]
    steps, timers, slow_stages, triggered = [], [], [], False
    for part in parts:
        staged = _STAGE.fullmatch(part)
        stage, rest = (stage_name(staged[1]), staged[2]) if staged else (TRAIN, part)
        word = _WORDS.get(rest)
        try:
            if stage in _WORDS:
                raise ValueError("needs a comma after its first word")
            if stage in _NOT_A_STAGE:
                raise ValueError(f"has {stage!r} where a stage such as validation would stand")
            if difflib.get_close_matches(stage, ["every"], cutoff=0.7):
                raise ValueError("may mean 'every'")
            if word == "always":
                steps.append(StepRange(stage, 0, NEVER))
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
    return Schedule(_joined(parts) or "never", tuple(steps), tuple(timers), tuple(slow_stages), triggered)


def _join_digit_groups(text: str, option: str) -> str:
    """`1,000` is a thousand, since nobody writes step 0 as `000`. `100,200` is two steps, except after `every`."""

    def joined(match: re.Match[str]) -> str:
        if ",0" in match[0]:
            return match[0].replace(",", "")
        first, second = map(int, match[0].split(",")[:2])
        if text[: match.start()].rstrip().endswith("every") or (first < 10 and second % 50 == 0):
            number, listed = match[0].replace(",", ""), match[0].replace(",", ", ")
            raise OptionError(f"{option}: {match[0][:60]!r} is ambiguous. Write {number} or {listed}. {_EXAMPLES}")
        return match[0]

    return _GROUPED_DIGITS.sub(joined, text)


def _joined(parts: list[str]) -> str:
    text = ",".join(parts)
    return ", ".join(parts) if _GROUPED_DIGITS.search(text) else text


def _reworded(part: str) -> str:
    """Phrases such as `steps 10-12` and `first 5`, in the short form."""
    for phrase, short in _REWORDINGS:
        part = phrase.sub(short, part)
    return part


def _steps(stage: str, match: re.Match[str]) -> StepRange:
    first, end, period = (
        int(match[name].replace("_", "")) if match[name] else None for name in ("first", "end", "period")
    )
    first = first or 0
    stop = first + 1 if end is None else end + (match["to"] == "-")
    if stop <= first:
        raise ValueError("holds no steps (a:b leaves b out, a-b takes it in)")
    if period is None:
        return StepRange(stage, first, stop)
    if period < stop - first:
        raise ValueError("repeats before it ends")
    return StepRange(stage, first, NEVER, stop - first, period)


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
