"""Decides when this rank hangs, and when it has recovered."""

import threading
import time
from collections import deque
from pathlib import Path

import msgspec

from torchprobe.analysis.state.ranks import read_heartbeat
from torchprobe.common.threads import start_thread
from torchprobe.events import Run
from torchprobe.log import ignoring, say
from torchprobe.rundir.heartbeat import LONG_PAUSE_FACTOR, Hang, Place, Stall
from torchprobe.rundir.layout import RankFolder

from .children import has_busy_descendant
from .hang_record import Evidence, gather_evidence
from .progress import Look, Progress

MAX_RECORDED = 5
"""The hangs whose stacks are saved, and the stalls that the heartbeat keeps."""
MAX_PEERS = 64
_DISK_SECONDS = _RETRY_SECONDS = 1.0
_UNWINDING_SECONDS = 15
"""An exception closes the phases that it leaves, which looks like progress. It may take this long to reach us."""
_SETTLED_LOOKS = 10


class HangWatch:
    def __init__(self, run: Run, progress: Progress, closing: threading.Event) -> None:
        self.evidence: Evidence | None = None
        """Of the hang that lasts now."""
        self.stalls: deque[Stall] = deque(maxlen=MAX_RECORDED)
        self.idle_seconds = 0.0
        """For how long the latest hang has lasted."""
        self._run, self._progress, self._closing = run, progress, closing
        self._saved = 0
        self._hung_since_ns = 0
        self._recovered: tuple[Evidence, float] | None = None
        self._waiting: Look | None = None
        self._ask_peers_at = 0.0
        self._recent_places: deque[Place] = deque(maxlen=_SETTLED_LOOKS)

    @property
    def hang(self) -> Hang | None:
        return self.evidence.hang if self.evidence else None

    def check(self, look: Look) -> None:
        if self.evidence:
            self._follow(self.evidence, look)
        elif self._waiting and self._waiting.stack != look.stack:  # the rank that it waited for has come
            self._waiting = None
            self._progress.start_again()
        elif look.is_overdue and time.monotonic() >= self._ask_peers_at:
            self._consider(look)

    def _consider(self, look: Look) -> None:
        run, since_ns = self._run, self._run.progress_ns
        # Lightning's first rank starts the others, which have no heartbeat while they import torch.
        may_be_starting = look.idle_seconds < LONG_PAUSE_FACTOR * look.patience_seconds
        if look.place.activity == "rendezvous" and may_be_starting and has_busy_descendant():
            self._waiting, self._ask_peers_at = look, time.monotonic() + _RETRY_SECONDS
            return
        evidence = gather_evidence(look, self._progress.placer, self._closing)
        may_wait = evidence.collective or (look.place.activity == "backward" and not evidence.hang.collectives)
        if may_wait and run.world_size > 1 and (seconds := self._time_that_peers_have()) > 0:
            self._waiting, self._ask_peers_at = look, time.monotonic() + min(seconds, look.patience_seconds)
        elif since_ns == run.progress_ns and not self._closing.is_set():
            self.evidence, self.idle_seconds, self._hung_since_ns = evidence, look.idle_seconds, since_ns
            self._waiting = None
            self._recent_places.clear()
            words = evidence.in_words(f"rank {run.rank}" if run.world_size > 1 else "the job")
            message = f"{words} It is left running. `torchprobe status` says more, and hang_after sets the limit."
            start_thread("reporting a hang", lambda: say(message))  # stderr may be a pipe that is full

    def save(self) -> None:
        if self.evidence and not self.evidence.is_saved and self._saved < MAX_RECORDED:
            self._saved += 1
            self.evidence.save(self._run)

    def _follow(self, evidence: Evidence, look: Look) -> None:
        if self._run.progress_ns != self._hung_since_ns or look.idle_seconds < self.idle_seconds:
            self.recover()
            return
        self.idle_seconds = look.idle_seconds
        self._recent_places.append(look.place)
        # What was only slow may have ended, and the thread have come to rest somewhere else.
        if self._recent_places.count(look.place) == _SETTLED_LOOKS and look.place != evidence.seen_at:
            self.evidence = gather_evidence(look, self._progress.placer, self._closing)

    def recover(self) -> None:
        if evidence := self.evidence:
            self.stalls.append(Stall(evidence.hang.place, self.idle_seconds, bool(evidence.collective)))
            self.evidence, self._recovered = None, (evidence, time.monotonic())

    def end_in_failure(self, position: Place) -> None:
        """A hang that a timeout or Ctrl-C has just broken was no stall."""
        if self._recovered and not self.evidence:
            evidence, recovered_at = self._recovered
            is_same_step = (position.stage, position.step) == (evidence.hang.place.stage, evidence.hang.place.step)
            if is_same_step and time.monotonic() - recovered_at < _UNWINDING_SECONDS:
                self.evidence = evidence
                self.stalls.pop()

    def _time_that_peers_have(self) -> float:
        """The seconds until another rank is overdue too. It may be saving, compiling or evaluating alone."""
        run, answers, answered = self._run, [0.0], threading.Event()

        def read() -> None:
            neighbours = ((run.rank + step) % run.world_size for step in range(1, min(run.world_size, MAX_PEERS)))
            answers.append(_time_left(run.folder, run.rank, [0, *neighbours]))
            answered.set()

        run.in_background(read)
        answered.wait(_DISK_SECONDS)
        return answers[-1]


def _time_left(own_folder: Path, own_rank: int, peers: list[int]) -> float:
    """The hosts' clocks may differ, so the age of a heartbeat is taken against this rank's own."""
    own = read_heartbeat(RankFolder(own_rank, own_folder))
    for rank in peers:
        with ignoring(OSError, msgspec.DecodeError):
            peer = read_heartbeat(RankFolder(rank, own_folder.with_name(f"rank{rank}")))
            if own and peer and rank != own_rank and not (peer.beat.ending or peer.beat.hang):
                idle_seconds = peer.beat.idle_seconds + max(own.written - peer.written, 0)
                if (left := (peer.beat.patience_seconds or 0) - idle_seconds) > 0:
                    return left
    return 0
