"""The steps that `StepFinder` has open: how they begin and end, and on which thread. The finder says when."""

from collections.abc import Callable
from enum import IntEnum
from threading import get_ident

from torchprobe.events import PREDICT, TRAIN, VALIDATION, Event
from torchprobe.hooks.learners import Model, Models, Optimizers
from torchprobe.recording.open_step import OpenStep
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline

_MAX_REPEATS_ON_ONE_BATCH = 10
"""A critic takes a few updates for each of its generator's. With more, the batch no longer says what a step is."""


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


WAITING, EVALUATED, LEARNING, UPDATED = State


class Guess:
    """One open step, and what has happened in it."""

    state = WAITING
    is_updating = False
    repeats = 0
    """The updates by optimizers that had stepped already."""
    ran_known_model = False
    """A model that trained in an earlier step has trained in this one."""
    ran_without_gradients = False
    """A trained model has run in training mode, but without gradients."""
    evaluated: Model | None = None
    """The model that ran without gradients as the step's only work so far, before any model had trained."""
    new_models: tuple[Model, ...] = ()
    """Those that trained for the first time in this step."""
    parts: tuple[Model, ...] = ()
    """The parts of a model that have run, in an evaluation step that no batch has begun."""

    def __init__(self, timeline: Timeline, step: OpenStep, trains: bool) -> None:
        self.timeline, self.step, self.trains = timeline, step, trains
        self.datasets: dict[int, int] = {}
        """The id of each dataset that gave a batch, by the id of its iterator."""
        self.updated: set[int] = set()
        """The key of each optimizer that has stepped."""

    @property
    def has_only_side_work(self) -> bool:
        """Modules have run in this training step, but with no batch and no model that may learn from them."""
        may_learn = self.datasets or self.ran_known_model or self.new_models or self.evaluated
        return self.trains and self.state is EVALUATED and not may_learn

    def move_to(self, stage: str) -> None:
        self.timeline.restage(self.step, stage)
        self.trains = stage == TRAIN


