"""Watches one step on a GPU for the lines that wait for the GPU, and for the time in which the GPU has no work.

torch's sync debug mode raises a warning at each line that waits. A filter of ours takes note of the warning and
discards it. A profile function, which Python calls around every call, asks the stream whether it is idle. It also
makes sure that the debug mode is on only while our filter comes first, so that the job never sees the warning.
"""

import re
import sys
import warnings
from collections import Counter, defaultdict
from threading import get_ident
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch

from torchprobe.common.thread_stacks import stack_of
from torchprobe.common.torch_private import never_compiled
from torchprobe.events import Step
from torchprobe.lines.private_torch import DEVICE_SYNCHRONIZERS
from torchprobe.lines.stack_numbers import StackNumbers
from torchprobe.log import warn_of_failure

MAX_LINES = 200

_POLL_NS = 200_000
_LONG_CALL_NS = 5 * _POLL_NS
_MAX_CALLS = 1_000_000
"""A step that makes more calls and returns would be slowed too much."""
_SYNC_WARNING = "called a synchronizing CUDA operation"
_OUR_WARNINGS = re.compile(f"{_SYNC_WARNING}|Synchronization debug mode is a prototype")
# The job is about to use one of the settings that we have borrowed, or to do what does not go together with them.
_GIVE_WAY_TO = frozenset(
    (
        "get_sync_debug_mode",
        "set_sync_debug_mode",
        "getprofile",
        "setprofile",
        "Profiler.enable",
        "capture_begin",
        "fork",
    )
)


class _WarningMatcher:
    """Stands where a warning filter has its regular expression, and so hears of every warning."""

    pattern = _OUR_WARNINGS.pattern

    def __init__(self, watch: SyncWatch) -> None:
        self._watch = watch

    def __reduce__(self) -> tuple[Any, ...]:  # some libraries send the filters to their workers
        return re.compile, (self.pattern,)

    @never_compiled
    def match(self, text: str) -> bool:
        self._watch.has_warned = text.startswith(_SYNC_WARNING) and get_ident() == self._watch.thread
        return self._watch.is_on and _OUR_WARNINGS.match(text) is not None


