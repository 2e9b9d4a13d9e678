"""Reports reference cycles that keep CUDA tensors alive until Python's collector happens to run."""

import gc
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from torchprobe.common.units import format_bytes
from torchprobe.events import Event, Listener, Run, Step
from torchprobe.log import say
from torchprobe.memory.cycles import Cycle, tensor_cycles
from torchprobe.rundir.files import safe_name

_FIRST_STEPS = 5
_STEPS_BETWEEN_CHECKS = 50
_MAX_REPORTS = 10


class CycleFinder(Listener):
    """A check costs two full collections, so it covers the first steps of each stage and a sample of the rest."""

    def on_start(self, run: Run) -> None:
        self._run = run
        self._steps: Counter[str] = Counter()
        self._reported: set[Cycle] = set()
        self._checked: Step | None = None
        self._before: tuple[int, int] | None = None
        """The collector's flags and the length of `gc.garbage`, while we have it keep what it finds."""

    def on_step_start(self, step: Step) -> None:
        count = self._steps[step.stage]
        self._steps[step.stage] += 1
        if not self._checked and (count < _FIRST_STEPS or not count % _STEPS_BETWEEN_CHECKS):
            self._checked = step
            step.events[Event.WINDOW] = 1
            self._keep_garbage()

    def on_step_end(self, step: Step) -> None:
        if step is self._checked:
            self._checked = None
            self._check(f"{step.stage} step {step.number}")

    def on_close(self) -> None:
        self._keep_garbage()
        self._check("the end")

    def _keep_garbage(self) -> None:
        if not self._before:
            self._before = gc.get_debug(), len(gc.garbage)
            gc.set_debug(gc.get_debug() | gc.DEBUG_SAVEALL)

    def _check(self, when: str) -> None:
        assert self._before
        (flags, theirs), self._before = self._before, None
        try:
            gc.collect()
            cycles = tensor_cycles(gc.garbage[theirs:]) if torch.cuda.is_initialized() else {}
        finally:
            gc.set_debug(flags)
            if not flags & gc.DEBUG_SAVEALL:
                del gc.garbage[theirs:]
        gc.collect()
        for cycle, size in sorted(cycles.items(), key=lambda item: -item[1]):
            if cycle not in self._reported and len(self._reported) < _MAX_REPORTS:
                self._reported.add(cycle)
                self._report(cycle, size, when)

    def _report(self, cycle: Cycle, size: int, when: str) -> None:
        text = (
            f"a reference cycle kept {format_bytes(size)} of CUDA tensors alive at {when}\n"
            f"  Cycle    {cycle.loop}\n"
            f"  Holds    {cycle.branch}\n"
            "  Try      Delete one reference in the cycle when you are done with it, or make it a weakref."
        )
        say(text)
        self._run.save_later(
            f"cycle-{safe_name(when.replace(' ', '-'))}.txt",
            partial(Path.write_text, data=f"{text}\n", encoding="utf-8"),
        )
