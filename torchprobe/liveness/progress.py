"""How long the training thread has gone without progress, and how long it may."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from threading import main_thread

from msgspec import structs

from torchprobe.common.processes import is_interactive
from torchprobe.events import TRAIN, Run, Step
from torchprobe.rundir.heartbeat import DEFAULT_PATIENCE_SECONDS, LONG_PAUSE_FACTOR, Place
from torchprobe.rundir.stack_dumps import Stack, is_ours

from .stacks import Placer, frames_of

STEPS_OF_PATIENCE = 10
_BUSY_CPU_SHARE = 0.1
_MAX_SEEN_STACKS = 10_000
_PACE_SECONDS = 30
_SHELLS = ("/IPython/", "/ipykernel/", "/_pyrepl/", "/marimo/")
_DEBUGGERS = ("/bdb.py", "/pydevd.py")


@dataclass
class Look:
    """The training thread at one moment."""

    thread_id: int | None
    stack: Stack
    place: Place
    idle_seconds: float
    patience_seconds: float

    @property
    def is_overdue(self) -> bool:
        return self.idle_seconds >= self.patience_seconds


class Progress:
    def __init__(self, run: Run) -> None:
        self.placer = Placer(run.options.listeners)
        self._run = run
        self._longest_step_ns = 0
        self._last_step: tuple[str, int] | None = None
        self._has_trained = self._is_in_long_pause = False
        self._paces: deque[tuple[int, int]] = deque(maxlen=_PACE_SECONDS)
        self._excused_until_ns = 0
        self._seen_stacks: set[int] = set()
        self._seen_since_ns = 0
        self._cpu_seconds = time.process_time()
        self._busy_ns = self._looked_ns = time.perf_counter_ns()

    def take_steps(self, steps: Sequence[Step]) -> None:
        last = steps[-1]
        self._longest_step_ns = max(self._longest_step_ns, *map(attrgetter("duration_ns"), steps))
        self._last_step = last.stage, last.number
        self._has_trained = self._has_trained or any(step.stage == TRAIN for step in steps)
        end_ns = last.start_ns + last.duration_ns
        if last.stage == TRAIN and (not self._paces or end_ns - self._paces[-1][1] > 1e9):
            self._paces.append((last.number, end_ns))

    @property
    def has_begun(self) -> bool:
        return bool(self._last_step or self._run.step)

    @property
    def train_step(self) -> int | None:
        """The open training step, or else the last one."""
        step = self._run.step
        if step and step.stage == TRAIN:
            return step.number
        return max(self._run.next_number(TRAIN) - 1, 0) if self._has_trained else None

    @property
    def step_seconds(self) -> float | None:
        paces = tuple(self._paces)
        if len(paces) < 2 or paces[-1][0] <= paces[0][0]:
            return None
        return (paces[-1][1] - paces[0][1]) / (paces[-1][0] - paces[0][0]) / 1e9

    @property
    def usual_patience_seconds(self) -> float:
        automatic = max(DEFAULT_PATIENCE_SECONDS, STEPS_OF_PATIENCE * self._longest_step_ns / 1e9)
        return float(self._run.options.hang_after or automatic)

    def position(self, failed: bool = False) -> Place:
        """With `failed`, the phase is the one that an exception has left."""
        if step := self._run.step:
            return Place(step.stage, step.number, True, (step.failed_phase if failed else None) or step.phase)
        if not self._last_step:
            return Place()
        stage, number = self._last_step
        return Place(stage, max(number, self._run.next_number(stage) - 1))

    def overlook(self, nanoseconds: int) -> None:
        """Do not count this time as idle: the whole process was suspended."""
        self._excused_until_ns = max(self._excused_until_ns, self._run.progress_ns) + nanoseconds

    def start_again(self) -> None:
        """The time so far was well spent, although no step shows it."""
        self._excused_until_ns = time.perf_counter_ns()

    def first_look(self) -> Look:
        return Look(self._run.thread_id, [], Place(), 0, self.usual_patience_seconds)

    def look(self) -> Look:
        run, now_ns = self._run, time.perf_counter_ns()
        thread_id = run.thread_id
        if not (stack := frames_of(thread_id)):  # the thread that trained has ended
            stack = frames_of(thread_id := main_thread().ident)
        place = self.placer.place(self.position(), stack)
        if run.in_checkpoint and place.activity not in ("collective", "listener"):
            place = structs.replace(place, activity="checkpoint")
        may_be_long = place.activity in ("compile", "checkpoint") or _is_our_own_work(stack)
        is_exploring = may_be_long or not self.has_begun or any("importlib._bootstrap" in one.file for one in stack)
        is_waiting_for_user = run.thread_id is None or _waits_for_a_person(place, stack)
        has_left_long_pause, self._is_in_long_pause = self._is_in_long_pause and not may_be_long, may_be_long
        if is_waiting_for_user or has_left_long_pause or (is_exploring and self._is_new(stack)):
            self._excused_until_ns = now_ns
        is_busy = self._has_been_busy(now_ns) and place.activity not in ("collective", "rendezvous")
        may_be_long |= is_busy and not self.has_begun and run.options.hang_after is None
        idle_ns = max(now_ns - max(run.progress_ns, self._excused_until_ns), 0)
        patience = self.usual_patience_seconds * (LONG_PAUSE_FACTOR if may_be_long else 1)
        return Look(thread_id, stack, place, idle_ns / 1e9, patience)

    def _is_new(self, stack: Stack) -> bool:
        """Start-up and compilation mark no progress, but they keep reaching functions that they have not been in."""
        if self._seen_since_ns != self._run.progress_ns:
            self._seen_since_ns, self._seen_stacks = self._run.progress_ns, set()
        # Lines do not count, or a loop that spins would seem to get somewhere. But a script's next call does.
        calls_of_scripts = [frame for frame in stack[1:] if frame.function == "<module>"]
        key = hash((*calls_of_scripts, *((frame.file, frame.function) for frame in stack)))
        is_new = key not in self._seen_stacks and len(self._seen_stacks) < _MAX_SEEN_STACKS
        if is_new:
            self._seen_stacks.add(key)
        return is_new

    def _has_been_busy(self, now_ns: int) -> bool:
        cpu_seconds = time.process_time()
        if cpu_seconds - self._cpu_seconds > _BUSY_CPU_SHARE * (now_ns - self._looked_ns) / 1e9:
            self._busy_ns = now_ns
        self._cpu_seconds, self._looked_ns = cpu_seconds, now_ns
        return now_ns - self._busy_ns < self.usual_patience_seconds * 1e9


def _is_our_own_work(stack: Stack) -> bool:
    """Such as saving a trace, which a built-in listener does between two steps."""
    for frame in stack:
        if is_ours(frame):
            if frame.posix_path.endswith("recording/dispatch.py"):
                return True
        elif frame.is_users:
            break
    return False


def _waits_for_a_person(place: Place, stack: Stack) -> bool:
    """At a debugger's prompt, or in a notebook or shell that has left its loop."""
    if any(frame.file.endswith(_DEBUGGERS) and frame.function.startswith(("dispatch_", "do_wait")) for frame in stack):
        return True
    if not (is_interactive() or any(shell in frame.file for frame in stack for shell in _SHELLS)):
        return False
    runs_a_cell = any(frame.is_users and not is_ours(frame) for frame in stack)
    return not (runs_a_cell and (place.in_step or place.activity in ("collective", "rendezvous")))
