"""The report on a memory snapshot, and the comparison of two."""

from pathlib import Path

from torchprobe.analysis.snapshot import analyse_snapshot
from torchprobe.errors import InputError

from .snapshot_text import render
from .views import Views


def views(path: Path) -> Views:
    def html(folder: Path) -> str:
        from . import snapshot_html

        return snapshot_html.render(path)

    return Views(analyse_snapshot(path), render, html)


def comparison(before: Path, after: Path, threshold_percent: float) -> Views:
    raise InputError(f"{before} and {after} are memory snapshots, which cannot be compared.")
