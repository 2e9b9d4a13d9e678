"""Lightning Fabric: `Fabric(callbacks=[ProbeCallback()])`, and no other change to the loop."""

from typing import Any

from torch.compiler import is_dynamo_compiling
from torchprobe.adapters.extras import installed

from torchprobe.adapter import GuessingAdapter
from torchprobe.common.torch_private import never_compiled
from torchprobe.events import TRAIN
from torchprobe.rundir.ranks import current_rank

installed("lightning", "lightning", "lightning_fabric")


class ProbeCallback(GuessingAdapter):
    """Takes the options of `tp.Probe`. Fabric has no hook for the end, so it closes at exit or on `close()`."""

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        if not self.probe.timeline:
            self.attach(fabric.global_rank, fabric.world_size, fabric.loggers)

    @never_compiled
    def on_after_optimizer_step(self, strategy: Any, optimizer: Any) -> None:
        # `setup_module` calls no hook, so the first update may be the first that we hear of the job.
        if is_dynamo_compiling() or self.probe.has_started:
            return
        if timeline := self.attach(*current_rank()):
            timeline.next_numbers[TRAIN] += 1
