"""The private parts of torch that the core relies on. Those of the allocator are in `torchprobe.memory`."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchprobe.log import harmless

Function = TypeVar("Function", bound=Callable[..., Any])


def _skip_frames(function: Function, callees_too: bool) -> Function:
    with harmless("hiding from torch.compile"):
        frames = torch._C._dynamo.eval_frame
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: Function) -> Function:
    """After a graph break, Dynamo compiles each function that is called. Keep it off this one and all that it calls."""
    return _skip_frames(function, callees_too=True)


def transparent_wrapper(function: Function) -> Function:
    """Keep Dynamo off this function, and leave it free to compile the user's code that the function calls."""
    return _skip_frames(function, callees_too=False)


def keep_optimizer_hooks_eager() -> None:
    """Dynamo breaks the graph at every `optimizer.step`, and would then trace the frame that only calls the hooks."""
    transparent_wrapper(torch.optim.Optimizer.profile_hook_step(lambda: None))


def frames_compiled() -> int:
    return getattr(sys.modules.get("torch._dynamo.utils"), "curr_frame", 0)


def profiler_is_running() -> bool:
    """Whether `torch.profiler` or `emit_nvtx` is on. A thread can have only one of them."""
    return torch._C._autograd._profiler_enabled()


def loader_position(iterator: Any) -> tuple[object, int]:
    """The dataset behind a DataLoader's iterator, and the batches it has given in this pass."""
    return iterator._dataset, iterator._num_yielded


def loader_length(iterator: Any) -> int | None:
    """The batches in a pass, where that is certain."""
    if isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        return None
    try:
        return len(iterator)
    except (TypeError, NotImplementedError):
        return None


PROFILER_ENTRY_POINTS = (
    "autograd.profiler.profile._prepare_trace",
    "autograd.profiler.emit_nvtx.__enter__",
    "autograd.profiler.emit_itt.__enter__",
)
"""Each way of starting a profiler goes through one of these first."""

LOADER_WORKER_MAIN = "utils.data._utils.worker._worker_loop"
LOADER_FETCHER_INIT = "utils.data._utils.fetch._BaseDatasetFetcher.__init__"
LOADER_NEXT_INDEX = "utils.data.dataloader._BaseDataLoaderIter._next_index"
LOADER_NEXT = "utils.data.dataloader._BaseDataLoaderIter.__next__"


def locate(path: str) -> tuple[Any, str]:
    """The owner and name of one of the above. The owner is None if this torch lacks it."""
    *owners, name = path.split(".")
    owner: Any = torch
    for part in owners:
        owner = getattr(owner, part, None)
    return owner, name
