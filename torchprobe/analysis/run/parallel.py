"""Shares the reading of a large run between processes."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

MIN_SHARED_BYTES = 32 * 2**20
MAX_PROCESSES = 8


@contextmanager
def reading_processes(total_bytes: int) -> Iterator[Executor | None]:
    """None for a small run, and in a process that has loaded torch: that may be a job, which we must not fork."""
    count = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1, MAX_PROCESSES)
    if count < 2 or total_bytes < MIN_SHARED_BYTES or "torch" in sys.modules:
        yield None
        return
    # Parsed rows hold no cycles, so collecting garbage among them would only take time.
    processes = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), initializer=gc.disable)
    try:
        processes.submit(int).result()  # forks them all now, before a progress bar starts its thread
        yield processes
    finally:
        processes.shutdown(cancel_futures=True)
