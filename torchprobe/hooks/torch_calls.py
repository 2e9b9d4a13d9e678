"""The places in torch where each phase can be seen.

Classes and functions are patched, never instances: a hook on a module would travel with its copies and checkpoints,
break TorchScript, switch off fused kernels and miss a KeyboardInterrupt.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchprobe.common.patches import Handle, Wrap
from torchprobe.common.torch_private import keep_optimizer_hooks_eager, never_compiled, transparent_wrapper
from torchprobe.log import warn_of_failure

Chooser = Callable[[Any], AbstractContextManager[Any] | None]
_FOLLOWING = "following the loop"


def inside(choose: Chooser) -> Wrap:
    """A patch that runs a function in the block that `choose` picks for its first argument, if it picks one."""
    never_compiled(getattr(choose, "__func__", choose))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @transparent_wrapper
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            block = None
            if not is_dynamo_compiling():
                try:
                    block = choose(args[0] if args else None)
                except Exception as error:
                    warn_of_failure(_FOLLOWING, error)
            if block is None:
                return original(*args, **kwargs)
            with block:
                return original(*args, **kwargs)

        return wrapper

    return wrap


def hook_calls(handle: Handle, owner: type, wrap: Wrap) -> None:
    """Patch `__call__` in one class of modules, without hiding a later patch of the class that it inherits from."""
    handle.patch(owner, "__call__", _late_bound(owner, wrap))


@cache
def _late_bound(owner: type, wrap: Wrap) -> Wrap:
    base: Any = next(kind for kind in owner.__mro__ if "__call__" in vars(kind))
    if base is owner:
        return wrap

    @transparent_wrapper
    def inherited(*args: Any, **kwargs: Any) -> Any:
        return base.__call__(*args, **kwargs)

    return lambda _: wrap(inherited)


def hook_updates(handle: Handle, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Call `before` and `after` with each optimizer that steps. They may nest, and an exception skips `after`."""

    def as_hook(function: Callable[[Any], None]) -> Callable[..., None]:
        @never_compiled
        def hook(optimizer: Any, *_: Any) -> None:
            if not is_dynamo_compiling():
                try:
                    function(optimizer)
                except Exception as error:
                    warn_of_failure(_FOLLOWING, error)

        return hook

    keep_optimizer_hooks_eager()
    before_hook, after_hook = as_hook(before), as_hook(after)
    handle.on_remove(register_optimizer_step_pre_hook(before_hook).remove)
    handle.on_remove(register_optimizer_step_post_hook(after_hook).remove)

    # An update that the scaler skips for overflow is still that step's update.
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @transparent_wrapper
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            before_hook(optimizer)
            result = original(scaler, optimizer, *args, **kwargs)
            after_hook(optimizer)
            return result

        return step

    handle.patch(torch.amp.GradScaler, "step", wrap)
