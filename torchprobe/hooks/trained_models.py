"""The modules that a loop trains, whose mode tells evaluation from training."""

from weakref import WeakSet

from torch import nn

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class TrainedModels:
    def __init__(self) -> None:
        self.called: WeakSet[nn.Module] = WeakSet()
        """Those that have run in training mode, with gradients on."""
        self._switched: WeakSet[nn.Module] = WeakSet()

    def add(self, module: nn.Module) -> None:
        self.called.add(module)
        # A script may call `eval()` only on the model inside a wrapper, and never does on a loss function.
        if isinstance(module, _WRAPPERS):
            self.add(module.module)
        elif any(parameter.requires_grad for parameter in module.parameters()):
            self._switched.add(module)

    def in_eval_mode(self) -> bool:
        return bool(self._switched) and not any(model.training for model in self._switched)
