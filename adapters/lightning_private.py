"""The private parts of Lightning that we rely on."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from torchprobe.common.patches import Handle, Wrap
from torchprobe.common.torch_private import never_compiled, transparent_wrapper
from torchprobe.log import warn_of_failure

HookChooser = Callable[[Any, str], Callable[..., None] | None]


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


def package_of(trainer: Any) -> str:
    module = next(kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))
    return module.removesuffix(".trainer.trainer")


def tuner_among(callbacks: list[Any]) -> Any:
    """A tuner replaces `trainer.callbacks` while it works, so it is missing from there for just that long."""
    names = {"LearningRateFinder", "BatchSizeFinder"}
    return next((one for one in callbacks if any(kind.__name__ in names for kind in type(one).__mro__)), None)


def before_callback_hooks(handle: Handle, package: str, hook_for: HookChooser) -> None:
    """Each time that a Trainer calls its callbacks, first call the hook that `hook_for(trainer, name)` gives."""
    calls = importlib.import_module(f"{package}.trainer.call")
    handle.patch(calls, "_call_callback_hooks", _calling_first(hook_for, None))
    for name in ("on_save_checkpoint", "on_load_checkpoint"):
        handle.patch(calls, f"_call_callbacks_{name}", _calling_first(hook_for, name))


@cache
def _calling_first(hook_for: HookChooser, only_name: str | None) -> Wrap:
    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        @transparent_wrapper
        def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> None:
            if not is_dynamo_compiling():
                call_hook(trainer, args, kwargs)
            original(trainer, *args, **kwargs)

        return wrapper

    @never_compiled
    def call_hook(trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, args = (only_name, args) if only_name else (args[0], args[1:])
        # The end of an epoch comes twice: for the callbacks that monitor a metric, and first for the others.
        if (hook := hook_for(trainer, name)) and not kwargs.get("monitoring_callbacks"):
            keywords = (
                {key: value for key, value in kwargs.items() if key != "monitoring_callbacks"} if kwargs else kwargs
            )
            try:
                hook(trainer, trainer.lightning_module, *args, **keywords)
            except Exception as error:
                warn_of_failure("following the Trainer", error)

    return wrap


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
