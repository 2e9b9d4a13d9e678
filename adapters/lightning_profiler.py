"""Lightning's profiler actions, as spans."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from torch.compiler import is_dynamo_compiling
from torchprobe.adapters.lightning_bases import Profiler
from torchprobe.adapters.lightning_callback import ProbeCallback
from torchprobe.adapters.lightning_private import trainer_of

from torchprobe.blocks import Manager
from torchprobe.log import harmless
from torchprobe.spans import span
from torchprobe.torch_private import never_compiled

_Open = list[tuple["_Action", Callable[..., Any], int]]


class _Action:
    """One for each name, so that a hook costs less than the generator that Lightning's own `profile` makes."""

    __slots__ = ("_name", "_open", "calls", "span", "total_ns")

    def __init__(self, name: str, open_actions: _Open) -> None:
        self._name, self._open = name, open_actions
        without_settings = re.sub(r"\{.*\}", "", name)
        self.span = span(without_settings, domain="checkpoint" if name == "save_checkpoint" else None)
        self.calls = self.total_ns = 0

    @never_compiled
    def __enter__(self) -> str:
        self._open.append((self, self.span.__exit__, perf_counter_ns()))
        self.span.__enter__()
        return self._name

    @never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A manual `optimizer_step` that raises is never stopped, so whatever is open inside this action ends with it.
        while self._open:
            action, leave, start_ns = self._open.pop()
            leave(None, None, None)
            action.total_ns += perf_counter_ns() - start_ns
            action.calls += 1
            if action is self:
                break


class ProbeProfiler(Profiler):
    """A span for every hook. With no `ProbeCallback` in the Trainer it adds one, with the options given here."""

    def __init__(self, dirpath: str | Path | None = None, filename: str | None = None, **options: Any) -> None:
        super().__init__(dirpath=dirpath, filename=filename)
        self._open: _Open = []
        self._actions: dict[str, _Action] = {}
        self.callback = ProbeCallback(**options) if options else ProbeCallback.following()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": [], "_actions": {}}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        for action in self._actions.values():
            action.calls = action.total_ns = 0
        with harmless("adding a ProbeCallback"):
            self.callback.add_to(trainer_of(self))

    @never_compiled
    def profile(self, action_name: str) -> Manager:
        if is_dynamo_compiling():
            return nullcontext()
        if action_name not in self._actions:
            self._actions[action_name] = _Action(action_name, self._open)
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
        calls, total_ns = Counter[str](), Counter[str]()
        for action in self._actions.values():
            calls[action.span.name] += action.calls
            total_ns[action.span.name] += action.total_ns
        for name, spent_ns in (+total_ns).most_common():
            lines.append(f"{spent_ns / 1e6:12,.2f} {calls[name]:9,} {spent_ns / calls[name] / 1e6:10,.3f}  {name}")
        return "\n".join(["ProbeProfiler report", *lines, ""])
