"""Adds the process's resident memory to some of the rows."""

from torchprobe.common.resident import add_resident_bytes
from torchprobe.events import Listener, Run, Step

_SHORTEST_INTERVAL_NS, _LONGEST_INTERVAL_NS = 20_000_000, 1_000_000_000
_SAMPLES_IN_A_RUN = 50
"""The interval grows with the run, so that a short run has enough samples and a long one pays little."""


class ResidentMemory(Listener):
    def on_start(self, run: Run) -> None:
        self._first_ns: int | None = None
        self._due: dict[str, int] = {}

    def next_step(self, stage: str, number: int) -> int:
        return self._due.get(stage, number)

    def on_step_end(self, step: Step) -> None:
        if not step.empty:
            add_resident_bytes(step.facts)
            self._first_ns = self._first_ns or step.start_ns
            interval_ns = (step.start_ns - self._first_ns) // _SAMPLES_IN_A_RUN
            interval_ns = min(max(interval_ns, _SHORTEST_INTERVAL_NS), _LONGEST_INTERVAL_NS)
            self._due[step.stage] = step.number + 1 + interval_ns // max(step.duration_ns + step.gap_ns, 1)

    def on_tick(self) -> None:
        self._due = {}  # steps may have slowed down
