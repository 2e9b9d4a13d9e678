"""torch allows one of `torch.profiler` and `emit_nvtx` at a time. The user's own always wins."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchprobe.common.gpu_wait import wait_for_gpu
from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import PROFILER_ENTRY_POINTS, locate, profiler_is_running
from torchprobe.log import harmless, warn_once

GPU_PATIENCE_SECONDS = 30


def _is_taken() -> bool:
    # A scheduled profiler that is warming up holds Kineto without being enabled.
    profilers = (found for found in gc.get_referrers(torch.profiler.profile) if type(found) is torch.profiler.profile)
    warming_up = torch.profiler.ProfilerAction.WARMUP
    return profiler_is_running() or any(
        getattr(found, "current_action", None) is warming_up and found.profiler for found in profilers
    )


def run_in_slot(
    what: str, profiler: AbstractContextManager[Any], device: int | None, finished: Callable[[], None] | None = None
) -> Handle:
    """Run `profiler` until the handle is removed or somebody else starts one, and then call `finished`."""
    handle = Handle()
    if _is_taken():
        warn_once(f"{what} is skipped, because torch.profiler or emit_nvtx is already running.")
        return handle

    def switch(action: Callable[[], object]) -> bool:
        """Both profilers synchronise the current device, which would never return behind a failed collective."""
        if device is not None and not wait_for_gpu(device, GPU_PATIENCE_SECONDS):
            warn_once(f"{what} is given up, because the GPU has not finished its work in {GPU_PATIENCE_SECONDS} s.")
            return False
        with nullcontext() if device is None else torch.cuda.device(device):
            action()
        return True

    def stop() -> None:
        with harmless(f"finishing {what}"):
            if switch(lambda: profiler.__exit__(None, None, None)) and finished:
                finished()

    def give_way(start_another: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            warn_once(f"{what} ends early, because another profiler is starting.")
            handle.remove()
            return start_another(*args, **kwargs)

        return wrapper

    with harmless(f"starting {what}"):
        if switch(profiler.__enter__):
            handle.on_remove(stop)
            for path in PROFILER_ENTRY_POINTS:
                handle.patch(*locate(path), give_way)
    return handle
