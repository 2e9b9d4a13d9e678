"""The listeners that every Probe has."""

from torchprobe.events import Listener
from torchprobe.listeners.recorder import Recorder
from torchprobe.options import Options


def built_in_listeners(options: Options) -> list[Listener]:
    # Closing hooks run in reverse, so the recorder sees what all the others add to a step.
    return [Recorder()]
