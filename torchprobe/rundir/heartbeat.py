"""The heartbeat, `state.N.json`, which each rank rewrites while it runs, and the traces that lie beside it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from torchprobe.common.frames import Frame
from torchprobe.rundir.collectives import Collectives
from torchprobe.rundir.files import FORMAT

HEARTBEAT_FILE = "state.{attempt}.json"
FROZEN_FILE = ".frozen.{attempt}.txt"
"""Empty, unless the rank could run no Python for too long. It then has the stacks, in `faulthandler`'s layout."""
SIGTERM_FILE = ".sigterm.{attempt}.txt"
"""Empty, unless the rank got SIGTERM. It then has the stack, in the same layout."""
STACKS_FILE = "hang.txt"

DEFAULT_PATIENCE_SECONDS = 60.0
LONG_PAUSE_FACTOR = 10
"""How many times as long a compilation, a checkpoint or a busy start-up may take before it counts as a hang."""

Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Activity = Literal["collective", "rendezvous", "backward", "loader", "lock", "compile", "checkpoint", "listener"]
Cause = Literal["timeout", "lost_peer", "sticky_cuda", "worker_died", "shared_memory"]


class Place(Struct, omit_defaults=True):
    """Where the training thread stands."""

    stage: str | None = None
    step: int | None = None
    """The open step, or else the last one. None before the first."""
    in_step: bool = False
    phase: str | None = None
    frame: Frame | None = None
    """The innermost frame that is the user's own, or that of a library if there is none."""
    activity: Activity | None = None
    """What the frames below it are doing, where they show it."""
    name: str | None = None
    """Of the collective or the listener."""
    or_later: bool = False
    """The frame is newer than the step."""


class Hang(Struct, omit_defaults=True):
    place: Place
    worker_pid: int | None = None
    worker_frame: Frame | None = None
    """Where the loader worker stands that the rank waits for."""
    handling: str | None = None
    """The type of the exception that the thread is handling."""
    collectives: Collectives | None = None
    """None where the flight recorder is off."""
    uses_nccl: bool = False


class Stall(Struct):
    """A hang that ended."""

    place: Place
    seconds: Seconds
    was_waiting: bool
    """For another rank."""


class Failure(Struct, omit_defaults=True):
    """An exception, without its message, which may hold a secret."""

    type: str
    place: Place
    time_us: Count
    cause: Cause | None = None
    worker_signal: str | None = None


class Ending(Struct, omit_defaults=True):
    exit_code: int | None = None
    """None if the process went on after the Probe had closed, or did not say."""
    signal: str | None = None
    """The signal that a handler turned into the exception."""
    failure: Failure | None = None


class Limit(Struct):
    """What can run out on the host. `used_bytes` leaves out the cache that the kernel can take back."""

    name: Literal["cgroup", "machine", "/dev/shm"]
    used_bytes: Count
    limit_bytes: Annotated[int, Meta(gt=0, le=2**62)]

    @property
    def free_bytes(self) -> int:
        return max(self.limit_bytes - self.used_bytes, 0)


class HostMemory(Struct, omit_defaults=True):
    main_bytes: Count
    workers_bytes: Count = 0
    """What child processes add to it. A page that processes share counts once."""
    limit: Limit | None = None
    shared: Limit | None = None
    bytes_per_step: Annotated[float, Meta(ge=0, le=2**62)] | None = None
    """The recent growth of both together, if it is steady."""
    oom_kills: Count = 0
    """Processes of the rank's cgroup that the OOM killer has ended since the Probe started."""
    oom_counter: tuple[str, Count] | None = None
    """The file in which the kernel counts those, and its latest count."""


class Process(Struct):
    machine: str
    """Two processes that have the same one can see each other by their ids."""
    pid: Annotated[int, Meta(gt=0, lt=2**31)]
    start_ticks: int
    thread_id: int | None
    """Of the thread that trains."""


class Job(Struct):
    script: str | None
    host: str
    start_us: Count
    commit: str | None = None


class Heartbeat(Struct, omit_defaults=True):
    format: Annotated[int, Meta(ge=FORMAT, le=FORMAT)]
    world_size: Count
    job: Job
    process: Process
    time_us: Count
    place: Place
    idle_seconds: Seconds
    """Since the last progress."""
    patience_seconds: Seconds | None
    """How long that may last where the rank now stands. None for `hang_after=never`."""
    train_step: int | None = None
    step_seconds: Seconds | None = None
    """The recent time from one training step to the next."""
    traces_sigterm: bool = False
    memory: HostMemory | None = None
    gpu_bytes: Count | None = None
    hang: Hang | None = None
    stalls: list[Stall] = []
    ending: Ending | None = None
