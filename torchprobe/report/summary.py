"""The few lines that a job prints when its Probe closes."""

import os
import shlex
from collections import Counter
from pathlib import Path

from torchprobe.analysis.run.job import analyse_steps
from torchprobe.analysis.run.records import Reader
from torchprobe.common.units import counted, format_ms, format_share, printable
from torchprobe.rundir.layout import rank_folders

from .run_tables import part_label, rates, shares

# This runs inside the job, so what it reads is bounded.
TAIL_BYTES = 2 * 2**20
MAX_RANKS = 8
MAX_FINDINGS = 3


def closing_summary(run_directory: Path) -> str:
    """Empty if no step reached the disk."""
    folders = rank_folders(run_directory)[:MAX_RANKS]
    lines = []
    if folders:
        reader = Reader(tail_bytes=TAIL_BYTES)
        report = analyse_steps(run_directory, folders, reader).report
        if stage := report["stages"].get(report["main_stage"]):
            steps = counted(stage["steps"], f"{report['main_stage']} step")
            if any(reader.skipped_bytes(folders[0].table("steps", last)) for last in folders[0].attempts()[-1:]):
                steps = f"the last {steps}"
            lines.append(", ".join([steps, f"median {format_ms(stage['step_ms']['p50'])}", *rates(stage)]))
            large = {part_label(name): share for name, share in shares(stage).items() if share >= 0.01}
            lines.append(", ".join(f"{name} {format_share(share)}" for name, share in large.items()))
            files = Counter(kind for folder in folders for kind, _ in folder.files())
            lines += [f"{found['kind']}: {found['message']}" for found in report["findings"][:MAX_FINDINGS]]
            if more := len(report["findings"][MAX_FINDINGS:]):
                lines.append(f"The report has {counted(more, 'more finding')}.")
            elif not report["findings"] and not files["oom"]:
                lines.append("No findings.")
            if len(stage["ranks"]) < report["world_size"]:
                lines[-1] += f" (From {len(stage['ranks'])} of {report['world_size']:,} ranks; the report reads all.)"
            nouns = {"capture": "capture", "trace": "trace", "snapshot": "snapshot", "oom": "out-of-memory snapshot"}
            if saved := [counted(files[kind], noun) for kind, noun in nouns.items() if files[kind]]:
                lines.append(f"Saved {', '.join(saved)}.")
            lines.append(f"Next: torchprobe report {_as_argument(run_directory)}")
    return "\n  ".join(map(printable, filter(None, lines)))


def _as_argument(path: Path) -> str:
    short = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(os.path.join(".", short) if short.startswith("-") else short)
