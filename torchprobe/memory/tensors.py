"""Reads tensors and autograd graphs past any subclass, mode or hook. These are all our private APIs of autograd."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import torch

from torchprobe.common.patches import Handle
from torchprobe.log import let_signals_through

from .objects import AttributeReader, is_a

_BASE: Any = torch._C.TensorBase
_SAVED = "_raw_saved_"
_WRAPPER_DEPTH = 3

gradient_function = _BASE.grad_fn.__get__
needs_gradient = _BASE.requires_grad.__get__
shape_of = _BASE.shape.__get__
dtype_of = _BASE.dtype.__get__
_address_of, _bytes_of, _is_on_gpu = _BASE.data_ptr, _BASE.nbytes.__get__, _BASE.is_cuda.__get__


def overrides_off() -> AbstractContextManager[Any]:
    """Everything else in this module is to be called inside this block."""
    return torch._C.DisableTorchFunction()  # type: ignore[return-value, unused-ignore]


def gradient_of(tensor: object) -> Any:
    return _BASE.grad.__get__(tensor) if gradient_function(tensor) is None else None


def extents(tensor: object, attributes: AttributeReader, depth: int = _WRAPPER_DEPTH) -> list[tuple[int, int]]:
    """The address and bytes of a tensor's data on a GPU. A wrapper, such as a DTensor, has those of what it wraps."""
    is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    if not is_plain and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):  # type: ignore[arg-type]
        inner = [value for value in attributes(tensor).values() if is_a(value, torch.Tensor)] if depth else []
        return [extent for value in inner for extent in extents(value, attributes, depth - 1)]
    try:
        return [(_address_of(tensor), _bytes_of(tensor))] if _is_on_gpu(tensor) else []
    except RuntimeError as error:  # sparse, nested and functional tensors have no one stretch of data
        let_signals_through(error)
        return []


def graph_nodes(roots: list[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """Each node that is not yet in `seen`, which keeps it alive so that its identity stays its own."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and id(node) not in seen:
            seen[id(node)] = node
            pending += inputs_of(node)
            yield node


def inputs_of(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def leaf_of(node: Any) -> Any:
    """The tensor whose gradient the node accumulates, or None."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def casts_precision(node: Any) -> bool:
    return type(node).__name__ == "ToCopyBackward0"


def sums_gradient_over_rows(node: Any) -> bool:
    """Whether the node finds the gradient of a bias or a scale with a plain `sum`."""
    return type(node).__name__ in ("AddmmBackward0", "AddBackward0", "MulBackward0")


def output_shape(node: Any) -> list[int]:
    return list(node._input_metadata[0].shape)


def output_dtype(node: Any) -> torch.dtype:
    dtype: torch.dtype = node._input_metadata[0].dtype
    return dtype


def saved_by(node: Any) -> Iterator[tuple[str, Any]]:
    """What a node has saved for backward, by the argument's name. Nothing is unpacked, since that runs hooks."""
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError as error:  # a backward pass has freed them
            let_signals_through(error)
            continue
        for one in saved if type(saved) is tuple else (saved,):
            if is_a(data := getattr(one, "data", None), torch.Tensor):
                yield name.removeprefix(_SAVED), data


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_SAVED)]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def waits_for_backward(function_name: str) -> bool:
    """Whether a thread whose innermost frame has this name is waiting for the autograd engine."""
    return function_name == "_engine_run_backward"


def wrap_backward(handle: Handle, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Every `backward()` and `grad()` goes through this function, whose first argument is a tuple of outputs."""
    handle.patch(torch.autograd, "_engine_run_backward", wrap)
