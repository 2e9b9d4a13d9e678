"""Gives a Trainer a ProbeCallback that is not listed, so that `trainer.callbacks` stays as the user made it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from torchprobe.adapters import lightning_private as private
from torchprobe.adapters.lightning_callback import ProbeCallback

from torchprobe.common.patches import Handle
from torchprobe.log import harmless

_patches = Handle()
_chosen: WeakKeyDictionary[Any, ProbeCallback] = WeakKeyDictionary()


class _Unlisted:
    """Trainers run one at a time, or one inside another's hook."""

    def __init__(self) -> None:
        self.every_trainer = False
        self._hooks_by_trainer: dict[int, dict[str, Callable[..., None]]] = {}
        self._tuners: dict[int, Any] = {}

    def hook_for(self, trainer: Any, name: str) -> Callable[..., None] | None:
        if name == "setup":
            with harmless("attaching to the Trainer"):
                self._choose(trainer)
        if name in ("teardown", "on_exception"):
            self._tuners.pop(id(trainer), None)
            return self._hooks_by_trainer.pop(id(trainer), {}).get(name)
        hooks = self._hooks_by_trainer.get(id(trainer))
        if not hooks and name == "on_save_checkpoint":  # a script may save after `fit` has returned
            return getattr(self._callback_for(trainer), name, None)
        tuner = self._tuners.get(id(trainer))
        # While the tuner has set the callbacks aside, a listed one would hear nothing either.
        return hooks.get(name) if hooks and not (tuner and tuner not in trainer.callbacks) else None

    def _callback_for(self, trainer: Any) -> ProbeCallback | None:
        if any(isinstance(listed, ProbeCallback) for listed in trainer.callbacks):
            return None
        return _chosen.get(trainer) or (ProbeCallback.following() if self.every_trainer else None)

    def _choose(self, trainer: Any) -> None:
        self._hooks_by_trainer.pop(id(trainer), None)
        if callback := self._callback_for(trainer):
            names = (name for name in vars(ProbeCallback) if name.startswith("on_") or name in ("setup", "teardown"))
            self._hooks_by_trainer[id(trainer)] = {name: getattr(callback, name) for name in names}
            self._tuners[id(trainer)] = private.tuner_among(trainer.callbacks)


_unlisted = _Unlisted()


def add_unlisted(trainer: Any, callback: ProbeCallback) -> None:
    """Unless the Trainer has a ProbeCallback of the user's."""
    _chosen[trainer] = callback
    private.before_callback_hooks(_patches, private.package_of(trainer), _unlisted.hook_for)


def follow_every_trainer(handle: Handle, package: ModuleType) -> None:
    """For `torchprobe run`: each Trainer of this package feeds the running Probe."""
    _unlisted.every_trainer = True
    handle.on_remove(setattr, _unlisted, "every_trainer", False)
    private.before_callback_hooks(handle, package.__name__, _unlisted.hook_for)
