"""PyTorch's one memory history, shared by all who want it. If the user has turned it on, it is theirs.

Stopping it while stacks are recorded crashes a thread that has just decided to record one. So it is first paused,
which is always safe, and stopped only when every other thread has been seen to be past that decision. Staying paused
is no alternative, since that costs a launch-bound step nearly as much as a history without stacks.
"""

import threading
import time

import torch

from torchprobe.common.patches import Handle
from torchprobe.log import harmless
from torchprobe.options import Memory

from . import allocator
from .other_threads import OtherThreads

_DEFAULT = Memory()
_STOP_TRIES, _SECONDS_BETWEEN_TRIES = 40, 0.005


class _SharedHistory:
    def __init__(self) -> None:
        self._wishes: dict[object, Memory | None] = {}
        self._running: Memory | None = None
        self._since_pause: OtherThreads | None = None
        """Set while the history is paused and waits to be stopped."""
        self._hook: Handle | None = None
        """Set while the history is ours, whether it runs or is paused."""
        self._started_ns = 0
        self._lock = threading.RLock()

    @property
    def is_recording_for_us(self) -> bool:
        return self._running is not None

    @property
    def is_recording(self) -> bool:
        """For us or for the user. Ask only once CUDA has started."""
        with harmless(allocator.WATCHING):
            return self._running is not None or (not self._hook and allocator.history_is_on())
        return False

    def reaches_back_to(self, time_ns: int) -> bool:
        """Whether it has been recording since that reading of `time.perf_counter_ns`. The user's is taken to have."""
        return self._started_ns <= time_ns if self._running else self.is_recording

    def want(self, owner: object, settings: Memory | None = None) -> None:
        """Call it only once CUDA has started. An owner without `settings` goes along with those of the others."""
        with self._lock:
            self._wishes[owner] = settings
            self._apply()

    def release(self, owner: object, patiently: bool = False) -> None:
        """Give up the history. If other threads delay the stop, either wait a moment for them or call again later."""
        if owner in self._wishes or self._since_pause:
            with self._lock:
                self._wishes.pop(owner, None)
                self._apply()
                if patiently and not self._wishes:
                    self._stop_patiently()

    def restart(self) -> None:
        """Drop the entries so far."""
        with self._lock, harmless(allocator.WATCHING):
            if self._running:
                self._start(self._running)

    def _apply(self) -> None:
        with harmless(allocator.WATCHING):
            wanted = (self._running or _DEFAULT) if self._wishes else None
            for settings in self._wishes.values():
                wanted = settings or wanted
            if wanted is None:
                self._stop_when_safe()
            elif not _record_alike(wanted, self._running):
                allocator.require_native_backend()
                if self._hook or not allocator.history_is_on():
                    self._start(wanted)

    def _start(self, settings: Memory) -> None:
        allocator.start_history("all" if settings.stacks == "all" else "python", settings.max_entries)
        self._running, self._since_pause = settings, None
        self._started_ns = time.perf_counter_ns() if torch.cuda.is_initialized() else 0  # else nothing came before
        self._hook = self._hook or allocator.before_history_is_set(self._hand_over)

    def _stop_when_safe(self) -> None:
        if self._running:
            allocator.pause_history()
            self._running, self._since_pause = None, OtherThreads()
        if self._since_pause and self._since_pause.have_all_moved_on():
            allocator.stop_history()
            self._disown()

    def _stop_patiently(self) -> None:
        with harmless(allocator.WATCHING):
            for _ in range(_STOP_TRIES):
                self._stop_when_safe()
                if not self._hook:
                    return
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def _hand_over(self) -> None:
        """The user is about to set the history. Ours ends first: a ring buffer that is resized loses its order."""
        with self._lock:
            self._stop_patiently()
            self._disown()

    def _disown(self) -> None:
        hook, self._hook, self._since_pause = self._hook, None, None
        if hook:
            hook.remove()


def _record_alike(one: Memory, other: Memory | None) -> bool:
    return bool(other and (one.max_entries, one.stacks == "all") == (other.max_entries, other.stacks == "all"))


history = _SharedHistory()
