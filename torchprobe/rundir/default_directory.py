"""Chooses the run directory of a job that names none, so that no two jobs get the same one."""

import itertools
import time
from pathlib import Path

import orjson

from torchprobe.log import ignoring
from torchprobe.rundir import ranks
from torchprobe.rundir.files import RUNS_FOLDER

_SECONDS_FOR_OTHER_RANKS = 3.0
_POLL_SECONDS = 0.1
_LATEST_ARRIVAL_SECONDS = 600
"""A rank that starts this long after a directory's last write belongs to another job."""


def default_directory(working_directory: Path, rank: int) -> Path:
    """The directory for this process's job. It reads the disk and may wait, so keep it off the training thread.

    A job on several nodes is named after ids that people use again, such as `--rdzv-id`. The second job of a name gets
    `NAME-run2`, which each rank works out alone: the newest directory is another job's if it has that rank already.
    """
    job = ranks.current_job()
    first = working_directory / RUNS_FOLDER / ranks.default_run_name()
    if not (job.name_may_recur and first.exists()):
        return first
    names = itertools.chain([first], (first.with_name(f"{job.name}-run{count}") for count in itertools.count(2)))
    newest, unused = next(pair for pair in itertools.pairwise(names) if not pair[1].exists())
    if ranks.is_restart():
        return newest
    if jobs := _jobs_in(newest / f"rank{rank}"):
        return newest if job.id in jobs else unused
    idle_seconds = job.start_time - max(path.stat().st_mtime for path in (newest, *newest.glob("rank*")))
    if idle_seconds < 0:
        return newest
    # Either this rank is late, or it never got going in an earlier job. The ranks that did will make a new directory.
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
    while idle_seconds < _LATEST_ARRIVAL_SECONDS and not unused.exists():
        if time.monotonic() > deadline:
            return newest
        time.sleep(_POLL_SECONDS)
    return unused


def _jobs_in(rank_folder: Path) -> set[str | None]:
    jobs = set()
    for attempt in rank_folder.glob("attempt.*.json"):
        with ignoring(OSError, ValueError, AttributeError):
            jobs.add(orjson.loads(attempt.read_bytes()).get("job"))
    return jobs
