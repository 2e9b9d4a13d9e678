"""Phases, and ranges per layer, for chosen models and optimizers inside steps that something else marks."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from threading import get_ident
from typing import Any

import torch

from torchprobe.common.patches import Handle
from torchprobe.hooks.torch_calls import hook_calls, hook_updates, inside
from torchprobe.recording.spans import Span, span
from torchprobe.recording.state import now

# By id, so that a copy is not watched, and an entry goes when its object does.
_models: dict[int, Handle] = {}
_layers: dict[int, Span] = {}


def _phase() -> str | None:
    step = now.timeline and now.timeline.step
    return step.phase if step else None


def _forward(module: object) -> Span | None:
    # A forward pass inside backward is activation checkpointing at work.
    return span("forward") if id(module) in _models and _phase() in (None, "optimizer") else None


def _backward(_: object) -> Span | None:
    return span("backward") if _models and _phase() != "backward" else None


def _layer(module: object) -> Span | None:
    return _layers.get(id(module))


_FORWARD, _BACKWARD, _LAYER = inside(_forward), inside(_backward), inside(_layer)


def mark_phases(model: torch.nn.Module, optimizers: Iterable[Any], layers: bool) -> Handle:
    if earlier := _models.get(id(model)):
        earlier.remove()
    handle = _models[id(model)] = Handle()
    handle.on_remove(_models.pop, id(model))
    handle.on_remove(weakref.finalize(model, handle.remove).detach)
    hook_calls(handle, type(model), _FORWARD)
    handle.patch(torch.autograd, "backward", _BACKWARD)
    _mark_updates(handle, weakref.WeakSet(optimizers))
    if layers:
        handle.patch(torch.nn.Module, "__call__", _LAYER)
        for path, layer in model.named_modules():
            if path:
                _layers[id(layer)] = span(path, category="layer")
                handle.on_remove(weakref.finalize(layer, _layers.pop, id(layer), None))
    return handle


def _mark_updates(handle: Handle, optimizers: weakref.WeakSet[Any]) -> None:
    def switch_to(phase: Span | None, optimizer: object) -> None:
        if now.timeline and get_ident() == now.thread and optimizer in optimizers:
            now.timeline.switch_phase(now.timeline.step, phase)

    def before(optimizer: object) -> None:
        if _phase() != "optimizer":
            switch_to(span("optimizer"), optimizer)

    hook_updates(handle, before, lambda optimizer: switch_to(None, optimizer))
