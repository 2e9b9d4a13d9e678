"""Lightning's Trainer, as `lightning` or as `pytorch_lightning`."""

from torchprobe.adapters.lightning_callback import ProbeCallback
from torchprobe.adapters.lightning_profiler import ProbeProfiler

__all__ = ["ProbeCallback", "ProbeProfiler"]
