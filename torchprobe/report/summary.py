"""The few lines that a job prints when its Probe closes."""

import os
import shlex
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from torchprobe.analysis.run.attachments import add_gpu_memory, add_state
from torchprobe.analysis.run.job import NO_STEPS, analyse_steps
from torchprobe.analysis.run.records import Reader
from torchprobe.common.units import counted, format_ms, format_share, printable
from torchprobe.rundir.layout import rank_folders

from .run_lines import entry_label, line_name, on_rank, wall_shares
from .run_tables import healthy_words, memory_lines, rates
from .state_text import state_lines

# This runs inside the job, so what it reads is bounded.
TAIL_BYTES = 16 * 2**20
"""Of each table, shared between the ranks that are read."""
MAX_RANKS = 8
MAX_FINDINGS = 3
MAX_LINES = 3
MAX_TRIALS = 4
MIN_SHARE = 0.01

_FILE_NOUNS = {"capture": "capture", "trace": "trace", "snapshot": "snapshot", "oom": "out-of-memory snapshot"}


def closing_summary(run_directory: Path) -> str:
    """Empty if the run holds no step, no sample and no finding."""
    if not (folders := rank_folders(run_directory)[:MAX_RANKS]):
        return ""
    reader = Reader(tail_bytes=TAIL_BYTES // len(folders))
    report = analyse_steps(run_directory, folders, reader).report
    add_state(report, folders, ranks=[folders[0].rank])  # the other ranks may not have closed yet
    if not (report["stages"] or report["lines"] or report["findings"]):
        return ""
    add_gpu_memory(report, folders[:1])
    is_cut = any(reader.skipped_bytes(folders[0].table("steps", last)) for last in folders[0].attempts()[-1:])
    files = Counter(file["kind"] for file in report["files"])
    saved = [counted(files[kind], noun) for kind, noun in _FILE_NOUNS.items() if files[kind]]
    lines = [
        *state_lines(report),
        *_time_lines(report, "the last " * is_cut),
        *memory_lines(report)[:2],
        *_finding_lines(report, has_unread_files=bool(files["oom"])),
        f"Saved {', '.join(saved)}." if saved else "",
        f"Next: torchprobe report {_as_argument(run_directory)}",
    ]
    return "\n  ".join(map(printable, filter(None, lines)))


def _time_lines(report: dict[str, Any], last: str) -> list[str]:
    shares = {entry_label(entry): share for entry, share in wall_shares(report).items() if share >= MIN_SHARE}
    parts = ", ".join(f"{label} {format_share(share)}" for label, share in shares.items())
    lines = [f"{last}{format_ms(report['wall_seconds'] * 1e3)}{on_rank(report)}: {parts}"] * bool(shares)
    main = report["main_stage"]
    trials = {name: stage for name, stage in report["stages"].items() if main in (name, name.partition(" (trial ")[0])}
    for name, stage in list(trials.items())[:MAX_TRIALS]:
        stage_name, _, trial = name.partition(" (trial ")
        steps = last + counted(stage["steps"], f"{stage_name} step") + f" (trial {trial}" * bool(trial)
        lines.append(", ".join([steps, f"median {format_ms(stage['step_ms']['p50'])}", *rates(stage)]))
    if len(trials) > MAX_TRIALS:
        lines.append(f"The report has {counted(len(trials) - MAX_TRIALS, 'more trial')}.")
    by_line: dict[str, float] = defaultdict(float)
    for line in report["lines"]:  # one line may be in several phases
        by_line[line_name(line)] += line["share"]
    largest = sorted(by_line.items(), key=lambda entry: -entry[1])[:MAX_LINES]
    if named := ", ".join(f"{name} {format_share(share)}" for name, share in largest if share >= MIN_SHARE):
        lines.append(f"Largest lines after start-up: {named}")
    return lines if main else [*lines, NO_STEPS]


def _finding_lines(report: dict[str, Any], has_unread_files: bool) -> list[str]:
    findings = report["findings"]
    lines = [f"{found['kind']}: {found['message']}" for found in findings[:MAX_FINDINGS]]
    if len(findings) > MAX_FINDINGS:
        lines.append(f"The report has {counted(len(findings) - MAX_FINDINGS, 'more finding')}.")
    elif not findings and not has_unread_files:
        lines.append(healthy_words(report) or "")
    stage, world_size = report["stages"].get(report["main_stage"]), report["world_size"]
    if report["ranks"] < min(world_size, MAX_RANKS):
        lines.append(
            f"Only {report['ranks']} of {world_size:,} ranks wrote here. Set `output` to a folder that all share."
        )
    elif stage and len(stage["ranks"]) < world_size:
        lines.append(f"From {len(stage['ranks'])} of {world_size:,} ranks; the report reads all.")
    return lines


def _as_argument(path: Path) -> str:
    short = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(os.path.join(".", short) if short.startswith("-") else short)
