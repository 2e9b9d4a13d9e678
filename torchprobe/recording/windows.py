"""Which steps are due for a window, and the listener that opens and closes one around them."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torchprobe.events import TRAIN, Listener, Step
from torchprobe.log import harmless, warn_once
from torchprobe.rundir.files import safe_name
from torchprobe.schedule import Schedule, Steps

if TYPE_CHECKING:
    from torchprobe.recording.run import Run


class Windows:
    """A schedule as it plays out in one run, with the steps that were asked for on the way."""

    def __init__(self, kind: str, schedule: Schedule) -> None:
        self.kind = kind
        self.schedule = schedule
        self.steps = schedule.steps
        self.possible = bool(schedule)
        self.on_possible: Callable[[], None] = lambda: None
        self._due = [time.monotonic() + seconds for _, seconds in schedule.timers]
        self._answers: dict[str, tuple[int, bool]] = {}

    def request(self, stage: str, first: int, count: int) -> None:
        self.steps = (*self.steps, Steps(stage, first, first + count))
        self.possible = True
        self.on_possible()

    def wants(self, step: Step) -> bool:
        """The answer for a step stays the same, and a predicate is asked once."""
        for steps in self.steps:
            if steps.holds(step.stage, step.number):
                return True
        if not (self._due or self.schedule.predicate):
            return False
        number, answer = self._answers.get(step.stage, (None, False))
        if number != step.number:
            answer = self._ask(step)
            self._answers[step.stage] = step.number, answer
        return answer

    def _ask(self, step: Step) -> bool:
        if self.schedule.predicate:
            with harmless(f"the `{self.kind}` predicate"):
                return bool(self.schedule.predicate(step))
        for index, (stage, seconds) in enumerate(self.schedule.timers):
            if stage == step.stage and time.monotonic() >= self._due[index]:
                self._due[index] = time.monotonic() + seconds
                return True
        return False


class Window:
    """The steps that one window has held."""

    def __init__(self, first: Step) -> None:
        self.stage = first.stage
        self.first = self.last = first.number

    @property
    def label(self) -> str:
        return safe_name(f"{self.stage}-{self.first}" + (f"-{self.last}" if self.last > self.first else ""))


class WindowListener(Listener):
    """Keeps one window open over each stretch of steps that are due."""

    kind: str

    def open(self, window: Window) -> None:
        raise NotImplementedError

    def extend(self, window: Window) -> None:
        """Another step is starting inside the window."""

    def close(self, window: Window) -> None:
        raise NotImplementedError

    def on_start(self, run: Run) -> None:
        self.run = run
        self._windows = run.windows(self.kind)
        self._window: Window | None = None
        self._windows.on_possible = partial(run.timeline.listeners.set_asleep, self, False)

    def on_step_start(self, step: Step) -> None:
        if not self._windows.possible:
            self.run.timeline.listeners.set_asleep(self, True)
            if self._windows.possible:  # a trigger came in between
                self._windows.on_possible()
            return
        wanted, window = self._windows.wants(step), self._window
        # Training may come back to its window after validation. No other stage is sure to.
        if window and not step.parent and (not wanted if step.stage == window.stage else step.stage == TRAIN):
            self._close()
        if wanted and not self._window and self.run.selected:
            self._window = Window(step)
            self.open(self._window)
        elif (window := self._window) and window.stage == step.stage:
            window.last = step.number
            self.extend(window)
        if self._window:
            step.events["window"] = 1

    def on_step_end(self, step: Step) -> None:
        window = self._window
        if window and window.stage == step.stage:
            if step.empty:
                window.last = max(window.first, step.number - 1)
            elif not self._windows.wants(Step(step.stage, step.number + 1)):
                self._close()

    def on_close(self) -> None:
        self._close()

    def _close(self) -> None:
        window, self._window = self._window, None
        if window:
            self.close(window)


def warn_of_unreached(windows: Windows, steps_run: dict[str, range]) -> None:
    for steps in windows.schedule.steps:
        ran = steps_run.get(steps.stage, range(0))
        if not steps.meets(ran):
            what = f"ran {steps.stage} steps {ran[0]} to {ran[-1]}" if ran else f"had no {steps.stage} steps"
            warn_once(f"{windows.kind}={windows.schedule.text!r} has a window that was never reached: the job {what}.")
            return
