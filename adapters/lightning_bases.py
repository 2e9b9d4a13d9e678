"""Lightning comes as two packages with distinct classes. Ours derive from each one that the script has imported."""

import importlib
import sys
from typing import Any

from torchprobe.adapters.extras import installed

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_found = installed("lightning", *_PACKAGES)
_in_use = [
    importlib.import_module(_PACKAGES[name]) for name in [name for name in _found if name in sys.modules] or _found
]

Callback: Any = type("Callback", tuple(package.Callback for package in _in_use), {})
Profiler: Any = type("Profiler", tuple(package.profilers.Profiler for package in _in_use), {})
