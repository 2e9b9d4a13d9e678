"""The options, and how code, the environment and flags combine."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchprobe.errors import OptionError
from torchprobe.events import Listener
from torchprobe.log import warn_once
from torchprobe.schedule import IN_CODE, Schedule, ScheduleLike, parse_schedule, parse_seconds

PREFIX = "TORCHPROBE_"
SESSION_VARIABLE = f"{PREFIX}NSYS_SESSION"

flags: dict[str, str] = {}
"""What `torchprobe run` was given."""

_AUTOMATIC = ("auto", "automatic")
_SWITCHES = dict.fromkeys(("1", "true", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "n", "off"), False
)


@dataclass(frozen=True)
class Nsight:
    """Nsight Systems windows."""

    schedule: ScheduleLike = "never"
    emit_nvtx: bool = False
    """Add a range for each operator."""
    record_shapes: bool = False
    """Put input shapes in those ranges. Implies `emit_nvtx`."""
    compress: bool = False
    """Gzip the copy that is uploaded."""


@dataclass(frozen=True)
class Trace:
    """`torch.profiler` windows. The settings are those of `torch.profiler.profile`, and `compress` as in `Nsight`."""

    schedule: ScheduleLike = "never"
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    compress: bool = False


@dataclass(frozen=True)
class Memory:
    """Out-of-memory watching."""

    max_entries: int = 100_000
    """The allocator events that are kept."""
    stacks: str = "auto"
    """`auto` records Python stacks in early and inspected steps, and while memory grows;
    `python` always does; `all` adds C++ frames."""
    reset_history: bool = False
    """Start the history afresh after each scheduled snapshot."""
    flamegraph: bool = True
    cycles: bool = False
    """Report reference cycles that keep CUDA tensors alive."""
    compress: bool = False
    """Gzip the snapshots that are uploaded."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stacks", str(self.stacks).strip().lower())
        if self.stacks not in ("auto", "python", "all"):
            raise OptionError(f"stacks={self.stacks!r} is not one of 'auto', 'python' and 'all'.")
        if type(self.max_entries) is not int or self.max_entries < 1:
            raise OptionError(f"max_entries={self.max_entries!r} is not a positive integer such as 100_000.")


@dataclass(frozen=True)
class Options:
    output: Path | None = None
    schedules: Mapping[str, Schedule] = field(default_factory=dict)
    """For `capture`, `trace`, `snapshot` and `stats`."""
    capture: Nsight = Nsight()
    trace: Trace = Trace()
    memory: Memory | None = Memory()
    inspect: Schedule | None = None
    """The steps that pay for dear evidence. With None they are chosen automatically."""
    hang_after: float | None = None
    """In seconds, and infinite for `never`. With None it follows the job's longest step."""
    ranks: tuple[range, ...] | None = None
    ranges: bool = False
    peak_flops: float | None = None
    logger: Any = None
    upload: bool | str = False
    listeners: tuple[Listener, ...] = ()
    disable: bool = False

    def selects(self, rank: int) -> bool:
        return self.ranks is None or any(rank in ranks for ranks in self.ranks)


def _switch(value: object, option: str) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCHES:
        raise OptionError(f"{option}={value!r} is neither on nor off. Write true or false.")
    return _SWITCHES[word]


def _output(value: object, option: str) -> Path:
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or "\0" in str(value):
        raise OptionError(f"{option}={value!r} is not a local folder. To copy files to a URL, give it as `upload`.")
    return Path(os.path.expanduser(value))


def _ranks(value: object, option: str) -> tuple[range, ...] | None:
    text = ",".join(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)
    text = re.sub(r" ?([:-]) ?", r"\1", " ".join(text.lower().strip("[]'\"").replace(",", " ").split()))
    if text == "all":
        return None
    chosen = []
    for part in text.split(" "):
        match = re.fullmatch(r"([0-9]{1,9})(?:([:-])([0-9]{1,9}))?", part)
        ranks = match and range(int(match[1]), int(match[3] or match[1]) + (match[2] != ":"))
        if not ranks:
            raise OptionError(f"{option}: {part[:60]!r} names no rank. Write one like 0, 0,8, 0-3 or all.")
        chosen.append(ranks)
    return tuple(chosen)


def _upload(value: object, option: str) -> bool | str:
    return str(value).strip() if "/" in str(value) else _switch(value, option)


def _peak_flops(value: Any, option: str) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except TypeError, ValueError:
        pass
    raise OptionError(f"{option}={value!r} is not a positive number such as 989e12.")


