"""The listeners that a Probe has, given its options."""

from torchprobe.events import Listener
from torchprobe.listeners.device_timer import DeviceTimer
from torchprobe.listeners.garbage import GarbageCollections
from torchprobe.listeners.ready_made import ReadyMadeRanges
from torchprobe.listeners.recorder import Recorder
from torchprobe.listeners.slow import SlowSteps
from torchprobe.listeners.stats import DeviceStats
from torchprobe.listeners.trace import TraceWindows
from torchprobe.listeners.triggers import Triggers
from torchprobe.memory.cycle_listener import CycleFinder
from torchprobe.memory.listener import MemoryWatcher
from torchprobe.nsight.listener import CaptureWindows
from torchprobe.options import Options
from torchprobe.publish.listener import Publisher


def built_in_listeners(options: Options) -> list[Listener]:
    """Outermost first. So the recorder sees what all the others add to a step, and the timer sees only the step."""
    listeners = [Recorder(), Publisher(), Triggers(), GarbageCollections()]
    if options.ranges:
        listeners.append(ReadyMadeRanges())
    if any(schedule.slow_stages for schedule in options.schedules.values()):
        listeners.append(SlowSteps())
    if options.memory and options.memory.cycles:
        listeners.append(CycleFinder())
    return [*listeners, MemoryWatcher(), CaptureWindows(), TraceWindows(), DeviceStats(), DeviceTimer()]
