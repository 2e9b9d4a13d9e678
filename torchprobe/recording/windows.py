"""Which steps a schedule asks for, and the listener that opens and closes a window around them."""

import time
from collections.abc import Callable

from torchprobe.events import NEVER, TRAIN, Event, Listener, Run, Step
from torchprobe.log import harmless, warn_once
from torchprobe.rundir.files import safe_name
from torchprobe.schedule import Schedule, StepRange

_TIMER_NOTICE_SECONDS = 3  # listeners are asked for their next step about once a second


class DueSteps:
    """A schedule as it plays out in one run, with the steps that were asked for on the way."""

    def __init__(self, kind: str, schedule: Schedule, on_request: Callable[[], None] = lambda: None) -> None:
        self.kind = kind
        self.schedule = schedule
        self.possible = bool(schedule)
        self.stands_for_training = TRAIN
        """In a job that only infers, the schedule's training steps are those of this stage."""
        self._ranges = schedule.steps
        self._on_request = on_request
        self._timers_due = [time.monotonic() + seconds for _, seconds in schedule.timers]
        self._answers: dict[str, tuple[int, bool]] = {}

    def request(self, stage: str, first: int, count: int) -> None:
        self._ranges = (*self._ranges, StepRange(stage, first, first + count))
        self.possible = True
        self._on_request()

    def _means(self, named: str, stage: str) -> bool:
        return named == stage or (named == TRAIN and stage == self.stands_for_training)

    def next_step(self, stage: str, number: int) -> int:
        if not self.possible:
            return NEVER
        timer_is_near = self._timers_due and time.monotonic() + _TIMER_NOTICE_SECONDS >= min(self._timers_due)
        if self.schedule.predicate or timer_is_near:
            return number
        return min((one.first_from(number) for one in self._ranges if self._means(one.stage, stage)), default=NEVER)

    def wants(self, step: Step) -> bool:
        """The answer for a step stays the same, and a predicate is asked once."""
        for one in self._ranges:
            if self._means(one.stage, step.stage) and one.first_from(step.number) == step.number:
                return True
        if not (self._timers_due or self.schedule.predicate):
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
            if self._means(stage, step.stage) and time.monotonic() >= self._timers_due[index]:
                self._timers_due[index] = time.monotonic() + seconds
                return True
        return False

    def warn_if_unreached(self, steps_run: dict[str, range]) -> None:
        for one in self.schedule.steps:
            stage = self.stands_for_training if one.stage == TRAIN else one.stage
            ran = steps_run.get(stage, range(0))
            if one.first_from(ran.start) not in ran:
                what = f"ran {stage} steps {ran[0]} to {ran[-1]}" if ran else f"had no {stage} steps"
                warn_once(f"{self.kind}={self.schedule.text!r} has a window that was never reached: the job {what}.")
                return


class Window:
    """The steps that one window has held."""

    def __init__(self, first: Step) -> None:
        self.stage = first.stage
        self.first = self.last = first.number
        self.is_void = False
        """Its only step turned out to be empty."""

    @property
    def label(self) -> str:
        return safe_name(f"{self.stage}-{self.first}" + (f"-{self.last}" if self.last > self.first else ""))


class WindowListener(Listener):
    """Keeps one window open over each stretch of steps that are due."""

    kind: str
    max_steps = NEVER
    """A longer stretch is cut short, and the rest of it is left out."""

    is_cheap_to_reopen = False

    def open(self, window: Window) -> None:
        raise NotImplementedError

    def extend(self, window: Window) -> None:
        """Another step is starting inside the window."""

    def close(self, window: Window) -> None:
        raise NotImplementedError

    def on_start(self, run: Run) -> None:
        self.run = run
        self._due = run.windows(self.kind)
        self._window: Window | None = None
        self._cut_at: tuple[str, int] | None = None
        """The next step of a stretch that was cut short."""

    def next_step(self, stage: str, number: int) -> int:
        return number if self._window else self._due.next_step(stage, number)

    def on_step_start(self, step: Step) -> None:
        wanted, window = self._due.wants(step), self._window
        # Training may come back to its window after validation. No other stage is sure to.
        if window and not step.parent and (not wanted if step.stage == window.stage else step.stage == TRAIN):
            self._close()
        if wanted and not self._window and self.run.selected and self._cut_at != (step.stage, step.number):
            self._window = Window(step)
            self.run.reschedule()
            self.open(self._window)
        elif (window := self._window) and window.stage == step.stage:
            window.last = step.number
            self.extend(window)
        if self._window:
            step.events[Event.WINDOW] = 1

    def on_step_end(self, step: Step) -> None:
        window = self._window
        if self._cut_at == (step.stage, step.number) and not step.empty:
            self._cut_at = step.stage, step.number + 1
        if not (window and window.stage == step.stage):
            return
        if step.empty:
            window.last, window.is_void = max(window.first, step.number - 1), step.number == window.first
            if window.is_void and self.is_cheap_to_reopen:  # the step may come only after a long validation
                self._close()
            return
        window.is_void = False
        if not self._due.wants(Step(step.stage, step.number + 1)):
            self._close()
        elif window.last - window.first + 1 >= self.max_steps:
            self._cut_at = step.stage, step.number + 1
            warn_once(f"a `{self.kind}` window holds at most {self.max_steps} steps, so {window.label} ends here.")
            self._close()

    def on_close(self) -> None:
        self._close()

    def _close(self) -> None:
        window, self._window = self._window, None
        if window:
            self.close(window)
