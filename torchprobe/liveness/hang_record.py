"""Gathers the evidence on a hang, saves it, and words the rank's one message."""

import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchprobe.analysis.state.wording import at, clauses, doing, duration, when
from torchprobe.common.units import printable
from torchprobe.events import Run
from torchprobe.log import harmless
from torchprobe.rundir.heartbeat import STACKS_FILE, Hang, Place
from torchprobe.rundir.stack_dumps import Stack, telling_frame

from .flight_recorder import Recording, take_recording
from .progress import Look
from .stacks import Placer, all_threads, encodable, exception_being_handled
from .workers import Worker, ask_workers


@dataclass
class Evidence:
    hang: Hang
    idle_seconds: float
    stacks: list[tuple[str, Stack]]
    """Each with its heading."""
    dumps: dict[str, bytes]
    seen_at: Place
    """The training thread's own place. That of `hang` may be another thread's."""
    is_saved: bool = False

    @property
    def collective(self) -> str | None:
        """That in which the rank waits for others, if it does."""
        place, collectives = self.hang.place, self.hang.collectives
        if place.activity in ("collective", "rendezvous"):
            return place.name
        if collectives and collectives.blocked_in:
            return collectives.blocked_in[0].name or "a collective"
        return None

    def in_words(self, who: str) -> str:
        hang, place = self.hang, self.hang.place
        what = f"waiting for other ranks in {self.collective}" if self.collective else doing(place)
        worker = f"which is {at(hang.worker_frame)}" if hang.worker_frame else ""
        lasted = f"{who} has made no progress for {duration(self.idle_seconds)}"
        return printable(clauses(f"{lasted}: it is {at(place.frame)}", when(place), what, worker) + ".")

    def save(self, run: Run) -> None:
        self.is_saved = True
        lines = [self.in_words(f"Rank {run.rank}"), "The innermost call of each stack is last."]
        for heading, stack in self.stacks:
            lines += ["", heading, *(f'  File "{one.file}", line {one.line}, in {one.function}' for one in stack[::-1])]
        text = "".join(f"{printable(line)}\n" for line in lines)
        run.save_later(STACKS_FILE, partial(Path.write_text, data=text, encoding="utf-8"))
        for backend, dump in self.dumps.items():
            run.save_later(f"flight-{backend}.pickle", partial(Path.write_bytes, data=dump))


def gather_evidence(look: Look, placer: Placer, give_up: threading.Event) -> Evidence:
    recording, workers = Recording(), []
    with harmless("reading torch's flight recorder"):
        recording = take_recording()
    with harmless("reading the stacks of loader workers"):
        workers = ask_workers(give_up)
    threads = all_threads()
    others = [thread for thread_id, thread in threads.items() if thread_id != look.thread_id]
    place = placer.place_in_backward(look.place, others) if look.place.activity == "backward" else look.place
    hang = Hang(place, handling=exception_being_handled(look.thread_id))
    hang.collectives, hang.uses_nccl = recording.collectives, recording.uses_nccl
    if place.activity == "loader" and (worker := _awaited(workers)):
        hang.worker_pid = worker.pid
        hang.worker_frame = encodable(telling_frame(worker.threads[-1])) if worker.threads else None
    stacks = [("The training thread:", look.stack), *((f"Thread {name}:", stack) for name, stack in others)]
    for worker in workers:
        heading = f"Loader worker {worker.pid}{'' if worker.has_answered else ', which does not answer'}"
        stacks.append((f"{heading}:", worker.threads[-1] if worker.threads else []))
        stacks += [(f"{heading}, another thread:", stack) for stack in worker.threads[:-1]]
    return Evidence(hang, look.idle_seconds, stacks, recording.dumps, look.place)


def _awaited(workers: list[Worker]) -> Worker | None:
    """The others have filled their queues by now, and are idle. One may also be stuck in `worker_init_fn`."""
    busy = [worker for worker in workers if not worker.is_idle]
    return next((worker for worker in busy if worker.threads), busy[0] if busy else None)
