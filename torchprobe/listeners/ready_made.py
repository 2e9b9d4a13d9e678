"""Keeps the ready-made ranges on while the Probe runs."""

from torchprobe.events import Listener
from torchprobe.hooks.ready_made import add_ready_made_ranges
from torchprobe.recording.run import Run


class ReadyMadeRanges(Listener):
    def on_start(self, run: Run) -> None:
        self._handle = add_ready_made_ranges()

    def on_close(self) -> None:
        self._handle.remove()
