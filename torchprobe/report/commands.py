"""`torchprobe report` and `torchprobe compare`. Each kind of input imports only what it needs, to start quickly."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchprobe.analysis.kinds import kind_of_file
from torchprobe.errors import InputError

if TYPE_CHECKING:
    from torchprobe.analysis.run.job import RunAnalysis


@dataclass
class _Views:
    report: dict[str, Any]
    text: Callable[[dict[str, Any]], str]
    html: Callable[[Path], str]
    """Given the folder that the page will lie in."""


def report(path: Path, as_json: bool, html: Path | None) -> None:
    with _one_line_errors():
        if html and html.suffix.lower() not in (".html", ".htm") and html.is_file() and html.stat().st_size:
            raise InputError(f"--html would overwrite {html}, which is not an .html file.")
        views = _reader_for(path)(path)
        if html:
            page = views.html(html.parent)
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(page, encoding="utf-8", errors="replace")
    _show(views.report, as_json, views.text)
    if html:
        print(f"Wrote {html}", file=sys.stderr)


def compare(before: Path, after: Path, threshold_percent: float, as_json: bool) -> bool:
    """Returns whether there is a regression."""
    from torchprobe.analysis.compare import compare_runs

    from .text import comparison_text

    with _one_line_errors():
        comparison = compare_runs(_analyse_run(before).report, _analyse_run(after).report, threshold_percent)
    _show(comparison, as_json, comparison_text)
    return bool(comparison["regression"])


@contextmanager
def _one_line_errors() -> Iterator[None]:
    from torchprobe.common.units import printable

    try:
        yield
    except InputError as error:
        raise InputError(printable(error)) from None
    except OSError as error:
        raise InputError(printable(f"{error.filename}: {error.strerror}." if error.filename else error)) from None
    except MemoryError:
        raise InputError("there is not enough memory to read this input.") from None


def _show(report: dict[str, Any], as_json: bool, text: Callable[[dict[str, Any]], str]) -> None:
    shown = json.dumps(report, indent=2) if as_json else text(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding))


def _reader_for(path: Path) -> Callable[[Path], _Views]:
    if path.is_dir():
        return _run
    kind = kind_of_file(path)
    if kind in ("nsys-rep", "sqlite"):
        return _capture
    if kind == "pickle" or (kind is None and ".pickle" in path.suffixes):
        return _snapshot
    hint = " For a run's table, give its folder. Perfetto opens a trace." if kind == "json" else ""
    raise InputError(f"{path} is not a run directory, a memory snapshot, or an Nsight report or SQLite export.{hint}")


def _analyse_run(path: Path, with_files: bool = False) -> "RunAnalysis":
    from torchprobe.analysis.run.attachments import add_attachments
    from torchprobe.analysis.run.job import analyse_steps
    from torchprobe.analysis.run.rank_tables import table_bytes
    from torchprobe.analysis.run.records import Reader
    from torchprobe.rundir.layout import find_run, rank_folders

    from .progress_bar import progress_bar

    directory = find_run(path)
    folders = rank_folders(directory)
    with progress_bar(sum(map(table_bytes, folders))) as advance:
        analysis = analyse_steps(directory, folders, Reader(on_read=advance))
    if with_files:
        add_attachments(analysis.report, folders)
    return analysis


def _run(path: Path) -> _Views:
    from .text import run_text

    def html(folder: Path) -> str:
        from .pages import run_html

        return run_html(analysis, folder)

    analysis = _analyse_run(path, with_files=True)
    return _Views(analysis.report, run_text, html)


def _capture(path: Path) -> _Views:
    from torchprobe.analysis.nsys.summary import analyse_capture

    from .text import nsys_text

    def html(folder: Path) -> str:
        from .pages import nsys_html

        return nsys_html(capture)

    capture = analyse_capture(path)
    return _Views(capture, nsys_text, html)


def _snapshot(path: Path) -> _Views:
    from torchprobe.analysis.snapshot import analyse_snapshot

    from .snapshot_text import render

    def html(folder: Path) -> str:
        from . import snapshot_html

        return snapshot_html.render(path)

    return _Views(analyse_snapshot(path), render, html)
