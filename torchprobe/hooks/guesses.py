"""The step that `StepFinder` has open, and the state that it is in."""

from enum import IntEnum

from torchprobe.events import TRAIN, Event
from torchprobe.hooks.learners import Model
from torchprobe.recording.open_step import OpenStep
from torchprobe.recording.timeline import Timeline


class State(IntEnum):
    """How far a step has come. Evaluation goes no further than EVALUATED."""

    WAITING = 0
    """Nothing has run, though a batch may have been fetched."""
    EVALUATED = 1
    """Modules have run, and nothing has learnt from them yet."""
    LEARNING = 2
    """A backward pass has run since the step began, or since its last update."""
    UPDATED = 3
    """An optimizer has stepped. Others may follow."""


class Guess:
    state = State.WAITING
    is_updating = ran_known_model = False
    evaluated: Model | None = None
    """The model that ran without gradients as the step's only work so far."""
    new_models: tuple[Model, ...] = ()
    """Those that trained for the first time in this step."""

    def __init__(self, timeline: Timeline, step: OpenStep) -> None:
        self.timeline, self.step = timeline, step
        self.datasets: dict[int, int] = {}
        """The id of each dataset that gave a batch, by the id of its iterator."""
        self.updated: set[int] = set()

    def end(self, next_follows: bool = False, updated_by_hand: bool = False) -> None:
        """A training step counts once its weights are updated, any other once a module has run, and a failed one."""
        if self.step.stage == TRAIN:
            counts = bool(self.updated) or (updated_by_hand and self.state is State.LEARNING)
        else:
            counts = self.state is State.EVALUATED
        failed = Event.ERROR in self.step.events and bool(self.state or self.step.failed_phase or self.datasets)
        self.timeline.end(self.step, not (counts or failed), next_follows)
