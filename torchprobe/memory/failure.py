"""Describes an out-of-memory error from inside the failing process."""

import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from torchprobe.analysis.snapshot.context import Failure, Moment

from . import allocator

_OUT_OF_MEMORY = re.compile(r"(?i:cuda)[^\n]{0,80}out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED")
_REQUEST = re.compile(r"Tried to allocate (?:more than )?([\d.]+) ?(bytes|KiB|MiB|GiB|EB)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "EB": 1 << 60}
_FROM_ALLOCATOR = re.compile(r"GPU (\d+) has a total capaci")


def out_of_memory_in(error: BaseException) -> BaseException | None:
    """The CUDA out-of-memory error that `error` is or came from, rather than a wrapper that quotes it."""
    found = None
    seen, queue = set(), [error]
    for link in queue:
        if id(link) not in seen:
            seen.add(id(link))
            if isinstance(link, RuntimeError) and _OUT_OF_MEMORY.search(str(link)):
                found = link if found is None or found.__cause__ is link else found
            members = link.exceptions if type(link).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
            queue += [other for other in (link.__cause__, link.__context__, *members) if other is not None]
    return found


def passed_the_observer(error: BaseException) -> bool:
    return bool(_FROM_ALLOCATOR.search(str(error)))


def observed_failure(moment: Moment, device: int, request: int, capacity: int, free: int) -> Failure:
    """From inside the allocator's observer."""
    # Our own frame in a variable would be a cycle, and keep the job's tensors alive after it has caught the error.
    frames = _describe(traceback.walk_stack(sys._getframe()))
    if allocator.in_backward():
        # The autograd thread knows nothing of the line that called `backward()`, but that thread is waiting.
        stacks = [_describe(traceback.walk_stack(top)) for top in sys._current_frames().values()]
        frames += next((stack for stack in stacks if allocator.waits_for_backward(stack[0]["name"])), [])
    return _failure(moment, device, request, capacity, free, frames)


def raised_failure(moment: Moment, error: BaseException) -> Failure:
    """From an error that the observer did not see: too large a request, or a library's own allocation."""
    named, request = _FROM_ALLOCATOR.search(str(error)), _REQUEST.search(str(error))
    device = int(named[1]) if named else torch.cuda.current_device()
    size = int(float(request[1]) * _UNITS[request[2]]) if request else None
    frames = _describe(traceback.walk_tb(error.__traceback__))[::-1]
    if error.__traceback__ and (caller := error.__traceback__.tb_frame.f_back):
        frames += _describe(traceback.walk_stack(caller))
    return _failure(moment, device, size, allocator.capacity(device), torch.cuda.mem_get_info(device)[0], frames)


def trace_entry(failure: Failure) -> dict[str, Any]:
    """The entry that PyTorch would have recorded."""
    return {
        "action": "oom",
        "size": failure.request or 0,
        "device_free": failure.free,
        "stream": 0,
        "time_us": failure.moment.time_us,
        "frames": failure.frames,
    }


def _describe(frames: Iterable[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    return [{"filename": at.f_code.co_filename, "line": line, "name": at.f_code.co_name} for at, line in frames]


def _failure(
    moment: Moment, device: int, request: int | None, capacity: int, free: int, frames: list[dict[str, Any]]
) -> Failure:
    total = torch.cuda.get_device_properties(device).total_memory
    return Failure(moment, device, request, min(capacity, total), total, free, frames, torch.is_grad_enabled())
