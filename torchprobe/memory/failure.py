"""Describes an out-of-memory error from inside the failing process."""

import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch

from torchprobe.common.allocator_totals import allocator_totals
from torchprobe.log import ignoring
from torchprobe.rundir.memory_context import Failure, Moment

from . import allocator, tensors

_OUT_OF_MEMORY = re.compile(
    r"(?i:\b(cuda|hip))[^\n]{0,80}out of memory"  # the allocator and the runtime, also of ROCm
    r"|\b(CU|HIP|ROC|MIOPEN)\w*_ALLOC(ATION)?_FAILED|CUDA_ERROR_OUT_OF_MEMORY"  # cuBLAS, cuDNN, cuFFT and the like
    r"|Failed to (CUDA|HIP) (c|m)alloc"  # NCCL
)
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


def frames_from(innermost: FrameType | None) -> list[FrameType]:
    """That frame and its callers. Never give it the caller's own: a frame that refers to itself outlives its call."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    if tensors.in_backward():
        # The autograd thread knows nothing of the line that called `backward()`, but that thread is waiting.
        waiting = next(iter(_frames_waiting_for_backward()), None)
        if waiting and waiting not in frames:
            frames += [frame for frame, _ in traceback.walk_stack(waiting)]
    return frames


def _frames_waiting_for_backward() -> list[FrameType]:
    return [top for top in sys._current_frames().values() if tensors.waits_for_backward(top.f_code.co_name)]


def graphs_are_still(raw: dict[str, Any]) -> bool:
    """Whether no thread but this one can be running a backward pass, which frees what a graph has saved."""
    devices = {segment["device"] for segment in raw["segments"]}  # each has an autograd thread
    return len(_frames_waiting_for_backward()) <= (tensors.in_backward() and len(devices) <= 1)


def frames_of_error(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in _lines_of_error(error)]


def _lines_of_error(error: BaseException) -> list[tuple[FrameType, int]]:
    lines = list(traceback.walk_tb(error.__traceback__))[::-1]
    if error.__traceback__ and (caller := error.__traceback__.tb_frame.f_back):
        lines += traceback.walk_stack(caller)
    return lines


def observed_failure(
    moment: Moment, device: int, request: int, capacity: int, free: int, frames: Sequence[FrameType]
) -> Failure:
    """From inside the allocator's observer."""
    failure = _failure(moment, device, request, capacity, free, _describe((one, one.f_lineno) for one in frames))
    return failure._replace(is_capturing=torch.cuda.is_current_stream_capturing())


def raised_failure(moment: Moment, error: BaseException) -> Failure:
    """From an error that the observer did not see: too large a request, or a library's own allocation."""
    named, request = _FROM_ALLOCATOR.search(str(error)), _REQUEST.search(str(error))
    device = int(named[1]) if named else _device_in_use()
    size = int(float(request[1]) * _UNITS[request[2]]) if request else None
    free = 0
    with ignoring(RuntimeError):  # asking needs a context, for which a GPU that is full has no room
        free = torch.cuda.mem_get_info(device)[0]
    return _failure(moment, device, size, allocator.capacity(device), free, _describe(_lines_of_error(error)))


def _device_in_use() -> int:
    """The current device may be one that the job has never touched."""
    devices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    return max(devices, key=lambda device: bool(allocator_totals(device).reserved))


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
