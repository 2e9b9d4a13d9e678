"""The places in torch where each phase can be seen.

Classes and private functions are patched. A hook on a module would travel with its copies and checkpoints, break
TorchScript, switch off fused kernels and miss a KeyboardInterrupt. A patched public function would no longer pickle.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchprobe.common.patches import Handle, Wrap
from torchprobe.common.torch_private import (
    RUN_BACKWARD,
    keep_optimizer_hooks_eager,
    locate,
    never_compiled,
    transparent_wrapper,
)
from torchprobe.log import warn_of_failure

Chooser = Callable[..., AbstractContextManager[Any] | None]
FOLLOWING = "following the loop"
_NEVER_BUSY = SimpleNamespace(busy=False)


def inside(choose: Chooser, pass_keywords: bool = False) -> Wrap:
    """A patch that runs a function in the block that `choose` picks, if it picks one.

    `choose` gets the function's first argument, or with `pass_keywords` all its arguments and its keywords.
    """
    never_compiled(getattr(choose, "__func__", choose))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @transparent_wrapper
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            block = None
            if not is_dynamo_compiling():
                try:
                    block = choose(args, kwargs) if pass_keywords else choose(args[0] if args else None)
                except Exception as error:
                    warn_of_failure(FOLLOWING, error)
            if block is None:
                return original(*args, **kwargs)
            with block:
                return original(*args, **kwargs)

        return wrapper

    return wrap


def for_module_calls(wrap: Wrap, unless: Any = _NEVER_BUSY) -> Wrap:
    """The form of a patch that may go on `nn.Module.__call__`. It steps aside while `unless.busy`.

    A profiler that records stacks takes every frame with that method's code for a module's, and crashes unless the
    frame has a `self`.
    """

    def wrap_method(original: Callable[..., Any]) -> Callable[..., Any]:
        wrapped = wrap(original)

        @transparent_wrapper
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or unless.busy:
                return original(self, *args, **kwargs)
            return wrapped(self, *args, **kwargs)

        return call

    return wrap_method


def hook_backward(handle: Handle, wrap: Wrap) -> None:
    """`wrap` sees both `backward()` and `torch.autograd.grad`. Only the first has `accumulate_grad` set."""
    handle.patch(*locate(RUN_BACKWARD), wrap)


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


class _UpdateHook:
    """One entry in a table of torch's, for all who want it.

    It stays there for good, since torch may be walking that table on this thread or another at any time.
    """

    def __init__(self) -> None:
        self._wanted: dict[Handle, Callable[[Any], None]] = {}
        self._functions: tuple[Callable[[Any], None], ...] = ()

    def add(self, handle: Handle, function: Callable[[Any], None]) -> None:
        self._wanted[handle] = function
        self._functions = tuple(self._wanted.values())
        handle.on_remove(self._remove, handle)

    def _remove(self, handle: Handle) -> None:
        self._wanted.pop(handle, None)
        self._functions = tuple(self._wanted.values())

    @never_compiled
    def call(self, optimizer: Any, args: object = None, kwargs: object = None) -> None:
        if not is_dynamo_compiling():
            for function in self._functions:
                try:
                    function(optimizer)
                except Exception as error:
                    warn_of_failure(FOLLOWING, error)


_before_update, _after_update = _UpdateHook(), _UpdateHook()


@cache
def _join_hook_tables() -> None:
    keep_optimizer_hooks_eager()
    register_optimizer_step_pre_hook(_before_update.call)
    register_optimizer_step_post_hook(_after_update.call)


def _also_when_skipped(original: Callable[..., Any]) -> Callable[..., Any]:
    """An update that the scaler skips for overflow is still that step's update."""

    @transparent_wrapper
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        _before_update.call(optimizer)
        result = original(self, optimizer, *args, **kwargs)
        _after_update.call(optimizer)
        return result

    return step


def hook_updates(handle: Handle, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Call `before` and `after` with each optimizer that steps. They may nest, and an exception skips `after`."""
    _join_hook_tables()
    _before_update.add(handle, before)
    _after_update.add(handle, after)
    handle.patch(torch.amp.GradScaler, "step", _also_when_skipped)
