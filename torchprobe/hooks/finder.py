"""The rules that find the steps and phases of a loop that marks none, from its fetches, forward passes and updates.

A training step runs from the first fetch after an update to the next such fetch. With no DataLoader it ends once every
optimizer has stepped, and with no optimizer once a weight or its gradient has changed. A batch or a call that is only
evaluated is a `validation` step, or a `predict` step in a job that has nothing to train with.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import is_grad_enabled

from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import backward_call, loader_position, never_compiled
from torchprobe.events import PREDICT, TRAIN, Listener
from torchprobe.hooks.guesses import EVALUATED, LEARNING, UPDATED, WAITING, Guess, GuessedSteps
from torchprobe.hooks.learners import Model, Models, Optimizers, Role, WatchedWeight, key_of
from torchprobe.hooks.loop_calls import Arguments, Keywords, calling_frame, follow_loop
from torchprobe.hooks.passes import Passes
from torchprobe.recording.batches import note_batch
from torchprobe.recording.spans import OPTIMIZER
from torchprobe.recording.timeline import Timeline

NO_WEIGHTS, UNKNOWN, TRAINED, HELPER = Role


class StepFinder(Listener):
    """`get_timeline` gives the timeline to guess steps for, or None. With `ends_steps` off, call `end_step` instead.

    Its `before` methods return whether the call is a phase of a step.
    """

    def __init__(self, get_timeline: Callable[[], Timeline | None], ends_steps: bool = True) -> None:
        self.busy = False
        """A phase is running, so module calls and fetches are details of it."""
        self._models, self._optimizers, self._passes = Models(), Optimizers(), Passes()
        self._steps = GuessedSteps(get_timeline, self._models, self._optimizers, ends_steps)
        self.hooks = Handle()
        follow_loop(self.hooks, self)

    def remove(self) -> None:
        self.end_step()
        self._steps.get_timeline = lambda: None
        self.hooks.remove()

    def last_no_longer_than(self, timeline: Timeline) -> None:
        timeline.listeners.add(self)
        self.hooks.on_remove(timeline.listeners.remove, self)

    def on_close(self) -> None:
        self.remove()

    def end_step(self, next_follows: bool = False) -> None:
        """End the open step, and the training step that it interrupted."""
        self._steps.end_all(next_follows)

    @never_compiled
    def before_fetch(self, arguments: Arguments, keywords: Keywords) -> bool:
        steps, passes = self._steps, self._passes
        if not steps.may_guess():
            return False
        source, position = loader_position(arguments[0])
        dataset, iterator, guess = id(source), id(arguments[0]), steps.innermost
        if not position:  # it is a new iterator, even if it has an old one's id
            passes.evaluating_iterator = None
            if guess and guess.has_only_side_work and steps.ends_by_itself:
                steps.end_innermost()  # it ran between two passes, so it is no part of this one's first step
                guess = steps.innermost
        is_last = position == passes.lengths.get(dataset)
        if guess and not guess.trains and (guess.state is EVALUATED or iterator not in guess.datasets):
            steps.end_innermost()
        elif guess and guess.state is EVALUATED and position and iterator in guess.datasets:
            if guess.step.failed_phase:
                steps.end_innermost()
            elif not (guess.new_models and position == 1):  # a loop may fetch ahead between forward and backward
                # Nothing said that its last batch would only be evaluated.
                passes.evaluating_iterator = iterator
                steps.end_as_evaluation(guess)
        steps.end_if_updated(False, not is_last)
        if is_last:
            return False
        guess = steps.innermost
        if not guess or guess.trains:  # otherwise an evaluation is fetching ahead
            switched = dataset not in passes.trained_on and self._models.in_eval_mode()
            if switched or iterator == passes.evaluating_iterator or not is_grad_enabled():
                guess = steps.begin_evaluation()
            elif not guess:
                guess = steps.begin(TRAIN)
        if not guess:
            return False
        guess.datasets[iterator] = dataset
        if not position:
            passes.note_start(dataset, arguments[0], guess.step)
        return True

    @never_compiled
    def after_fetch(self, arguments: Arguments, batch: Any, error: BaseException | None) -> None:
        guess = self._steps.innermost
        if error is None and guess:
            note_batch(guess.step, batch, self._passes.batch_sizes.get(guess.datasets.get(id(arguments[0]))))
        elif isinstance(error, StopIteration):
            source, position = loader_position(arguments[0])
            self._passes.note_length(id(source), position)
            if guess and guess.state is WAITING and (self._steps.ends_by_itself or not guess.trains):
                self._steps.end_innermost()

    @never_compiled
    def before_forward(self, arguments: Arguments, keywords: Keywords) -> bool:
        module, steps, models = arguments[0], self._steps, self._models
        model = models.by_id.get(id(module)) or models.add(module, calling_frame())
        trains = model.is_trainable and is_grad_enabled() and vars(module).get("training", True)
        if not steps.may_guess(trains or (model.role is UNKNOWN and not models.any_trained)):
            return False
        guess = steps.innermost
        if guess and guess.state is WAITING and trains and guess.trains and model.role is TRAINED:
            guess.ran_known_model = True  # the usual case, which needs none of the rules
        else:
            guess = self._step_for_training(module, model) if trains else self._step_for_another_call(module, model)
            if not guess:
                return False
        if guess.state is WAITING:
            guess.state = EVALUATED
            if not (guess.datasets or guess.step.batch_shapes):
                note_batch(guess.step, arguments[1] if len(arguments) > 1 else keywords)
        return True

    @never_compiled
    def after_forward(self, *_: object) -> None:
        guess = self._steps.innermost
        if guess and not (guess.trains or guess.datasets or guess.parts):  # the call was the whole step
            self._steps.end_innermost()

    def _step_for_training(self, module: Any, model: Model) -> Guess | None:
        steps, guess = self._steps, self._steps.innermost
        if guess and not guess.trains and guess.state is WAITING:
            if guess.step.parent or model.role is TRAINED or not self._optimizers.built_since_update:
                return guess  # the batch is evaluated with gradients on
            guess.move_to(TRAIN)  # the last trial's model, left in eval mode, made the fetch look like evaluation
        elif guess and guess.state >= LEARNING:
            steps.end_if_updated(needs_every_optimizer=True)
        if not (guess := steps.training_step()):
            return None
        if model.role is not TRAINED:
            guess.new_models += (model,)
            self._models.note_training(module)
        elif model not in guess.new_models:
            guess.ran_known_model = True
        if first := guess.evaluated:  # that call was evaluation if it was of this very model, or else a teacher's
            guess.evaluated = None
            if first is model:
                steps.end_as_evaluation(guess)
                return steps.training_step()
            if first.role is UNKNOWN:
                first.role = HELPER
        return guess

    def _step_for_another_call(self, module: Any, model: Model) -> Guess | None:
        """The module has nothing to learn, is in eval mode, or runs without gradients."""
        steps, guess = self._steps, self._steps.innermost
        if model.role is NO_WEIGHTS:
            if not guess:
                can_train = is_grad_enabled() and steps.evaluation_stage != PREDICT
                return steps.training_step() if can_train and not self._models.in_eval_mode() else None
            if guess.ran_without_gradients and model.is_loss and guess.has_only_side_work and not is_grad_enabled():
                guess.move_to(steps.evaluation_stage)  # nothing can learn from this loss
            return guess
        if model.role is UNKNOWN and self._optimizers.built_since_update and model.is_trainable and not model.is_part:
            steps.begin_trial_with_evaluation()
        if (guess := steps.innermost) and guess.parts:
            if model.is_part and model not in guess.parts:
                guess.parts += (model,)
                return guess
            steps.end_innermost()
        if (guess := steps.innermost) and not guess.trains:
            return guess
        return self._step_for_a_model(model, in_eval_mode=not vars(module).get("training", True))

    def _step_for_a_model(self, model: Model, in_eval_mode: bool) -> Guess | None:
        steps, models, guess, learning = self._steps, self._models, self._steps.innermost, is_grad_enabled()
        has_batch = bool(guess and guess.datasets and guess.state < LEARNING)
        if steps.evaluation_stage == PREDICT and not models.any_trained and (in_eval_mode or not learning):
            pass  # nothing can train, so this is inference
        elif learning:  # the model trains in eval mode, or a frozen part of it runs
            steps.end_if_updated(needs_every_optimizer=True)
            return steps.training_step()
        elif model.role is TRAINED and not in_eval_mode:
            # It may be making the inputs or targets of an update. A loss without gradients would show otherwise.
            if guess := guess or (None if self._passes.trained_on else steps.training_step()):
                guess.ran_without_gradients = True
            return guess
        elif not in_eval_mode or model.role is HELPER:
            return guess
        elif model.role is TRAINED or has_batch:
            if not models.in_eval_mode():
                return guess  # the next fetch or backward pass shows what the batch was for
        elif not models.any_trained and model.evaluated_before < 0 and not (guess and guess.evaluated is model):
            # A teacher's first call looks the same, so what follows has to decide.
            if guess := steps.training_step():
                guess.evaluated = guess.evaluated or model
            return guess
        if guess and has_batch:  # the fetch that opened this step was for evaluation after all
            self._passes.evaluating_iterator = next(iter(guess.datasets))
            guess.move_to(steps.evaluation_stage)
            return guess
        if guess and guess.evaluated:
            steps.end_as_evaluation(guess)
        steps.end_if_updated(needs_every_optimizer=False, next_follows=False)
        if guess := steps.begin_evaluation():
            model.note_evaluation(guess.timeline.next_numbers.get(TRAIN, 0))
            guess.parts = (model,) if model.is_part else ()
        return guess

    @never_compiled
    def before_backward(self, arguments: Arguments, keywords: Keywords) -> bool:
        losses, inputs, accumulates = backward_call(arguments, keywords)
        steps, optimizers = self._steps, self._optimizers
        if not steps.may_guess(accumulates):
            return False
        guess = steps.innermost
        if not (guess and guess.trains and optimizers.any_seen) or guess.state is UPDATED:
            if not accumulates and (not guess.trains if guess else optimizers.any_seen):
                return False  # the gradient of an input, as for a saliency map
            if guess and not guess.trains:  # the model trains in eval mode, or gradients were switched on late
                self._passes.trained_on.update(guess.datasets.values())
                self._passes.evaluating_iterator, guess.state = None, WAITING
            steps.end_if_updated(needs_every_optimizer=True)  # where no module's call has ended the last step
            if not optimizers.any_seen and (not optimizers.watched_weight or optimizers.watched_weight.is_gone):
                optimizers.watched_weight = WatchedWeight.behind(losses, inputs)
            if not (guess := steps.training_step()):
                return False
        guess.state, guess.evaluated = LEARNING, None
        self._passes.trained_on.update(guess.datasets.values())
        return True

    @never_compiled
    def after_backward(self, *_: object) -> None:
        guess, optimizers = self._steps.innermost, self._optimizers
        if optimizers.watched_weight and not optimizers.any_seen:
            optimizers.watched_weight.remember()
        elif guess and guess.state is UPDATED and not guess.datasets:  # the optimizers stepped inside it
            self._steps.move_on_if_complete(guess)

    def optimizer_built(self, optimizer: object) -> None:
        self._optimizers.note_built(optimizer)

    def before_update(self, optimizer: Any) -> None:
        steps, optimizers, inside_a_phase = self._steps, self._optimizers, self.busy
        if not (inside_a_phase or steps.may_guess(True)):
            return
        guess = steps.innermost
        if not (inside_a_phase or (guess and guess.trains)):
            guess = steps.training_step()
        if not guess or (inside_a_phase and guess.state < LEARNING):
            return
        if guess.new_models and optimizers.built_since_update and not guess.ran_known_model:
            steps.begin_trial(guess.timeline, guess.new_models)
        is_a_surprise = optimizers.note_update(optimizer)
        if is_a_surprise and TRAIN in guess.timeline.first_numbers and not (guess.updated or guess.datasets):
            steps.end_innermost()  # this update belongs to the last step, which ended too early to count it again
            return
        key = key_of(optimizer)
        if key in guess.updated and guess.state is LEARNING:
            steps.note_repeated_update(guess)
        guess.updated.add(key)
        guess.state = UPDATED
        if not (inside_a_phase or guess.is_updating):
            guess.is_updating = True
            OPTIMIZER.open()

    def after_update(self, optimizer: Any) -> None:
        guess = self._steps.innermost
        # Otherwise this is an outer call for an update that has been seen.
        if guess and guess.is_updating and not self.busy and get_ident() == guess.timeline.thread:
            OPTIMIZER.close()
            guess.state, guess.is_updating = UPDATED, False
            if not guess.datasets:
                self._steps.move_on_if_complete(guess)
