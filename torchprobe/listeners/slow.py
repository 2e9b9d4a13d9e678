"""The `slow` schedule: asks for a window on the steps after a slow one."""

import statistics
from collections import defaultdict, deque

from torchprobe.events import Event, Listener, Run, Step
from torchprobe.log import say

MAX_WINDOWS = 3
WINDOW_STEPS = {"capture": 3, "trace": 3, "snapshot": 1, "stats": 3}
_WARM_UP_STEPS = 3
_MIN_HISTORY, _HISTORY = 5, 50
_SLOW_FACTOR = 3
_MIN_EXCESS_NS = 100_000_000
_ROUTINE_EVENTS = frozenset((Event.WINDOW, Event.CHECKPOINT, Event.EPOCH_START, Event.NESTED, Event.ERROR))


class SlowStepWindows(Listener):
    def on_start(self, run: Run) -> None:
        self._run = run
        self._left = dict.fromkeys(WINDOW_STEPS, MAX_WINDOWS)
        self._seen: defaultdict[str, int] = defaultdict(int)
        self._recent: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_HISTORY))

    def on_step_end(self, step: Step) -> None:
        self._seen[step.stage] += 1
        if step.empty or self._seen[step.stage] <= _WARM_UP_STEPS or not _ROUTINE_EVENTS.isdisjoint(step.events):
            return
        recent, took_ns = self._recent[step.stage], step.duration_ns
        if len(recent) >= _MIN_HISTORY and took_ns > recent[-1] + _MIN_EXCESS_NS / 2:  # spares most steps the median
            usual_ns = statistics.median(recent)
            if took_ns > max(usual_ns * _SLOW_FACTOR, usual_ns + _MIN_EXCESS_NS):
                self._request_windows(step, usual_ns)
        recent.append(took_ns)

    def _request_windows(self, step: Step, usual_ns: float) -> None:
        for kind, length in WINDOW_STEPS.items():
            windows = self._run.windows(kind)
            if step.stage in windows.schedule.slow_stages and self._left[kind]:
                self._left[kind] -= 1
                windows.request(step.stage, step.number + 1, length)
                if self._run.selected:
                    took = f"{step.duration_ns / 1e6:,.0f} ms against the usual {usual_ns / 1e6:,.1f}"
                    say(f"{step.stage} step {step.number} took {took}, so a `{kind}` window follows.")
