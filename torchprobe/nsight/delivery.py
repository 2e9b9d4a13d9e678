"""Blanks the secrets in nsys's reports and saves them in the run directory. It runs beside the job, never in it."""

import shlex
import shutil
import tempfile
from functools import partial
from pathlib import Path

from torchprobe.common.threads import start_thread
from torchprobe.log import harmless, say, warn_once
from torchprobe.nsight.scrub import write_scrubbed
from torchprobe.nsight.session import Report, Session, Share, raw_report
from torchprobe.rundir.files import save_new

_MAX_RANKS_IN_NAME = 100
_PATIENCE_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 1e6
_ROUTINE_LINES = ("[", "/", "Generat", "Capture range", "No reports", "Processing", "usage:", "Try '", "Collecting")


def deliver_whole_reports(session: Session) -> None:
    """While nsys runs, deliver each report whose windows have all closed."""
    for index, report in enumerate(session.reports() if session.settings["prompt_reports"] else ()):
        is_whole = not report.is_open and raw_report(session.folder, index)
        if is_whole and not report.is_dealt_with and _owner(report)["folder_is_known"]:
            _deliver(session, index, report)


def deliver_the_rest(session: Session) -> None:
    """Once nsys has exited, deliver the reports that are left."""
    for index, report in enumerate(session.reports()):
        if not report.is_dealt_with:
            _deliver(session, index, report)


def why_no_report(folder: Path, log: Path) -> str:
    if any(folder.glob("*.qdstrm")):
        return "this nsys has no importer, and writes only .qdstrm files. Install the full Nsight Systems."
    lines = [line.strip() for line in log.read_text(errors="replace").replace("\r", "\n").splitlines()]
    complaints = [line for line in lines if line and not line.startswith(_ROUTINE_LINES)]
    return f"it said {complaints[0]!r}." if complaints else "it saw none of our NVTX ranges. Install a newer nsys."


def _owner(report: Report) -> Share:
    """The process in whose folder the report is saved."""
    return report.shares.get(report.last_to_close or "") or min(report.shares.values(), key=lambda share: share["rank"])


def _deliver(session: Session, index: int, report: Report) -> None:
    owner, saved = _owner(report), None
    members = "+".join(map(str, sorted({share["rank"] for share in report.shares.values()})))
    name = f"rank{members[:_MAX_RANKS_IN_NAME]}-{owner['label']}.nsys-rep"
    with harmless(f"saving {name}"):
        if not (raw := raw_report(session.folder, index)):
            warn_once(f"nsys left no report for {name}: {why_no_report(session.folder, session.log)}")
        elif (scrubbed := _scrub(raw, name)) and (saved := _save(scrubbed, Path(owner["folder"], name))):
            cut = " The job was killed inside its window, so events may be missing." * report.is_open
            say(f"Nsight report ready.{cut} Open it with: nsys-ui {shlex.quote(str(saved))}")
    with session.ledger() as reports:
        reports[index].is_dealt_with, reports[index].saved_as = True, str(saved) if saved else None


def _scrub(raw: Path, name: str) -> Path | None:
    scrubbed = raw.with_suffix(".scrubbed")
    try:
        write_scrubbed(raw, scrubbed)
        return scrubbed
    except ValueError:
        kept = shutil.copy(raw, Path(tempfile.mkdtemp(prefix="torchprobe-unscrubbed-"), name))
        warn_once(
            f"{name} is cut short, or from an nsys whose layout is unknown, so the environment variables in it "
            f"could not be blanked. It is kept out of the run directory, for your eyes only: {kept}"
        )
        return None
    finally:
        raw.write_bytes(b"")  # nsys takes the first free number, and it has to stay in step with the ledger


def _save(scrubbed: Path, destination: Path) -> Path | None:
    """None if the run directory's disk has failed or stalled."""
    saved: list[Path] = []

    def copy() -> None:
        saved.append(save_new(destination, partial(shutil.copyfile, scrubbed)))
        scrubbed.unlink()

    seconds = _PATIENCE_SECONDS + scrubbed.stat().st_size / _SLOWEST_BYTES_PER_SECOND
    if not start_thread(f"saving {destination.name}", copy).wait(seconds):
        warn_once(f"the run directory's disk does not answer, so {destination.name} may be lost.")
    return saved[0] if saved else None
