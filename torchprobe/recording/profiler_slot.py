"""torch allows one of `torch.profiler` and `emit_nvtx` at a time. The user's own always wins."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import PROFILER_ENTRY_POINTS, locate, profiler_is_running
from torchprobe.log import harmless, warn_once


def _is_taken() -> bool:
    # A scheduled profiler that is warming up holds Kineto without being enabled.
    profilers = (found for found in gc.get_referrers(torch.profiler.profile) if type(found) is torch.profiler.profile)
    warming_up = torch.profiler.ProfilerAction.WARMUP
    return profiler_is_running() or any(
        getattr(found, "current_action", None) is warming_up and found.profiler for found in profilers
    )


def run_in_slot(what: str, profiler: AbstractContextManager[Any], finished: Callable[[], None] | None = None) -> Handle:
    """Run `profiler` until the handle is removed or somebody else starts one, and then call `finished`."""
    handle = Handle()
    if _is_taken():
        warn_once(f"{what} is skipped, because torch.profiler or emit_nvtx is already running.")
        return handle

    def stop() -> None:
        with harmless(f"finishing {what}"):
            profiler.__exit__(None, None, None)
            if finished:
                finished()

    def give_way(start_another: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            warn_once(f"{what} ends early, because another profiler is starting.")
            handle.remove()
            return start_another(*args, **kwargs)

        return wrapper

    with harmless(f"starting {what}"):
        profiler.__enter__()
        handle.on_remove(stop)
        for path in PROFILER_ENTRY_POINTS:
            handle.patch(*locate(path), give_way)
    return handle
