"""PyTorch's one memory history, shared by all who want it. If the user has turned it on, it is theirs."""

import threading
from functools import cached_property

from torchprobe.log import warn_of_failure
from torchprobe.options import Memory

from . import allocator

_DEFAULT = Memory()


class _SharedHistory:
    """A Probe may turn it on and off around every step, so each takes only microseconds."""

    def __init__(self) -> None:
        self._wishes: dict[object, Memory | None] = {}
        self._running: Memory | None = None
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
        self._stop()
        self._apply()

    @cached_property
    def _hook(self) -> allocator.HistoryHook:
        allocator.require_native_backend()
        # We stop before the user starts: a ring buffer that is resized after it has wrapped loses its order.
        return allocator.HistoryHook(self._stop)

    def _apply(self) -> None:
        try:
            with self._lock:
                wanted = (self._running or _DEFAULT) if self._wishes else None
                for settings in tuple(self._wishes.values()):
                    wanted = settings or wanted
                if wanted is not self._running and not _record_alike(wanted, self._running):
                    self._stop()
                    self._start(wanted)
        except Exception as error:
            warn_of_failure(allocator.WATCHING, error)

    def _start(self, settings: Memory | None) -> None:
        hook = self._hook
        if settings and not allocator.history_is_on():
            allocator.start_history("all" if settings.stacks == "all" else "python", settings.max_entries)
            self._running = settings
            hook.install()

    def _stop(self) -> None:
        with self._lock:
            if self._running:
                self._running = None
                self._hook.remove()
                allocator.stop_history()


def _record_alike(one: Memory | None, other: Memory | None) -> bool:
    return bool(one and other and (one.max_entries, one.stacks == "all") == (other.max_entries, other.stacks == "all"))


history = _SharedHistory()
