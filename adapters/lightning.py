"""Lightning's Trainer, as `lightning` or as `pytorch_lightning`."""

from torchprobe.adapters.lightning_callback import ProbeCallback
from torchprobe.adapters.lightning_profiler import ProbeProfiler
from torchprobe.adapters.lightning_unlisted import follow_every_trainer

__all__ = ["ProbeCallback", "ProbeProfiler", "follow_every_trainer"]
