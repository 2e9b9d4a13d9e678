"""The Hugging Face Trainer: `Trainer(callbacks=[ProbeCallback()])`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchprobe.adapters.extras import installed

from torchprobe.adapter import GuessingAdapter
from torchprobe.common.patches import Handle
from torchprobe.events import TRAIN
from torchprobe.hooks.checkpoints import as_checkpoint
from torchprobe.log import harmless
from torchprobe.recording.spans import mark

installed("huggingface", "transformers")

import transformers  # noqa: E402

_SAVE_CHECKPOINT = "_save_checkpoint"  # private, and the only call that holds all of a checkpoint's files


class ProbeCallback(GuessingAdapter, transformers.TrainerCallback):
    """Takes the options of `tp.Probe`. A step's number is the Trainer's `global_step` before it."""

    _framework_ends_steps = True

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if (timeline := self.attach(args.process_index, args.world_size)) and self._attached:
            timeline.next_numbers[TRAIN] = state.global_step
            timeline.note_model(model)
            self._attached.hooks.patch(transformers.Trainer, _SAVE_CHECKPOINT, as_checkpoint)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._attached:
            self._attached.end_step()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        mark("checkpoint saved", domain="checkpoint")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close()


def _with_an_unlisted_callback(call_event: Callable[..., Any]) -> Callable[..., Any]:
    following: dict[int, ProbeCallback] = {}

    def wrapper(handler: Any, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        with harmless("following the Trainer"):
            if event == "on_train_begin" and not any(isinstance(one, ProbeCallback) for one in handler.callbacks):
                for forsaken in following.values():  # the Trainer has no hook for an exception
                    forsaken.close()
                following.clear()
                following[id(handler)] = ProbeCallback.following()
            if event in vars(ProbeCallback) and (callback := following.get(id(handler))):
                getattr(callback, event)(args, state, control, model=handler.model)
        return call_event(handler, event, args, state, control, **kwargs)

    return wrapper


def follow_every_trainer(handle: Handle, trainer_module: ModuleType) -> None:
    """For `torchprobe run`: each Trainer feeds the running Probe, and its list of callbacks stays as it is."""
    handle.patch(trainer_module.CallbackHandler, "call_event", _with_an_unlisted_callback)
