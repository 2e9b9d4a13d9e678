"""Adds to a run's report what its other files say: its state, its GPU memory, its captures and its snapshots."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchprobe.analysis.state.verdict import judge_run
from torchprobe.errors import InputError
from torchprobe.rundir.layout import RankFolder

from .job import RunAnalysis
from .source_lines import source_line

MAX_ANALYSED = 8
"""Of each kind. The rest are listed, and `report` reads any of them alone."""

_STEP_IN_NAME = re.compile(r"oom-.+-([0-9]{1,15})(\.[0-9]+)?\.pickle(\.gz)?")


def add_state(report: dict[str, Any], folders: list[RankFolder], ranks: Collection[int] | None = None) -> None:
    """With the findings on how the run ended in front, and the list of its files."""
    verdict = judge_run(Path(report["path"]), ranks)
    stalls = {found["step"] for found in report["findings"] if found["kind"] == "stall"}
    report["findings"][:0] = [
        found for found in verdict["findings"] if not (found["kind"] == "stall" and found.get("step") in stalls)
    ]
    report["notes"] += verdict["notes"]
    report |= {key: verdict[key] for key in ("state", "job", "rank_groups")}
    report["files"] = [
        {"kind": kind, "rank": folder.rank, "path": str(path)} for folder in folders for kind, path in folder.files()
    ] + verdict["state_files"]


def add_gpu_memory(report: dict[str, Any], folders: list[RankFolder]) -> None:
    report["gpu_memory"] = None
    if report["device"]:  # a job on CPU is spared the imports
        from torchprobe.analysis.snapshot.gpu_memory import gpu_memory

        report["gpu_memory"] = gpu_memory(folders)
    is_growing = any(found.get("memory") == "device" for found in report["findings"])
    if report["gpu_memory"] and is_growing:  # no batch fits for long
        report["gpu_memory"]["largest_batch"] = None


def add_sources(analysis: RunAnalysis) -> None:
    """The text of each line that the report names, where its file is still as it was."""
    report = analysis.report
    syncs = report["gpu"]["syncs"] if report["gpu"] else []
    for entry in (*report["findings"], *report["lines"], *report["worker_lines"], *syncs):
        if entry.get("file") and (
            text := source_line(entry["file"], entry.get("line", 0), analysis.breakdown.started_us)
        ):
            entry["source"] = text


def add_captures(analysis: RunAnalysis) -> None:
    report = analysis.report
    report["captures"] = []
    for file in _first_files(report, "capture", "captures") + _first_files(report, "trace", "traces"):
        from torchprobe.analysis.gpu.summary import capture_with_timeline

        try:
            capture = capture_with_timeline(Path(file["path"]))
        except (InputError, OSError) as error:
            report["notes"].append(f"Not analysed: {error}")
        else:
            report["captures"].append(capture.report | {"rank": file["rank"]})
            analysis.timelines.append(capture.timeline)


def add_oom_findings(report: dict[str, Any]) -> list[Path]:
    """They go in front of the rest. Returns the snapshots that could be read, those that ended a rank first."""
    causes: dict[tuple[Any, ...], dict[str, Any]] = {}
    readable = []
    for file in _first_files(report, "oom", "out-of-memory snapshots"):
        from torchprobe.analysis.snapshot import analyse_snapshot

        path = Path(file["path"])
        named = _STEP_IN_NAME.fullmatch(path.name)
        place = {"rank": file["rank"], "snapshot": file["path"]} | ({"step": int(named[1])} if named else {})
        try:
            for found in analyse_snapshot(path)["findings"]:
                # Every rank, and every retry, tends to fail for the same reason.
                causes.setdefault((found["kind"], found.get("file"), found.get("line")), place | found)
            readable.append(path)
        except (InputError, OSError) as error:
            report["notes"].append(f"Not analysed: {error}")
    report["findings"][:0] = causes.values()
    return readable


def _first_files(report: dict[str, Any], kind: str, noun: str) -> list[dict[str, Any]]:
    files = [file for file in report["files"] if file["kind"] == kind]
    if kind == "oom":  # a rank survived all of its failures but the last
        lasts = {file["rank"]: file for file in files}
        files = [*lasts.values(), *(file for file in files if file is not lasts[file["rank"]])]
    if len(files) > MAX_ANALYSED:
        report["notes"].append(f"Analysed {MAX_ANALYSED} of {len(files):,} {noun}. `report` reads any one.")
    return files[:MAX_ANALYSED]
