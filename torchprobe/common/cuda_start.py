"""Waits for the job to start CUDA. Starting it ourselves would break the job's forks."""

import os
from collections.abc import Callable
from functools import cache

import torch

from torchprobe.common.torch_private import call_as_cuda_starts, never_compiled
from torchprobe.log import harmless

_WAITING = "waiting for CUDA to start"
_callbacks: list[Callable[[], None]] = []


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Call it now if CUDA has started, or else just before the job's first allocation."""
    if torch.cuda.is_initialized():
        callback()
    elif callback not in _callbacks:
        _callbacks.append(callback)
        with harmless(_WAITING):
            _join_start_up()


def stop_waiting(callback: Callable[[], None]) -> None:
    _callbacks[:] = [other for other in _callbacks if other != callback]


@cache
def _join_start_up() -> None:
    os.register_at_fork(after_in_child=_callbacks.clear)  # a child has none of its parent's Probes
    call_as_cuda_starts(_cuda_has_started)


@never_compiled
def _cuda_has_started() -> None:
    while _callbacks:
        with harmless(_WAITING):
            _callbacks.pop(0)()
