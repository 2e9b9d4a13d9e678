"""The report on a run, as one HTML file."""

import os
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from torchprobe.analysis.run.job import RunAnalysis

from . import run_charts, run_lines, run_tables
from .gpu_page import capture_section
from .run_flames import flame_boxes
from .sections import Table
from .snapshot_html import oom_evidence
from .state_text import state_lines
from .status import rank_group_table
from .templating import render_page

MAX_LINKS = 2000

# The phases have paler forms of their colours in the charts, so that text can be read on them.
_COLORS = {
    "startup": "#eef0f3",
    "data": "#f2c563",
    "forward": "#7fb8dc",
    "backward": "#7fceb5",
    "optimizer": "#e3b5cf",
    "other": "#c3c9d0",
    "evaluation": "#c5e4f7",
    "checkpoint": "#eb9f6b",
    "compile": "#c3b1e6",
    "gc": "#f3ea7d",
    "probe": "#8c959f",
}


def run_html(analysis: RunAnalysis, oom_snapshots: list[Path], page_folder: Path) -> str:
    report = analysis.report
    script = files("torchprobe.report").joinpath("templates/flames.js").read_text()
    captures = zip(report["captures"], analysis.timelines, strict=True)
    return render_page(
        "run.html",
        title=Path(report["path"]).resolve().name,
        report=report,
        state=state_lines(report),
        setting=run_tables.setting(report),
        healthy=run_tables.healthy_words(report),
        rank_groups=rank_group_table(report) if report["state"] == "hung" else Table("", [], []),
        oom_evidence=oom_evidence(oom_snapshots[0]) if oom_snapshots else None,
        colors=_COLORS,
        wall=[
            (run_lines.entry_label(name), share, _COLORS[name]) for name, share in run_lines.wall_shares(report).items()
        ],
        time_tables=[
            run_lines.ledger_table(report),
            run_lines.line_table(report, 20),
            run_lines.worker_table(report, 10),
            run_lines.sync_table(report, 20),
        ],
        flames=flame_boxes(analysis.breakdown),
        flame_share=sum(analysis.breakdown.stacks.values()),
        script=Markup(script),
        # The page's security policy lets this one script run, and no other.
        script_hash=f"sha256-{b64encode(sha256(script.encode()).digest()).decode()}",
        step_chart=run_charts.step_chart(analysis),
        rank_chart=run_charts.rank_chart(analysis),
        memory_chart=run_charts.memory_chart(analysis),
        step_times=run_tables.step_time_table(report),
        phases=run_tables.phase_tables(report),
        worst_steps=run_tables.worst_steps_table(report, 10),
        ranks=run_tables.rank_table(report),
        spans=run_tables.span_table(report, 100),
        memory_tables=run_tables.memory_tables(report),
        captures=[(Path(capture["path"]).name, capture_section(capture, timeline)) for capture, timeline in captures],
        files=[file | _link(Path(file["path"]), page_folder) for file in report["files"][:MAX_LINKS]],
    )


def _link(target: Path, page_folder: Path) -> dict[str, str]:
    """Relative, so that the page still works when it is copied together with the run."""
    relative = os.path.relpath(target.parent.resolve() / target.name, page_folder.resolve())
    return {"name": target.name, "href": quote(os.fsencode(relative))}
