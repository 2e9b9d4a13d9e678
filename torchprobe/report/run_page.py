"""The report on a run, as one HTML file."""

import os
from pathlib import Path
from urllib.parse import quote

from torchprobe.analysis.run.job import RunAnalysis

from . import run_tables
from .gpu_page import capture_section
from .templating import render_page

MAX_LINKS = 2000


def run_html(analysis: RunAnalysis, page_folder: Path) -> str:
    from . import run_charts

    report = analysis.report
    return render_page(
        "run.html",
        title=Path(report["path"]).resolve().name,
        report=report,
        setting=run_tables.setting(report),
        step_chart=run_charts.step_chart(analysis),
        rank_chart=run_charts.rank_chart(analysis),
        memory_chart=run_charts.memory_chart(analysis),
        step_times=run_tables.step_time_table(report),
        phases=run_tables.phase_tables(report),
        worst_steps=run_tables.worst_steps_table(report, 10),
        ranks=run_tables.rank_table(report),
        spans=run_tables.span_table(report, 100),
        memory=run_tables.memory_table(report),
        captures=[(Path(capture["path"]).name, capture_section(capture)) for capture in report["captures"]],
        files=[file | _link(Path(file["path"]), page_folder) for file in report["files"][:MAX_LINKS]],
    )


def _link(target: Path, page_folder: Path) -> dict[str, str]:
    """Relative, so that the page still works when it is copied together with the run."""
    relative = os.path.relpath(target.parent.resolve() / target.name, page_folder.resolve())
    return {"name": target.name, "href": quote(os.fsencode(relative))}
