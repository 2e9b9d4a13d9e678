"""Profiling for PyTorch that can stay switched on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchprobe.common.version import __version__ as __version__

if TYPE_CHECKING:
    from torchprobe.events import Listener as Listener
    from torchprobe.events import Step as Step
    from torchprobe.launch.supervisor import relaunch_under_nsys as relaunch_under_nsys
    from torchprobe.memory.watch import watch_oom as watch_oom
    from torchprobe.nsight.window import capture as capture
    from torchprobe.options import Memory as Memory
    from torchprobe.options import Nsight as Nsight
    from torchprobe.options import Trace as Trace
    from torchprobe.probe import Probe as Probe
    from torchprobe.probe import step as step
    from torchprobe.recording.spans import mark as mark
    from torchprobe.recording.spans import span as span
    from torchprobe.recording.stepping import count as count

# Loaded on first use, so that the command line and the reports never import torch.
_HOMES = {
    "Listener": "events",
    "Memory": "options",
    "Nsight": "options",
    "Probe": "probe",
    "Step": "events",
    "Trace": "options",
    "capture": "nsight.window",
    "count": "recording.stepping",
    "mark": "recording.spans",
    "relaunch_under_nsys": "launch.supervisor",
    "span": "recording.spans",
    "step": "probe",
    "watch_oom": "memory.watch",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'torchprobe' has no attribute {name!r}")
        if name == "relaunch_under_nsys":
            return _load(name)
        # First, because `torchprobe run` attaches as torch loads and must find none of our modules half loaded.
        import_module("torch")
        globals().update({export: _load(export) for export in _HOMES})
        globals().pop("__getattr__", None)  # Python's fast attribute lookup skips a module that has one
        return globals()[name]

    def _load(name: str) -> Any:
        return getattr(import_module(f"torchprobe.{_HOMES[name]}"), name)

    def load_ipython_extension(shell: Any) -> None:
        """`%load_ext torchprobe` adds the cell magic `%%torchprobe`."""
        import_module("torchprobe.launch.notebook").load_ipython_extension(shell)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
