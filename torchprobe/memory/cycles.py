"""Finds the reference cycles that hold CUDA tensors: in a collection's garbage, or before any collection."""

import gc
import sys
import time
import types
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable
from itertools import pairwise
from typing import NamedTuple

import torch

from torchprobe.common.units import printable

from .objects import AttributeReader, class_name, frame_variables, is_a, is_literal_name, is_our_file

_MAX_ANCESTORS = 200
_SCANNED_PER_SECOND = 10_000_000
"""Python's blocks of memory that a search for referrers gets through, on a slow machine."""
_MAX_LINKS = 12
_PLAIN_LINKS = (dict, OrderedDict, list, tuple, types.MethodType, types.FunctionType, types.CellType, torch.Tensor)

Referrers = dict[int, list[object]]


class Cycle(NamedTuple):
    loop: str
    """The references that lead from an object back to itself."""
    branch: str
    """Those that lead from the cycle to a tensor."""


class DeadCycle(NamedTuple):
    cycle: Cycle
    members: list[object]
    """Everything that leads to the tensor."""


def _referrers(targets: list[object], deadline: float) -> list[object] | None:
    """None if there is no time left. Unlike a list of all objects, this cannot hold one that is still being made."""
    if time.monotonic() + sys.getallocatedblocks() / _SCANNED_PER_SECOND > deadline:
        return None
    arguments = tuple(targets)
    return [item for item in gc.get_referrers(*arguments) if item is not arguments]


def all_plain_tensors(deadline: float) -> list[object]:
    """Whether the job can reach them or not. Each instance refers to its class."""
    kinds: list[object] = [torch.Tensor, torch.nn.Parameter]
    return [item for item in _referrers(kinds, deadline) or () if is_a(item, torch.Tensor)]


def instances_like(members: list[object], deadline: float) -> list[object]:
    """The instances of the outermost class among the members of a dead cycle. The loop that made one made others."""
    own = [type(item) for item in members if not _is_plain_link(item)][-1:]
    found = _referrers([*own], deadline) if own else None
    return [item for item in found or () if type(item) is own[0]]


def dead_cycle_holding(candidates: list[object], reachable: Container[int], deadline: float) -> DeadCycle | None:
    """Take the last of `candidates` off the list. It is garbage if all that leads to it leads round in a circle."""
    level = [candidates.pop()]
    members, links = list(level), []
    while level:
        found = _referrers(level, deadline)
        if found is None or len(members) > _MAX_ANCESTORS:
            return None
        ours = {id(candidates), id(members), id(level)}
        found = [item for item in found if id(item) not in ours and not _is_our_frame(item)]
        wanted, known = set(map(id, level)), set(map(id, members))
        new_links = [(id(held), id(item)) for item in found for held in gc.get_referents(item) if id(held) in wanted]
        held_from_outside = wanted - {held for held, _ in new_links}
        if held_from_outside or any(id(item) in reachable or is_a(item, types.ModuleType) for item in found):
            return None
        links += new_links
        level = [item for item in found if id(item) not in known]
        members += level
        del found
    by_identity = {id(item): item for item in members}
    referrers: Referrers = defaultdict(list)
    for held, holder in links:
        referrers[held].append(by_identity[holder])
    cycle = _cycle_holding(members[0], referrers)
    return cycle and DeadCycle(cycle, members)


def _is_plain_link(item: object) -> bool:
    return any(type(item) is kind for kind in _PLAIN_LINKS)


def _is_our_frame(item: object) -> bool:
    return type(item) is types.FrameType and is_our_file(item.f_code.co_filename)


def tensor_cycles(garbage: list[object]) -> dict[Cycle, int]:
    """The bytes that each kind of cycle held. Tensors that share a storage count once."""
    storages = {}
    for item in garbage:
        if is_a(item, torch.Tensor) and (storage := _cuda_storage(item)):  # type: ignore[arg-type]
            storages[storage.data_ptr()] = item, storage.nbytes()
    if not storages:
        return {}
    referrers: Referrers = defaultdict(list)
    for item in garbage:
        for referent in gc.get_referents(item):
            referrers[id(referent)].append(item)
    found: dict[Cycle, int] = defaultdict(int)
    for tensor, size in storages.values():
        if cycle := _cycle_holding(tensor, referrers):
            found[cycle] += size
    return found


def _cuda_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if plain and tensor.is_cuda else None


def _cycle_holding(tensor: object, referrers: Referrers) -> Cycle | None:
    # Garbage is referred to by garbage alone, so walking up from any of it must come round.
    path, positions = [tensor], {id(tensor): 0}
    while holders := referrers.get(id(path[-1])):
        holder = next((holder for holder in holders if id(holder) in positions), holders[0])
        if id(holder) in positions:
            entry = positions[id(holder)]
            loop = path[entry:][::-1]
            first = next((at for at, item in enumerate(loop) if not _is_plain_link(item)), len(loop) - 1)
            return Cycle(_chain(loop[first:] + loop[: first + 1]), _chain(path[entry::-1]))
        positions[id(holder)] = len(path)
        path.append(holder)
    return None


def _chain(objects: list[object]) -> str:
    # An instance's dict is no link of its own: its keys read as the instance's attributes.
    objects = [item for before, item in zip([None, *objects], objects, strict=False) if not _is_dict_of(before, item)]
    links = [f"{_name(holder)}{_reference(holder, held)}" for holder, held in pairwise(objects)]
    if len(links) > _MAX_LINKS:
        links[_MAX_LINKS // 2 : -_MAX_LINKS // 2] = ["…"]
    return printable(" -> ".join([*links, _name(objects[-1])]))


def _is_dict_of(instance: object, item: object) -> bool:
    if type(item) is not dict or not item or is_a(instance, dict):
        return False
    attributes = AttributeReader()(instance)
    return all(type(name) is str and name in attributes and attributes[name] is value for name, value in item.items())


def _name(item: object) -> str:
    if type(item) is types.FrameType:
        return f"frame of {item.f_code.co_name} ({item.f_code.co_filename}:{item.f_lineno})"
    if type(item) is types.FunctionType:
        return f"function {item.__qualname__} ({item.__code__.co_filename}:{item.__code__.co_firstlineno})"
    return str(class_name(type(item)))


def _reference(holder: object, held: object) -> str:
    """The name under which `holder` keeps `held`. Other keys are data, and would tell equal cycles apart."""
    names: Iterable[tuple[object, object]]
    if issubclass(type(holder), dict):
        names, form = dict.items(holder), "[{!r}]"  # type: ignore[arg-type]
    elif type(holder) is types.FrameType:
        names, form = frame_variables(holder).items(), ", local {}"
    else:
        names, form = AttributeReader()(holder).items(), ".{}"
    name = next((name for name, value in names if value is held), None)
    return form.format(name) if is_literal_name(name) else ""
