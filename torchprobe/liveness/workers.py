"""The stacks of loader workers.

Each worker keeps an unnamed file in memory, which its parent opens through /proc. The parent asks by appending a mark,
and a thread in the worker answers with its stacks. If native code holds the worker's GIL, they are there already.
"""

import atexit
import ctypes
import faulthandler
import os
import threading
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from torchprobe.common.threads import start_thread
from torchprobe.log import ignoring
from torchprobe.rundir.stack_dumps import Stack, parse_stacks

from .children import descendants
from .native_traces import FrozenTrace, prepare_faulthandler

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 1.5
_QUESTION, _ANSWERED = b"?", b"\n."
_CLOSE_ON_EXEC = 1
_MAX_BYTES = 2**20


def _file_name(pid: int) -> str:
    return f"torchprobe-stacks-{pid}"


def answer_for_stacks(patience_seconds: float) -> None:
    """Call this in a worker as it starts. A forked rank's worker is asked to by that rank and by its parent."""
    if _stacks_file(os.getpid()):
        return
    # The Pythons of conda and uv are built without os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(_file_name(os.getpid()).encode(), _CLOSE_ON_EXEC)
    prepare_faulthandler()
    frozen, exiting = FrozenTrace(descriptor), threading.Lock()

    def stop(pid: int) -> None:
        if os.getpid() == pid:
            exiting.acquire()
            frozen.close()

    def serve() -> None:
        while exiting.acquire():
            frozen.hold_off(patience_seconds)
            exiting.release()
            time.sleep(_POLL_SECONDS)
            if (size := os.lseek(descriptor, 0, os.SEEK_END)) and os.pread(descriptor, 1, size - 1) == _QUESTION:
                os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_SET))
                faulthandler.dump_traceback(descriptor)
                os.write(descriptor, _ANSWERED)

    atexit.register(stop, os.getpid())  # faulthandler's tables are freed as Python ends
    start_thread("watching a loader worker", serve)


@dataclass
class Worker:
    pid: int
    threads: list[Stack]
    """The main thread is last."""
    has_answered: bool

    @property
    def is_idle(self) -> bool:
        """Whether torch's loop is waiting for the next indices to fetch."""
        stack = self.threads[-1] if self.threads and self.has_answered else []
        return any(
            caller.within("utils/data/_utils/worker.py") and frame.file.endswith("multiprocessing/queues.py")
            for frame, caller in pairwise(stack)
        )


def ask_workers(give_up: threading.Event) -> list[Worker]:
    files = {pid: path for pid in descendants() if (path := _stacks_file(pid))}
    for path in files.values():
        with ignoring(OSError), path.open("ab") as file:
            file.write(_QUESTION)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while True:
        answers = {pid: _read(path) for pid, path in files.items()}
        is_complete = all(answer.endswith(_ANSWERED) for answer in answers.values())
        if is_complete or time.monotonic() > deadline or give_up.wait(_POLL_SECONDS / 5):
            return [_worker(pid, answer) for pid, answer in answers.items()]


def _worker(pid: int, answer: bytes) -> Worker:
    latest = answer.removesuffix(_ANSWERED).rpartition(_ANSWERED)[2].replace(_QUESTION + b"Thread", b"\nThread")
    threads = [stack for _, stack in parse_stacks(latest.decode(errors="replace"))]
    return Worker(pid, threads, answer.endswith(_ANSWERED))


def _stacks_file(pid: int) -> Path | None:
    with ignoring(OSError):
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with ignoring(OSError):
                if os.readlink(path).startswith(f"/memfd:{_file_name(pid)} "):
                    return path
    return None


def _read(path: Path) -> bytes:
    with ignoring(OSError), path.open("rb") as file:
        return file.read(_MAX_BYTES)
    return b""
