"""A bounded walk through the job's objects, which notes each tensor under the name that the user would give it."""

import gc
import sys
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

import torch
from torch import nn

from torchprobe.log import ignoring
from torchprobe.rundir.memory_records import TENSOR

from .models import members_of
from .objects import (
    AttributeReader,
    class_members,
    class_name,
    frame_variables,
    is_a,
    is_literal_name,
    is_our_file,
    is_users_file,
)
from .tensors import extents

_MAX_RECORD_KEYS = 16
"""A dict with at most this many keys, all written in source code, is read like an object's attributes."""
_LARGE_CONTAINER = 2000
_MAX_ITEMS = 200_000
_MAX_NAME_LENGTH = 200
_SEQUENCES = (list, tuple, deque, set, frozenset)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_module_members = class_members(ModuleType)["__dict__"].__get__


@dataclass(eq=False)
class Keeper:
    """A name, and the tensors that were found under it."""

    name: str
    kind: str
    function: str | None = None
    tensors: dict[int, Any] = field(default_factory=dict)


class Path(NamedTuple):
    """How an object was reached. Its keeper is the longest container on the way, or else the tensor itself."""

    name: str
    function: str | None = None
    keeper: Keeper | None = None
    keeper_length: float = 0

    def then(self, step: str) -> Path:
        return Path((self.name + step)[:_MAX_NAME_LENGTH], self.function, self.keeper, self.keeper_length)