class SyncWatch:
    def __init__(self, step: Step, device: int, numbers: StackNumbers) -> None:
        self.is_on = self.has_warned = False
        self.thread = get_ident()
        self._step, self._numbers = step, numbers
        self._stream = torch.cuda.current_stream(device)
        self._filter: Any = ("ignore", _WarningMatcher(self), UserWarning, None, 0)
        self._filters: Any = warnings.filters
        self._is_warning = self._was_idle = self._has_synced = self._is_ending = False
        self._may_warn = not _syncs_on_native_threads()
        self._calls = self._last_call_ns = 0
        self._polled_ns = self._called_ns = perf_counter_ns()
        self._drained: torch.cuda.Event | None = None
        """It completes when the GPU has done the work that it had at the last poll."""
        self._dry_spells: list[tuple[str, int, torch.cuda.Event, torch.cuda.Event]] = []
        self._busy_ns: Counter[str] = Counter()
        self._idle_ns: Counter[str] = Counter()
        self._syncs: dict[tuple[int, str], list[int]] = defaultdict(lambda: [0, 0])

    def start(self) -> None:
        """Does nothing if the job uses a profile function or the debug mode itself."""
        if sys.getprofile() or torch.cuda.get_sync_debug_mode() or torch.cuda.is_current_stream_capturing():
            return
        # Not through `filterwarnings`, which would make Python repeat the warnings that it has shown once.
        self._filters.insert(0, self._filter)
        self.is_on = True
        sys.setprofile(self._on_call)

    def finish(self) -> dict[str, Any] | None:
        """Puts everything back. Returns a row for the `syncs` table if the whole step was watched."""
        self._is_ending = True
        is_whole = self.is_on and sys.getprofile() == self._on_call and not self._step.empty
        self.stop()
        if not is_whole:
            return None
        for part, call_ns, drained, returned in self._dry_spells:
            idle_ns = min(int(drained.elapsed_time(returned) * 1e6), call_ns) if returned.query() else call_ns // 2
            self._idle_ns[part] += idle_ns
            self._busy_ns[part] -= idle_ns
        syncs = [
            {"stack": stack, "part": part, "count": count, "wait_ns": wait_ns}
            for (stack, part), (count, wait_ns) in self._syncs.items()
        ]
        times = {"busy_ns": dict(self._busy_ns), "idle_ns": dict(self._idle_ns)}
        return {"stage": self._step.stage, "step": self._step.number, **times, "syncs": syncs}

    def stop(self) -> None:
        if not self.is_on:
            return
        self._is_ending = True
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)
        self._set_warning(False)
        self.is_on = False
        current: Any = warnings.filters  # inside `catch_warnings` this is a copy
        for filters in (self._filters, current):
            if self._filter in filters:
                filters.remove(self._filter)

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if self._is_ending:
            return
        try:
            now_ns = perf_counter_ns()
            self._calls += 1
            name = function.__qualname__ if event.startswith("c_") else frame.f_code.co_name
            if (name in _GIVE_WAY_TO and event.endswith("call")) or self._calls > _MAX_CALLS:
                self.stop()
                return
            is_first = bool(warnings.filters) and warnings.filters[0] is self._filter
            if (is_first and self._may_warn) != self._is_warning:
                self._set_warning(not self._is_warning)
            if frame.f_code is _MATCH_CODE:  # torch raises the warning as the call that has waited returns
                if event == "call":
                    self._last_call_ns = now_ns - self._called_ns
                elif event == "return" and self.has_warned:
                    self._note_sync(self._last_call_ns)
                return
            if event == "c_return" and name in DEVICE_SYNCHRONIZERS:
                self._note_sync(now_ns - self._called_ns)
            if now_ns - self._polled_ns >= _POLL_NS:
                self._poll(now_ns)
            self._called_ns = perf_counter_ns()
        except Exception as error:
            self.stop()
            warn_of_failure("watching a step for GPU syncs", error)

    def _note_sync(self, call_ns: int) -> None:
        waited_ns = call_ns if call_ns >= _POLL_NS else 0  # a call that came back at once has not waited
        self._has_synced |= waited_ns > 0
        key = self._numbers.number(stack_of(self.thread)), self._step.phase or "other"
        if key in self._syncs or len(self._syncs) < MAX_LINES:
            self._syncs[key][0] += 1
            self._syncs[key][1] += waited_ns

    def _poll(self, now_ns: int) -> None:
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            self.stop()
            return
        is_idle, elapsed_ns, part = self._stream.query(), now_ns - self._polled_ns, self._step.phase or "other"
        if self._has_synced or not is_idle:  # after a wait the GPU is idle, and until then it was not
            idle_ns = 0
        elif self._was_idle:
            idle_ns = elapsed_ns
        elif elapsed_ns < _LONG_CALL_NS or not self._drained:
            idle_ns = elapsed_ns // 2
        else:  # it ran dry during one long call, and two events will tell when
            self._dry_spells.append((part, elapsed_ns, self._drained, self._recorded(None)))
            self._drained, idle_ns = None, 0
        if not is_idle:
            self._drained = self._recorded(self._drained)
        self._idle_ns[part] += idle_ns
        self._busy_ns[part] += elapsed_ns - idle_ns
        self._polled_ns, self._was_idle, self._has_synced = now_ns, is_idle, False

    def _recorded(self, event: torch.cuda.Event | None) -> torch.cuda.Event:
        event = event or torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def _set_warning(self, is_warning: bool) -> None:
        if is_warning != self._is_warning:
            self._is_warning = is_warning
            torch.cuda.set_sync_debug_mode(int(is_warning))


_MATCH_CODE = _WarningMatcher.match.__code__


def _syncs_on_native_threads() -> bool:
    """Gloo copies GPU tensors on threads of its own, where a warning goes straight to stderr."""
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_backend() == "gloo"
