"""`torchprobe status`: what a run is doing now. It reads one small file a rank, and none of the steps."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from torchprobe.analysis.state.ranks import BEAT_SECONDS, RunState, read_ranks
from torchprobe.analysis.state.verdict import judge
from torchprobe.analysis.state.wording import clauses, duration
from torchprobe.common.rank_lists import name_ranks
from torchprobe.common.units import format_bytes, format_ms, printable
from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT, RUNS_FOLDER
from torchprobe.rundir.layout import find_run

from .sections import Table, left_out
from .state_text import state_lines
from .terminal import render

EXIT_CODES = {"running": 0, "finished": 0, "hung": 3, "crashed": 4, "killed": 5}
WATCH_SECONDS = 2
MAX_ROWS = 12
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def show_status(path: Path | None, watch: bool, as_json: bool) -> int:
    """Returns the exit code. With `watch`, it goes on until the run is no longer running."""
    if path is None and not Path(RUNS_FOLDER).is_dir():
        raise InputError(f"there is no {RUNS_FOLDER}/ here. Give the path of a run.")
    directory = find_run(path or Path(RUNS_FOLDER))
    while True:
        status = run_status(directory)
        if as_json:
            shown = json.dumps(status, indent=None if watch else 2)
        else:
            shown = (_CLEAR_SCREEN if watch and sys.stdout.isatty() else "") + _text(status)
        encoding = sys.stdout.encoding or "utf-8"
        print(shown.encode(encoding, "replace").decode(encoding), flush=True)
        is_about_to_beat = not status["state"] and 0 <= time.time() - directory.stat().st_mtime < BEAT_SECONDS
        if not watch or not (status["state"] == "running" or is_about_to_beat):
            return EXIT_CODES.get(status["state"], 0)
        time.sleep(WATCH_SECONDS)


def run_status(directory: Path) -> dict[str, Any]:
    run = read_ranks(directory)
    beats = [state.beat for state in run.ranks.values()]
    paces = [beat.step_seconds for beat in beats if beat.step_seconds]
    return {
        "format": FORMAT,
        "input": "status",
        "path": str(directory),
        **judge(run),
        "ranks": len(run.ranks),
        "step": max((beat.train_step for beat in beats if beat.train_step is not None), default=None),
        "step_seconds": statistics.median(paces) if paces else None,
        "host_memory": _host_memory(run),
        "gpu_bytes": max((beat.gpu_bytes for beat in beats if beat.gpu_bytes), default=None),
    }


def _host_memory(run: RunState) -> dict[str, Any] | None:
    """Of the rank that holds the most, and of the limit that is closest."""
    memories = {rank: state.beat.memory for rank, state in run.ranks.items() if state.beat.memory}
    if not memories:
        return None
    rank = max(memories, key=lambda rank: memories[rank].main_bytes + memories[rank].workers_bytes)
    limits = [limit for memory in memories.values() for limit in (memory.limit, memory.shared) if limit]
    closest = max(limits, key=lambda limit: limit.used_bytes / limit.limit_bytes, default=None)
    return {
        "rank": rank,
        "main_bytes": memories[rank].main_bytes,
        "workers_bytes": memories[rank].workers_bytes,
        "limit": closest and {"name": closest.name, "used_bytes": closest.used_bytes, "bytes": closest.limit_bytes},
    }


def _text(status: dict[str, Any]) -> str:
    if not status["state"]:
        headline = f"{status['path']} has no heartbeat, so its state is unknown. `torchprobe report` reads its steps."
        return render(headline, status, [])
    pace = f"{format_ms(status['step_seconds'] * 1000)} a step" if status["step_seconds"] else ""
    progress = clauses("no step yet" if status["step"] is None else f"step {status['step']:,}", pace)
    lead = [*state_lines(status), printable(f"{status['path']}: {progress}"), _memory_line(status)]
    return "\n".join(filter(None, lead)) + "\n\n" + render("", status, [rank_group_table(status)])


def _memory_line(status: dict[str, Any]) -> str:
    parts = [f"GPU {format_bytes(status['gpu_bytes'])}"] if status["gpu_bytes"] else []
    if memory := status["host_memory"]:
        workers = f" and {format_bytes(memory['workers_bytes'])} in workers" if memory["workers_bytes"] else ""
        parts.append(f"host {format_bytes(memory['main_bytes'])}{workers}")
        if limit := memory["limit"]:
            parts.append(f"{limit['name']} at {format_bytes(limit['used_bytes'])} of {format_bytes(limit['bytes'])}")
    return f"memory{' of the largest rank' if status['ranks'] > 1 else ''}: {', '.join(parts)}" if parts else ""


def rank_group_table(report: dict[str, Any]) -> Table:
    def row(group: dict[str, Any]) -> list[str]:
        step = f"{'' if group['in_step'] else 'after '}{group['stage']} {group['step']}"
        return [
            name_ranks(group["ranks"]),
            group["condition"],
            "start-up" if group["step"] is None else step,
            group["phase"] if group["in_step"] else "",
            f"{Path(group['file']).name}:{group['line']}" if "file" in group else "",
            f"in {group['waits_in']}" if group["waits_in"] else group["doing"] or "",
            duration(group["idle_seconds"]) if group["idle_seconds"] >= 1 and group["condition"] != "finished" else "",
        ]

    groups = report["rank_groups"]
    # The few that differ from the rest matter most, so they are kept when the list is cut.
    shown = groups if len(groups) <= MAX_ROWS else groups[: MAX_ROWS // 2] + groups[-MAX_ROWS // 2 :]
    headers = ["ranks", "state", "step", "phase", "line", "doing", ">for"]
    return Table("Where the ranks stand", headers, list(map(row, shown)), left_out(len(groups), MAX_ROWS))
