"""Finds the steps and phases of a loop that marks none, from its fetches, forward passes and updates.

A training step runs from the first fetch after an update to the next such fetch. With no DataLoader it ends once every
optimizer has stepped, and with no optimizer once a weight or its gradient has changed. A batch or a call that is only
evaluated is a `validation` step, or a `predict` step in a job that has nothing to train with.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import is_grad_enabled, nn

from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import backward_call, loader_batch_sampler, loader_position, never_compiled
from torchprobe.events import PREDICT, TRAIN, VALIDATION, Listener
from torchprobe.hooks.guesses import Guess, State
from torchprobe.hooks.learners import Model, Models, Optimizers, Role, WatchedWeight, key_of
from torchprobe.hooks.loop_calls import Arguments, Keywords, follow_loop
from torchprobe.recording.batches import certain_length, note_batch, note_epoch_start
from torchprobe.recording.spans import OPTIMIZER
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline

WAITING, EVALUATED, LEARNING, UPDATED = State


class StepFinder(Listener):
    """`get_timeline` gives the timeline to guess steps for, or None. With `ends_steps` off, call `end_step` instead."""

    def __init__(self, get_timeline: Callable[[], Timeline | None], ends_steps: bool = True) -> None:
        self.busy = False
        """A phase is running, so module calls and fetches are details of it."""
        self._get_timeline, self._ends_steps = get_timeline, ends_steps
        self._guess: Guess | None = None
        """The innermost open step."""
        self._suspended: Guess | None = None
        """A training step that an evaluation has interrupted."""
        self._models, self._optimizers = Models(), Optimizers()
        self._weight: WatchedWeight | None = None
        self._training_datasets: set[int] = set()
        self._evaluating_iterator: int | None = None
        self._passes: dict[int, tuple[int | None, int | None]] = {}
        """By the id of a dataset, the batches expected in a pass over it, and their size."""
        self._stands_for_training = TRAIN
        self.hooks = Handle()
        follow_loop(self.hooks, self)

    def remove(self) -> None:
        self.end_step()
        self._get_timeline = lambda: None
        self.hooks.remove()

    def last_no_longer_than(self, timeline: Timeline) -> None:
        timeline.listeners.add(self)
        self.hooks.on_remove(timeline.listeners.remove, self)

    def on_close(self) -> None:
        self.remove()

    # Steps

    def end_step(self, next_follows: bool = False) -> None:
        """End the open step, and the training step that it interrupted."""
        while self._guess:
            self._end_innermost(next_follows)

    def _end_innermost(self, next_follows: bool = False) -> None:
        guess, self._guess, self._suspended = self._guess, self._suspended, None
        if guess and guess.timeline is now.timeline:
            guess.end(next_follows, updated_by_hand=not self._optimizers.any_seen)

    def _is_ours(self, may_take_over: bool = False) -> bool:
        guess, timeline = self._guess, now.active
        if guess and guess.step is timeline.step and get_ident() == timeline.thread:
            return True  # whatever stops the guessing ends the guessed step first
        return self._may_guess(may_take_over)

    def _may_guess(self, may_take_over: bool) -> bool:
        timeline = self._get_timeline()
        if not timeline:
            return False
        if (guess := self._guess) and (guess.step.end_ns or guess.timeline is not timeline):
            self._guess = self._suspended = guess = None  # something else has ended it
        if get_ident() != timeline.thread:
            # Training moves to another thread when that one trains and the last one is between steps.
            if not may_take_over or (guess and guess.state in (EVALUATED, LEARNING) and self._models.any_trained):
                return False
            if timeline.step and not guess:
                return False
            self.end_step()
            timeline.thread = get_ident()
        return timeline.step is None or timeline.step.opened_by is self

    def _begin(self, stage: str) -> Guess | None:
        timeline = self._get_timeline()
        if timeline and (main := PREDICT if stage == PREDICT else TRAIN) != self._stands_for_training:
            self._stands_for_training = main
            timeline.on_only_inferring(main)
        step = timeline.begin(stage, None, self, True) if timeline else None
        if not (timeline and step):
            return None
        timeline.stop_guessing = self.end_step
        self._suspended, self._guess = self._guess, Guess(timeline, step)
        return self._guess

    def _training_step(self) -> Guess | None:
        guess = self._guess
        if guess and guess.step.stage != TRAIN:
            self._end_innermost()
        return self._guess or self._begin(TRAIN)

    def _evaluation_step(self) -> Guess | None:
        """A training step that has learnt nothing yet makes way. One that has is suspended."""
        if self._guess and (self._guess.step.stage != TRAIN or self._guess.state < LEARNING):
            self._end_innermost()
        return self._begin(self._evaluation_stage)

    @property
    def _evaluation_stage(self) -> str:
        return VALIDATION if self._optimizers.any_seen or self._weight else PREDICT

    def _was_evaluation(self, guess: Guess) -> None:
        """End a step that began as training, and has turned out to be evaluation."""
        guess.timeline.restage(guess.step, self._evaluation_stage)
        self._end_innermost()

    def _end_if_updated(self, needs_every_optimizer: bool, next_follows: bool = True) -> None:
        guess = self._guess
        if not (guess and self._ends_steps):
            return
        if guess.updated:
            if not needs_every_optimizer or self._optimizers.all_among(guess.updated):
                self.end_step(next_follows)
        elif guess.state is LEARNING and self._weight and not self._optimizers.any_seen and self._weight.has_changed():
            self.end_step(next_follows)

    # What the loop does. A `before` method returns whether the call is a phase of a step.

    @never_compiled
    def before_fetch(self, arguments: Arguments, keywords: Keywords) -> bool:
        iterator = arguments[0]
        if not self._is_ours():
            return False
        dataset, position = loader_position(iterator)
        key, guess = id(iterator), self._guess
        if position == 0:  # it is a new iterator, even if it has an old one's id
            self._evaluating_iterator = None
        is_last = position > 0 and position == self._passes.get(id(dataset), (None,))[0]
        if guess and guess.step.stage != TRAIN and (guess.state is EVALUATED or key not in guess.datasets):
            self._end_innermost()
        elif guess and guess.state is EVALUATED and position > 0 and key in guess.datasets:
            if guess.step.failed_phase:
                self._end_innermost()
            else:  # nothing said that its last batch would only be evaluated
                self._evaluating_iterator = key
                self._was_evaluation(guess)
        self._end_if_updated(needs_every_optimizer=False, next_follows=not is_last)
        if is_last:
            return False
        if not (self._guess and self._guess.step.stage != TRAIN):  # else the loop fetches ahead
            unknown = id(dataset) not in self._training_datasets
            if key == self._evaluating_iterator or not is_grad_enabled() or (unknown and self._models.in_eval_mode()):
                self._evaluation_step()
            else:
                self._training_step()
        if not (guess := self._guess):
            return False
        guess.datasets[key] = id(dataset)
        if position == 0:
            length = certain_length(loader_batch_sampler(iterator)) or self._passes.get(id(dataset), (None,))[0]
            self._passes = {**dict(list(self._passes.items())[-64:]), id(dataset): (length, None)}
            self._passes[id(dataset)] = length, note_epoch_start(guess.step, iterator)
        return True

    @never_compiled
    def after_fetch(self, arguments: Arguments, batch: Any, error: BaseException | None) -> None:
        iterator = arguments[0]
        if isinstance(error, StopIteration):
            self._after_last_fetch(iterator)
        elif error is None and (guess := self._guess):
            note_batch(guess.step, batch, self._passes.get(guess.datasets.get(id(iterator), 0), (None, None))[1])

    def _after_last_fetch(self, iterator: Any) -> None:
        dataset, position = loader_position(iterator)
        self._passes[id(dataset)] = position or None, self._passes.get(id(dataset), (None, None))[1]
        if self._guess and self._guess.state is WAITING and (self._ends_steps or self._guess.step.stage != TRAIN):
            self._end_innermost()

    @never_compiled
    def before_forward(self, arguments: Arguments, keywords: Keywords) -> bool:
        module = arguments[0]
        model = self._models.by_id.get(id(module)) or self._models.add(module)
        learning = is_grad_enabled()
        trains = learning and model.is_trainable and vars(module).get("training", True)
        if not self._is_ours(may_take_over=trains or (model.role is Role.UNKNOWN and not self._models.any_trained)):
            return False
        guess = self._guess
        if trains and not (guess and guess.step.stage != TRAIN and guess.state is WAITING):
            if guess and guess.state >= LEARNING:
                self._end_if_updated(needs_every_optimizer=True)
            guess = self._training_step()
            if guess and model.role is not Role.TRAINED:
                guess.new_models += (model,)
                self._models.note_training(module)
            elif guess and model not in guess.new_models:
                guess.ran_known_model = True
            if guess and guess.evaluated:
                guess = self._judge_first_call(guess, model)
        elif not (guess and guess.step.stage != TRAIN) and model.role is not Role.NO_WEIGHTS:
            guess = self._step_for_a_call_that_does_not_train(module, model, learning)
        elif learning and not guess and (self._optimizers.any_seen or self._weight) and not self._models.in_eval_mode():
            guess = self._training_step()
        if not guess:
            return False
        if guess.state is WAITING and not guess.datasets and not guess.step.batch_shapes:
            note_batch(guess.step, arguments[1] if len(arguments) > 1 else keywords)
        if guess.state is WAITING:
            guess.state = EVALUATED
        return True

    def _judge_first_call(self, guess: Guess, trained: Model) -> Guess | None:
        """Training follows a call without gradients. That was evaluation if it was of this very model."""
        first, guess.evaluated = guess.evaluated, None
        if first is trained:
            self._was_evaluation(guess)
            return self._training_step()
        if first and first.role is Role.UNKNOWN:
            first.role = Role.HELPER
        return guess

    def _step_for_a_call_that_does_not_train(self, module: nn.Module, model: Model, learning: bool) -> Guess | None:
        guess, in_eval_mode = self._guess, not vars(module).get("training", True)
        has_batch = bool(guess and guess.datasets and guess.state < LEARNING)
        if self._evaluation_stage == PREDICT and not self._models.any_trained and (in_eval_mode or not learning):
            pass  # nothing can train, so this is inference
        elif learning:  # the model trains in eval mode, or a frozen part of it runs
            self._end_if_updated(needs_every_optimizer=True)
            return self._training_step()
        elif not in_eval_mode or model.role is Role.HELPER:
            return guess
        elif model.role is Role.TRAINED:
            if not self._models.in_eval_mode():
                return guess
        elif has_batch and not self._models.in_eval_mode():
            return guess  # the next fetch or backward pass shows what the batch was for
        elif not self._models.any_trained and model.evaluated_before < 0 and not (guess and guess.evaluated is model):
            # A teacher's first call looks the same, so what follows has to decide.
            if guess := self._training_step():
                guess.evaluated = guess.evaluated or model
            return guess
        return self._evaluate(model, has_batch)

    def _evaluate(self, model: Model, has_batch: bool) -> Guess | None:
        guess = self._guess
        if guess and has_batch:  # the fetch that opened this step was for evaluation after all
            self._evaluating_iterator = next(iter(guess.datasets))
            guess.timeline.restage(guess.step, self._evaluation_stage)
            return guess
        if guess and guess.evaluated:
            self._was_evaluation(guess)
        self._end_if_updated(needs_every_optimizer=False, next_follows=False)
        if guess := self._evaluation_step():
            model.note_evaluation(guess.timeline.next_numbers.get(TRAIN, 0))
        return guess

    @never_compiled
    def after_forward(self, *_: object) -> None:
        guess = self._guess
        if guess and guess.step.stage != TRAIN and not guess.datasets:  # the call was the whole step
            self._end_innermost()

    @never_compiled
    def before_backward(self, arguments: Arguments, keywords: Keywords) -> bool:
        losses, inputs, accumulates = backward_call(arguments, keywords)
        if not self._is_ours(may_take_over=accumulates):
            return False
        guess, by_hand = self._guess, not self._optimizers.any_seen
        if guess and guess.step.stage != TRAIN:
            if not accumulates:  # the gradient of an input, as for a saliency map
                return False
            # The model trains in eval mode, or gradients were switched on late.
            self._training_datasets.update(guess.datasets.values())
            self._evaluating_iterator, guess.state = None, WAITING
        elif not (accumulates or guess or by_hand):
            return False
        if by_hand:
            self._end_if_updated(needs_every_optimizer=False)
            if not self._weight or self._weight.is_gone:
                self._weight = WatchedWeight.behind(losses, inputs)
        if not (guess := self._training_step()):
            return False
        guess.state, guess.evaluated = LEARNING, None
        self._training_datasets.update(guess.datasets.values())
        return True

    @never_compiled
    def after_backward(self, *_: object) -> None:
        guess = self._guess
        if self._weight and not self._optimizers.any_seen:
            self._weight.remember()
        elif guess and guess.state is UPDATED:  # the optimizers stepped inside it
            self._after_updates(guess)

    def optimizer_built(self, optimizer: object) -> None:
        self._optimizers.note_built(optimizer)

    def before_update(self, optimizer: Any) -> None:
        inside_a_phase = self.busy
        guess = self._guess if inside_a_phase else self._training_step() if self._is_ours(True) else None
        if not guess or (inside_a_phase and guess.state < LEARNING):
            return
        timeline, key = guess.timeline, key_of(optimizer)
        has_trained = TRAIN in timeline.first_numbers
        if guess.new_models and has_trained and not guess.ran_known_model and self._optimizers.keep_only_the_new():
            timeline.trial += 1
            self._models.start_trial(guess.new_models)
        if self._optimizers.note_update(optimizer) and has_trained and not (guess.updated or guess.datasets):
            self._end_innermost()  # this update belongs to the last step, which ended too early to count it again
            return
        if key in guess.updated and guess.state is LEARNING and self._ends_steps and not guess.datasets:
            self._optimizers.keep_only(guess.updated)  # the others are idle, or step less often
            guess.step.number += 1  # so this step holds two updates
        guess.updated.add(key)
        guess.state = UPDATED
        if not (inside_a_phase or guess.is_updating):
            guess.is_updating = True
            OPTIMIZER.open()

    def after_update(self, optimizer: Any) -> None:
        guess = self._guess
        # Otherwise this is an outer call for an update that has been seen.
        if guess and guess.is_updating and not self.busy and get_ident() == guess.timeline.thread:
            OPTIMIZER.close()
            guess.state, guess.is_updating = UPDATED, False
            self._after_updates(guess)

    def _after_updates(self, guess: Guess) -> None:
        if not guess.datasets and self._ends_steps and self._optimizers.all_among(guess.updated):
            self.end_step(next_follows=True)
            self._begin(TRAIN)