def _inspect(value: object, option: str) -> Schedule | None:
    return None if str(value).strip().lower() in _AUTOMATIC else parse_schedule(value, option)


def _hang_after(value: object, option: str) -> float | None:
    text = " ".join(str(value).lower().split()).strip("'\"")
    if text in _AUTOMATIC:
        return None
    if text in ("never", "off", "false", "no", "inf"):
        return math.inf
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise OptionError(f"{option}={value!r} {error}. Write one like 90, 5min or never.") from None


def _listeners(value: Any, option: str) -> tuple[Listener, ...]:
    listeners = tuple(value) if isinstance(value, list | tuple) else (value,)
    for listener in listeners:
        if not isinstance(listener, Listener):
            raise OptionError(f"{option} takes instances of tp.Listener subclasses, not {listener!r}.")
    return listeners


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "output": _output,
    "capture": parse_schedule,
    "trace": parse_schedule,
    "trace_stacks": _switch,
    "trace_shapes": _switch,
    "snapshot": parse_schedule,
    "stats": parse_schedule,
    "inspect": _inspect,
    "hang_after": _hang_after,
    "memory": _switch,
    "ranks": _ranks,
    "ranges": _switch,
    "peak_flops": _peak_flops,
    "upload": _upload,
    "disable": _switch,
}
_TRACE_SWITCHES = {"trace_stacks": "with_stack", "trace_shapes": "record_shapes"}
_DEFAULT_SCHEDULES = {"capture": "never", "trace": "never", "snapshot": "never", "stats": "every 50"}


def _overrides(name: str) -> list[tuple[str, str]]:
    """Where `name` is set outside the code, weakest first."""
    variables = ["NVIDIA_NVTX_RANGES"] * (name == "ranges") + [PREFIX + name.upper()]
    found = [(variable, os.environ.get(variable, "")) for variable in variables]
    found.append((f"--{name.replace('_', '-')}", flags.get(name, "")))
    ignored = IN_CODE if name == "capture" else ""
    return [(source, text.strip()) for source, text in found if text.strip().lower() not in ("", ignored)]


def disabled_from_outside() -> bool:
    return any(_SWITCHES.get(text.lower()) for _, text in _overrides("disable"))


def _warn_of_misspelt_variables() -> None:
    known = [name.upper() for name in _PARSERS]
    for variable in os.environ:
        name = variable[len(PREFIX) :]
        if variable.upper().startswith(PREFIX) and variable not in (SESSION_VARIABLE, *(PREFIX + k for k in known)):
            close = difflib.get_close_matches(name.upper(), known, n=1)
            hint = f"Did you mean {PREFIX}{close[0]}?" if close else f"The options are {', '.join(known)}."
            warn_once(f"{variable} is not an option and is ignored. {hint}")


def resolve(code: Mapping[str, Any]) -> tuple[Options, list[str]]:
    """The options in force, given those in the code, and a line for each of those that was overridden."""
    _warn_of_misspelt_variables()
    given = {name: value for name, value in code.items() if value is not None}
    values: dict[str, Any] = {name: parse_schedule(text) for name, text in _DEFAULT_SCHEDULES.items()}
    settings: dict[str, Any] = {}
    for name, kind in (("capture", Nsight), ("trace", Trace), ("memory", Memory)):
        settings[name] = kind()
        if isinstance(given.get(name), kind):
            settings[name] = given[name]
            given[name] = getattr(given[name], "schedule", True)

    notices = []
    for name, parse in _PARSERS.items():
        sources = ([(name, given[name])] if name in given else []) + _overrides(name)
        parsed = [parse(value, source) for source, value in sources]
        if parsed:
            values[name] = any(parsed) if name == "disable" else parsed[-1]
        if name in given and values[name] != parsed[0]:
            notices.append(f"{sources[-1][0]}={sources[-1][1]} overrides {name}={given[name]!r} in the code")

    schedules = {name: values.pop(name) for name in _DEFAULT_SCHEDULES}
    asked = {setting: values.pop(name) for name, setting in _TRACE_SWITCHES.items() if name in values}
    settings["trace"] = dataclasses.replace(settings["trace"], **asked)
    if not values.pop("memory", True):
        settings["memory"] = None
    options = Options(schedules=schedules, logger=given.get("logger"), **settings, **values)
    return dataclasses.replace(options, listeners=_listeners(given.get("listeners", ()), "listeners")), notices
