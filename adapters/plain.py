"""Plain PyTorch loops."""

from typing import Any

import torch

from torchprobe.common.patches import Handle
from torchprobe.errors import OptionError
from torchprobe.hooks.annotations import annotate_methods
from torchprobe.hooks.phases import mark_phases
from torchprobe.options import disabled_from_outside


def instrument(model: torch.nn.Module, *optimizers: Any, optimizer: Any = None, modules: bool = False) -> Handle:
    """Mark the `forward`, `backward` and `optimizer` phases. `modules` adds a range per layer, named by its path.

    Pass the model that the loop calls: the result of `torch.compile` or DDP, not the module inside.
    """
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"instrument takes a torch.nn.Module first, not {type(model).__name__}.")
    groups = (given if isinstance(given, list | tuple) else [given] for given in (*optimizers, optimizer) if given)
    return (
        Handle() if disabled_from_outside() else mark_phases(model, [one for group in groups for one in group], modules)
    )


def annotate(target: Any, *methods: str, domain: str | None = None) -> Handle:
    """Put a range named `Class.method` around these methods of a class or one object, or functions of a module."""
    if not methods:
        raise OptionError('annotate needs the names of methods, as in annotate(dataset, "__getitem__").')
    return Handle() if disabled_from_outside() else annotate_methods(target, methods, domain)
