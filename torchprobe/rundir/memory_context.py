"""What torchprobe adds to a memory snapshot. It travels as JSON text, which any reader of the pickle can skip."""

import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from torchprobe.errors import InputError

from .files import FORMAT
from .memory_records import Census, EarlierSteps
from .values import text, text_or_none, whole, whole_or_none

KEY = "torchprobe"

_KEPT_LEVELS = 256
_LIKE_SLOPES = 2


class Moment(NamedTuple):
    """From `time_us` on, the job was in this step and phase; all None outside a step."""

    time_us: int
    stage: str | None = None
    step: int | None = None
    phase: str | None = None


class Failure(NamedTuple):
    """What only the failing process can know about an out-of-memory error."""

    moment: Moment
    device: int
    request: int | None
    """None if something other than PyTorch's allocator failed."""
    capacity: int
    """What the process may use: `total`, or less under a memory fraction."""
    total: int
    free: int
    frames: list[dict[str, Any]]
    grad_enabled: bool
    is_capturing: bool = False
    """A CUDA graph was being captured."""


class Trend:
    """Allocated bytes after each step, in bounded space: the latest steps, and every `stride`-th of them all."""

    def __init__(self, recent: Iterable[int] = (), sample: Iterable[int] = (), stride: int = 1) -> None:
        self.recent = deque(recent, _KEPT_LEVELS)
        self.sample = list(sample)
        self.stride = stride
        self.steps = 0

    def add(self, level: int, unread_steps: int = 0) -> None:
        """Add one step, after `unread_steps` whose levels are unknown.

        They are taken to have gone on rising if that leads to about this level, and otherwise to have stayed level.
        """
        if unread_steps and self.recent:
            last, slope = self.recent[-1], self.recent[-1] - self.recent[-min(len(self.recent), 2)]
            if 0 < slope / _LIKE_SLOPES <= (level - last) / (unread_steps + 1) <= slope * _LIKE_SLOPES:
                for step in range(1, unread_steps + 1):
                    self._repeat(last + (level - last) * step // (unread_steps + 1), 1)
            else:
                self._repeat(last, unread_steps)
        self._repeat(level, 1)

    def _repeat(self, level: int, steps: int) -> None:
        self.recent.extend([level] * min(steps, _KEPT_LEVELS))
        self.steps += steps
        while len(self.sample) * self.stride < self.steps:
            self.sample.append(level)
            if len(self.sample) > _KEPT_LEVELS:
                del self.sample[1::2]
                self.stride *= 2


@dataclass
class Context:
    rank: int | None = None
    moment: Moment | None = None
    failure: Failure | None = None
    moments: list[Moment] = field(default_factory=list)
    trends: dict[str, Trend] = field(default_factory=dict)
    own_folders: list[str] = field(default_factory=list)
    census: dict[int, Census] = field(default_factory=dict)
    """By device."""
    earlier: EarlierSteps = field(default_factory=EarlierSteps)
    survived: int = 0
    """How many times memory had run out before."""

    def to_json(self) -> str:
        trends = {stage: [list(trend.recent), trend.sample, trend.stride] for stage, trend in self.trends.items()}
        failure = self.failure and self.failure._asdict()
        fields = {"format": FORMAT, **vars(self), "failure": failure, "trends": trends}
        return json.dumps(fields, default=msgspec.to_builtins)


def read_context(source: str) -> Context:
    fields = json.loads(source)
    if whole(fields["format"]) > FORMAT:
        raise InputError(f"it has format {fields['format']}, which needs a newer torchprobe")
    return Context(
        rank=whole_or_none(fields["rank"]),
        moment=None if fields["moment"] is None else _moment(*fields["moment"]),
        failure=None if fields["failure"] is None else _failure(fields["failure"]),
        moments=[_moment(*moment) for moment in fields["moments"]],
        trends={
            text(stage): Trend(map(whole, recent), map(whole, sample), whole(stride))
            for stage, (recent, sample, stride) in fields["trends"].items()
        },
        own_folders=[text(folder) for folder in fields["own_folders"]],
        census=msgspec.convert(fields.get("census", {}), dict[int, Census], str_keys=True),
        earlier=msgspec.convert(fields.get("earlier", {}), EarlierSteps),
        survived=whole(fields.get("survived", 0)),
    )


def _moment(time_us: object, stage: object, step: object, phase: object) -> Moment:
    return Moment(whole(time_us), text_or_none(stage), whole_or_none(step), text_or_none(phase))


def _failure(fields: dict[str, Any]) -> Failure:
    return Failure(
        moment=_moment(*fields["moment"]),
        request=whole_or_none(fields["request"]),
        frames=fields["frames"],
        grad_enabled=bool(fields["grad_enabled"]),
        is_capturing=bool(fields.get("is_capturing")),
        **{name: whole(fields[name]) for name in ("device", "capacity", "total", "free")},
    )
