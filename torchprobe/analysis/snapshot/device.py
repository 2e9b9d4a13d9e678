"""A snapshot as a list of devices, each as it was when it ran out of memory, or else when the snapshot was taken."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torchprobe.errors import InputError

from .context import KEY, Context, read_context
from .history import History
from .layout import Layout
from .oom import read_oom
from .stacks import StackTable
from .steps import Steps
from .values import whole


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
        self.oom = (
            read_oom(trace[end], trace[end + 1 :], failure, self.history, snapshot.stacks) if end < len(trace) else None
        )
        moments = context.moments if context else []
        self.steps = Steps(self.history, moments, snapshot.annotations, self.oom)
        for block in self.layout.blocks.values():
            if block.born is not None:
                block.phase = self.steps.phase_at(block.born) or block.phase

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
