"""Writes the heartbeat. It has a thread of its own, since a user's listener may hang the one that calls `on_tick`."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

import msgspec

from torchprobe.common import script_exit
from torchprobe.common.loader_workers import call_in_workers
from torchprobe.common.memory_limits import MemoryLimits
from torchprobe.common.patches import Handle
from torchprobe.common.processes import sight, this_machine
from torchprobe.common.threads import start_thread
from torchprobe.events import NEVER, Listener, Run, Step
from torchprobe.log import harmless, ignoring
from torchprobe.rundir.files import FORMAT
from torchprobe.rundir.heartbeat import (
    DEFAULT_PATIENCE_SECONDS,
    HEARTBEAT_FILE,
    LONG_PAUSE_FACTOR,
    Ending,
    Failure,
    Heartbeat,
    Job,
    Process,
    Stall,
)
from torchprobe.rundir.stack_dumps import with_later_stack

from . import roles
from .failures import describe_failure
from .hang_watch import HangWatch
from .host_memory import HostMemoryWatch
from .identity import describe_job
from .native_traces import prepare_faulthandler
from .progress import Look, Progress
from .stacks import rank_in_rendezvous
from .trace_files import TraceFiles
from .workers import answer_for_stacks

LOOKS_PER_PATIENCE = 4
MIN_LOOK_SECONDS, MAX_LOOK_SECONDS = 0.1, 1.0
MAX_BEAT_SECONDS, BEATS_PER_SECOND = 4, 256
"""The ranks of a large job beat less often, to spare a shared file system."""
_STALLED_DISK_SECONDS = 5
_CLOSING_SECONDS = 2
_FROZEN_NOTICE = "this process hangs in native code that holds the GIL. `torchprobe status` gives the line."


class Liveness(Listener):
    def on_start(self, run: Run) -> None:
        self._run, self._progress = run, Progress(run)
        self._closing, self._hooks = threading.Event(), Handle()
        self._lock = threading.Lock()
        """Keeps the last heartbeat last, and the trace files from being armed once the Probe closes."""
        self._hangs = HangWatch(run, self._progress, self._closing)
        self._start_us = time.time_ns() // 1000
        self._job: Job | None = None
        self._look = self._progress.first_look()
        self._recent_idle: deque[float] = deque([0], maxlen=3)
        self._is_recording = self._traces_sigterm = False
        self._traces: TraceFiles | None = None
        self._memory: HostMemoryWatch | None = None
        self._gpu_bytes: int | None = None
        self._failure: tuple[int, Failure] | None = None
        self._beat_at = self._disk_answered_at = time.monotonic()
        self._forking_threads = {os.getpid(), threading.get_native_id()}
        if run.options.hang_after != math.inf:
            prepare_faulthandler()
            call_in_workers(self._hooks, answer_for_stacks, self._progress.usual_patience_seconds)
        self._watching_ended = start_thread("watching for hangs", self._watch)

    def next_step(self, stage: str, number: int) -> int:
        return NEVER

    def on_steps(self, steps: Sequence[Step]) -> None:
        self._progress.take_steps(steps)
        if not self._is_recording:
            self._forking_threads = self._forking_threads | {threading.get_native_id()}
            self._start_recording()
        if self._memory:
            self._memory.add_to_rows(steps)
        used = (step.facts["reserved_bytes"] for step in reversed(steps) if "reserved_bytes" in step.facts)
        self._gpu_bytes = next(used, self._gpu_bytes)

    def on_error(self, error: BaseException) -> None:
        """The step is still open now, and it may have ended by the time that the exception closes the Probe."""
        self._failure = id(error), describe_failure(error, self._progress.position(failed=True), self._progress.placer)

    def on_fork(self) -> None:
        """The hook for loader workers stays, since this child may be one."""
        if self._traces:
            self._traces.disarm(in_forked_child=True)

    def on_close(self) -> None:
        with self._lock:
            self._closing.set()
        self._watching_ended.wait(_CLOSING_SECONDS)
        self._hooks.remove()
        try:
            self._write_ending(self._ending())
        finally:
            if self._traces:
                self._traces.disarm()
                self._run.in_background(self._traces.remove)

    def _ending(self) -> Ending:
        error = self._run.error
        if error is None or isinstance(error, GeneratorExit):
            return Ending(script_exit.code, script_exit.signal_name)
        ending = Ending(script_exit.code_after(error), script_exit.signal_behind(error))
        if ending.exit_code or ending.signal:
            if not (self._failure and self._failure[0] == id(error)):
                self.on_error(error)
            ending.failure = self._failure[1] if self._failure else None
        return ending

    def _write_ending(self, ending: Ending) -> None:
        run, look = self._run, self._look
        look.place, look.idle_seconds = self._progress.position(), max(self._recent_idle)
        if ending.exit_code or ending.signal:
            self._hangs.end_in_failure(ending.failure.place if ending.failure else look.place)
        else:
            self._hangs.recover()
        if self._memory:
            with ignoring(OSError):
                self._memory.finish(lost_a_worker=bool(ending.failure and ending.failure.cause == "worker_died"))
        has_crashed = ending.failure and ending.failure.type != "SystemExit" and not ending.signal
        is_rank = self._is_recording or run.claimed or (ending.exit_code and roles.knows_its_rank())
        if is_rank or (has_crashed and not roles.is_helper()):
            run.in_background(partial(self._write_last_beat, ending, bool(is_rank)))
            run.wait_for_disk()  # the job queues a write of its own, which a later wait then covers

    def _write_last_beat(self, ending: Ending, is_rank: bool) -> None:
        """A launcher fails when one of its ranks has, and that rank's record is the one to keep."""
        if is_rank or not roles.has_ranks_written_since(self._run.directory, self._start_us):
            self._job = self._job or describe_job(self._run.about["process_start_us"])
            self._beat(ending)

    def _watch(self) -> None:
        hang_after = self._run.options.hang_after or DEFAULT_PATIENCE_SECONDS
        interval = min(max(hang_after / LOOKS_PER_PATIENCE, MIN_LOOK_SECONDS), MAX_LOOK_SECONDS)
        try:
            while True:
                asleep_at = time.monotonic()
                if self._closing.wait(interval):
                    return
                self._take_a_look(overslept=time.monotonic() - asleep_at - interval)
        finally:
            if self._traces and not self._closing.is_set():  # nothing would hold the switches off any more
                self._traces.disarm()

    def _take_a_look(self, overslept: float) -> None:
        traces, progress = self._traces, self._progress
        if traces and traces.hold_off(self._look.patience_seconds):
            self._note_thaw(traces, self._look, overslept)
        if overslept > _STALLED_DISK_SECONDS / 2:  # the process was suspended or frozen, and has yet to catch up
            progress.overlook(int(overslept * 1e9))
        self._look = look = progress.look()
        self._recent_idle.append(look.idle_seconds)
        if traces:
            traces.hold_off(look.patience_seconds)
            disk_answers = self._beat_at - self._disk_answered_at < _STALLED_DISK_SECONDS
            self._traces_sigterm = bool(traces.sigterm and traces.sigterm.keep_up(disk_answers))
        earlier = self._hangs.hang
        if self._is_recording or self._is_worth_watching(look):
            self._hangs.check(look)
        if self._is_recording:
            self._hangs.save()
            is_due = time.monotonic() - self._beat_at >= min(self._run.world_size / BEATS_PER_SECOND, MAX_BEAT_SECONDS)
            if is_due or self._hangs.hang is not earlier:
                self._beat()

    def _is_worth_watching(self, look: Look) -> bool:
        """Before the first step. The record is begun late, since a Probe of the script's own may yet take over."""
        run, usual = self._run, self._progress.usual_patience_seconds
        age_seconds = time.time() - self._start_us / 1e6
        if not self._progress.has_begun and age_seconds < min(usual, DEFAULT_PATIENCE_SECONDS) / 2:
            return False
        is_in_rendezvous = look.place.activity == "rendezvous"
        if is_in_rendezvous:
            run.adopt(rank_in_rendezvous(look.thread_id), ())
        if self._progress.has_begun or is_in_rendezvous or roles.knows_its_rank():
            self._start_recording()
            return True
        if roles.is_helper() or not look.is_overdue:
            return False
        if not self._hangs.hang and roles.has_children_with_torch():
            self._progress.start_again()
            return False
        # It may yet turn out to be any rank, and its folder is for good. So it takes rank 0's only when that is asked
        # for, or has become unlikely.
        if run.options.hang_after or look.idle_seconds > LONG_PAUSE_FACTOR * usual:
            self._start_recording()
        return True

    def _start_recording(self) -> None:
        with self._lock:
            if self._is_recording:
                return
            self._is_recording = True
        self._disk_answered_at = time.monotonic()
        self._run.in_background(self._open_record)
        with harmless("reading the limits on host memory"):
            self._memory = memory = HostMemoryWatch(MemoryLimits(), lambda: self._progress.train_step)
            start_thread("watching host memory", lambda: memory.watch(self._closing, lambda: self._forking_threads))

    def _open_record(self) -> None:
        """On the disk thread."""
        run = self._run
        self._job = describe_job(self._run.about["process_start_us"])
        if self._closing.is_set():
            return
        traces = TraceFiles(run.folder, run.attempt)
        with self._lock:
            if is_open := not self._closing.is_set():
                traces.arm(None if run.options.hang_after == math.inf else _FROZEN_NOTICE)
                traces.hold_off(self._progress.usual_patience_seconds)
                self._traces, self._traces_sigterm = traces, bool(traces.sigterm and traces.sigterm.keep_up(True))
        if is_open:
            self._look.place = self._progress.position()
            self._beat()
        else:
            traces.remove()

    def _note_thaw(self, traces: TraceFiles, before: Look, seconds: float) -> None:
        def note() -> None:
            stack = traces.take_frozen_stack(before.thread_id)
            place = self._progress.placer.place(with_later_stack(before.place, stack), stack)
            if stack and place.activity not in ("compile", "checkpoint"):
                self._hangs.stalls.append(Stall(place, seconds, False))

        self._run.in_background(note)

    def _beat(self, ending: Ending | None = None) -> None:
        if not self._job:
            return
        look, hang, progress = self._look, self._hangs.hang, self._progress
        itself = sight(os.getpid())
        beat = Heartbeat(
            format=FORMAT,
            world_size=self._run.world_size,
            job=self._job,
            process=Process(this_machine(), os.getpid(), itself.start_ticks if itself else 0, look.thread_id),
            time_us=time.time_ns() // 1000,
            place=look.place,
            idle_seconds=round(self._hangs.idle_seconds if hang else look.idle_seconds, 2),
            patience_seconds=look.patience_seconds if math.isfinite(look.patience_seconds) else None,
            train_step=progress.train_step,
            step_seconds=progress.step_seconds,
            traces_sigterm=self._traces_sigterm,
            memory=self._memory.latest if self._memory else None,
            gpu_bytes=self._gpu_bytes,
            hang=hang,
            stalls=list(self._hangs.stalls),
            ending=ending,
        )
        with self._lock:
            if ending or not self._closing.is_set():
                self._beat_at = time.monotonic()
                self._run.replace_later(HEARTBEAT_FILE, msgspec.json.encode(beat))
                self._run.in_background(self._note_disk_answer)

    def _note_disk_answer(self) -> None:
        self._disk_answered_at = time.monotonic()
