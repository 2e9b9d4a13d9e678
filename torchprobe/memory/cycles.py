"""Finds, in a collection's garbage, the reference cycles that were holding CUDA tensors."""

import gc
import types
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch

from torchprobe.common.units import printable

_MAX_LINKS = 12

Referrers = dict[int, list[object]]


class Cycle(NamedTuple):
    loop: str
    """The references that lead from an object back to itself."""
    branch: str
    """Those that lead from that object to a tensor."""


def tensor_cycles(garbage: list[object]) -> dict[Cycle, int]:
    """The bytes that each kind of cycle held. Tensors that share a storage count once."""
    storages = {}
    for item in garbage:
        # `isinstance` would run the `__class__` of proxies.
        if issubclass(type(item), torch.Tensor) and (storage := _cuda_storage(item)):  # type: ignore[arg-type]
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
            return Cycle(_chain([holder, *reversed(path[entry:])]), _chain(path[entry::-1]))
        positions[id(holder)] = len(path)
        path.append(holder)
    return None


def _chain(objects: list[object]) -> str:
    links = [f"{_name(holder)}{_reference(holder, held)}" for holder, held in pairwise(objects)]
    if len(links) > _MAX_LINKS:
        links[_MAX_LINKS // 2 : -_MAX_LINKS // 2] = ["…"]
    return printable(" -> ".join([*links, _name(objects[-1])]))


def _name(item: object) -> str:
    if type(item) is types.FrameType:
        return f"frame of {item.f_code.co_name} ({item.f_code.co_filename}:{item.f_lineno})"
    if type(item) is types.FunctionType:
        return f"function {item.__qualname__} ({item.__code__.co_filename}:{item.__code__.co_firstlineno})"
    return type(item).__name__


def _reference(holder: object, held: object) -> str:
    """The name under which `holder` keeps `held`. Other keys are data, and would tell equal cycles apart."""
    names: Iterable[tuple[object, object]]
    if issubclass(type(holder), dict):
        names, form = dict.items(holder), "[{!r}]"  # type: ignore[arg-type]
    elif type(holder) is types.FrameType:
        names, form = holder.f_locals.items(), ", local {}"
    else:
        names, form = _attributes(holder).items(), ".{}"
    name = next((name for name, value in names if value is held), None)
    return form.format(name) if isinstance(name, str) and name.isidentifier() else ""


def _attributes(item: object) -> dict[str, object]:
    try:
        return dict(object.__getattribute__(item, "__dict__"))
    except AttributeError:
        return {}
