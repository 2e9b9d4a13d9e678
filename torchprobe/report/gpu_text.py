"""The report on a capture or trace, for a terminal."""

from typing import Any

from . import gpu_tables
from .terminal import render


def capture_text(report: dict[str, Any], shown: int = 20) -> str:
    """`shown` is the most rows in a table."""
    return render(f"{report['path']}: {gpu_tables.setting(report)}", report, gpu_tables.tables(report, shown))
