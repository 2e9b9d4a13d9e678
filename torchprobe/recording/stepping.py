"""The ways to mark steps by hand: `probe.steps`, `tp.step` and `tp.count`."""

import dis
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchprobe.common.dropped import when_dropped
from torchprobe.common.torch_private import never_compiled, transparent_wrapper
from torchprobe.errors import OptionError
from torchprobe.events import Step
from torchprobe.log import warn_once
from torchprobe.recording.batches import certain_length, note_batch, note_epoch_start
from torchprobe.recording.blocks import Block
from torchprobe.recording.open_step import OpenStep
from torchprobe.recording.spans import DATA
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline
from torchprobe.schedule import stage_name

_NO_BATCH: Any = object()


class _Pass:
    """One loop over a `SteppedLoader`. It outlives its generator, so that it can end a step that `break` has left."""

    def __init__(self, timeline: Timeline, stage: str) -> None:
        self.timeline, self.stage = timeline, stage
        self.by_a_for_statement = False
        self.step: OpenStep | None = None
        self._earlier_errors = id(sys.exc_info()[1]), id(getattr(sys, "last_exc", None))

    @never_compiled
    def prepare(self, loader: object, last_length: int | None) -> int | None:
        """Call as the first batch is asked for. Returns the number of batches to expect, if there is a guess."""
        self.by_a_for_statement = _is_in_a_for_statement(sys._getframe(1))
        # An open step of a `for` statement is around this loop, which joins it. Any other was left unfinished.
        step = self.timeline.find(self.stage)
        if step and isinstance(step.opened_by, _Pass) and not step.opened_by.by_a_for_statement:
            self.timeline.end(step)
        length = certain_length(loader)
        return last_length or None if length is None else length

    def abandon(self) -> None:
        if self.step and self.step.is_open:
            for error in (sys.exc_info()[1], getattr(sys, "last_exc", None)):
                if error is not None and id(error) not in self._earlier_errors:
                    self.timeline.report(error)
            self.timeline.end(self.step)


def _is_in_a_for_statement(frame: FrameType | None) -> bool:
    """Whether the nearest caller that is no generator, such as a progress bar, is advancing a `for` statement."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"]


class SteppedLoader[Batch]:
    """What `probe.steps` returns. It can be iterated again, and has the loader's length and attributes."""

    __slots__ = ("_accumulate", "_last_length", "_loader", "_stage", "_start_probe")

    def __init__(self, start_probe: Callable[[], object], loader: Iterable[Batch], stage: str, accumulate: int) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise OptionError(f"accumulate={accumulate!r} is not a number of batches such as 4.")
        self._start_probe, self._loader, self._stage = start_probe, loader, stage_name(stage)
        self._accumulate = accumulate
        self._last_length: int | None = None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __getitem__(self, index: Any) -> Any:
        return self._loader[index]  # type: ignore[index]

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name.startswith("__"):  # these belong to the wrapper, as while it is copied
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value) if name in self.__slots__ else setattr(self._loader, name, value)

    def __dir__(self) -> list[str]:
        return dir(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._loader) if is_dynamo_compiling() else self._iterate()

    @never_compiled
    def _iterate(self) -> Iterator[Batch]:
        self._start_probe()
        if not now.timeline:
            return iter(self._loader)
        one_pass = _Pass(now.timeline, self._stage)
        batches = self._batches(one_pass)
        when_dropped(batches, one_pass.abandon)
        return batches

    @transparent_wrapper
    def _batches(self, one_pass: _Pass) -> Iterator[Batch]:
        """No `try` may hold the `yield`: its handler would run inside the generator's finalizer."""
        timeline, stage, accumulate = one_pass.timeline, self._stage, self._accumulate
        # Knowing where the loader ends only spares an empty step, which is not worth a call of the user's `__len__`.
        length = one_pass.prepare(self._loader, self._last_length)
        batches, batch_size, step, taken = None, None, None, 0
        while True:
            starts_step, is_expected = not taken % accumulate, taken != length
            if starts_step:
                timeline.end(step, False, is_expected)
                step = one_pass.step = timeline.begin(stage, None, one_pass) if is_expected else None
            try:
                if is_expected:
                    DATA.open()
                try:
                    if batches is None:
                        batch_size = note_epoch_start(step, self._loader) if step else None
                        batches = iter(self._loader)
                    box = [next(batches, _NO_BATCH)]
                finally:
                    if is_expected:
                        DATA.close()
            except BaseException as error:
                if step:
                    step.failed_phase = DATA.name
                timeline.report(error)
                timeline.end(step)
                raise
            if box[0] is _NO_BATCH:
                self._last_length = taken
                timeline.end(step, empty=starts_step)
                return
            if starts_step and not is_expected:
                step = one_pass.step = timeline.begin(stage, None, one_pass)
            if step:
                note_batch(step, box[0], batch_size)
            taken += 1
            yield box.pop()  # popped, so that we keep no batch alive


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Timeline, OpenStep | None]] = []


_per_thread = _PerThread()


class StepBlock(Block):
    """One step, as a `with` block or a decorator."""

    __slots__ = ("_start_probe", "stage")

    def __init__(self, stage: str, start_probe: Callable[[], object]) -> None:
        self.stage, self._start_probe = stage, start_probe

    @never_compiled
    def __enter__(self) -> Step | None:
        if not now.probes and not torch.utils.data.get_worker_info():
            self._start_probe()
        timeline = now.active
        _per_thread.open.append((timeline, timeline.begin(self.stage) if now.timeline else None))
        return timeline.step

    @never_compiled
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        timeline, opened = _per_thread.open.pop() if _per_thread.open else (None, None)
        if timeline and timeline is now.timeline:
            if error:
                timeline.report(error)
            timeline.end(opened)


@never_compiled
def count(*, samples: float = 0, tokens: float = 0, flops: float = 0) -> None:
    """Add this rank's work on one batch to the current step, for throughput and MFU.

    What is given here takes the place of the figure that the batch's shape suggests. A tensor on a GPU is ignored,
    since reading it would wait for the GPU.
    """
    if is_dynamo_compiling() or not (step := now.active.step):
        return
    facts = step.facts
    amount: Any
    for name, amount in (("samples", samples), ("tokens", tokens), ("flops", flops)):
        if isinstance(amount, torch.Tensor) and not amount.is_cpu:
            warn_once(f"tp.count({name}=) ignores a GPU tensor, since reading it would wait for the GPU.")
        elif amount:
            facts[name] = facts.get(name, 0) + (amount if type(amount) is int and name != "flops" else float(amount))
