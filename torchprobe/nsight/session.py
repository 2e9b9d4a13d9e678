"""An nsys that we started: the private folder in which it writes, and the ledger that says which report is which."""

from __future__ import annotations

import fcntl
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torchprobe.log import harmless, say, warn_once
from torchprobe.nsight.scrub import write_scrubbed
from torchprobe.options import SESSION_VARIABLE
from torchprobe.rundir import ranks
from torchprobe.rundir.files import save_new

TRIGGER_RANGE, TRIGGER_DOMAIN = "window", "torchprobe.window"
REPORT_STEM = "window"


class Session:
    """Processes that share one nsys take turns at the ledger. Windows that overlap in time share a report."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "nsys.log"

    @classmethod
    def create(cls, prompt_reports: bool) -> Session:
        session = cls(Path(tempfile.mkdtemp(prefix="torchprobe-")))
        settings = {"job": ranks.current_job(), "prompt_reports": prompt_reports}
        (session.folder / "settings.json").write_text(json.dumps(settings))
        (session.folder / "ledger.json").write_text("[]")
        return session

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "settings.json").read_text()))

    @cached_property
    def job(self) -> dict[str, Any]:
        """The job's `pid`, and what the variables that nsys changed were `before`."""
        return dict(json.loads((self.folder / "job.json").read_text()))

    @contextmanager
    def ledger(self) -> Iterator[list[dict[str, Any]]]:
        """An entry per report: the pids that still hold it `open`, each one's `parts`, and whether it is `done`."""
        path = self.folder / "ledger.json"
        with (self.folder / "settings.json").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entries = json.loads(path.read_text())
            try:
                yield entries
            finally:
                path.with_suffix(".new").write_text(json.dumps(entries))
                path.with_suffix(".new").replace(path)

    @staticmethod
    def enter(entries: list[dict[str, Any]], rank: int, label: str, folder: Path) -> None:
        """Record that this process holds a window open, or the new label of the one it holds."""
        if not (entries and entries[-1]["open"]):
            entries.append({"open": [], "parts": {}, "done": False})
        pid = str(os.getpid())
        entries[-1]["open"] = sorted({*entries[-1]["open"], pid})
        entries[-1]["parts"][pid] = {"rank": rank, "label": label, "folder": str(folder)}

    def leave(self, entries: list[dict[str, Any]]) -> Path | None:
        """Record that its window has closed. Returns the report if that made it whole."""
        entries[-1]["open"].remove(str(os.getpid()))
        if entries[-1]["open"] or not self.settings["prompt_reports"] or not self._raw_report(len(entries)):
            return None
        return self._deliver(len(entries), entries[-1], entries[-1]["parts"][str(os.getpid())])

    def finish(self) -> None:
        """Once nsys has exited, deliver the reports that are left."""
        with self.ledger() as entries:
            for number, entry in enumerate(entries, 1):
                if not entry["done"]:
                    self._deliver(number, entry, min(entry["parts"].values(), key=lambda part: part["rank"]))

    def _raw_report(self, number: int) -> Path | None:
        # Before 2026.1, a lone report has no number.
        names = [f"{REPORT_STEM}.{number}.nsys-rep"] + [f"{REPORT_STEM}.nsys-rep"] * (number == 1)
        return next((path for path in map(self.folder.joinpath, names) if path.is_file() and path.stat().st_size), None)

    def _deliver(self, number: int, entry: dict[str, Any], part: dict[str, Any]) -> Path | None:
        entry["done"] = True
        members = "+".join(map(str, sorted({other["rank"] for other in entry["parts"].values()})))
        name = f"rank{members[:100]}-{part['label']}.nsys-rep"
        raw = self._raw_report(number)
        if not raw:
            warn_once(f"nsys left no report for {name}: {self.why_no_report()}")
            return None
        with harmless(f"saving {name}"):
            try:
                path = save_new(Path(part["folder"], name), lambda partial: write_scrubbed(raw, partial))
            except ValueError:
                kept = shutil.move(raw, Path(tempfile.mkdtemp(prefix="torchprobe-unscrubbed-"), name))
                warn_once(
                    f"{name} is cut short, or from an nsys whose layout is unknown, so the environment variables in it "
                    f"could not be blanked. It is kept out of the run directory, for your eyes only: {kept}"
                )
                return None
            raw.unlink()
            raw.touch()  # nsys takes the first free number, and it has to stay in step with the ledger
            cut = " The job was killed inside its window, so events may be missing." * bool(entry["open"])
            say(f"Nsight report ready.{cut} Open it with: nsys-ui {shlex.quote(str(path))}")
            return path
        return None

    def why_no_report(self) -> str:
        if any(self.folder.glob("*.qdstrm")):
            return "this nsys has no importer, and writes only .qdstrm files. Install the full Nsight Systems."
        lines = [line.strip() for line in self.log.read_text(errors="replace").replace("\r", "\n").splitlines()]
        routine = ("[", "/", "Generat", "Capture range", "No reports", "Processing", "usage:", "Try '", "Collecting")
        complaints = [line for line in lines if line and not line.startswith(routine)]
        return f"it said {complaints[0]!r}." if complaints else "it saw no NVTX. Is it older than 2025?"


@cache
def current_session() -> Session | None:
    """The session that this process runs under. Finding one gives `os.environ` back as the user set it."""
    folder = os.environ.get(SESSION_VARIABLE)
    if not folder or not Path(folder, "job.json").exists():
        return None
    session = Session(Path(folder))
    ranks.inherited_job = ranks.Job(*session.settings["job"])
    for name, before in session.job["before"].items():
        if (injected := os.environ.pop(name, None)) is not None:
            if before is not None:
                os.environ[name] = before
            os.putenv(name, injected)  # libraries that load later, and spawned workers, still find nsys
    return session
