"""A run's state, what it was, and the findings on how it ended."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchprobe.common.rank_lists import name_ranks

from .endings import explain_ending, first_to_fail
from .hangs import find_hangs, find_recoveries, is_hung
from .ranks import RankState, RunState, read_ranks
from .standings import condition, standings
from .wording import duration

_SAVED_FILES = {"stacks": re.compile(r"hang(\.[0-9]+)?\.txt"), "collectives": re.compile(r"flight-.*\.pickle")}


def judge_run(directory: Path, ranks: Collection[int] | None = None) -> dict[str, Any]:
    """`state` and `job` are None for a run that has no heartbeat. Only `ranks` are read, unless they waited in vain."""
    run = read_ranks(directory, ranks)
    if ranks is not None and any(state.is_victim or state.beat.hang for state in run.ranks.values()):
        run = read_ranks(directory)
    return {
        **judge(run),
        "alive_until_us": {rank: _alive_until_us(state) for rank, state in run.ranks.items()},
        "state_files": [file for state in run.ranks.values() for file in _saved_files(state)],
    }


def judge(run: RunState) -> dict[str, Any]:
    notes = [f"The heartbeat in {path} is damaged." for path in run.damaged[:5]]
    if not run.ranks:
        return {"state": None, "job": None, "findings": [], "notes": notes, "rank_groups": []}
    first = first_to_fail(run)
    if is_hung(run):
        state, findings = "hung", find_hangs(run)
        if first and not first.is_victim and any(found.get("reason") == "died" for found in findings):
            findings += explain_ending(run, first)
    elif first:
        state, findings = condition(first), explain_ending(run, first)
    else:
        state, findings = "finished" if all(rank.is_over for rank in run.ranks.values()) else "running", []
    if state == "running" and (late := [rank for rank in run.ranks.values() if rank.is_late]):
        why = "A call holds the GIL, or the disk has stalled" if late[0].life == "alive" else "It may have been killed"
        why = "A signal has suspended it" if late[0].life == "stopped" else why
        silence = duration(min(rank.age_seconds for rank in late))
        notes.append(f"No heartbeat has come from {name_ranks(rank.rank for rank in late)} for {silence}. {why}.")
    if run.unrecorded:
        notes.append(f"There is no heartbeat of {name_ranks(run.unrecorded)}.")
    return {
        "state": state,
        "job": _job(run, first),
        "findings": findings + find_recoveries(run),
        "notes": notes,
        "rank_groups": [standing.as_json() for standing in standings(run)],
    }


def _alive_until_us(state: RankState) -> int:
    unheard = state.idle_seconds - state.beat.idle_seconds if state.frozen is not None else 0
    return state.beat.time_us + int(unheard * 1e6)


def _job(run: RunState, first_failed: RankState | None) -> dict[str, Any]:
    leader = run.ranks[min(run.ranks)]
    job, ending = leader.beat.job, (first_failed or leader).beat.ending
    seconds = max(_alive_until_us(state) - state.beat.job.start_us for state in run.ranks.values()) / 1e6
    return {
        "script": job.script,
        "start_us": job.start_us,
        "seconds": round(max(seconds, 0), 3),
        "host": job.host,
        "hosts": len({state.beat.job.host for state in run.ranks.values()}),
        "commit": job.commit,
        "exit_code": ending.exit_code if ending else None,
        "has_ended": all(state.is_over for state in run.ranks.values()),
    }


def _saved_files(state: RankState) -> list[dict[str, Any]]:
    names = sorted(os.listdir(state.folder)) if state.beat.hang or state.beat.stalls else []
    return [
        {"kind": kind, "rank": state.rank, "path": str(state.folder / name)}
        for name in names
        for kind, pattern in _SAVED_FILES.items()
        if pattern.fullmatch(name)
    ]
