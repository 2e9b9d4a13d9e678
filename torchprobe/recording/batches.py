"""What can be learnt from a batch and its loader without calling any of the user's code."""

from collections import UserDict
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary
from torch.utils import data

from torchprobe.common.torch_private import loader_settings, shape_without_overrides
from torchprobe.events import Event
from torchprobe.recording.open_step import OpenStep

TOKENS_KEY = "input_ids"
_MAX_MEMBERS = 16
_MAX_BATCHES = 4096


def note_batch(step: OpenStep, batch: Any, batch_size: int | None = None) -> None:
    """Add the shape of the batch's main tensor to the step, if its first dimension is clearly the batch's size.

    It is clear if every tensor in the batch agrees on it, and if it does not exceed the loader's `batch_size`.
    """
    kind, has_tokens = type(batch), False
    members: Any
    if kind is Tensor:
        members = (batch,)
    elif kind is list or kind is tuple:
        members = batch[:_MAX_MEMBERS]
    elif issubclass(kind, dict) or (issubclass(kind, UserDict) and type(batch := vars(batch).get("data")) is dict):
        has_tokens = dict.__contains__(batch, TOKENS_KEY)
        members = (dict.get(batch, TOKENS_KEY),) if has_tokens else dict.values(batch)
    elif issubclass(kind, tuple):
        members = tuple.__iter__(batch)
    else:
        members = (batch,)
    main = None
    for member in members:
        if issubclass(type(member), Tensor):
            try:
                shape = shape_without_overrides(member) if has_torch_function_unary(member) else member.shape
            except RuntimeError:  # a nested tensor has none
                return
            if shape and main and shape[0] != main[0]:
                return
            main = main or shape
    if main and (main[0] <= batch_size if batch_size else len(main) > 1) and len(step.batch_shapes) < _MAX_BATCHES:
        step.batch_shapes += (main,)
        step.batch_has_tokens = has_tokens


def note_epoch_start(step: OpenStep, source: object) -> int | None:
    """`source` is the loader or its iterator. Returns its batch size, if it has one."""
    step.events[Event.EPOCH_START] = step.events.get(Event.EPOCH_START, 0) + 1
    if settings := loader_settings(source):
        step.facts["loader"] = settings
    return settings.get("batch_size")


def certain_length(source: Any) -> int | None:
    """The length of a loader, sampler or dataset, where only the code of Python and torch is needed for it."""
    return len(source) if _has_stock_length(source) else None


def _has_stock_length(source: Any) -> bool:
    kind = type(source)
    if kind in (list, tuple, range):
        return True
    if kind is Tensor:
        return not has_torch_function_unary(source) and source.dim() > 0
    if kind is data.TensorDataset:
        return _has_stock_length(source.tensors[0])
    if kind is data.DataLoader:
        return _has_stock_length(source.batch_sampler if source.batch_sampler is not None else source.sampler)
    inner = {data.BatchSampler: "sampler", data.SequentialSampler: "data_source", data.RandomSampler: "data_source"}
    if kind in inner:
        return _has_stock_length(getattr(source, inner[kind]))
    if kind is data.Subset or kind is data.SubsetRandomSampler:
        return _has_stock_length(source.indices)
    return kind is torch.utils.data.DistributedSampler
