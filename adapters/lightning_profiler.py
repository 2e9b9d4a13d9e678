"""Lightning's profiler actions, as spans."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from torch.compiler import is_dynamo_compiling
from torchprobe.adapters.lightning_bases import Profiler
from torchprobe.adapters.lightning_callback import ProbeCallback
from torchprobe.adapters.lightning_private import trainer_of
from torchprobe.adapters.lightning_unlisted import add_unlisted

from torchprobe.common.tape import MAX_SPAN_NAMES, add_span
from torchprobe.common.torch_private import never_compiled
from torchprobe.log import harmless
from torchprobe.recording.blocks import Manager
from torchprobe.recording.spans import span

_Open = list[tuple["_Action", Callable[..., Any], int]]


class _Action:
    """One for each name, so that a hook costs less than the generator that Lightning's own `profile` makes."""

    __slots__ = ("_name", "_open", "_span", "_totals")

    def __init__(self, name: str, open_actions: _Open, totals: dict[str, list[int]]) -> None:
        self._name, self._open, self._totals = name, open_actions, totals
        without_settings = re.sub(r"\{.*\}", "", name)
        self._span = span(without_settings, domain="checkpoint" if name == "save_checkpoint" else None)

    @never_compiled
    def __enter__(self) -> str:
        self._open.append((self, self._span.__exit__, perf_counter_ns()))
        self._span.__enter__()
        return self._name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A manual `optimizer_step` that raises is never stopped, so whatever is open inside this action ends with it.
        while self._open:
            action, leave, start_ns = self._open.pop()
            leave(None, None, None)
            add_span(self._totals, action._span.name, perf_counter_ns() - start_ns)
            if action._name == self._name:
                break


class ProbeProfiler(Profiler):
    """A span for every hook. With no `ProbeCallback` in the Trainer it adds one, with the options given here."""

    def __init__(self, dirpath: str | Path | None = None, filename: str | None = None, **options: Any) -> None:
        super().__init__(dirpath=dirpath, filename=filename)
        self._open: _Open = []
        self._actions: dict[str, _Action] = {}
        self._totals: dict[str, list[int]] = {}
        self.callback = ProbeCallback(**options) if options else ProbeCallback.following()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": [], "_actions": {}}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self._totals.clear()
        with harmless("adding a ProbeCallback"):
            add_unlisted(trainer_of(self), self.callback)

    @never_compiled
    def profile(self, action_name: str) -> Manager:
        if is_dynamo_compiling():
            return nullcontext()
        if action_name not in self._actions:
            if len(self._actions) >= MAX_SPAN_NAMES:
                self._actions.clear()
            self._actions[action_name] = _Action(action_name, self._open, self._totals)
        return self._actions[action_name]

    @never_compiled
    def start(self, action_name: str) -> None:
        if not is_dynamo_compiling():
            self.profile(action_name).__enter__()

    @never_compiled
    def stop(self, action_name: str) -> None:
        if not is_dynamo_compiling():
            self.profile(action_name).__exit__(None, None, None)

    def summary(self) -> str:
        lines = [f"{'total ms':>12} {'calls':>9} {'mean ms':>10}  action"]
        for name, (count, total_ns) in sorted(self._totals.items(), key=lambda item: -item[1][1]):
            lines.append(f"{total_ns / 1e6:12,.2f} {count:9,} {total_ns / count / 1e6:10,.3f}  {name}")
        return "\n".join(["ProbeProfiler report", *lines, ""])
