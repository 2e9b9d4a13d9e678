"""A snapshot as a list of devices, each as it was when it ran out of memory, or else when the snapshot was taken."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torchprobe.errors import InputError
from torchprobe.rundir.memory_context import KEY, Context, read_context
from torchprobe.rundir.memory_records import Census, EarlierSteps
from torchprobe.rundir.values import whole

from .categories import assign_by_life, assign_roles, set_workspaces_aside
from .history import History
from .layout import Layout
from .modules import ModuleNames
from .oom import read_oom
from .recognition import compare_with_profile, recognise, share_stacks_in_containers
from .stacks import StackTable
from .steps import TraceSteps


class Device:
    def __init__(self, index: int, snapshot: Snapshot, segments: Sequence[Any], trace: Sequence[Any]) -> None:
        context, stacks = snapshot.context, snapshot.stacks
        failure = context.failure if context and context.failure and context.failure.device == index else None
        failures = [at for at, entry in enumerate(trace) if entry["action"] == "oom"]
        # Our own snapshots say which error they are about. Any others in the trace were survived.
        end = failures.pop() if failures and (failure or not context) else len(trace)
        self.index = index
        self.earlier_ooms = max(len(failures), context.survived if context else 0)
        self.later_entries = max(len(trace) - end - 1, 0)
        self.trends = context.trends if context else {}
        self.moment = context.moment if context else None
        self.census = context.census.get(index, Census()) if context else Census()
        self.earlier = context.earlier if context and failure else EarlierSteps()
        self.modules = ModuleNames(self.census.modules)
        self.layout = Layout(segments, stacks)
        self.layout.undo(trace[end + 1 :])
        self.history = History(trace[:end], self.layout, stacks)
        self.oom = read_oom(trace[end], trace[end + 1 :], failure, self.history, stacks) if end < len(trace) else None
        self.steps = TraceSteps(self.history, context.moments if context else [], snapshot.annotations, self.oom)
        self.size_ratio = 1.0
        """How large the failing step's blocks are against an inspected step's, where they had to be matched."""

        profile = self.earlier.profile
        self.inspected_stacks = (
            [stacks.of_frames(profile.frames[at] for at in stack) for stack in profile.stacks] if profile else []
        )

        assign_roles(self.layout, self.census)
        set_workspaces_aside(self.history, self.census)
        if profile or not self.earlier.history_covers_step:
            compare_with_profile(self.layout, profile, self.inspected_stacks)
        if self.oom and not self.earlier.history_covers_step:
            share_stacks_in_containers(self.layout, self.census)
            self.size_ratio, request = recognise(self.layout, self.oom, self.census, profile, self.inspected_stacks)
            self.oom = self.oom._replace(request=request)
        assign_by_life(self.history, self.steps, snapshot.annotations, self.census, has_failed=bool(self.oom))
        share_stacks_in_containers(self.layout, self.census)
        for block in self.history.allocations:
            block.phase = self.steps.phase_at(block.born) or block.phase

    @property
    def peak_bytes(self) -> int:
        return whole(max(self.history.allocated))


class Snapshot:
    """`context` is given by a job that has just taken the snapshot. Otherwise it is read from the snapshot."""

    def __init__(self, raw: Any, context: Context | None = None) -> None:
        raw = {"segments": raw} if isinstance(raw, list) else raw  # `torch.cuda.memory_snapshot()`
        if not isinstance(raw, dict) or not isinstance(raw.get("segments"), list):
            raise InputError("it is a pickle of something else")
        self.context = context or (read_context(raw[KEY]) if KEY in raw else None)
        self.stacks = StackTable(self.context.own_folders if self.context else ())
        self.annotations = raw.get("external_annotations") or []
        self.settings = raw.get("allocator_settings") or {}
        segments = defaultdict(list)
        for segment in raw["segments"]:
            segments[whole(segment.get("device", 0))].append(segment)
        traces = {index: trace for index, trace in enumerate(raw.get("device_traces") or []) if trace}
        used = {*segments, *(index for index, trace in traces.items() if any(e["action"] != "snapshot" for e in trace))}
        self.devices = [Device(index, self, segments[index], traces.get(index, [])) for index in sorted(used)]
