"""Every private part of PyTorch's CUDA allocator that torchprobe uses."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from torchprobe.common.patches import Handle

WATCHING = "watching GPU memory"
"""One name for all our failures here, so that one fault gives one warning."""


def capacity(device: int) -> int:
    """The device's size, or the part of it that the memory fraction allows."""
    total: int = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))


def require_native_backend() -> None:
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise RuntimeError(f"the {backend} allocator gives no snapshots")


@cache
def attach_observer(observer: Callable[[int, int, int, int], None]) -> None:
    """PyTorch cannot detach it, so each observer is attached once and stays."""
    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined, unused-ignore]


def history_is_on() -> bool:
    return torch.cuda.get_allocator_backend() == "native" and bool(torch._C._cuda_isHistoryEnabled())


def _set_history(*args: Any, **kwargs: Any) -> None:
    """Our own calls go past `before_history_is_set`."""
    inspect.unwrap(torch.cuda.memory._record_memory_history_impl)(*args, **kwargs)


def start_history(stacks: str, max_entries: int) -> None:
    """Any earlier trace is dropped. Frees get no stacks of their own, which saves a third of the cost."""
    # Annotations are otherwise tied to this thread, and another that stops the history could not remove them.
    _set_history("all", "alloc", stacks, max_entries, clear_history=True, global_record_annotations=True)


def pause_history() -> None:
    """Record no more stacks, and drop the trace. Unlike stopping, this is safe while other threads allocate."""
    _set_history("state", None, "python", 1, clear_history=True, global_record_annotations=True)


def stop_history() -> None:
    _set_history(None)


def before_history_is_set(callback: Callable[[], None]) -> Handle:
    """Run `callback` before anyone else sets the history. PyTorch cannot tell afterwards who did."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def announced(*args: Any, **kwargs: Any) -> None:
            callback()
            original(*args, **kwargs)

        return announced

    handle = Handle()
    # `_record_memory_history` looks these up on each call, so this also sees callers who imported it by name.
    for name in ("_record_memory_history_impl", "_record_memory_history_legacy"):
        handle.patch(torch.cuda.memory, name, wrap)
    return handle


def take_snapshot() -> dict[str, Any]:
    # To name frames PyTorch asks for `torch._inductor`, which takes seconds to import and has nothing to add if unused.
    vars(torch).setdefault("_inductor", None)
    try:
        snapshot: dict[str, Any] = torch.cuda.memory._snapshot()
        return snapshot
    finally:
        if vars(torch)["_inductor"] is None:
            del vars(torch)["_inductor"]
