"""Samples the lines of DataLoader workers, which send what they find to the training process through a pipe."""

import os
import random
import select
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator

import msgspec

from torchprobe.common.loader_workers import call_in_workers
from torchprobe.common.patches import Handle
from torchprobe.common.thread_stacks import Stack, stack_of
from torchprobe.common.threads import start_thread
from torchprobe.common.torch_private import LOADER_WORKER_MAIN
from torchprobe.lines import switch_interval
from torchprobe.log import ignoring

# The interval is a fraction of the worker's age, so a worker that lives for days takes about two thousand samples.
_AGE_FRACTION = 1 / 150
_MIN_INTERVAL_SECONDS = 0.008
_SEND_EVERY_SECONDS = 0.1
_MAX_FAILED_SENDS = 50
_MAX_FRAMES = 24
_PIPE_BYTES = 2**16
_WORKER_MAIN = LOADER_WORKER_MAIN.rpartition(".")[2]
_MESSAGE = msgspec.json.Decoder(tuple[int, Stack])


class WorkerSamples:
    """The training process's end of the pipe. Removing `handle` closes it."""

    def __init__(self, handle: Handle) -> None:
        self._reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.close(writing)
        handle.on_remove(os.close, self._reading)
        # A spawned worker inherits no descriptor, but like a forked one it can open ours by this name.
        path = f"/proc/{os.getpid()}/fd/{self._reading}"
        call_in_workers(handle, _start_in_worker, path, os.fstat(self._reading).st_ino)

    def take(self) -> Iterator[tuple[int, Stack]]:
        """The microseconds and the stack of each message that has arrived."""
        with ignoring(BlockingIOError):
            for line in os.read(self._reading, _PIPE_BYTES).splitlines():
                with ignoring(msgspec.DecodeError):
                    yield _MESSAGE.decode(line)


def _start_in_worker(path: str, inode: int) -> None:
    with ignoring(OSError):  # the Probe has closed, or /proc is hidden
        if os.stat(path).st_ino == inode:
            pipe, thread = os.open(path, os.O_WRONLY | os.O_NONBLOCK), threading.get_ident()
            if os.fstat(pipe).st_ino == inode:
                switch_interval.hide_from_the_job(Handle())
                start_thread("sampling a loader worker", lambda: _keep_sampling(pipe, thread))


def _keep_sampling(pipe: int, thread: int) -> None:
    jitter = random.Random().uniform  # the job's own generator must not advance
    started = due = sent = time.monotonic()
    found: Counter[tuple[tuple[str, int | None, str], ...]] = Counter()
    failed_sends = 0
    while failed_sends < _MAX_FAILED_SENDS and not sys.is_finalizing():
        interval = max((due - started) * _AGE_FRACTION, _MIN_INTERVAL_SECONDS) * jitter(0.75, 1.25)
        due = time.monotonic() + interval
        # Shortening the switch interval needs the GIL, which can take as long as the interval is now.
        time.sleep(max(interval - switch_interval.DEFAULT_SECONDS, 0))
        switch_interval.shorten()
        time.sleep(max(due - time.monotonic(), 0))
        stack = _work_in(stack_of(thread))
        switch_interval.restore()
        if stack:
            found[tuple(stack)] += int((interval + time.monotonic() - due) * 1e6)
        if due - sent >= _SEND_EVERY_SECONDS and found:
            failed_sends = 0 if _send(pipe, found) else failed_sends + 1
            found, sent = Counter(), due


def _work_in(stack: Stack) -> Stack:
    """The frames that the worker's loop has called, or none if it is only waiting for its queues."""
    depth = next((depth for depth, frame in enumerate(stack) if frame[2] == _WORKER_MAIN), 0)
    if not depth or "/multiprocessing/" in stack[depth - 1][0]:
        return []
    return stack[max(depth - _MAX_FRAMES, 0) : depth]


def _send(pipe: int, found: Counter[tuple[tuple[str, int | None, str], ...]]) -> bool:
    with ignoring(OSError, UnicodeError):  # a full pipe loses samples, and never holds the worker up
        for stack, microseconds in found.items():
            # Only a write of this size is sure to stay in one piece among those of other workers.
            if len(line := msgspec.json.encode((microseconds, stack)) + b"\n") <= select.PIPE_BUF:
                os.write(pipe, line)
        return True
    return False
