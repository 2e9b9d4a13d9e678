"""The report on a capture or trace, as a page or as a section of a run's page."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from . import gpu_tables
from .templating import render_page

PAGE_ROWS = 500
SECTION_ROWS = 20


def capture_html(report: dict[str, Any]) -> str:
    return render_page("capture.html", title=Path(report["path"]).name, section=capture_section(report, PAGE_ROWS))


def capture_section(report: dict[str, Any], shown: int = SECTION_ROWS) -> Markup:
    """Everything below the heading. `shown` is the most rows in a table."""
    context = {"report": report, "setting": gpu_tables.setting(report), "tables": gpu_tables.tables(report, shown)}
    return Markup(render_page("capture_section.html", title="", **context))
