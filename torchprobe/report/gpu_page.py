"""The report on a capture or trace, as a page or as a section of a run's page."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from torchprobe.analysis.gpu.account import IDLE
from torchprobe.analysis.gpu.findings import describe_gpu
from torchprobe.analysis.gpu.timeline import COLUMNS, Timeline

from . import gpu_tables, gpu_words
from .templating import render_page

PAGE_ROWS = 40
SECTION_ROWS = 15
MAX_ACCOUNT_BARS = 64

_LABELS = {part: words for part, words in gpu_words.PARTS.items() if part != IDLE} | {
    cause: f"idle: {words}" for cause, words in gpu_words.CAUSES.items()
}


def capture_html(report: dict[str, Any], timeline: Timeline | None) -> str:
    section = capture_section(report, timeline, PAGE_ROWS)
    return render_page("capture.html", title=Path(report["path"]).resolve().name, section=section)


def capture_section(report: dict[str, Any], timeline: Timeline | None = None, shown: int = SECTION_ROWS) -> Markup:
    """Everything below the heading. `shown` is the most rows in a table."""
    bars = [(describe_gpu(device), _shares(device)) for device in report["devices"][:MAX_ACCOUNT_BARS]]
    section = render_page(
        "capture_section.html",
        title="",
        report=report,
        setting=gpu_tables.setting(report),
        without_findings=gpu_tables.without_findings(report),
        account_bars=bars,
        legend=[kind for kind in _LABELS if any(kind in shares for _, shares in bars)],
        timeline=timeline,
        timeline_owner=describe_gpu(timeline.identity) if timeline and len(bars) > 1 else None,
        columns=COLUMNS,
        labels=_LABELS,
        colors=gpu_words.COLORS,
        account_tables=gpu_tables.account_tables(report, shown),
        name_tables=gpu_tables.name_tables(report, shown),
    )
    return Markup(section)


def _shares(device: dict[str, Any]) -> dict[str, float]:
    times = {part: device[f"{part}_ns"] for part in gpu_words.PARTS if part != IDLE} | device["idle_causes_ns"]
    return {kind: time / (device["span_ns"] or 1) for kind, time in times.items() if time > 0}
