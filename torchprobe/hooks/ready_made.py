"""The ranges that the `ranges` option adds: inside a DataLoader, and inside PyTorch Geometric."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from wrapt import ObjectProxy, register_post_import_hook

from torchprobe.common.loader_workers import call_in_workers
from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import LOADER_FETCHER_INIT, LOADER_NEXT_INDEX, locate
from torchprobe.events import Listener, Run
from torchprobe.hooks.annotations import annotate_methods
from torchprobe.hooks.torch_calls import hook_calls, inside
from torchprobe.log import harmless
from torchprobe.recording.spans import span

_MESSAGE_PASSING = ("propagate", "message", "aggregate", "message_and_aggregate", "update")
_SAMPLING = ("sample_from_nodes", "sample_from_edges")
_SAMPLER_RANGE = inside(lambda _: span("sampler"))


class _RangedDataset(ObjectProxy):  # type: ignore[type-arg, unused-ignore]
    """Stands in for the dataset inside one fetcher, so that the user's own object is left alone.

    It shows all that the dataset has, since a loader may look for more than samples there, such as its state.
    """

    def __getitem__(self, index: Any) -> Any:
        with span(f"{type(self.__wrapped__).__name__}.__getitem__"):
            return self.__wrapped__[index]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        is_ranged = name == "__getitems__" and callable(found)
        return span(f"{type(self.__wrapped__).__name__}.__getitems__")(found) if is_ranged else found


def _fetcher_with_ranges(init: Callable[..., None]) -> Callable[..., None]:
    def wrapper(fetcher: Any, dataset: Any, auto_collation: bool, collate_fn: Any, *args: Any, **kwargs: Any) -> None:
        def collate(samples: Any) -> Any:
            with span("collate_fn"):
                return collate_fn(samples)

        ranged = dataset if issubclass(type(dataset), torch.utils.data.IterableDataset) else _RangedDataset(dataset)
        init(fetcher, ranged, auto_collation, collate, *args, **kwargs)

    return wrapper


def add_ready_made_ranges() -> Handle:
    handle, seen = Handle(), set[type]()
    active = [True]
    handle.on_remove(active.clear)
    handle.patch(*locate(LOADER_FETCHER_INIT), _fetcher_with_ranges)
    handle.patch(*locate(LOADER_NEXT_INDEX), _SAMPLER_RANGE)
    call_in_workers(handle, add_ready_made_ranges, after_fork=False)

    def annotate_layer_class(layer: Any) -> None:
        # Each subclass gets a generated `propagate` when it is first built, so it is annotated when first called.
        if type(layer) not in seen:
            seen.add(type(layer))
            handle.on_remove(annotate_methods(type(layer), _MESSAGE_PASSING).remove)

    def annotate_geometric(geometric: ModuleType) -> None:
        if active:
            with harmless("annotating PyTorch Geometric"):
                hook_calls(handle, geometric.nn.MessagePassing, inside(annotate_layer_class))
                handle.on_remove(annotate_methods(geometric.sampler.NeighborSampler, _SAMPLING).remove)

    register_post_import_hook(annotate_geometric, "torch_geometric")
    return handle


class ReadyMadeRanges(Listener):
    """Keeps these ranges on while the Probe runs."""

    def on_start(self, run: Run) -> None:
        self._handle = add_ready_made_ranges()

    def on_close(self) -> None:
        self._handle.remove()
