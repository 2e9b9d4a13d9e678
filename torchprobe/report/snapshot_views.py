"""The report on a memory snapshot, and the comparison of two."""

from pathlib import Path

from torchprobe.analysis.snapshot import analyse_snapshot
from torchprobe.analysis.snapshot.comparison import compare_snapshots

from .snapshot_text import comparison_text, render
from .views import Views


def views(path: Path) -> Views:
    def html(folder: Path) -> str:
        from . import snapshot_html

        return snapshot_html.render(path)

    return Views(analyse_snapshot(path), render, html)


def comparison(before: Path, after: Path, threshold_percent: float) -> Views:
    reports = analyse_snapshot(before), analyse_snapshot(after)
    return Views(compare_snapshots(*reports, threshold_percent), comparison_text)
