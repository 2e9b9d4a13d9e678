"""`torchprobe report` and `torchprobe compare`: they tell the kind of input, and hand it to that kind's module."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from torchprobe.analysis.gpu.trace_folders import holds_traces
from torchprobe.analysis.kinds import kind_of_file
from torchprobe.common.units import printable
from torchprobe.errors import InputError
from torchprobe.rundir.layout import find_run

from . import flight_views
from .views import Views

RUNS = Path("torchprobe-runs")

_RUN, _CAPTURE, _SNAPSHOT, _DUMPS = "a run", "a capture or trace", "a memory snapshot", "a flight-recorder dump"
_MODULES = {_RUN: "run_views", _CAPTURE: "gpu_views", _SNAPSHOT: "snapshot_views", _DUMPS: "flight_views"}


def report(path: Path | None, as_json: bool, html: Path | None) -> None:
    """With no `path`, reports on the newest run."""
    with _one_line_errors():
        if html and html.suffix.lower() not in (".html", ".htm") and html.is_file() and html.stat().st_size:
            raise InputError(f"--html would overwrite {html}, which is not an .html file.")
        path = path or _newest_run()
        kind = _kind_of_input(path)
        views: Views = _module_for(kind).views(path)
        if html:
            if not views.html:
                raise InputError(f"{path} is {kind}, which has no page. Leave out --html.")
            page = views.html(html.parent)
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(page, encoding="utf-8", errors="replace")
    _show(views, as_json)
    if html:
        print(f"Wrote {html}", file=sys.stderr)


def compare(before: Path, after: Path, threshold_percent: float, as_json: bool) -> bool:
    """Returns whether there is a regression."""
    if not 0 <= threshold_percent < 1e9:
        raise InputError(f"the threshold must be a percentage such as 10, not {threshold_percent}.")
    with _one_line_errors():
        kind, other_kind = _kind_of_input(before), _kind_of_input(after)
        if kind != other_kind:
            raise InputError(f"{before} is {kind} and {after} is {other_kind}. Compare two of one kind.")
        if kind == _DUMPS:
            raise InputError("flight-recorder dumps cannot be compared. `torchprobe report` reads each set.")
        views: Views = _module_for(kind).comparison(before, after, threshold_percent)
    _show(views, as_json)
    return bool(views.report["regression"])


def _newest_run() -> Path:
    if not RUNS.is_dir():
        raise InputError(f"there is no {RUNS}/ here. Give the path of a run, trace, capture or snapshot.")
    newest = find_run(RUNS)
    print(f"The newest run is {printable(newest)}", file=sys.stderr)
    return newest


def _kind_of_input(path: Path) -> str:
    if path.is_dir():
        return _DUMPS if flight_views.holds_dumps(path) else _CAPTURE if holds_traces(path) else _RUN
    kind = kind_of_file(path)
    if kind in ("pickle", "json") and flight_views.holds_dumps(path):
        return _DUMPS
    if kind in ("nsys-rep", "sqlite", "json"):
        return _CAPTURE
    if kind == "pickle" or (kind is None and ".pickle" in path.suffixes):
        return _SNAPSHOT
    raise InputError(
        f"{path} is not a run directory, a memory snapshot, a trace, a flight-recorder dump, "
        "or an Nsight report or SQLite export."
    )


def _module_for(kind: str) -> ModuleType:
    """Each kind imports only what it needs, to start quickly."""
    return import_module(f".{_MODULES[kind]}", __package__)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(printable(error)) from None
    except OSError as error:
        raise InputError(printable(f"{error.filename}: {error.strerror}." if error.filename else error)) from None
    except MemoryError:
        raise InputError("there is not enough memory to read this input.") from None


def _show(views: Views, as_json: bool) -> None:
    shown = json.dumps(views.report, indent=2) if as_json else views.text(views.report)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding))
