"""An nsys that we started: the private folder in which it writes, and the ledger that says which report is which."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypedDict

from torchprobe.options import SESSION_VARIABLE
from torchprobe.rundir import ranks

TRIGGER_RANGE, TRIGGER_DOMAIN = "window", "torchprobe.window"
REPORT_STEM = "window"


class Share(TypedDict):
    """One process's window in a report."""

    rank: int
    label: str
    folder: str
    folder_is_known: bool
    """Until the process has its rank folder, `folder` is a guess, to be used if the process dies first."""
    is_open: bool


@dataclass
class Report:
    """What the ledger says of one report. Windows that overlap in time, in processes under one nsys, share it."""

    shares: dict[str, Share] = field(default_factory=dict)
    """By process id."""
    last_to_close: str | None = None
    is_dealt_with: bool = False
    saved_as: str | None = None

    @property
    def is_open(self) -> bool:
        return any(share["is_open"] for share in self.shares.values())


class Session:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "nsys.log"
        self.job_file = folder / "job.json"
        self._settings_file, self._ledger_file = folder / "settings.json", folder / "ledger.json"

    def begin(self, prompt_reports: bool) -> None:
        self._settings_file.write_text(json.dumps({"job": ranks.current_job(), "prompt_reports": prompt_reports}))
        self._ledger_file.write_text("[]")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The `job` as its first process saw it, and whether this nsys has `prompt_reports`, made as windows close."""
        return dict(json.loads(self._settings_file.read_text()))

    @cached_property
    def job(self) -> dict[str, Any]:
        """The job's `pid`, and what the variables that nsys changed were `before`."""
        return dict(json.loads(self.job_file.read_text()))

    def reports(self) -> list[Report]:
        """The ledger as it stands, in the order in which nsys numbers the reports."""
        return [Report(**entry) for entry in json.loads(self._ledger_file.read_text())]

    @contextmanager
    def ledger(self) -> Iterator[list[Report]]:
        """The reports, to be changed. Processes and threads take turns."""
        with self._settings_file.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                reports = self.reports()
                try:
                    yield reports
                finally:
                    new = self._ledger_file.with_suffix(".new")
                    new.write_text(json.dumps(list(map(asdict, reports))))
                    new.replace(self._ledger_file)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile


def raw_report(folder: Path, index: int) -> Path | None:
    """The report as nsys wrote it into `folder`, if it has."""
    # Before 2026.1, a lone report has no number.
    names = [f"{REPORT_STEM}.{index + 1}.nsys-rep"] + [f"{REPORT_STEM}.nsys-rep"] * (index == 0)
    return next((path for path in map(folder.joinpath, names) if path.is_file() and path.stat().st_size), None)


@cache
def current_session() -> Session | None:
    """The session that this process runs under. Finding one gives `os.environ` back as the user set it."""
    folder = os.environ.get(SESSION_VARIABLE)
    if not folder or not (session := Session(Path(folder))).job_file.exists():
        return None
    ranks.inherited_job = ranks.Job(*session.settings["job"])
    for name, before in session.job["before"].items():
        if (injected := os.environ.pop(name, None)) is not None:
            if before is not None:
                os.environ[name] = before
            os.putenv(name, injected)  # libraries that load later, and spawned workers, still find nsys
    return session
