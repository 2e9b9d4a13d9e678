"""What torchprobe adds to a snapshot. It travels as JSON text, which any reader of the pickle can skip."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT

from .growth import Trend
from .values import text, text_or_none, whole, whole_or_none

KEY = "torchprobe"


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


@dataclass
class Context:
    rank: int | None = None
    moment: Moment | None = None
    failure: Failure | None = None
    moments: list[Moment] = field(default_factory=list)
    trends: dict[str, Trend] = field(default_factory=dict)
    own_folders: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        trends = {stage: [list(trend.recent), trend.sample, trend.stride] for stage, trend in self.trends.items()}
        failure = self.failure and self.failure._asdict()
        return json.dumps({"format": FORMAT, **vars(self), "failure": failure, "trends": trends})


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
    )


def _moment(time_us: object, stage: object, step: object, phase: object) -> Moment:
    return Moment(whole(time_us), text_or_none(stage), whole_or_none(step), text_or_none(phase))


def _failure(fields: dict[str, Any]) -> Failure:
    return Failure(
        moment=_moment(*fields["moment"]),
        request=whole_or_none(fields["request"]),
        frames=fields["frames"],
        grad_enabled=bool(fields["grad_enabled"]),
        **{name: whole(fields[name]) for name in ("device", "capacity", "total", "free")},
    )
