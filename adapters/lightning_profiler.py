"""Lightning's profiler actions, as spans."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from torch.compiler import is_dynamo_compiling
from torchprobe.adapters.lightning_bases import Profiler
from torchprobe.adapters.lightning_callback import ProbeCallback
from torchprobe.adapters.lightning_private import trainer_of

from torchprobe.blocks import Manager
from torchprobe.log import harmless
from torchprobe.spans import Span, span
from torchprobe.timeline import add_span
from torchprobe.torch_private import never_compiled


@cache
def _span(action: str) -> Span:
    name = re.sub(r"\{.*\}", "", action)  # a callback's settings
    return span(name, domain="checkpoint" if name == "save_checkpoint" else None)


class _Action:
    """Cheaper than the generator that Lightning's own `profile` makes for every hook."""

    __slots__ = ("_name", "_profiler")

    def __init__(self, profiler: "ProbeProfiler", name: str) -> None:
        self._profiler, self._name = profiler, name

    @never_compiled
    def __enter__(self) -> str:
        self._profiler.start(self._name)
        return self._name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._profiler.stop(self._name)


class ProbeProfiler(Profiler):
    """A span for every hook. With no `ProbeCallback` in the Trainer it adds one, with the options given here."""

    def __init__(self, dirpath: str | Path | None = None, filename: str | None = None, **options: Any) -> None:
        super().__init__(dirpath=dirpath, filename=filename)
        self._open: list[tuple[str, Span, Callable[..., Any], int]] = []
        self._totals: dict[str, list[int]] = {}
        self.callback = ProbeCallback(**options) if options else ProbeCallback.following()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": []}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self._totals.clear()
        with harmless("adding a ProbeCallback"):
            self.callback.add_to(trainer_of(self))

    @never_compiled
    def profile(self, action_name: str) -> Manager:
        return nullcontext() if is_dynamo_compiling() else _Action(self, action_name)

    @never_compiled
    def start(self, action_name: str) -> None:
        if not is_dynamo_compiling():
            opened = _span(action_name)
            self._open.append((action_name, opened, opened.__exit__, perf_counter_ns()))
            opened.__enter__()

    @never_compiled
    def stop(self, action_name: str) -> None:
        # A manual `optimizer_step` that raises is never stopped, so whatever is open inside this action ends with it.
        while not is_dynamo_compiling() and self._open:
            name, opened, leave, start_ns = self._open.pop()
            leave(None, None, None)
            add_span(self._totals, opened.name, perf_counter_ns() - start_ns)
            if name == action_name:
                break

    def summary(self) -> str:
        lines = [f"{'total ms':>12} {'calls':>9} {'mean ms':>10}  action"]
        for name, (count, total_ns) in sorted(self._totals.items(), key=lambda item: -item[1][1]):
            lines.append(f"{total_ns / 1e6:12,.2f} {count:9,} {total_ns / count / 1e6:10,.3f}  {name}")
        return "\n".join(["ProbeProfiler report", *lines, ""])
