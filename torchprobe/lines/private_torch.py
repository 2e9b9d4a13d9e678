"""The private parts of torch that the listeners in this folder rely on."""

import sys
from typing import Any

DEVICE_SYNCHRONIZERS = frozenset(("_cuda_synchronize", "_accelerator_synchronizeDevice", "Event.synchronize"))
"""The qualified names of the built-in functions that wait for the GPU and raise no warning in sync debug mode."""


def compilation_records() -> list[Any]:
    """What torch.compile remembers of its latest compilations, oldest first. This does not import it."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    return list(read())
