"""Ranges around the methods of classes and objects that the user does not own, in loader workers too."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from torchprobe.common.dropped import when_dropped
from torchprobe.common.loader_workers import call_in_workers
from torchprobe.common.patches import Handle, Wrap
from torchprobe.common.torch_private import transparent_wrapper
from torchprobe.errors import OptionError
from torchprobe.log import ignoring
from torchprobe.recording.spans import span

# For each patched method, the handles that want ranges, with the id of their object, or None for every object.
_wanted: dict[tuple[type, str], dict[Handle, int | None]] = {}


@functools.cache
def _with_range(owner: type, method: str, domain: str | None) -> Wrap:
    wanted = _wanted.setdefault((owner, method), {}).values()
    is_static = isinstance(inspect.getattr_static(owner, method), staticmethod | classmethod)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        annotated = span(f"{owner.__name__}.{method}", domain=domain)(original)

        @transparent_wrapper
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and wanted and (None in wanted or is_static or id(args[0]) in wanted):
                return annotated(*args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    return wrap


def annotate_methods(target: Any, methods: tuple[str, ...], domain: str | None = None) -> Handle:
    """Patches the class even for one object: special methods are looked up there, and copies stay as they were."""
    owner: Any = target if isinstance(target, type | ModuleType) else type(target)
    for method in methods:
        if not callable(getattr(owner, method, None)):
            raise OptionError(f"{owner.__name__} has no method {method!r} to annotate.")
    handle = Handle()
    for method in methods:
        handle.patch(owner, method, _with_range(owner, method, domain))
        _wanted[owner, method][handle] = None if target is owner else id(target)
        handle.on_remove(_wanted[owner, method].pop, handle)
    if target is not owner:
        with ignoring(TypeError):  # it has __slots__
            handle.on_remove(when_dropped(target, handle.remove))
    call_in_workers(handle, annotate_methods, owner, methods, domain, after_fork=False)
    return handle
