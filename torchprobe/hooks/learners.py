"""What has been seen of a loop's models and optimizers. It tells training from evaluation, and trials apart."""

import weakref
from enum import Enum, auto
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchprobe.common.torch_private import gradient_state, has_parameters, live_optimizers

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_STEPS_THAT_MAKE_A_HELPER = 3
_MAX_GRAPH_NODES = 10_000
_VALUES_COMPARED = 16


class Role(Enum):
    NO_WEIGHTS = auto()
    """A loss, a metric or a transform."""
    UNKNOWN = auto()
    TRAINED = auto()
    HELPER = auto()
    """It runs without gradients in every training step, as a teacher does."""


class Model:
    """One module that the loop calls directly."""

    __slots__ = ("evaluated_before", "is_loss", "is_part", "is_trainable", "reference", "role", "steps_in_a_row")

    def __init__(self, module: nn.Module, table: dict[int, Model], caller: FrameType | None) -> None:
        self.reference = weakref.ref(module, partial(table.pop, id(module)))  # no Python runs in the finalizer
        self.role = Role.UNKNOWN if has_parameters(module) else Role.NO_WEIGHTS
        self.is_trainable = has_parameters(module, trainable=True)
        self.is_loss = self.role is Role.NO_WEIGHTS and type(module).__name__.endswith("Loss")
        self.is_part = self.role is Role.UNKNOWN and caller is not None and _is_a_method_of_another(caller, module)
        """It is a layer of a model that was entered through a method, such as `decode` or `forward`, not by a call."""
        self.evaluated_before, self.steps_in_a_row = -1, 0

    def note_evaluation(self, next_training_step: int) -> None:
        """A model that is evaluated before each of several training steps in a row is a helper."""
        if next_training_step != self.evaluated_before:
            follows = next_training_step == self.evaluated_before + 1
            self.evaluated_before, self.steps_in_a_row = next_training_step, self.steps_in_a_row * follows + 1
            if self.steps_in_a_row >= _STEPS_THAT_MAKE_A_HELPER and self.role is Role.UNKNOWN:
                self.role = Role.HELPER


def _is_a_method_of_another(caller: FrameType, module: nn.Module) -> bool:
    """It goes by the classes in the caller's file, since reading a frame's variables would keep their values alive."""
    code = caller.f_code
    if code.co_varnames[:1] != ("self",):
        return False
    classes = [value for value in list(caller.f_globals.values()) if issubclass(type(value), type)]
    owners = [
        one for one in classes if issubclass(one, nn.Module) and one is not nn.Module and code.co_name in vars(one)
    ]
    return any(owner not in type(module).__mro__ for owner in owners)


class Models:
    """The modules that the loop has called directly, and whether those that train are in eval mode now."""

    def __init__(self) -> None:
        self.by_id: dict[int, Model] = {}
        self.any_trained = False
        self._switched: list[weakref.ref[nn.Module]] = []

    def add(self, module: nn.Module, caller: FrameType | None = None) -> Model:
        model = self.by_id[id(module)] = Model(module, self.by_id, caller)
        return model

    def note_training(self, module: nn.Module) -> None:
        (self.by_id.get(id(module)) or self.add(module)).role = Role.TRAINED
        self.any_trained = True
        # A script may call `eval()` only on the model inside a wrapper.
        if issubclass(type(module), _WRAPPERS):
            self.note_training(vars(module)["_modules"]["module"])
        else:
            self._switched = [*(one for one in self._switched if one() is not None), weakref.ref(module)]

    def start_trial(self, fresh: tuple[Model, ...]) -> None:
        """Forget the earlier trial's models, which may live on in training mode."""
        self._switched = []
        for model in fresh:
            if (module := model.reference()) is not None:
                self.note_training(module)

    def in_eval_mode(self) -> bool:
        found = False
        for reference in self._switched:
            if (module := reference()) is not None:
                if module.training:
                    return False
                found = True
        return found


class Optimizers:
    """The optimizers that have to step before a training step is complete. Each is known by its `param_groups`,
    which a wrapper shares with the optimizer inside it."""

    def __init__(self) -> None:
        self._expected = [weakref.ref(optimizer) for optimizer in live_optimizers()]
        self.any_seen = bool(self._expected)
        self.built_since_update: list[weakref.ref[Any]] = []
        self.watched_weight: WatchedWeight | None = None
        """What stands in for an optimizer while none has been seen."""

    def note_built(self, optimizer: object) -> None:
        self.any_seen = True
        if not any(known() is optimizer for known in self._expected):
            self._expected = [*(one for one in self._expected if one() is not None), weakref.ref(optimizer)]
            self.built_since_update = [*self.built_since_update[-1000:], self._expected[-1]]

    def note_update(self, optimizer: object) -> bool:
        """Returns whether this optimizer comes as a surprise, since it was built before we were watching."""
        self.any_seen, self.built_since_update = True, []
        for known in self._expected:
            if known() is optimizer:
                return False
        key = key_of(optimizer)
        if any(key_of(known()) == key for known in self._expected):
            return False
        self._expected = [*self._expected, weakref.ref(optimizer)]
        return len(self._expected) > 1

    def keep_only_the_new(self) -> None:
        """Stop waiting for those that were built before the last update."""
        self._expected, self.built_since_update = self.built_since_update, []

    def keep_only(self, updated: set[int]) -> None:
        self._expected = [known for known in self._expected if key_of(known()) in updated]

    def all_among(self, updated: set[int]) -> bool:
        for known in self._expected:
            if (optimizer := known()) is not None and key_of(optimizer) not in updated:
                return False
        return True


def key_of(optimizer: object) -> int:
    return id(getattr(optimizer, "param_groups", None))


class WatchedWeight:
    """One weight of a loop that has no optimizer. Its update shows as a change to it, or to its gradient."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._reference = weakref.ref(weight)
        self._state: object = None

    @classmethod
    def behind(cls, losses: Any, inputs: Any) -> WatchedWeight | None:
        """The first of `inputs`, or else the leaf that is nearest to the loss."""
        if inputs and type(inputs[0]) in (torch.Tensor, nn.Parameter) and inputs[0].is_leaf:
            return cls(inputs[0])
        nodes = [loss.grad_fn for loss in losses if type(loss) is torch.Tensor]
        for node in nodes:
            if type(node).__name__ == "AccumulateGrad":
                return cls(node.variable)  # type: ignore[union-attr]
            if node is not None and len(nodes) < _MAX_GRAPH_NODES:
                nodes += [following for following, _ in node.next_functions]
        return None

    def _read(self) -> object:
        weight = self._reference()
        if weight is None:
            return None
        # A change through `.data` counts nowhere. On a CPU the values can be compared for nothing.
        readable = type(weight) in (torch.Tensor, nn.Parameter) and weight.is_cpu and weight.is_contiguous()
        return gradient_state(weight), readable and repr(weight.detach().view(-1)[:_VALUES_COMPARED].tolist())

    def remember(self) -> None:
        self._state = self._read()

    @property
    def is_gone(self) -> bool:
        return self._reference() is None

    def has_changed(self) -> bool:
        return self._read() != self._state
