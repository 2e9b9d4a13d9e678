"""What the timeline keeps for a step, and what it needs of a phase."""

from collections.abc import Callable
from typing import Any, Protocol

from torchprobe.events import Step
from torchprobe.recording.dispatch import NOBODY
from torchprobe.recording.pauses import Pause


class PhaseSpan(Protocol):
    name: str

    def start_range(self, stage: str) -> Callable[[], None]: ...


class OpenStep(Step):
    """A step with the bookkeeping that listeners have no use for."""

    parent: OpenStep | None = None
    opened_by: object = None
    audience = NOBODY
    paused_ns = 0
    """The time of nested steps and of the user's listeners. A pause subtracts its start and adds its end."""
    end_phase_range: Callable[[], None] | None = None
    end_step_range: Callable[[], None] | None = None
    batch_has_tokens = False
    pauses: list[Pause] | None = None
    trial = 0

    def end_range_of_phase(self) -> None:
        end_range, self.end_phase_range = self.end_phase_range, None
        if end_range:
            end_range()

    @property
    def is_open(self) -> bool:
        return not self.end_ns

    def __reduce__(self) -> tuple[Any, ...]:
        """A listener that keeps its steps can still be copied: the copies leave the running Probe behind."""
        kept = {name: value for name, value in vars(self).items() if name not in vars(OpenStep) or name == "parent"}
        return Step, (self.stage, self.number), kept
