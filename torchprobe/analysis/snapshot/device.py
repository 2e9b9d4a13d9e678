"""A snapshot as a list of devices, each as it was when it ran out of memory, or else when the snapshot was taken."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchprobe.errors import InputError

from .context import KEY, Context, Failure, read_context
from .history import History
from .layout import Layout
from .stacks import BACKWARD, NO_STACK, Stack, StackTable
from .steps import Steps
from .values import whole, whole_or_none


class Oom(NamedTuple):
    request: int | None
    device_free: int
    stream: int
    stack: Stack
    phase: str | None
    time_us: int
    later_allocations: int
    failure: Failure | None


class Device:
    def __init__(self, index: int, snapshot: "Snapshot", segments: Sequence[Any], trace: Sequence[Any]) -> None:
        context = snapshot.context
        failure = context.failure if context and context.failure and context.failure.device == index else None
        failures = [at for at, entry in enumerate(trace) if entry["action"] == "oom"]
        # Our own snapshots say which error they are about. Any others in the trace were survived.
        end = failures.pop() if failures and (failure or not context) else len(trace)
        self.index = index
        self.earlier_ooms = len(failures)
        self.later_entries = max(len(trace) - end - 1, 0)
        self.trends = context.trends if context else {}
        self.layout = Layout(segments, snapshot.stacks)
        self.layout.undo(trace[end + 1 :])
        self.history = History(trace[:end], self.layout, snapshot.stacks)
        moments = context.moments if context else []
        self.steps = Steps(self.history, moments, snapshot.annotations, failure.grad_enabled if failure else None)
        for block in self.layout.blocks.values():
            if block.born is not None:
                block.phase = self.steps.phase_at(block.born) or block.phase
        self.oom = self._read_oom(trace[end], trace[end + 1 :], failure, snapshot.stacks) if end < len(trace) else None

    def _read_oom(self, entry: Any, later: Sequence[Any], failure: Failure | None, stacks: StackTable) -> Oom:
        stack = stacks.stack(failure.frames if failure else entry.get("frames"))
        phase = (failure and failure.moment.phase) or stack.phase
        if stack is NO_STACK and self.history.has_stacks and not failure:
            stack, phase = self.history.backward_stack, BACKWARD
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

    @property
    def peak_bytes(self) -> int:
        return whole(max(self.history.allocated))


class Snapshot:
    def __init__(self, raw: Any) -> None:
        raw = {"segments": raw} if isinstance(raw, list) else raw  # `torch.cuda.memory_snapshot()`
        if not isinstance(raw, dict) or not isinstance(raw.get("segments"), list):
            raise InputError("it is a pickle of something else")
        self.context: Context | None = read_context(raw[KEY]) if KEY in raw else None
        self.stacks = StackTable(self.context.own_folders if self.context else ())
        self.annotations = raw.get("external_annotations") or []
        self.settings = raw.get("allocator_settings") or {}
        segments = defaultdict(list)
        for segment in raw["segments"]:
            segments[whole(segment.get("device", 0))].append(segment)
        traces = {index: trace for index, trace in enumerate(raw.get("device_traces") or []) if trace}
        used = {*segments, *(index for index, trace in traces.items() if any(e["action"] != "snapshot" for e in trace))}
        self.devices = [Device(index, self, segments[index], traces.get(index, [])) for index in sorted(used)]
