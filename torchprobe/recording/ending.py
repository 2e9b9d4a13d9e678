"""The end of a run: closing at exit, however the job ends, and the summary."""

import atexit
import importlib
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import util as multiprocessing_util

from torchprobe.common.processes import is_interactive, process_start_us
from torchprobe.log import harmless, ignoring, say, warn_once
from torchprobe.recording.run import ActiveRun
from torchprobe.recording.state import now


class _Jobs:
    """A process may hold several jobs, one after another. Each one's start-up begins where the last has ended."""

    last_ended_us = 0

    def start_of_the_next_us(self) -> int:
        return time.time_ns() // 1000 if is_interactive() else max(process_start_us(), self.last_ended_us)


jobs = _Jobs()


def close_at_exit() -> None:
    """Have every Probe that is still running closed when this process ends."""
    atexit.register(_close_all)
    with harmless("preparing to upload at exit"), ignoring(RuntimeError):  # Python may be shutting down already
        # Clients of S3 and the like need thread pools, which Python stops before atexit. This hook runs before that.
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(_close_while_sending_works)  # type: ignore[attr-defined]
    # A forked multiprocessing worker leaves without running atexit.
    multiprocessing_util.Finalize(None, _close_all, exitpriority=100)


def _fatal_error() -> BaseException | None:
    leaving = sys.exc_info()[1]  # a multiprocessing worker is still unwinding
    if isinstance(leaving, SystemExit) and leaving.code and leaving.__context__:
        return leaving.__context__
    return leaving or (None if is_interactive() else getattr(sys, "last_exc", None))


def _close_all() -> None:
    fatal = _fatal_error()
    for probe in now.probes[::-1]:
        probe.close(fatal)
    if type(fatal) is KeyboardInterrupt:
        # Python ends by SIGINT only if the last source that it evaluated did, and our imports have evaluated more.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _close_while_sending_works() -> None:
    """Only if the main thread, which has just ended, was the one that trained."""
    run = now.probes[-1].run if now.probes else None
    sends = run and (run.options.upload or run.options.logger is not None)
    if run and sends and run.thread_id == threading.get_ident() and (run.timeline.first_numbers or run.claimed):
        _close_all()


def sum_up(run: ActiveRun, explain_gaps: bool) -> None:
    """Wait a bounded time for the last records, and on rank 0 print the summary."""
    try:
        with harmless("summing up the run"):
            if explain_gaps:
                _explain_gaps(run)
            if run.wait_for_disk() and run.claimed and run.rank == 0:
                _print_summary(run)
    finally:
        run.stop_writing()
        if run.timeline.first_numbers:
            jobs.last_ended_us = time.time_ns() // 1000


def _explain_gaps(run: ActiveRun) -> None:
    steps_run = run.timeline.steps_run()
    if not (steps_run or run.timeline.delegated or run.claimed):  # else the summary says what to mark
        warn_once(
            "the Probe closed with no steps. Mark them with probe.steps(loader) or tp.step, outside compiled code; "
            "`torchprobe run` finds them by itself where a module is called or a loss goes backward."
        )
    elif run.selected and steps_run:
        for kind in ("capture", "trace", "snapshot"):
            run.windows(kind).warn_if_unreached(steps_run)


def _print_summary(run: ActiveRun) -> None:
    from torchprobe.report.summary import closing_summary

    summaries: list[str] = []

    def read() -> None:
        with harmless("summing up the run"):
            summaries.extend([closing_summary(run.directory)] if run.directory.is_dir() else [])

    run.in_background(read)
    if run.wait_for_disk() and any(summaries):
        say(summaries[0])
