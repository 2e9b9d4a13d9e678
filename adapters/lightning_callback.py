"""Lightning's callback hooks, as step events."""

from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling
from torchprobe.adapters import lightning_private as private
from torchprobe.adapters.lightning_bases import Callback

from torchprobe.adapter import Adapter
from torchprobe.common.torch_private import never_compiled
from torchprobe.events import TRAIN, VALIDATION
from torchprobe.hooked_steps import HookedSteps
from torchprobe.hooks.checkpoints import as_checkpoint
from torchprobe.hooks.torch_calls import hook_updates
from torchprobe.recording.spans import BACKWARD, FORWARD, OPTIMIZER, mark

_STAGES = {"sanity_check": "sanity", "validate": VALIDATION}
_TUNE = "tune"


def _stage(trainer: Any) -> str:
    stage = str(trainer.state.stage.value)
    return _STAGES.get(stage, stage)


class ProbeCallback(Adapter, Callback):
    """Takes the options of `tp.Probe`. Metrics go to the Trainer's loggers."""

    _attached: HookedSteps | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if steps := self.attach_steps(trainer.global_rank, trainer.world_size, trainer.loggers):
            steps.start_range("setup", "init")
            if stage == "fit":
                steps.timeline.note_model(pl_module)
            tuner = private.tuner_among(trainer.callbacks)
            private.before_each_fetch(steps, trainer, partial(self._before_fetch, trainer, tuner))
            steps.patch(type(trainer), "save_checkpoint", as_checkpoint)
            if not pl_module.automatic_optimization:  # `training_step` carries on after each update
                hook_updates(steps, lambda _: None, lambda _: steps.phase(FORWARD))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        mark(type(exception).__name__, domain="error")
        self.close(exception)

    def _before_fetch(self, trainer: Any, tuner: Any) -> None:
        if not (steps := self._attached):
            return
        if tuner and tuner not in trainer.callbacks:  # it has set the callbacks aside, so this is the only hook
            steps.end(_TUNE)
            steps.batch_started(_TUNE)
            steps.phase(None)
        elif trainer.training:
            steps.fetching(TRAIN, private.logger_step(trainer))
        else:
            steps.fetching(_stage(trainer))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        if steps := self._attached:
            steps.batch_started(TRAIN, private.logger_step(trainer), batch)

    @never_compiled
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if not is_dynamo_compiling() and (steps := self._attached):
            steps.phase(BACKWARD)

    @never_compiled
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if not is_dynamo_compiling() and (steps := self._attached):
            steps.phase(None if pl_module.automatic_optimization else FORWARD)

    @never_compiled
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if not is_dynamo_compiling() and (steps := self._attached):
            steps.phase(OPTIMIZER)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if steps := self._attached:
            if private.is_accumulating(trainer):
                steps.batch_ended()
            else:
                steps.end(TRAIN)

    def _on_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        if steps := self._attached:
            steps.batch_started(_stage(trainer), None, batch)

    def _on_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if steps := self._attached:
            steps.end(_stage(trainer))

    def _on_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if steps := self._attached:
            steps.end(_TUNE)
            steps.end_range("setup", "init")
            steps.start_range("epoch", _stage(trainer), trainer.current_epoch)
            steps.epoch_started(trainer.train_dataloader if trainer.training else None)

    def _on_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if steps := self._attached:
            steps.end(_stage(trainer))
            steps.end_range("epoch", _stage(trainer))

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_batch_end
    on_train_epoch_start = on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _on_epoch_start
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _on_epoch_end

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if steps := self._attached:  # a run that resumes in mid-epoch has no `on_train_epoch_start`
            steps.end(_TUNE)
            steps.end_range("setup", "init")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        mark("save", domain="checkpoint")

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        mark("load", domain="checkpoint")
