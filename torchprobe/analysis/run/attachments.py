"""Adds what a run's captures and out-of-memory snapshots say to its report."""

import re
from pathlib import Path
from typing import Any

from torchprobe.errors import InputError
from torchprobe.rundir.layout import RankFolder

MAX_ANALYSED = 8
"""Of each kind. The rest are listed, and `report` reads any of them alone."""

_STEP_IN_NAME = re.compile(r"oom-.+-([0-9]{1,15})(\.[0-9]+)?\.pickle(\.gz)?")


def list_files(folders: list[RankFolder]) -> list[dict[str, Any]]:
    return [
        {"kind": kind, "rank": folder.rank, "path": str(path)} for folder in folders for kind, path in folder.files()
    ]


def add_attachments(report: dict[str, Any], folders: list[RankFolder]) -> None:
    report["files"] = list_files(folders)
    report["captures"] = []
    causes: dict[tuple[Any, ...], dict[str, Any]] = {}
    for kind, noun in (("oom", "out-of-memory snapshots"), ("capture", "captures")):
        files = [file for file in report["files"] if file["kind"] == kind]
        if len(files) > MAX_ANALYSED:
            report["notes"].append(
                f"Analysed the first {MAX_ANALYSED} of {len(files):,} {noun}. `report` reads any one."
            )
        for file in files[:MAX_ANALYSED]:
            try:
                if kind == "capture":
                    report["captures"].append(_capture(file))
                for found in _oom_findings(file) if kind == "oom" else []:
                    # Every rank, and every retry, tends to fail for the same reason.
                    causes.setdefault((found["kind"], found.get("file"), found.get("line")), found)
            except (InputError, OSError) as error:
                report["notes"].append(f"Not analysed: {error}")
    report["findings"][:0] = causes.values()


def _capture(file: dict[str, Any]) -> dict[str, Any]:
    from torchprobe.analysis.gpu.summary import analyse_capture

    return analyse_capture(Path(file["path"])) | {"rank": file["rank"]}


def _oom_findings(file: dict[str, Any]) -> list[dict[str, Any]]:
    from torchprobe.analysis.snapshot import analyse_snapshot

    path = Path(file["path"])
    named = _STEP_IN_NAME.fullmatch(path.name)
    place = {"rank": file["rank"], "snapshot": file["path"]} | ({"step": int(named[1])} if named else {})
    return [place | found for found in analyse_snapshot(path)["findings"]]
