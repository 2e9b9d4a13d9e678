"""The Hugging Face Trainer: `Trainer(callbacks=[ProbeCallback()])`."""

from typing import Any

from torchprobe.adapters.extras import installed

from torchprobe.adapter import GuessingAdapter
from torchprobe.events import TRAIN
from torchprobe.recording.spans import mark

installed("huggingface", "transformers")

from transformers import TrainerCallback  # noqa: E402


class ProbeCallback(GuessingAdapter, TrainerCallback):
    """Takes the options of `tp.Probe`. A step's number is the Trainer's `global_step` before it."""

    _framework_ends_steps = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if timeline := self.attach(args.process_index, args.world_size):
            timeline.next_numbers[TRAIN] = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attached:
            self._attached.end_step()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        mark("checkpoint saved", domain="checkpoint")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close()

    def add_to(self, trainer: Any) -> None:
        """Unless the Trainer has a ProbeCallback."""
        if not any(isinstance(callback, ProbeCallback) for callback in trainer.callback_handler.callbacks):
            trainer.add_callback(self)
