"""Finds the steps and phases of a loop that marks none, from its fetches, forward passes and updates.

A training step runs from the first fetch after an update to the next such fetch. With no DataLoader it ends once every
optimizer has stepped. A batch that is only evaluated is a validation step.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import LOADER_NEXT, loader_length, loader_position, locate, never_compiled
from torchprobe.events import TRAIN, VALIDATION, Listener
from torchprobe.hooks.torch_calls import hook_updates, inside
from torchprobe.hooks.trained_models import TrainedModels
from torchprobe.recording.spans import Span, span
from torchprobe.recording.state import now
from torchprobe.recording.timeline import OpenStep, Timeline


class _Guess:
    """An open step, and what has been seen in it."""

    def __init__(self, timeline: Timeline, step: OpenStep) -> None:
        self.timeline, self.step = timeline, step
        self.datasets: dict[int, int] = {}
        """By the id of the iterator that fetched from each."""
        self.updated: set[int] = set()
        self.ran_forward = self.ran_backward = self.backward_since_update = False

    @property
    def learned(self) -> bool:
        return self.ran_backward or bool(self.updated)

    def end(self, next_follows: bool) -> None:
        worked = self.updated if self.step.stage == TRAIN else self.ran_forward
        self.timeline.end(self.step, not worked, next_follows)


class _Busy:
    """A phase during which module calls and fetches are details of it, not news."""

    def __init__(
        self, finder: StepFinder, name: str, then: Callable[[BaseException | None], None] | None = None
    ) -> None:
        self._finder, self._span, self._then = finder, span(name), then

    @never_compiled
    def __enter__(self) -> None:
        self._finder.busy = True
        self._exit_span = self._span.__exit__  # bound now, as `with` does
        self._span.__enter__()

    @never_compiled
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._finder.busy = False
        self._exit_span(kind, error, traceback)
        if self._then:
            self._then(error)


class StepFinder(Listener):
    """`get_timeline` gives the timeline to guess steps for, or None. With `ends_steps` off, call `end_step` instead."""

    def __init__(self, get_timeline: Callable[[], Timeline | None], ends_steps: bool = True) -> None:
        self.busy = False
        self._get_timeline, self._ends_steps = get_timeline, ends_steps
        self._train: _Guess | None = None
        self._validation: _Guess | None = None
        self._models = TrainedModels()
        self._training_datasets: set[int] = set()
        self._evaluating_iterator: int | None = None
        self._optimizers: set[int] | None = None
        self._measured: tuple[int, int | None] = 0, None
        """An iterator's id and length."""
        self._optimizer = span("optimizer")
        self._forward, self._backward = _Busy(self, "forward"), _Busy(self, "backward")
        self._lone_evaluation = _Busy(self, "forward", lambda _: self._end_validation())
        self._data = _Busy(self, "data", self._after_fetch)
        self._handle = Handle()
        self._handle.patch(torch.nn.Module, "__call__", inside(self._on_forward))
        self._handle.patch(torch.autograd, "backward", inside(self._on_backward))
        self._handle.patch(*locate(LOADER_NEXT), inside(self._on_fetch))
        self._handle.patch(torch, "save", inside(self._on_save))
        hook_updates(self._handle, self._before_update, self._after_update)

    def remove(self) -> None:
        self.end_step()
        self._get_timeline = lambda: None
        self._handle.remove()

    def last_no_longer_than(self, timeline: Timeline) -> None:
        timeline.listeners.add(self)
        self._handle.on_remove(timeline.listeners.remove, self)

    def on_close(self) -> None:
        self.remove()

    def end_step(self, next_follows: bool = False) -> None:
        self._end_validation()
        train, self._train = self._train, None
        if train and train.timeline is now.timeline:
            train.end(next_follows)

    def _end_validation(self) -> None:
        validation, self._validation = self._validation, None
        if validation and validation.timeline is now.timeline:
            validation.end(False)

    def _is_ours(self) -> bool:
        if self.busy or not (timeline := self._get_timeline()) or get_ident() != now.thread:
            return False
        return timeline.step is None or timeline.step.opened_by is self

    def _begin(self, stage: str) -> _Guess | None:
        timeline = self._get_timeline()
        step = timeline.begin(stage, None, self, True) if timeline else None
        if not (timeline and step):
            return None
        timeline.stop_guessing = self.end_step
        return _Guess(timeline, step)

    def begin_step(self) -> _Guess | None:
        if not (self._train and self._train.step.is_open and self._train.timeline is now.timeline):
            self._end_validation()
            self._train = self._begin(TRAIN)
        return self._train

    def _on_fetch(self, iterator: Any) -> _Busy | None:
        if not self._is_ours():
            return None
        dataset, position = loader_position(iterator)
        key, train = id(iterator), self._train
        self._end_validation()
        if position == 0:
            self._evaluating_iterator = None
        if position == 0 or key != self._measured[0]:
            self._measured = key, loader_length(iterator)
        exhausted = position == self._measured[1]
        # At position 0 it is a new iterator, even if it has an old one's id.
        if train and position > 0 and key in train.datasets and train.ran_forward and not train.learned:
            self._evaluating_iterator = key  # its last batch was only evaluated, though nothing said it would be
        if train and ((train.updated and self._ends_steps) or key == self._evaluating_iterator):
            self.end_step(next_follows=not exhausted)
        if exhausted:
            return None
        evaluating = key == self._evaluating_iterator or not torch.is_grad_enabled()
        if evaluating or (id(dataset) not in self._training_datasets and self._models.in_eval_mode()):
            if self._train and not self._train.learned:
                self.end_step()
            guess = self._validation = self._begin(VALIDATION)
        else:
            guess = self.begin_step()
        if not guess:
            return None
        guess.datasets[key] = id(dataset)
        if position == 0:
            guess.timeline.note("epoch_start")
        return self._data

    def _after_fetch(self, error: BaseException | None) -> None:
        if isinstance(error, StopIteration):
            self._end_validation()
            if self._train and not (self._train.ran_forward or self._train.ran_backward):
                self.end_step()

    def _on_forward(self, module: torch.nn.Module) -> _Busy | None:
        if not self._is_ours():
            return None
        learning, train = torch.is_grad_enabled(), self._train
        if self._validation:
            self._validation.ran_forward = True
            return self._forward
        if not learning and not module.training and module in self._models.called and self._models.in_eval_mode():
            if train and train.datasets and not train.learned:
                # The fetch that opened this step was for evaluation after all.
                self._evaluating_iterator = next(iter(train.datasets))
                self.end_step()
            self._validation = self._begin(VALIDATION)
            if self._validation:
                self._validation.ran_forward = True
            return self._lone_evaluation
        if learning:
            if train and train.updated and self._ends_steps and self._is_complete(train) and module.training:
                self.end_step()
            train = self.begin_step()
            if module.training and module not in self._models.called:
                self._models.add(module)
        if train:
            train.ran_forward = True
        return self._forward if train else None

    def _on_backward(self, _: object) -> _Busy | None:
        if not self._is_ours():
            return None
        if self._validation:  # training with the model in eval mode, or with gradients switched on late
            self._training_datasets.update(self._validation.datasets.values())
            self._validation.ran_forward, self._evaluating_iterator = False, None
        if train := self.begin_step():
            train.ran_backward = train.backward_since_update = True
            self._training_datasets.update(train.datasets.values())
        return self._backward

    def _on_save(self, _: object) -> Span | None:
        return span("checkpoint", domain="checkpoint") if self._is_ours() else None

    def _before_update(self, optimizer: Any) -> None:
        if self._is_ours() and (train := self.begin_step()):
            train.timeline.switch_phase(train.step, self._optimizer)

    def _after_update(self, optimizer: Any) -> None:
        train = self._train
        if not (train and train.step.switched_to and self._is_ours()):  # an outer call for an update already seen
            return
        train.timeline.switch_phase(train.step, None)
        key = id(optimizer.param_groups)  # a wrapper shares them with the optimizer inside it
        repeated = key in train.updated and train.backward_since_update and self._ends_steps
        if repeated:
            self._optimizers = train.updated  # the others are idle, or step less often
        train.updated.add(key)
        train.backward_since_update = False
        if not train.datasets and self._ends_steps and self._is_complete(train):
            self.end_step(next_follows=True)
            train.timeline.next_numbers[TRAIN] += repeated  # that step held two updates
            self.begin_step()

    def _is_complete(self, train: _Guess) -> bool:
        if self._optimizers is None:
            found = (found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer))
            self._optimizers = {id(getattr(optimizer, "param_groups", None)) for optimizer in found} - {id(None)}
        return self._optimizers <= train.updated