class Walk:
    """Breadth first, so that each object gets its shortest name. Dropping the walk lets go of all that it has seen."""

    def __init__(self) -> None:
        self.attributes = AttributeReader()
        self.seen: dict[int, object] = {}
        self.modules: list[Any] = []
        self.optimizers: list[Any] = []
        self.errors: list[tuple[object, Path]] = []
        """Exceptions and tracebacks that were met. They are entered only below a path from `under`."""
        self.large: list[tuple[object, Path]] = []
        """Containers that were met and look like data, and were not entered."""
        self._keepers: dict[tuple[str, str | None], Keeper] = {}
        self._queue: deque[tuple[object, Path]] = deque()

    def add(self, item: object, path: Path) -> None:
        if is_a(item, torch.Tensor):
            (path.keeper or self._keeper(path, TENSOR)).tensors[id(item)] = item
        if gc.is_tracked(item) and id(item) not in self.seen:
            self.seen[id(item)] = item
            if type(item) is not torch.Tensor and type(item) is not nn.Parameter:
                self._queue.append((item, path))

    def add_frame(self, frame: FrameType) -> None:
        self.seen[id(frame)] = frame
        code = frame.f_code
        if not is_our_file(code.co_filename):
            function = None if is_users_file(code.co_filename) else code.co_name
            for name, value in frame_variables(frame).items():
                self.add(value, Path(name, function))

    def add_globals(self, variables: dict[str, Any], prefix: str = "") -> None:
        if id(variables) not in self.seen:
            self.seen[id(variables)] = variables
            # A shell repeats each result under names such as `_` and `_12`. The user's own names come first.
            named = [pair for pair in list(dict.items(variables)) if type(pair[0]) is str and pair[0][:2] != "__"]
            for name, value in sorted(named, key=lambda pair: pair[0].startswith("_")):
                self.add(value, Path(prefix + name))

    def add_users_modules(self) -> None:
        for module in list(sys.modules.values()):
            if is_a(module, ModuleType):
                self._enter_module(module)

    def run(self, deadline: float) -> list[Keeper]:
        """Go on until nothing is left or `time.monotonic` passes the deadline. Returns the keepers that are new."""
        while self._queue and time.monotonic() < deadline:
            self._enter(*self._queue.popleft())
        self._queue.clear()
        keepers, self._keepers = [keeper for keeper in self._keepers.values() if keeper.tensors], {}
        return keepers

    def under(self, name: str, kind: str) -> Path:
        """A path below which everything belongs to one keeper."""
        return Path(name, None, self._keeper(Path(name), kind), float("inf"))

    def enter_large(self) -> None:
        for container, path in self.large:
            self._add_all(_items(container), self._as_container(container, path._replace(keeper=None, keeper_length=0)))

    def _keeper(self, path: Path, kind: str) -> Keeper:
        key = path.name, path.function
        return self._keepers.get(key) or self._keepers.setdefault(key, Keeper(path.name, kind, path.function))

    def _add_all(self, items: Iterable[object], path: Path) -> None:
        for item in list(filter(gc.is_tracked, items)):
            self.add(item, path)

    def _enter(self, item: Any, path: Path) -> None:
        kind = type(item)
        if kind is CodeType:
            return
        if issubclass(kind, (dict, *_SEQUENCES)):
            self._enter_container(item, path)
        elif issubclass(kind, BaseException | TracebackType) and path.keeper_length != float("inf"):
            self.errors.append((self.seen.pop(id(item)), path))
        elif issubclass(kind, ModuleType):
            self._enter_module(item)
        elif kind is FunctionType:
            self._enter_function(item, path)
        elif issubclass(kind, type):
            if self._is_users_class(item):
                for name, value in list(class_members(item).items()):
                    self.add(value, Path(f"{class_name(item)}.{name}"))
        elif not _is_ours(kind):
            self._enter_instance(item, path)

    def _enter_container(self, container: Any, path: Path) -> None:
        length = _length(container)
        if length > _LARGE_CONTAINER and not _starts_with_gpu_tensor(container):
            self.large.append((container, path))
            return
        pairs = list(dict.items(container)) if is_a(container, dict) and length <= _MAX_RECORD_KEYS else None
        if pairs is not None and all(is_literal_name(key) for key, _ in pairs):
            for key, value in pairs:
                self.add(value, path.then(f'["{key}"]'))
        elif length:
            self._add_all(_items(container), self._as_container(container, path))
        for name, value in self.attributes(container).items():
            self.add(value, path.then(f".{name}"))

    def _as_container(self, container: object, path: Path) -> Path:
        if (length := _length(container)) > path.keeper_length:
            only_passes_by = path.function and type(container) is tuple  # a library call's arguments
            kind = TENSOR if only_passes_by else class_name(type(container))
            path = Path(path.name, path.function, self._keeper(path, kind), length)
        return path.then("[*]")

    def _enter_module(self, module: ModuleType) -> None:
        variables = _module_members(module)
        file, name = variables.get("__file__"), variables.get("__name__")
        if type(name) is str and (name == "__main__" or (type(file) is str and is_users_file(file))):
            self.add_globals(variables, "" if name == "__main__" else f"{name}.")
        self.seen[id(variables)] = variables  # a library's are left alone, also where a frame refers to them

    def _enter_function(self, function: FunctionType, path: Path) -> None:
        if not is_our_file(function.__code__.co_filename):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=False):
                with ignoring(ValueError):  # the variable has no value yet
                    self.add(cell.cell_contents, path if path.keeper_length == float("inf") else Path(name))

    def _enter_instance(self, item: object, path: Path) -> None:
        attributes = self.attributes(item)
        if path.function and path.keeper_length != float("inf") and self._is_users_class(type(item)):
            path = Path("self", class_name(type(item)))  # the user knows it by no name that a framework has for it
        if is_a(item, torch.optim.Optimizer):
            self.optimizers.append(item)
        elif is_a(item, nn.Module):
            self.modules.append(item)
            for table in _MODULE_TABLES:
                for name, value in members_of(attributes, table):
                    self.add(value, path.then("[*]" if name.isdigit() else f".{name}"))
            attributes = {name: value for name, value in attributes.items() if name not in _MODULE_TABLES}
        for name, value in attributes.items():
            # A module has a dozen empty tables of hooks.
            if gc.is_tracked(value) and (type(value) is not OrderedDict or value):
                self.add(value, path.then(f".{name}"))
        self.add(type(item), path)
        if not attributes:  # it is written in C, as a generator, a bound method or a frame is
            self._add_all((one for one in gc.get_referents(item) if not _is_namespace(one)), path)

    def _is_users_class(self, kind: type) -> bool:
        name = class_members(kind).get("__module__")
        module = sys.modules.get(name) if type(name) is str else None
        file = _module_members(module).get("__file__") if is_a(module, ModuleType) else None
        return type(name) is str and (name == "__main__" or (type(file) is str and is_users_file(file)))


def _is_ours(kind: type) -> bool:
    module = class_members(kind).get("__module__")
    return type(module) is str and module.startswith("torchprobe.")


def _is_namespace(item: Any) -> bool:
    return type(item) is dict and "__name__" in item and "__doc__" in item


def _stock_class(container: object) -> Any:
    return next(kind for kind in (dict, *_SEQUENCES) if is_a(container, kind))


def _length(container: object) -> int:
    length: int = _stock_class(container).__len__(container)
    return length


def _items(container: Any, limit: int = _MAX_ITEMS) -> list[Any]:
    """A copy made in one step, so that another thread may go on changing the container."""
    stock = _stock_class(container)
    return list(islice(dict.values(container) if stock is dict else stock.__iter__(container), limit))


def _starts_with_gpu_tensor(container: object) -> bool:
    first = _items(container, 1)
    nearby = [*first, *gc.get_referents(*first)[:_MAX_RECORD_KEYS]]
    return any(is_a(item, torch.Tensor) and bool(extents(item, AttributeReader())) for item in nearby)
