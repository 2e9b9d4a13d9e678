"""PyTorch's one memory history, shared by all who want it. If the user has turned it on, it is theirs."""

import threading
from collections.abc import Callable

from torchprobe.log import harmless
from torchprobe.options import Memory

from . import allocator

_DEFAULT = Memory()


class _SharedHistory:
    def __init__(self) -> None:
        self._wishes: dict[object, Memory | None] = {}
        self._running: tuple[str, int] | None = None
        self._stop_listening: Callable[[], None] = lambda: None
        self._lock = threading.RLock()

    def want(self, owner: object, settings: Memory | None = None) -> None:
        """Only once CUDA has started. An owner without `settings` goes along with those of the others."""
        self._wishes[owner] = settings
        self._apply()

    def release(self, owner: object) -> None:
        if owner in self._wishes:
            del self._wishes[owner]
            self._apply()

    def restart(self) -> None:
        with self._lock, harmless(allocator.WATCHING):
            self._stop()
        self._apply()

    def _apply(self) -> None:
        with self._lock, harmless(allocator.WATCHING):
            if not self._wishes:
                self._stop()
                return
            settings = next(filter(None, reversed(self._wishes.values())), None)
            if self._running and not settings:
                return
            settings = settings or _DEFAULT
            wanted = ("all" if settings.stacks == "all" else "python", settings.max_entries)
            if wanted != self._running:
                self._stop()
                allocator.require_native_backend()
                if not allocator.history_is_on():
                    self._start(*wanted)

    def _start(self, stacks: str, max_entries: int) -> None:
        stop_listening = allocator.before_history_changes(self._stop)
        try:
            allocator.start_history(stacks, max_entries)
        except BaseException:
            stop_listening()
            raise
        self._running, self._stop_listening = (stacks, max_entries), stop_listening

    def _stop(self) -> None:
        """Also makes way for the user's call: a ring buffer that is resized after it has wrapped loses its order."""
        if self._running:
            self._running = None
            self._stop_listening()
            allocator.stop_history()


history = _SharedHistory()
