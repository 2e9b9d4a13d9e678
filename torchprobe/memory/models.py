"""What the job's modules and optimizers hold, and the tree of a model's modules."""

import dis
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from torchprobe.analysis.snapshot.modules import REPEATED
from torchprobe.rundir.memory_records import ModuleEntry

from .objects import AttributeReader, base_classes, class_members, class_name, is_a

_MAX_ENTRIES = 2000
_MAX_WRAPPERS = 8
_STATES_PER_PARAMETER = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "Rprop"), 2),
    **dict.fromkeys(("Adagrad", "ASGD", "RMSprop", "Muon"), 1),
    "SGD": 0,
}
_SETTINGS_WITH_STATE = ("amsgrad", "centered", "momentum")


def members_of(attributes: dict[str, Any], table: str) -> list[tuple[str, Any]]:
    """A module's `_parameters`, `_buffers` or `_modules`."""
    members = attributes.get(table)
    pairs = list(dict.items(members)) if is_a(members, dict) else []  # type: ignore[arg-type]
    return [(name, value) for name, value in pairs if type(name) is str and value is not None]


def tensors_in(item: Any, depth: int = 3) -> Iterator[Any]:
    if is_a(item, torch.Tensor):
        yield item
    elif depth and (is_a(item, dict) or type(item) in (list, tuple)):
        for value in list(dict.values(item) if is_a(item, dict) else item):
            yield from tensors_in(value, depth - 1)


def optimized_tensors(optimizer: object, attributes: dict[str, Any]) -> Iterator[tuple[Any, int]]:
    """Each parameter, with the number of tensors of its size that the optimizer keeps for it, or 0 if unknown."""
    names = map(class_name, base_classes(type(optimizer)))
    states = next((_STATES_PER_PARAMETER[name] for name in names if name in _STATES_PER_PARAMETER), None)
    groups = attributes.get("param_groups")
    for group in groups if type(groups) is list else ():
        if type(group) is dict:
            settings = [group.get(name) for name in _SETTINGS_WITH_STATE]
            extra = sum(type(value) in (bool, int, float) and bool(value) for value in settings)
            for parameter in tensors_in(group.get("params")):
                yield parameter, 0 if states is None else states + extra


def parameters_in(module: object, attributes: AttributeReader) -> list[Any]:
    found, seen, pending = [], set(), [module]
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            own = attributes(current)
            found += [tensor for _, tensor in members_of(own, "_parameters") if is_a(tensor, torch.Tensor)]
            pending += [child for _, child in members_of(own, "_modules")]
    return found


def module_tree(modules: list[Any], attributes: AttributeReader) -> list[ModuleEntry]:
    """The trees of those modules that are no part of another. Parents come before their children."""
    children = {id(module): members_of(attributes(module), "_modules") for module in modules}
    parts = {id(child) for members in children.values() for _, child in members}
    entries: list[ModuleEntry] = []
    pending: list[tuple[Any, str, int, list[int]]] = [(one, "", -1, []) for one in modules if id(one) not in parts]
    for module, path, parent, lines in pending:
        if len(entries) >= _MAX_ENTRIES:
            break
        entries.append(ModuleEntry(path, class_name(type(module)), parent, _forward_of(type(module)), lines))
        members = children.get(id(module), [])
        folded = {(REPEATED if name.isdigit() else name, id(type(child))): child for name, child in reversed(members)}
        forwards = Counter(_forward_of(type(child)) for child in folded.values())
        for (name, _), child in reversed(folded.items()):
            named_on = _lines_naming(type(module), name) if forwards[_forward_of(type(child))] > 1 else []
            pending.append((child, f"{path}.{name}" if path else name, len(entries) - 1, named_on))
    return entries


def _code_of(function: Any) -> CodeType | None:
    """That of the innermost function under any decorators."""
    for _ in range(_MAX_WRAPPERS):
        if not (is_a(function, FunctionType) and "__wrapped__" in vars(function)):
            break
        function = vars(function)["__wrapped__"]
    return function.__code__ if is_a(function, FunctionType) else None


def _own_classes(kind: type) -> list[type]:
    return [base for base in base_classes(kind) if base is not nn.Module and base is not object]


def _forward_of(kind: type) -> tuple[str, int, int] | None:
    forward = next(
        (class_members(base)["forward"] for base in _own_classes(kind) if "forward" in class_members(base)), 0
    )
    code = _code_of(forward)
    return (code.co_filename, code.co_firstlineno, _last_line(code)) if code else None


@lru_cache(maxsize=1024)
def _last_line(code: CodeType) -> int:
    return max(line or 0 for _, _, line in code.co_lines())


def _lines_naming(kind: type, name: str) -> list[int]:
    codes = (_code_of(member) for base in _own_classes(kind) for member in list(class_members(base).values()))
    methods = [code for code in codes if code and name in code.co_names and code.co_name != "__init__"]
    return sorted({line for code in methods for line in _attribute_lines(code).get(name, ())})


@lru_cache(maxsize=1024)
def _attribute_lines(code: CodeType) -> dict[str, list[int]]:
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2) if line}
    lines = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.offset in line_at:
            lines[instruction.argval].append(line_at[instruction.offset])
    return dict(lines)
