"""The private parts of Lightning that we rely on."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torchprobe.common.patches import Handle
from torchprobe.log import warn_of_failure


def logger_step(trainer: Any) -> int | None:
    """The x value of the loggers: weight updates so far, however many optimizers each has."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", None)


def is_accumulating(trainer: Any) -> bool:
    try:
        return trainer.accumulate_grad_batches > 1 and bool(trainer.fit_loop._should_accumulate())
    except AttributeError as error:
        warn_of_failure("following gradient accumulation", error)
        return False


def trainer_of(profiler: Any) -> Any:
    return profiler._lightning_module.trainer


def _call_first(callback: Callable[[], None], original: Callable[[], None]) -> None:
    callback()
    original()


def before_each_fetch(handle: Handle, trainer: Any, callback: Callable[[], None]) -> None:
    """No callback hook comes before a batch is fetched."""
    training = trainer.fit_loop.epoch_loop
    for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        handle.patch(loop, "_on_before_fetch", lambda original: partial(_call_first, callback, original))


def replace_python_in_rank_commands(handle: Handle, launcher: ModuleType, replacement: list[str]) -> None:
    def replaced(command: list[str]) -> list[str]:
        return [*replacement, *command[1:]]

    def with_hydra(original: Callable[..., tuple[list[str], str]]) -> Callable[..., tuple[list[str], str]]:
        def wrapper(*args: Any, **kwargs: Any) -> tuple[list[str], str]:
            command, directory = original(*args, **kwargs)
            return replaced(command), directory

        return wrapper

    handle.patch(launcher, "_basic_subprocess_cmd", lambda original: lambda: replaced(original()))
    handle.patch(launcher, "_hydra_subprocess_cmd", with_hydra)
