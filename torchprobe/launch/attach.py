"""Attaches a Probe to a script that has never heard of one, and to the ranks that it starts.

Nothing is imported for the script: it may want to set variables before it imports torch.
"""

import multiprocessing.spawn
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from torchprobe import options
from torchprobe.common.patches import Handle
from torchprobe.log import harmless
from torchprobe.nsight.session import current_session
from torchprobe.rundir import ranks

_patches = Handle()


def attach(flags: dict[str, str], job: ranks.Job, relaunch: list[str], is_worker: bool = False) -> None:
    """`relaunch` is the command that takes the place of `python` for a rank that is started as a new program."""
    current_session()
    options.flags.update(flags)
    ranks.inherited_job = job
    if options.disabled_from_outside():
        return
    _patches.patch(multiprocessing.spawn, "get_preparation_data", partial(_also_attach, (flags, job, relaunch, True)))
    _after_import("torch", lambda _: _start_probe(is_worker))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        _after_import(package, partial(_give_trainers_a_callback, "lightning"))
    for package in ("lightning.fabric", "lightning_fabric"):
        _after_import(f"{package}.strategies.launchers.subprocess_script", partial(_relaunch_ranks_with, relaunch))
    _after_import("transformers.trainer", partial(_give_trainers_a_callback, "huggingface"))


def _after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    def guarded(module: ModuleType) -> None:
        with harmless(f"attaching to {name}"):
            action(module)

    register_post_import_hook(guarded, name)


def _start_probe(is_worker: bool) -> None:
    from torchprobe.launch.unmarked import watch_unmarked_loop

    watch_unmarked_loop(may_have_no_steps=is_worker)


class _AttachWhenUnpickled:
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return attach, self._arguments


def _also_attach(arguments: tuple[Any, ...], prepare: Callable[[str], dict[str, Any]]) -> Callable[[str], Any]:
    def wrapper(name: str) -> dict[str, Any]:
        if (state := sys.modules.get("torchprobe.recording.state")) and state.now.timeline:
            state.now.timeline.delegated = True
        return {**prepare(name), "torchprobe": _AttachWhenUnpickled(arguments)}

    return wrapper


def _give_trainers_a_callback(adapter: str, module: ModuleType) -> None:
    def wrap(init: Callable[..., None]) -> Callable[..., None]:
        def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> None:
            init(trainer, *args, **kwargs)
            with harmless("attaching to the Trainer"):
                import_module(f"torchprobe.adapters.{adapter}").ProbeCallback.following().add_to(trainer)

        return wrapper

    _patches.patch(module.Trainer, "__init__", wrap)


def _relaunch_ranks_with(relaunch: list[str], launcher: ModuleType) -> None:
    from torchprobe.adapters.lightning_private import replace_python_in_rank_commands

    replace_python_in_rank_commands(_patches, launcher, relaunch)
