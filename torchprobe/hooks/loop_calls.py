"""Tells a follower of the calls that make up a training loop, and runs each as a phase if the follower says so."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from torchprobe.common.patches import Handle, Wrap
from torchprobe.common.torch_private import LOADER_NEXT, OPTIMIZER_BUILT, locate, never_compiled, transparent_wrapper
from torchprobe.hooks.torch_calls import FOLLOWING, for_module_calls, hook_backward, hook_updates, inside
from torchprobe.log import warn_of_failure
from torchprobe.recording.span_kinds import Phase
from torchprobe.recording.spans import BACKWARD, DATA, FORWARD


class Follower(Protocol):
    busy: bool

    def before_fetch(self, iterator: Any) -> bool: ...
    def after_fetch(self, iterator: Any, batch: Any) -> None: ...
    def after_last_fetch(self, iterator: Any) -> None: ...
    def before_forward(self, module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool: ...
    def after_forward(self) -> None: ...
    def before_backward(self, losses: Any, inputs: Any, accumulates: bool) -> bool: ...
    def after_backward(self) -> None: ...
    def optimizer_built(self, optimizer: object) -> None: ...
    def before_update(self, optimizer: Any) -> None: ...
    def after_update(self, optimizer: Any) -> None: ...


def follow_loop(handle: Handle, follower: Follower) -> None:
    def after_fetch(arguments: tuple[Any, ...], batch: Any, error: BaseException | None) -> None:
        if error is None:
            follower.after_fetch(arguments[0], batch)
        elif isinstance(error, StopIteration):
            follower.after_last_fetch(arguments[0])

    fetch = _as_phase(follower, DATA, lambda args, _: follower.before_fetch(args[0]), after_fetch)
    forward = _as_phase(
        follower,
        FORWARD,
        lambda args, keywords: follower.before_forward(args[0], args, keywords),
        lambda *_: follower.after_forward(),
    )
    backward = _as_phase(
        follower,
        BACKWARD,
        lambda args, keywords: follower.before_backward(args[0], args[4], keywords["accumulate_grad"]),
        lambda *_: follower.after_backward(),
    )
    handle.patch(*locate(LOADER_NEXT), fetch)
    handle.patch(torch.nn.Module, "__call__", for_module_calls(forward, partial(getattr, follower, "busy")))
    hook_backward(handle, backward)
    handle.patch(*locate(OPTIMIZER_BUILT), inside(follower.optimizer_built))
    hook_updates(handle, follower.before_update, follower.after_update)


def _as_phase(
    follower: Follower,
    phase: Phase,
    before: Callable[[tuple[Any, ...], dict[str, Any]], bool],
    after: Callable[[tuple[Any, ...], Any, BaseException | None], None],
) -> Wrap:
    @never_compiled
    def begin(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        try:
            if not before(arguments, keywords):
                return False
        except Exception as error:
            warn_of_failure(FOLLOWING, error)
            return False
        phase.open()
        return True

    @never_compiled
    def finish(arguments: tuple[Any, ...], result: Any, raised: BaseException | None) -> None:
        phase.close(None, raised)
        try:
            after(arguments, result, raised)
        except Exception as error:
            warn_of_failure(FOLLOWING, error)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @transparent_wrapper
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or follower.busy or not begin(args, kwargs):
                return original(*args, **kwargs)
            try:
                follower.busy = True
                result = original(*args, **kwargs)
            except BaseException as error:
                follower.busy = False
                finish(args, None, error)
                raise
            follower.busy = False
            finish(args, result, None)
            return result

        return wrapper

    return wrap
