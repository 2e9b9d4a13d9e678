"""The private parts of torch that the core relies on. Those of the allocator are in `torchprobe.memory`."""

import gc
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

import torch
from wrapt import register_post_import_hook

from torchprobe.log import harmless


def _skip_frames[Function: Callable[..., Any]](function: Function, callees_too: bool) -> Function:
    with harmless("hiding from torch.compile"):
        frames = torch._C._dynamo.eval_frame
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """After a graph break, Dynamo compiles each function that is called. Keep it off this one and all that it calls."""
    return _skip_frames(function, callees_too=True)


def transparent_wrapper[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep Dynamo off this function, and leave it free to compile the user's code that the function calls."""
    return _skip_frames(function, callees_too=False)


@cache
def compile_as_nullcontext(kind: type) -> None:
    """Have Dynamo treat instances of `kind` as it does a `nullcontext`, from whenever the job imports it."""

    def register(dynamo: Any) -> None:
        def as_nullcontext(builder: Any, _: object) -> Any:
            builder.install_guards(dynamo.guards.GuardBuilder.TYPE_MATCH)
            return dynamo.variables.ctx_manager.NullContextVariable(source=builder.source)

        with harmless("hiding from torch.compile"):
            sys.modules["torch._dynamo.variables.builder"].VariableBuilder._type_dispatch()[kind] = as_nullcontext

    register_post_import_hook(register, "torch._dynamo")


def keep_optimizer_hooks_eager() -> None:
    """Dynamo breaks the graph at every `optimizer.step`, and would then trace the frame that only calls the hooks."""
    transparent_wrapper(torch.optim.Optimizer.profile_hook_step(lambda: None))


def frames_compiled() -> int:
    return getattr(sys.modules.get("torch._dynamo.utils"), "curr_frame", 0)


def call_as_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)


def current_stream_id(device: int) -> int:
    """Ten times cheaper than making a `Stream`."""
    return torch._C._cuda_getCurrentStream(device)[0]  # type: ignore[no-any-return]


# The C functions beneath `torch.cuda.is_current_stream_capturing` and the methods of `Event`. A CPU build has none.
is_capturing_graph: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)
record_event: Callable[[Any, Any], None] = getattr(torch._C._CudaEventBase, "record", torch.cuda.Event.record)
elapsed_ms: Callable[[Any, Any], float] = getattr(
    torch._C._CudaEventBase, "elapsed_time", torch.cuda.Event.elapsed_time
)


def shape_without_overrides(tensor: torch.Tensor) -> torch.Size:
    """A tensor subclass or a function mode would otherwise see the question."""
    with torch._C.DisableTorchFunction():
        return tensor.shape


def gradient_state(leaf: torch.Tensor) -> tuple[int, int | None, int]:
    """The count of in-place changes to a parameter, the identity of its gradient, and that gradient's count."""
    with torch._C.DisableTorchFunction():
        gradient = leaf.grad
        return (leaf._version, None, 0) if gradient is None else (leaf._version, id(gradient), gradient._version)


def live_optimizers() -> list[Any]:
    """Building an optimizer marks its class, so the heap is searched only where there is one to find.

    Asking only for what refers to those classes keeps away from objects that another thread is still building.
    """
    kinds: list[Any] = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    built = [kind for kind in kinds if getattr(vars(kind).get("step"), "hooked", False)]
    built = [kind for kind in kinds if issubclass(kind, tuple(built))]
    found = gc.get_referrers(*built) if built else ()
    return [one for one in found if issubclass(type(one), torch.optim.Optimizer) and "param_groups" in vars(one)]


def has_parameters(module: torch.nn.Module, trainable: bool = False) -> bool:
    """As `any(module.parameters())`, without a method that the user may have overridden."""
    attributes = vars(module)
    own = (one for one in attributes.get("_parameters", {}).values() if one is not None)
    inner = (one for one in attributes.get("_modules", {}).values() if one is not None)
    with torch._C.DisableTorchFunction():
        return any(one.requires_grad or not trainable for one in own) or any(
            has_parameters(one, trainable) for one in inner
        )


def profiler_is_running() -> bool:
    """Whether `torch.profiler` or `emit_nvtx` is on. A thread can have only one of them."""
    return torch._C._autograd._profiler_enabled()


def backward_call(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any, bool]:
    """From a call of RUN_BACKWARD: the losses, the inputs, and whether it is `backward()` and not `grad()`."""
    return arguments[0], arguments[4], keywords["accumulate_grad"]


def loader_position(iterator: Any) -> tuple[object, int]:
    """The dataset behind a DataLoader's iterator, and the batches it has given in this pass."""
    return iterator._dataset, iterator._num_yielded


def exit_codes_of_failed_workers(frame: FrameType) -> list[int]:
    """If this is the frame in which a DataLoader found that its workers had gone. A signal is negative."""
    is_that_frame = frame.f_code.co_name == "_try_get_data" and frame.f_code.co_filename.endswith("dataloader.py")
    workers = frame.f_locals.get("failed_workers", ()) if is_that_frame else ()
    return [worker.exitcode for worker in workers if worker.exitcode]


def loader_batch_sampler(iterator: Any) -> object:
    return iterator._index_sampler


def loader_settings(source: object) -> dict[str, Any]:
    """Those of a DataLoader or its iterator that bear on its speed. Empty for anything else."""
    if issubclass(type(source), torch.utils.data.DataLoader):
        found = vars(source)
        batches = found.get("batch_sampler")
    elif issubclass(type(source), torch.utils.data.dataloader._BaseDataLoaderIter):
        found = {name.lstrip("_"): value for name, value in vars(source).items()}
        batches = found.get("index_sampler")
    else:
        return {}
    settings = {
        name: found.get(name) for name in ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor")
    }
    settings["batch_size"] = vars(batches)["batch_size"] if type(batches) is torch.utils.data.BatchSampler else None
    return {name: value if type(value) in (int, bool) else None for name, value in settings.items()}


PROFILER_ENTRY_POINTS = (
    "autograd.profiler.profile._prepare_trace",
    "autograd.profiler.emit_nvtx.__enter__",
    "autograd.profiler.emit_itt.__enter__",
)
"""Each way of starting a profiler goes through one of these first."""

# The public functions above these stay as they are, so that they still pickle, script and compare as the originals.
RUN_BACKWARD = "autograd._engine_run_backward"
OPEN_CHECKPOINT = "serialization._open_zipfile_writer"
OPTIMIZER_BUILT = "optim.Optimizer._patch_step_function"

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