class GuessedSteps:
    """At most two steps are open: a training step, and an evaluation step that has interrupted it."""

    def __init__(
        self, get_timeline: Callable[[], Timeline | None], models: Models, optimizers: Optimizers, ends_by_itself: bool
    ) -> None:
        self.get_timeline, self._models, self._optimizers = get_timeline, models, optimizers
        self.ends_by_itself = ends_by_itself
        """Otherwise a framework says when each training step ends."""
        self.innermost: Guess | None = None
        self._suspended: Guess | None = None
        self._stands_for_training = TRAIN
        self._trial_began_at: int | None = None

    def may_guess(self, may_take_over: bool = False) -> bool:
        """Whether a call that is made now, on this thread, is ours to put into a step."""
        guess, active = self.innermost, now.active
        if guess and guess.step is active.step and get_ident() == active.thread:
            return True  # whatever stops the guessing ends the guessed step first
        timeline = self.get_timeline()
        if not timeline:
            return False
        if (guess := self.innermost) and (guess.step.end_ns or guess.timeline is not timeline):
            self.innermost = self._suspended = guess = None  # something else has ended it
        if get_ident() != timeline.thread:
            # Training moves to another thread when that one trains and the last one is between steps.
            if not may_take_over or (guess and guess.state in (EVALUATED, LEARNING) and self._models.any_trained):
                return False
            if timeline.step and not guess:
                return False
            self.end_all()
            timeline.thread = get_ident()
        return timeline.step is None or timeline.step.opened_by is self

    def begin(self, stage: str) -> Guess | None:
        timeline = self.get_timeline()
        if not timeline:
            return None
        if stage != self._stands_for_training and (stage != VALIDATION or self._stands_for_training != TRAIN):
            self._stands_for_training = PREDICT if stage == PREDICT else TRAIN
            timeline.on_only_inferring(self._stands_for_training)
        if not (step := timeline.begin(stage, None, self, True)):
            return None
        timeline.stop_guessing = self.end_all
        self._suspended = self.innermost
        guess = self.innermost = Guess(timeline, step, stage == TRAIN)
        return guess

    def end_innermost(self, next_follows: bool = False) -> None:
        """A training step counts once its weights are updated, any other once a module has run, and a failed one."""
        guess, self.innermost, self._suspended = self.innermost, self._suspended, None
        if guess and guess.timeline is now.timeline:
            counts = guess.updated or self._counts_without_an_update(guess)
            guess.timeline.end(guess.step, not counts, next_follows)

    def _counts_without_an_update(self, guess: Guess) -> bool:
        if Event.ERROR in guess.step.events and (guess.state or guess.step.failed_phase or guess.datasets):
            return True
        return (guess.state is LEARNING and not self._optimizers.any_seen) if guess.trains else guess.state is EVALUATED

    def end_all(self, next_follows: bool = False) -> None:
        while self.innermost:
            self.end_innermost(next_follows)

    def end_if_updated(self, needs_every_optimizer: bool, next_follows: bool = True) -> None:
        guess, optimizers = self.innermost, self._optimizers
        if not (guess and self.ends_by_itself):
            return
        if guess.updated:
            # An update that is still running is calling its closure, as LBFGS does.
            if not needs_every_optimizer or (not guess.is_updating and optimizers.all_among(guess.updated)):
                self.end_all(next_follows)
        elif guess.state is LEARNING and not optimizers.any_seen:
            weight = optimizers.watched_weight
            if weight and weight.has_changed():
                self.end_all(next_follows)

    def move_on_if_complete(self, guess: Guess) -> None:
        """With no fetch to begin it, the next step begins as soon as every optimizer has stepped."""
        if self.ends_by_itself and self._optimizers.all_among(guess.updated):
            self.end_all(next_follows=True)
            self.begin(TRAIN)

    def note_repeated_update(self, guess: Guess) -> None:
        """An optimizer steps again while others have yet to. Stop waiting for those: they are idle, or slower."""
        guess.repeats += 1
        if self.ends_by_itself and (not guess.datasets or guess.repeats > _MAX_REPEATS_ON_ONE_BATCH):
            self._optimizers.keep_only(guess.updated)
            guess.step.number += guess.repeats  # so that later steps are numbered by their updates
            guess.repeats, guess.datasets = 0, {}

    def training_step(self) -> Guess | None:
        """The open training step, or else a new one. An open evaluation step ends."""
        if self.innermost and not self.innermost.trains:
            self.end_innermost()
        return self.innermost or self.begin(TRAIN)

    @property
    def evaluation_stage(self) -> str:
        return VALIDATION if self._optimizers.any_seen or self._optimizers.watched_weight else PREDICT

    def begin_evaluation(self) -> Guess | None:
        """A training step that has learnt nothing yet makes way. One that has is suspended."""
        if self.innermost and (not self.innermost.trains or self.innermost.state < LEARNING):
            self.end_innermost()
        return self.begin(self.evaluation_stage)

    def end_as_evaluation(self, guess: Guess) -> None:
        """End a step that began as training, and has turned out to be evaluation."""
        guess.move_to(self.evaluation_stage)
        self.end_innermost()

    def begin_trial(self, timeline: Timeline, fresh: tuple[Model, ...]) -> None:
        """The steps that end from now on belong to the next trial, unless this one has yet to train."""
        if TRAIN in timeline.first_numbers:
            timeline.trial += timeline.next_numbers[TRAIN] != self._trial_began_at
            self._trial_began_at = timeline.next_numbers[TRAIN]
            self._optimizers.keep_only_the_new()
            self._models.start_trial(fresh)

    def begin_trial_with_evaluation(self) -> None:
        """A new model is being evaluated, and its optimizer has been built. The last trial's steps end first."""
        timeline, guess = self.get_timeline(), self.innermost
        if not (timeline and self._models.any_trained):
            return
        if guess and self.ends_by_itself and (guess.updated or (not guess.trains and guess.state is EVALUATED)):
            self.end_all()
        if not (self.innermost and (self.innermost.ran_known_model or self.innermost.new_models)):
            self.begin_trial(timeline, ())
