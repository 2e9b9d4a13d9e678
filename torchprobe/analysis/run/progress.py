"""How far a live run has come, from the ends of its files."""

import time
from dataclasses import dataclass
from pathlib import Path

from torchprobe.rundir.layout import RankFolder, rank_folders

from .records import Reader, Row

_TAIL_BYTES = (2**14, 2**20, 2**25)  # a long validation, or rows with thousands of spans, need a longer look
_MAX_RANKS = 64
_RECENT_STEPS = 50


@dataclass(frozen=True)
class Progress:
    step: int
    """The newest training step that any rank has written."""
    seconds_per_step: float
    age_seconds: float
    """The time since that step ended."""
    profiler_attached: bool


@dataclass(frozen=True)
class _Step:
    number: int
    start: float
    end: float


def latest_progress(run_directory: Path) -> Progress | None:
    """None if no training step has been written. Of a large job, an even sample of ranks is read."""
    folders = rank_folders(run_directory)
    newest = {folder: attempts[-1] for folder in folders if (attempts := folder.attempts())}
    sampled = list(newest)[:: len(newest) // _MAX_RANKS + 1]
    recent = [steps for folder in sampled if (steps := _recent_steps(folder, newest[folder]))]
    if not recent:
        return None
    # By time rather than by number: a rank that a restart left out may have come further.
    steps = max(recent, key=lambda steps: steps[-1].end)
    first, last = steps[0], steps[-1]
    # The oldest step may be warm-up, so the pace is counted from its end.
    pace = (last.end - first.end) / (len(steps) - 1) if len(steps) > 1 else last.end - last.start
    abouts = (Reader().about(folder.path / f"attempt.{attempt}.json") for folder, attempt in newest.items())
    return Progress(
        step=last.number,
        seconds_per_step=max(pace, 1e-6),
        age_seconds=max(time.time() - last.end, 0),
        profiler_attached=any(about["profiler_attached"] for about in abouts),
    )


def _recent_steps(folder: RankFolder, attempt: int) -> list[_Step]:
    path = folder.table("steps", attempt)
    for size in _TAIL_BYTES:
        reader = Reader(tail_bytes=size)
        steps = [step for batch in reader.table(path, _training_steps) for step in batch]
        if len(steps) > 1 or not reader.skipped_bytes(path):
            break
    return steps[-_RECENT_STEPS:]


def _training_steps(rows: list[Row]) -> list[_Step]:
    return [
        _Step(int(row["step"]), row["start_us"] / 1e6, row["start_us"] / 1e6 + row["duration_ns"] / 1e9)
        for row in rows
        if row["stage"] == "train"
    ]
