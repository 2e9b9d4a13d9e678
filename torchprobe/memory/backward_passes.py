"""In an inspected step, reads the autograd graph just before each backward pass, and the gradients just after."""

import time
from collections.abc import Callable
from math import prod
from threading import get_ident
from typing import Any

import torch

from torchprobe.analysis.snapshot.step_profile import BackwardPass
from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import never_compiled, transparent_wrapper
from torchprobe.log import harmless

from . import tensors
from .allocator import WATCHING
from .objects import AttributeReader, is_a

_WEIGHT_ARGUMENTS = ("weight", "mat2")
_MAX_PASSES = 256
_MAX_NODES = 200_000

_passes_by_thread: dict[int, list[BackwardPass]] = {}


def watch_backward(handle: Handle) -> list[BackwardPass]:
    """The list fills with this thread's passes until the handle is removed."""
    passes = _passes_by_thread[get_ident()] = []
    handle.on_remove(_passes_by_thread.pop, get_ident(), None)
    tensors.wrap_backward(handle, _wrap)
    return passes


def _wrap(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @transparent_wrapper
    def watched(*args: Any, **kwargs: Any) -> Any:
        finish = _before(args)
        try:
            result = run_backward(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # leaves this frame out
            raise
        if finish:
            finish()
        return result

    return watched


@never_compiled
def _before(args: tuple[Any, ...]) -> Callable[[], None] | None:
    passes = _passes_by_thread.get(get_ident())
    if passes is None or len(passes) >= _MAX_PASSES or tensors.in_backward():
        return None
    with harmless(WATCHING), tensors.overrides_off():
        one, attributes = BackwardPass(), AttributeReader()
        began_ns = time.time_ns()
        leaves = _read_graph([output for output in args[0] if is_a(output, torch.Tensor)], one, attributes)
        # The trace has a clock of its own. Nothing is allocated meanwhile, so the middle is the safest time to give.
        one.start_us = (began_ns + time.time_ns()) // 2000

        @never_compiled
        def finish() -> None:
            with harmless(WATCHING), tensors.overrides_off():
                ended_ns = time.time_ns()
                gradients = [gradient for gradient in map(tensors.gradient_of, leaves) if gradient is not None]
                one.gradients = [address for each in gradients for address, _ in tensors.extents(each, attributes)]
                one.end_us = (ended_ns + time.time_ns()) // 2000
                passes.append(one)

        return finish
    return None


def _read_graph(outputs: list[Any], one: BackwardPass, attributes: AttributeReader) -> list[Any]:
    """Returns the tensors that will get gradients."""
    leaves, seen_data = [], set()
    seen: dict[int, Any] = {}
    for node in tensors.graph_nodes(list(map(tensors.gradient_function, outputs)), seen):
        if len(seen) > _MAX_NODES:
            break
        if (leaf := tensors.leaf_of(node)) is not None:
            leaves.append(leaf)
        for leaf in map(tensors.leaf_of, tensors.inputs_of(node)):
            if leaf is not None:
                size = sum(size for _, size in tensors.extents(leaf, attributes))
                one.gradient_sizes.append(size)
                if tensors.casts_precision(node):
                    one.cast_sizes.append(size // tensors.dtype_of(leaf).itemsize * tensors.output_dtype(node).itemsize)
        if tensors.sums_gradient_over_rows(node):
            _note_sums(node, one)
        for argument, saved in tensors.saved_by(node):
            shape, dtype = tensors.shape_of(saved), tensors.dtype_of(saved)
            for address, size in tensors.extents(saved, attributes):
                if argument in _WEIGHT_ARGUMENTS:
                    one.saved_weights.append((address, tuple(sorted(shape))))
                elif address not in seen_data:
                    seen_data.add(address)
                    one.saved_bytes += size
                    one.saved_float32_bytes += size * (dtype == torch.float32)
                    if len(shape) == 2 and shape[0] == shape[1] and dtype.is_floating_point:
                        one.saved_squares.add(shape[0])
    return leaves


def _note_sums(node: Any, one: BackwardPass) -> None:
    for source in tensors.inputs_of(node):
        origin = next(iter(tensors.inputs_of(source)), None) if tensors.casts_precision(source) else source
        if (leaf := tensors.leaf_of(origin)) is not None and len(shape := tensors.shape_of(leaf)) == 1 and shape[0]:
            rows = prod(tensors.output_shape(node)) // shape[0]
            one.column_sums.append((rows, shape[0], tensors.output_dtype(node).itemsize))
