"""Replaces attributes of other people's classes and modules, once each, and puts them back."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchprobe.log import harmless

Wrap = Callable[[Any], Callable[..., Any]]

_MISSING: Any = object()


class _Patch:
    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self.users = 0
        self._owner, self._name = owner, name
        self._own_value = vars(owner).get(name, _MISSING)
        static = inspect.getattr_static(owner, name) if isinstance(owner, type) else None
        kind = type(static) if isinstance(static, staticmethod | classmethod) else None
        original = static.__func__ if static and kind else getattr(owner, name)
        self._value: Any = wrap(original)
        if inspect.isfunction(self._value) and not hasattr(self._value, "__wrapped__"):
            functools.update_wrapper(self._value, original)
        self._value = kind(self._value) if kind else self._value
        setattr(owner, name, self._value)

    def undo(self) -> bool:
        """False if another patch lies on top. Ours then stays, and has to be harmless with no users."""
        if vars(self._owner).get(self._name) is not self._value:
            return False
        if self._own_value is _MISSING:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own_value)
        return True


_patches: dict[tuple[int, str, Wrap], _Patch] = {}


_patching = threading.RLock()
os.register_at_fork(after_in_child=_patching._at_fork_reinit)  # type: ignore[attr-defined]


def _release(key: tuple[int, str, Wrap]) -> None:
    with _patching:
        _patches[key].users -= 1
        for other_key, patch in reversed(list(_patches.items())):
            if not patch.users and patch.undo():
                _patches.pop(other_key, None)


class Handle:
    """Undoes a set of patches and hooks. A copy of it is inert."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, ()

    def patch(self, owner: Any, name: str, wrap: Wrap) -> None:
        """Replace `owner.name` with `wrap(owner.name)`, unless that same `wrap` already has."""
        with _patching, harmless(f"hooking {name}"):
            key = id(owner), name, wrap
            if key not in _patches:
                _patches[key] = _Patch(owner, name, wrap)
            _patches[key].users += 1
            self.on_remove(_release, key)

    def on_remove(self, function: Callable[..., Any], *args: Any) -> None:
        self._undo.append(functools.partial(function, *args))

    def remove(self) -> None:
        """Undo them all, the latest first. Another thread may do so at the same time."""
        undo, self._undo = self._undo, []
        with ExitStack() as stack:
            for step in undo:
                stack.callback(step)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
