"""The one way into DataLoader workers: a function of ours that runs there before the worker's own loop."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import LOADER_WORKER_MAIN, locate
from torchprobe.log import harmless, ignoring


class _Call(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]
    also_after_fork: bool


_calls: dict[object, _Call] = {}


def call_in_workers(handle: Handle, function: Callable[..., object], *arguments: Any, after_fork: bool = True) -> None:
    """Until `handle` is removed, each new worker calls `function(*arguments)` as it starts. Both have to pickle.

    Turn `after_fork` off for a patch, which a forked worker inherits and only a spawned one has to make again.
    """
    with ignoring(pickle.PicklingError, AttributeError, TypeError):  # such as a local class, or a module
        pickle.dumps(arguments)
        key = object()
        _calls[key] = _Call(function, arguments, after_fork)
        handle.on_remove(_calls.pop, key)
        handle.patch(*locate(LOADER_WORKER_MAIN), _WorkerMain)


class _WorkerMain:
    """Stands in for torch's worker loop. A spawned worker gets a pickled copy, which carries the calls."""

    def __init__(self, original: Callable[..., None] | None, carried: tuple[_Call, ...] = ()) -> None:
        self._original, self._carried = original, carried

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkerMain, (None, tuple(_calls.values()))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        original = self._original or getattr(*locate(LOADER_WORKER_MAIN))
        for call in [*self._carried, *(call for call in _calls.values() if call.also_after_fork)]:
            with harmless("attaching to a loader worker"):
                call.function(*call.arguments)
        original(*args, **kwargs)
