"""Books the time in `torch.save` as a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchprobe.common.patches import Handle
from torchprobe.common.torch_private import OPEN_CHECKPOINT, locate, transparent_wrapper
from torchprobe.events import Listener, Run
from torchprobe.hooks.torch_calls import inside
from torchprobe.recording.pauses import CHECKPOINT
from torchprobe.recording.spans import span

as_checkpoint = inside(lambda _: span(CHECKPOINT, domain=CHECKPOINT))
"""The patch for a framework's own function that saves."""


def _while_open(open_writer: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    @transparent_wrapper
    def writer(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with span(CHECKPOINT, domain=CHECKPOINT), open_writer(*args, **kwargs) as opened:
            yield opened

    return writer


class CheckpointTimer(Listener):
    def on_start(self, run: Run) -> None:
        self._handle = Handle()
        self._handle.patch(*locate(OPEN_CHECKPOINT), _while_open)

    def on_close(self) -> None:
        self._handle.remove()

    on_fork = on_close
