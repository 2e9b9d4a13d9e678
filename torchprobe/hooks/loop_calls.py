"""Tells a follower of the calls that make up a training loop, and runs each as a phase if the follower says so."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from torchprobe.common.patches import Handle, Wrap
from torchprobe.common.torch_private import LOADER_NEXT, OPTIMIZER_BUILT, locate, never_compiled, transparent_wrapper
from torchprobe.hooks.torch_calls import FOLLOWING, for_module_calls, hook_backward, hook_updates, inside
from torchprobe.log import warn_of_failure
from torchprobe.recording.span_kinds import Phase
from torchprobe.recording.spans import BACKWARD, DATA, FORWARD

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Before = Callable[[Arguments, Keywords], bool]
After = Callable[[Arguments, Any, BaseException | None], None]


class Follower(Protocol):
    """A `before` method says whether the call is a phase. Its `after` method then gets the result or the error.

    Each has to be marked `never_compiled`.
    """

    busy: bool

    def before_fetch(self, arguments: Arguments, keywords: Keywords) -> bool: ...
    def after_fetch(self, arguments: Arguments, batch: Any, error: BaseException | None) -> None: ...
    def before_forward(self, arguments: Arguments, keywords: Keywords) -> bool: ...
    def after_forward(self, *_: object) -> None: ...
    def before_backward(self, arguments: Arguments, keywords: Keywords) -> bool: ...
    def after_backward(self, *_: object) -> None: ...
    def optimizer_built(self, optimizer: object) -> None: ...
    def before_update(self, optimizer: Any) -> None: ...
    def after_update(self, optimizer: Any) -> None: ...


def follow_loop(handle: Handle, follower: Follower) -> None:
    forward = _as_phase(follower, FORWARD, follower.before_forward, follower.after_forward)
    handle.patch(torch.nn.Module, "__call__", for_module_calls(forward, follower))
    handle.patch(*locate(LOADER_NEXT), _as_phase(follower, DATA, follower.before_fetch, follower.after_fetch))
    hook_backward(handle, _as_phase(follower, BACKWARD, follower.before_backward, follower.after_backward))
    handle.patch(*locate(OPTIMIZER_BUILT), inside(follower.optimizer_built))
    hook_updates(handle, follower.before_update, follower.after_update)


def calling_frame() -> FrameType | None:
    """For a `before` method: the frame that made the call, above the method itself and the patch."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def _as_phase(follower: Follower, phase: Phase, before: Before, after: After) -> Wrap:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @transparent_wrapper
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                is_a_phase = not (is_dynamo_compiling() or follower.busy) and before(args, kwargs)
            except Exception as failure:
                is_a_phase = _give_up(failure)
            if not is_a_phase:
                return original(*args, **kwargs)
            result = error = None
            phase.open()
            try:
                follower.busy = True
                return (result := original(*args, **kwargs))
            except BaseException as raised:
                error = raised
                raise
            finally:
                follower.busy = False
                phase.close(None, error)
                try:
                    after(args, result, error)
                except Exception as failure:
                    _give_up(failure)
                finally:
                    error = None  # its traceback holds this frame, and the cycle would keep the job's tensors alive

        return wrapper

    return wrap


@never_compiled
def _give_up(failure: Exception) -> bool:
    warn_of_failure(FOLLOWING, failure)
    return False
