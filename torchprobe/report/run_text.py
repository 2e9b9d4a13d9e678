"""The reports on a run, a capture and a comparison, for a terminal."""

from typing import Any

from torchprobe.common.units import format_bytes, format_ms, format_rate, printable

from . import run_lines, run_tables
from .gpu_text import capture_text
from .sections import Table, left_out
from .state_text import state_lines
from .status import rank_group_table
from .terminal import render

MAX_FILES = 12


def run_text(report: dict[str, Any]) -> str:
    tables = [
        *([rank_group_table(report)] if report["state"] == "hung" else []),
        run_lines.line_table(report, 10),
        run_lines.worker_table(report, 5),
        run_lines.sync_table(report, 5),
        run_tables.step_time_table(report),
        *run_tables.phase_tables(report),
        run_tables.rank_table(report),
        run_tables.worst_steps_table(report, 5),
        run_tables.span_table(report, 12),
        *run_tables.memory_tables(report),
    ]
    headline = f"{report['path']}: {run_tables.setting(report)}"
    body = render(headline, report, tables, run_tables.healthy_words(report), lead=run_lines.ledger_table(report))
    blocks = ["\n".join([*state_lines(report), body])]
    blocks += [capture_text(capture, 8) for capture in report["captures"]]
    if files := report["files"]:
        lines = [f"{file['kind']:<11}  {printable(file['path'])}" for file in files[:MAX_FILES]]
        blocks.append("\n  ".join(["Files", *lines, *left_out(len(files), MAX_FILES)]))
    return "\n\n".join(blocks)


def comparison_text(report: dict[str, Any]) -> str:
    def amount(change: dict[str, Any], key: str) -> str:
        if change["unit"] == "per_second":
            return format_rate(change[key], change["name"])
        return (format_ms if change["unit"] == "ms" else format_bytes)(change[key])

    verdicts = {"worse": "worse", "better": "better", "noise": "within noise"}
    rows = [
        [
            change["stage"] or "memory",
            run_tables.part_label(change["name"]),
            amount(change, "before"),
            amount(change, "after"),
            "" if change["percent"] is None else f"{change['percent']:+,.1f}%",
            "REGRESSION" if change["regression"] else verdicts.get(change["verdict"], ""),
        ]
        for change in report["changes"]
    ]
    table = Table("Changes", ["stage", "figure", ">before", ">after", ">change", "verdict"], rows)
    healthy = f"No regression past {report['threshold_percent']:g}%."
    return render(f"{report['before']} against {report['after']}", report, [table], healthy)
