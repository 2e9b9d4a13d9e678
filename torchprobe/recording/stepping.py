"""The ways to mark steps by hand: `probe.steps`, `tp.step` and `tp.count`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

import torch
from torch.compiler import is_dynamo_compiling

from torchprobe.common.torch_private import never_compiled, transparent_wrapper
from torchprobe.errors import OptionError
from torchprobe.events import TRAIN, Step
from torchprobe.log import warn_once
from torchprobe.recording.blocks import Block, Function
from torchprobe.recording.spans import span
from torchprobe.recording.state import now
from torchprobe.recording.timeline import OpenStep, Timeline
from torchprobe.schedule import stage_name

if TYPE_CHECKING:
    from torchprobe.probe import Probe

Batch = TypeVar("Batch")
_NO_BATCH: Any = object()


class SteppedLoader(Generic[Batch]):
    """What `probe.steps` returns. Like a DataLoader, it has a length and can be iterated again."""

    def __init__(self, probe: Probe, loader: Iterable[Batch], stage: str, accumulate: int) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise OptionError(f"accumulate={accumulate!r} is not a number of batches such as 4.")
        self._probe, self._loader, self._stage, self._accumulate = probe, loader, stage_name(stage), accumulate

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __iter__(self) -> Iterator[Batch]:
        if is_dynamo_compiling():
            return iter(self._loader)
        timeline = self._running_timeline()
        return self._batches(timeline) if timeline else iter(self._loader)

    @never_compiled
    def _running_timeline(self) -> Timeline | None:
        self._probe.start()
        return now.timeline

    @transparent_wrapper
    def _batches(self, timeline: Timeline) -> Iterator[Batch]:
        try:
            length = len(self)
        except (TypeError, NotImplementedError):
            length = -1
        accumulate, data = self._accumulate, span("data")
        batches, step, taken = None, None, 0
        try:
            while True:
                starts_step = taken % accumulate == 0
                if starts_step:
                    timeline.end(step, False, taken != length)
                if taken == length:
                    # The loader should be finished. Let it clean up outside any step; it may have lied, too.
                    batches = iter(self._loader) if batches is None else batches
                    box = [next(batches, _NO_BATCH)]
                    if starts_step and box[0] is not _NO_BATCH:
                        step = self._begin(timeline)
                else:
                    if starts_step:
                        step = self._begin(timeline)
                    with data:
                        if batches is None:
                            timeline.note("epoch_start")
                            batches = iter(self._loader)
                        box = [next(batches, _NO_BATCH)]
                if box[0] is _NO_BATCH:
                    timeline.end(step, empty=starts_step)
                    return
                taken += 1
                yield box.pop()  # popped, so that we keep no batch alive
        except BaseException as error:
            timeline.report(error)
            raise
        finally:
            timeline.end(step)

    @never_compiled
    def _begin(self, timeline: Timeline) -> OpenStep | None:
        if timeline.step and (left := timeline.find(self._stage)) and left.opened_by is SteppedLoader:
            timeline.end(left)  # left by `break`, and its iterator is still held
        return timeline.begin(self._stage, None, SteppedLoader)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Timeline | None, OpenStep | None]] = []


_per_thread = _PerThread()


class StepBlock(Block):
    __slots__ = ("stage",)

    def __init__(self, stage: str) -> None:
        self.stage = stage

    @never_compiled
    def __enter__(self) -> Step | None:
        if not now.probes and not torch.utils.data.get_worker_info():
            from torchprobe.probe import Probe

            Probe().start()
        timeline = now.timeline
        opened = timeline.begin(self.stage) if timeline else None
        _per_thread.open.append((timeline, opened))
        return timeline.step if timeline else None

    @never_compiled
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        timeline, opened = _per_thread.open.pop()
        if timeline and timeline is now.timeline:
            if error:
                timeline.report(error)
            timeline.end(opened)


_blocks: dict[str, StepBlock] = {}


@overload
def step(stage: Function, /) -> Function: ...
@overload
def step(stage: str = TRAIN) -> StepBlock: ...
@never_compiled
def step(stage: str | Callable[..., Any] = TRAIN) -> Any:
    """One step, as a decorator or a block. With no Probe running, a default one starts, and closes at exit."""
    if is_dynamo_compiling():
        return stage if callable(stage) else nullcontext()
    if not isinstance(stage, str):
        return StepBlock(TRAIN)(stage)
    if stage not in _blocks:
        _blocks[stage] = StepBlock(stage_name(stage))
    return _blocks[stage]


@never_compiled
def count(*, samples: float = 0, tokens: float = 0, flops: float = 0) -> None:
    """Add this rank's work on one batch to the current step, for throughput and MFU."""
    if is_dynamo_compiling() or not (now.timeline and now.timeline.step):
        return
    facts = now.timeline.step.facts
    amount: Any
    for name, amount in (("samples", samples), ("tokens", tokens), ("flops", flops)):
        if isinstance(amount, torch.Tensor) and not amount.is_cpu:
            warn_once(f"tp.count({name}=) ignores a GPU tensor, since reading it would wait for the GPU.")
        elif amount:
            facts[name] = facts.get(name, 0) + (amount if type(amount) is int and name != "flops" else float(amount))
