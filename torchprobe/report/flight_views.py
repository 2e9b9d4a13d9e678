"""The report on the dumps of torch's flight recorder."""

from pathlib import Path
from typing import Any

from torchprobe.analysis.flight.dumps import is_dump, sets_of_dumps
from torchprobe.common.rank_lists import name_ranks
from torchprobe.rundir.layout import rank_folders

from .sections import Table, left_out
from .views import Views

MAX_ROWS = 20


def holds_dumps(path: Path) -> bool:
    """Whether `path` is a dump or a folder of them. It is asked of every pickle, JSON file and folder."""
    return bool(sets_of_dumps(path)) and not rank_folders(path) if path.is_dir() else is_dump(path)


def views(path: Path) -> Views:
    from torchprobe.analysis.flight.summary import analyse_dumps

    report = analyse_dumps(path)
    return Views(report, _text, lambda _: _html(report))


def _setting(report: dict[str, Any]) -> str:
    return f"flight-recorder dumps of {report['ranks']:,} of {report['world_size']:,} ranks"


def _table(report: dict[str, Any]) -> Table:
    rows = [
        [
            name_ranks(group["ranks"]),
            group["waits_in"] or "nothing",
            f"{group['file']}:{group['line']}" if "file" in group else "",
        ]
        for group in report["groups"][:MAX_ROWS]
    ]
    headers = ["ranks", "oldest unfinished operation", "called from"]
    return Table("Where the ranks stand", headers, rows, left_out(len(report["groups"]), MAX_ROWS))


def _text(report: dict[str, Any]) -> str:
    from .terminal import render

    healthy = None if report["missing_ranks"] else "No rank waits for another."
    return render(f"{report['path']}: {_setting(report)}", report, [_table(report)], healthy)


def _html(report: dict[str, Any]) -> str:
    from .templating import render_page

    title = Path(report["path"]).resolve().name
    return render_page("flight.html", title=title, report=report, setting=_setting(report), ranks=_table(report))
