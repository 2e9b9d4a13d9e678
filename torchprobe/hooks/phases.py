"""Phases, and ranges per layer, for chosen models and optimizers inside steps that something else marks."""

import weakref
from collections.abc import Iterable
from functools import partial
from threading import get_ident
from typing import Any

import torch

from torchprobe.common.dropped import when_dropped
from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import backward_call
from torchprobe.hooks.torch_calls import for_module_calls, hook_backward, hook_calls, hook_updates, inside
from torchprobe.recording.span_kinds import Span
from torchprobe.recording.spans import BACKWARD, FORWARD, OPTIMIZER, span
from torchprobe.recording.state import now

# By id, so that a copy is not watched, and an entry goes when its object does.
_models: dict[int, Handle] = {}
_layers: dict[int, Span] = {}


def _phase() -> str | None:
    step = now.active.step
    return step.phase if step else None


def _forward(module: object) -> Span | None:
    # A forward pass inside backward is activation checkpointing at work.
    return FORWARD if id(module) in _models and _phase() in (None, OPTIMIZER.name) else None


def _backward(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Span | None:
    return BACKWARD if _models and backward_call(arguments, keywords)[2] and _phase() != BACKWARD.name else None


def _layer(module: object) -> Span | None:
    return _layers.get(id(module))


_FORWARD, _BACKWARD = inside(_forward), inside(_backward, pass_keywords=True)
_LAYER = for_module_calls(inside(_layer))


def mark_phases(model: torch.nn.Module, optimizers: Iterable[Any], layers: bool) -> Handle:
    if earlier := _models.get(id(model)):
        earlier.remove()
    handle = _models[id(model)] = Handle()
    forget_with(handle, model, _models)
    handle.on_remove(when_dropped(model, handle.remove))
    hook_calls(handle, type(model), _FORWARD)
    hook_backward(handle, _BACKWARD)
    _mark_updates(handle, optimizers)
    if layers:
        handle.patch(torch.nn.Module, "__call__", _LAYER)
        for path, layer in torch.nn.Module.named_modules(model):
            if path:
                _layers[id(layer)] = span(path, category="layer")
                forget_with(handle, layer, _layers)
    return handle


def forget_with(handle: Handle, target: object, table: dict[int, Any]) -> None:
    """Take the entry for `id(target)` out when the handle is removed or the target goes, before its id is reused."""
    key, entry = id(target), table[id(target)]
    reference = weakref.ref(target, partial(table.pop, key))  # a C function, so no Python runs in a finalizer
    handle.on_remove(lambda: reference() is not None and table.get(key) is entry and table.pop(key))


def _mark_updates(handle: Handle, optimizers: Iterable[Any]) -> None:
    chosen = [weakref.ref(optimizer) for optimizer in optimizers]

    def is_chosen(optimizer: object) -> bool:
        return get_ident() == now.active.thread and any([one() is optimizer for one in chosen])  # noqa: C419

    def before(optimizer: object) -> None:
        step = now.active.step
        if step and step.phase != OPTIMIZER.name and is_chosen(optimizer):
            OPTIMIZER.open()
            opened_in[:] = [id(step)]

    def after(optimizer: object) -> None:
        if opened_in == [id(now.active.step)] and is_chosen(optimizer):
            opened_in.clear()
            OPTIMIZER.close()

    opened_in: list[int] = []
    hook_updates(handle, before, after)
