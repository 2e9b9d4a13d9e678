"""An `oom` entry, with what the failing process added to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchprobe.rundir.memory_context import Failure
from torchprobe.rundir.values import whole, whole_or_none

from .history import History
from .stacks import BACKWARD, Stack, StackTable


class Oom(NamedTuple):
    request: int | None
    device_free: int
    stream: int
    stack: Stack
    phase: str | None
    time_us: int
    later_allocations: int
    failure: Failure | None


def read_oom(entry: Any, later: Sequence[Any], failure: Failure | None, history: History, stacks: StackTable) -> Oom:
    stack = stacks.stack(failure.frames if failure else entry.get("frames"))
    phase = (failure and failure.moment.phase) or stack.phase
    if not failure and history.has_stacks and stack.runs_for(history.backward_stack):
        stack, phase = stacks.called_from(stack, history.backward_stack), BACKWARD
    return Oom(
        request=whole(entry["size"]) or None,
        device_free=whole(entry.get("device_free", 0)),
        stream=whole(abs(entry.get("stream", 0))),
        stack=stack,
        phase=phase,
        time_us=whole_or_none(entry.get("time_us")) or 0,
        later_allocations=sum(entry["action"] == "alloc" for entry in later),
        failure=failure,
    )
