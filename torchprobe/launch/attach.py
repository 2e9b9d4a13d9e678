"""Attaches a Probe to code that has never heard of one, and to the ranks that it starts.

Nothing is imported for the script: it may want to set variables before it imports torch.
"""

import multiprocessing.spawn
import pickle
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from threading import get_ident
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from torchprobe import options
from torchprobe.common.patches import Handle
from torchprobe.common.thread_stacks import stack_of
from torchprobe.launch import module_names
from torchprobe.log import harmless
from torchprobe.nsight.session import current_session
from torchprobe.rundir import ranks

# These are otherwise imported when they are first needed, and by then a name that clashes is the script's.
_IMPORTED_LATE = ("torchprobe.report.summary", "torchprobe.analysis.snapshot", "fsspec", "pynvml")


class Attachment:
    """Starts a Probe once torch is imported, and gives each framework's Trainer a callback."""

    def __init__(self, may_have_no_steps: bool) -> None:
        self.loop: Any = None
        """What `watch_unmarked_loop` returned, from the moment that torch is imported."""
        self.patches = Handle()
        self._is_closed = False
        self.after_import("torch", lambda _: self._start_probe(may_have_no_steps))
        for package in ("lightning.pytorch", "pytorch_lightning"):
            self.after_import(package, partial(self._give_trainers_a_callback, "lightning"))
        self.after_import("transformers.trainer", partial(self._give_trainers_a_callback, "huggingface"))

    def after_import(self, name: str, action: Callable[[ModuleType], None]) -> None:
        def guarded(module: ModuleType) -> None:
            if not self._is_closed:
                with harmless(f"attaching to {name}"):
                    action(module)

        register_post_import_hook(guarded, name)

    def close(self, error: BaseException | None) -> None:
        self._is_closed = True
        self.patches.remove()
        if self.loop:
            self.loop.close(error)

    def _start_probe(self, may_have_no_steps: bool) -> None:
        with module_names.own_imports():
            from torchprobe.launch.unmarked import watch_unmarked_loop

            for name in _IMPORTED_LATE if module_names.clashes else ():
                import_module(name)
            self.loop = watch_unmarked_loop(may_have_no_steps)

    def _give_trainers_a_callback(self, adapter: str, module: ModuleType) -> None:
        import_module(f"torchprobe.adapters.{adapter}").follow_every_trainer(self.patches, module)


def attach(flags: dict[str, str], job: ranks.Job, relaunch: list[str], is_worker: bool = False) -> None:
    """Attach for the life of this process, and to its spawned workers.

    `relaunch` is the command that takes the place of `python` for a rank that is started as a new program.
    """
    current_session()
    options.flags.update(flags)
    ranks.inherited_job = job
    if options.disabled_from_outside():
        return
    attachment = Attachment(may_have_no_steps=is_worker)
    attach_worker = pickle.dumps(partial(attach, flags, job, relaunch, is_worker=True))
    attachment.patches.patch(multiprocessing.spawn, "get_preparation_data", partial(_also_call, attach_worker))
    for package in ("lightning.fabric", "lightning_fabric"):
        launcher = f"{package}.strategies.launchers.subprocess_script"
        attachment.after_import(launcher, partial(_relaunch_ranks_with, attachment.patches, relaunch))


class _CalledWhenUnpickled:
    def __init__(self, pickled_function: bytes) -> None:
        self._pickled_function = pickled_function

    def __reduce__(self) -> tuple[Any, ...]:
        return module_names.call_in_new_worker, (module_names.script_folder, self._pickled_function)


def _also_call(pickled_function: bytes, prepare: Callable[[str], dict[str, Any]]) -> Callable[[str], Any]:
    """A spawned worker unpickles what `prepare` returns before it does anything else."""

    def wrapper(name: str) -> dict[str, Any]:
        # A loader's worker needs no Probe, and would pay for one in every epoch. Clashing names still need our care.
        if _is_starting_a_loader() and not module_names.clashes:
            return prepare(name)
        if (state := sys.modules.get("torchprobe.recording.state")) and state.now.timeline:
            state.now.timeline.delegated = True
        return {**prepare(name), "torchprobe": _CalledWhenUnpickled(pickled_function)}

    return wrapper


def _is_starting_a_loader() -> bool:
    return any(file.endswith("torch/utils/data/dataloader.py") for file, _, _ in stack_of(get_ident()))


def _relaunch_ranks_with(patches: Handle, relaunch: list[str], launcher: ModuleType) -> None:
    from torchprobe.adapters.lightning_private import replace_python_in_rank_commands

    replace_python_in_rank_commands(patches, launcher, relaunch)
