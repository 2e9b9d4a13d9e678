"""Looks inside the job's objects without running any of their code, and without keeping them alive."""

import inspect
import sys
from functools import lru_cache
from types import FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from torchprobe.common.frames import OWN_FOLDERS, RUNTIME, USER, Frame
from torchprobe.log import ignoring

# A metaclass can override these as attributes, but not the descriptors of `type` itself.
class_members = type.__dict__["__dict__"].__get__
class_name = type.__dict__["__name__"].__get__
base_classes = type.__dict__["__mro__"].__get__
_class_flags = type.__dict__["__flags__"].__get__

_DEFINED_AT_RUN_TIME = 1 << 9
_IMMUTABLE = 1 << 8
_MAX_NAME_LENGTH = 60


def is_a(item: object, kind: Any) -> bool:
    """`isinstance` would run the `__class__` of a proxy."""
    return issubclass(type(item), kind)


@lru_cache(maxsize=4096)
def owner_of(file: str) -> int:
    return RUNTIME if is_our_file(file) else Frame(file, 0, "").owner


def is_users_file(file: str) -> bool:
    return owner_of(file) == USER


def is_our_file(file: str) -> bool:
    return file.startswith(tuple(OWN_FOLDERS))


def is_literal_name(key: object) -> bool:
    """Whether a key is a name that is written in source code. Any other may be data, which must not be stored."""
    if type(key) is not str or not key.isidentifier() or len(key) > _MAX_NAME_LENGTH:
        return False
    return sys.intern("".join(list(key))) is key  # the compiler interns such names, and this copy is a new object


def frame_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's local variables. Other frames have none of their own."""
    return dict(frame.f_locals) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else {}


class AttributeReader:
    """Reads instances' dicts and slots, once each. It keeps them alive, so it lasts no longer than one walk."""

    def __init__(self) -> None:
        self._descriptors: dict[int, list[tuple[str, Any]]] = {}
        self._read: dict[int, tuple[object, dict[str, Any]]] = {}

    def __call__(self, item: object) -> dict[str, Any]:
        if id(item) in self._read:
            return self._read[id(item)][1]
        if id(kind := type(item)) not in self._descriptors:
            self._descriptors[id(kind)] = _plain_descriptors(kind)
        attributes: dict[str, Any] = {}
        self._read[id(item)] = item, attributes
        for name, descriptor in self._descriptors[id(kind)]:
            if name != "__dict__":
                with ignoring(AttributeError):  # a slot that has not been set
                    attributes[name] = descriptor.__get__(item)
            elif is_a(members := descriptor.__get__(item), dict):
                attributes |= {key: value for key, value in list(dict.items(members)) if type(key) is str}
        return attributes


def _plain_descriptors(kind: type) -> list[tuple[str, Any]]:
    """Those that a `class` statement makes. A class that is written in C may forward even `__dict__` to other code."""
    return [
        (name, member)
        for base in base_classes(kind)
        if _class_flags(base) & _DEFINED_AT_RUN_TIME and not _class_flags(base) & _IMMUTABLE
        for name, member in list(class_members(base).items())
        if type(member) is MemberDescriptorType or (name == "__dict__" and type(member) is GetSetDescriptorType)
    ]
